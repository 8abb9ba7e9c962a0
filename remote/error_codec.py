"""Our errors as HTTP replies, and back."""

from typing import Any

from rpki_supervisor.model.errors import (
    ClosedError,
    ConfigurationError,
    DataUnavailableError,
    InvalidInputError,
    ResourceLimitError,
    ResyncRequired,
    RpkiError,
    SnapshotGone,
    TransportError,
)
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
_BY_CODE = {kind.code: kind for kind in _STATUSES}


def http_status_of(error: RpkiError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def error_to_dict(error: RpkiError) -> dict[str, Any]:
    row = getattr(error, "row", None)
    return {"error": error.code, "message": str(error)} | ({} if row is None else {"row": row})


def error_from_dict(plain: object) -> RpkiError | None:
    """The inverse of `error_to_dict`; `None` for anything else, such as a proxy's own error."""
    match plain:
        case {"error": InvalidInputError.code, "message": str(message), "row": int(row)}:
            return InvalidInputError(printable(message, 2000), row=row)
        case {"error": str(code), "message": str(message)} if code in _BY_CODE:
            return _BY_CODE[code](printable(message, 2000))
    return None
