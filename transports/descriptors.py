"""Sharing the process's file descriptors among the clients of its listeners.

Every connection takes a descriptor, and so does every source, file and database. If clients could take
them all, a port scanner or a leaking program would stop the data. Two rules prevent that:

- Each kind of client has a fixed share of the limit on open files. The shares add up to three quarters,
  and the last quarter is left for the sources, the store and the config files.
- A listener that is full drops an idle connection to admit a new one. Clients that only sit there can
  therefore never lock out a router, an operator or a health check.
"""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Generic, Literal, TypeVar

T = TypeVar("T", bound=Hashable)

_SHARES = {"rtr": 0.5, "http": 0.15, "admin": 0.1}
_WANTED_LIMIT = 65536


def connection_limit(kind: Literal["rtr", "http", "admin"], wanted: int) -> int:
    """How many connections of this kind may be open: `wanted`, or fewer if descriptors are scarce."""
    with suppress(ImportError):  # Windows has no such limit
        import resource

        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if limit != resource.RLIM_INFINITY:
            return max(1, min(wanted, int(limit * _SHARES[kind])))
    return wanted


def raise_open_file_limit() -> None:
    """Raise the soft limit towards the hard one. Only a program that owns its process should call this."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _WANTED_LIMIT if hard == resource.RLIM_INFINITY else min(hard, _WANTED_LIMIT)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class ConnectionTable(Generic[T]):
    """The open connections of one listener, in the order in which they make way. It is for one thread."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._idle: dict[T, None] = {}
        self._busy: dict[T, None] = {}

    def __iter__(self) -> Iterator[T]:
        return iter([*self._idle, *self._busy])

    def __contains__(self, connection: T) -> bool:
        return connection in self._idle or connection in self._busy

    def note(self, connection: T, *, busy: bool) -> None:
        """Add `connection`, or record that it has just been active."""
        self.discard(connection)
        (self._busy if busy else self._idle)[connection] = None

    def discard(self, connection: T) -> None:
        self._idle.pop(connection, None)
        self._busy.pop(connection, None)

    def evict(self) -> Iterator[T]:
        """Remove and yield the connections that are over the limit, for the caller to close.

        The oldest of the larger group goes first. If idle ones always went first, a flood of slow
        requests would push out each newcomer before it had sent its request.
        """
        while len(self._idle) + len(self._busy) > self.limit:
            oldest = next(iter(max(self._idle, self._busy, key=len)))
            self.discard(oldest)
            yield oldest
