"""Our errors as plain values and back, for the HTTP API and the admin channel.

A client raises the error that the server met, with the same type, code and details. The code names the type.
"""

from collections.abc import Mapping
from typing import Any

from rpki_supervisor.model import errors
from rpki_supervisor.model.errors import (
    ClosedError,
    ConfigurationConflictError,
    ConfigurationError,
    DataUnavailableError,
    InvalidInputError,
    Problem,
    ResourceLimitError,
    ResyncRequired,
    RpkiError,
    SnapshotGone,
    TransportError,
)
from rpki_supervisor.model.packing import from_plain
from rpki_supervisor.model.text.printable import printable


class BodyTooLarge(ResourceLimitError):
    """A request is larger than the server takes. Smaller ones would be answered."""

    code = "body_too_large"


class Unauthorized(ConfigurationError):
    """The server has a bearer token, and the request did not carry it."""

    code = "unauthorized"


class Forbidden(ConfigurationError):
    """The request named a host, or came from a web page, that the server does not admit."""

    code = "forbidden"


class ServerUnavailable(DataUnavailableError, TransportError):
    """The server gave no answer, so code that is ready for a lack of data is ready for this too."""


_STATUSES: dict[type[RpkiError], int] = {
    InvalidInputError: 400,
    Unauthorized: 401,
    Forbidden: 403,
    ResyncRequired: 409,
    SnapshotGone: 410,
    BodyTooLarge: 413,
    ResourceLimitError: 429,
    DataUnavailableError: 503,
    ClosedError: 503,
}
_HTTP_KINDS = {kind.code: kind for kind in _STATUSES}
ALL_KINDS = {k.code: k for k in vars(errors).values() if isinstance(k, type) and issubclass(k, RpkiError)}


def http_status_of(error: RpkiError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def error_to_dict(error: RpkiError) -> dict[str, Any]:
    plain: dict[str, Any] = {"error": error.code, "message": str(error)}
    if isinstance(error, InvalidInputError) and error.row is not None:
        plain["row"] = error.row
    if isinstance(error, ConfigurationError) and error.code not in _HTTP_KINDS:
        plain["problems"] = error.problems
    return plain


def error_from_dict(plain: object, kinds: Mapping[str, type[RpkiError]] = _HTTP_KINDS) -> RpkiError | None:
    """The inverse of `error_to_dict`. It is `None` for anything else, such as a proxy's own error."""
    match plain:
        case {"error": InvalidInputError.code, "message": str(message), "row": int(row)}:
            return InvalidInputError(printable(message, 2000), row=row)
        case {"error": str(code), "message": str(message), "problems": problems}:
            # Its text has a line for each problem, and its code may be one that has no class of its own.
            kind = (
                ConfigurationConflictError if code == ConfigurationConflictError.code else ConfigurationError
            )
            text = "\n".join(printable(line, 2000) for line in message.split("\n"))
            return kind(text, code=printable(code), problems=from_plain(problems, list[Problem]))
        case {"error": str(code), "message": str(message)} if code in kinds:
            return kinds[code](printable(message, 2000))
    return None
