"""The messages of the admin channel: plain values in msgpack. Nothing in them can name code to run.

A request is two frames: a number that the reply repeats, and `[operation, arguments]`. The reply's second
frame is `[true, result]` or `[false, error]`.
"""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from rpki_supervisor.config.files.plain_config import revealed
from rpki_supervisor.model.errors import ConfigurationError, ResourceLimitError, RpkiError
from rpki_supervisor.model.events import SnapshotEvent
from rpki_supervisor.model.packing import checking, expect, from_plain, pack, to_plain, unpack
from rpki_supervisor.model.tables.dataset import Delta
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.remote.error_codec import ALL_KINDS, error_from_dict, error_to_dict

MAX_REQUEST_BYTES = 8 * 2**20
MAX_REQUEST_TABLES = 250_000
"""Tables and lists in a request. An empty one is a byte on the wire, and some seventy in memory."""

_REQUEST, _REPLY = "admin request", "admin reply"


def pack_request(operation: str, arguments: Mapping[str, Any]) -> bytes:
    try:
        request = pack(_REQUEST, [operation, arguments])
    except (TypeError, ValueError, OverflowError):
        raise ConfigurationError("the request holds a value that no config file could hold") from None
    if len(request) > MAX_REQUEST_BYTES:
        raise ResourceLimitError(f"an admin request may be up to {MAX_REQUEST_BYTES >> 20} MiB")
    return request


def unpack_request(data: bytes) -> tuple[str, dict[str, Any]]:
    """The operation and arguments of a request. Raises `InvalidInputError` or `ResourceLimitError`."""
    with checking(_REQUEST):
        operation, arguments = expect(unpack(_REQUEST, data, most_tables=MAX_REQUEST_TABLES), list)
    return expect(operation, str), expect(arguments, dict)


def pack_result(result: object) -> bytes:
    return pack(_REPLY, [True, result])


def pack_error(error: RpkiError) -> bytes:
    return pack(_REPLY, [False, error_to_dict(error)])


def unpack_reply(data: bytes) -> Any:
    """The result. An error is raised as the type that it had on the other side."""
    with checking(_REPLY):
        succeeded, body = expect(unpack(_REPLY, data), list)
    if succeeded:
        return body
    raise error_from_dict(body, ALL_KINDS) or RpkiError(f"the request failed: {printable(repr(body), 2000)}")


def plain_setting(value: Any) -> Any:
    """A value of a patch as it travels. A secret is written out."""
    if isinstance(value, Mapping):
        return {name: plain_setting(item) for name, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain_setting(item) for item in (value if isinstance(value, list | tuple) else sorted(value))]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return revealed(value)


def event_to_plain(event: SnapshotEvent) -> list[Any]:
    head = {field.name: getattr(event, field.name) for field in fields(event)}
    delta = head.pop("delta")
    return [to_plain(head), delta.to_plain()]


def event_from_plain(plain: object) -> SnapshotEvent:
    with checking("event"):
        head, delta = expect(plain, list)
    return from_plain(expect(head, dict) | {"delta": Delta.from_plain(delta)}, SnapshotEvent)
