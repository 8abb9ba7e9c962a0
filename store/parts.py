"""Names and checks the parts of a store, which are its large values.

A part is named after its content, so it is written once and never changes. The name also holds a checksum and
the size, against which the part is checked each time that it is read.
"""

import hashlib
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

# Now, not on first use: a fork while an actor is importing it would leave the child waiting for ever.
import msgpack  # noqa: F401
from msgspec import MsgspecError

from rpki_supervisor.model.errors import ConfigurationError
from rpki_supervisor.store.backend import DamagedStoreError

Read = Callable[[Collection[str]], Mapping[str, bytes]]


def add_part(parts: dict[str, bytes], value: bytes) -> str:
    """Add `value` to `parts`, and return its name: a hash, and then a quicker check for each read."""
    name = f"{hashlib.sha256(value).hexdigest()[:32]}-{_check(value)}"
    parts[name] = value
    return name


def size_of(name: str) -> int:
    return int(name.rpartition("-")[2])


def read_part(read: Read, name: str) -> bytes:
    value = read([name]).get(name)
    if value is None or name.partition("-")[2] != _check(value):
        raise DamagedStoreError("a part of it is missing or fails its checksum")
    return value


@contextmanager
def decoding() -> Iterator[None]:
    """Report a value of the wrong shape as damage."""
    try:
        yield
    except (ValueError, TypeError, LookupError, zlib.error, MsgspecError, ConfigurationError) as error:
        raise DamagedStoreError(f"its content is malformed: {error}") from error


def _check(value: bytes) -> str:
    return f"{zlib.crc32(value):08x}-{len(value)}"
