"""The messages of the admin channel: plain values in msgpack. Nothing in them can name code to run.

A request is two frames: a number that the reply repeats, and `[operation, arguments]`. The reply's second
frame is `[true, result]` or `[false, error]`.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from rpki_supervisor.config.files.plain_config import revealed
from rpki_supervisor.model import errors
from rpki_supervisor.model.errors import ConfigurationError, Problem, ResourceLimitError, RpkiError
from rpki_supervisor.model.events import Reason, SnapshotEvent
from rpki_supervisor.model.packing import checking, expect, pack, unpack
from rpki_supervisor.model.plain import from_plain, to_plain
from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.tables.dataset import Delta

MAX_REQUEST_BYTES = 8 * 2**20
MAX_REQUEST_TABLES = 250_000
"""Tables and lists in a request. An empty one is a byte on the wire, and some seventy in memory."""

_REQUEST, _REPLY = "admin request", "admin reply"
_ERRORS = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, RpkiError)
}


def pack_request(operation: str, arguments: Mapping[str, Any]) -> bytes:
    try:
        request = pack(_REQUEST, [operation, arguments])
    except (TypeError, ValueError, OverflowError):
        raise ConfigurationError("the request holds a value that no config file could hold") from None
    if len(request) > MAX_REQUEST_BYTES:
        raise ResourceLimitError(f"an admin request may be up to {MAX_REQUEST_BYTES >> 20} MiB")
    return request


def unpack_request(data: bytes) -> tuple[str, dict[str, Any]]:
    """Raises `InvalidInputError` or `ResourceLimitError`."""
    with checking(_REQUEST):
        operation, arguments = expect(unpack(_REQUEST, data, most_tables=MAX_REQUEST_TABLES), list)
    return expect(operation, str), expect(arguments, dict)


def pack_result(result: object) -> bytes:
    return pack(_REPLY, [True, result])


@dataclass
class _Failure:
    kind: str
    code: str
    message: str
    problems: list[Problem]


def pack_error(error: RpkiError) -> bytes:
    kind = next(base.__name__ for base in type(error).__mro__ if _ERRORS.get(base.__name__) is base)
    problems = list(error.problems) if isinstance(error, ConfigurationError) else []
    return pack(_REPLY, [False, to_plain(_Failure(kind, error.code, str(error), problems))])


def unpack_reply(data: bytes) -> Any:
    """The result. An error is raised as the type that it had on the other side."""
    with checking(_REPLY):
        succeeded, body = expect(unpack(_REPLY, data), list)
    if succeeded:
        return body
    failure = from_plain(body, _Failure)
    error = _ERRORS.get(failure.kind, RpkiError)(failure.message)
    error.code = failure.code
    if isinstance(error, ConfigurationError):
        error.problems = tuple(failure.problems)
    raise error


def plain_setting(value: Any) -> Any:
    """A value of a patch as it travels. A secret is written out."""
    if isinstance(value, Mapping):
        return {name: plain_setting(item) for name, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain_setting(item) for item in (value if isinstance(value, list | tuple) else sorted(value))]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return revealed(value)


@dataclass
class _EventHead:
    reason: Reason
    time: float
    snapshot_id: SnapshotId
    previous_snapshot_id: SnapshotId
    active_group: str | None
    previous_group: str | None
    capabilities: frozenset[RecordClass]
    revalidate: frozenset[RecordClass]
    expires_at: float | None


def event_to_plain(event: SnapshotEvent) -> list[Any]:
    head = _EventHead(*(getattr(event, field.name) for field in fields(_EventHead)))
    return [to_plain(head), event.delta.to_plain()]


def event_from_plain(plain: object) -> SnapshotEvent:
    with checking("event"):
        head, delta = expect(plain, list)
    return SnapshotEvent(**vars(from_plain(head, _EventHead)), delta=Delta.from_plain(delta))
