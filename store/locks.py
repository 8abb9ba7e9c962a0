"""Lets only one supervisor write a store, and keeps its lock and its connections out of forked children.

The writer holds a lock on a file beside the store, which the system releases however the process ends. A
forked child closes its copy of that file, or it would keep the next writer out. SQLite connections must not
be open during a fork, so a fork waits up to ten seconds for the store to be closed.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from weakref import WeakSet

from rpki_supervisor.config.files.disk import try_lock, unlock
from rpki_supervisor.model.errors import PersistenceError

_FORK_PATIENCE = 10.0
_access = threading.Lock()
_forker: int | None = None
_claims: WeakSet[FileIO] = WeakSet()


@contextmanager
def alone_in_process() -> Iterator[None]:
    """Hold this while a store's file is open.

    Closing any descriptor of a file drops all of the process's POSIX locks on it, SQLite's too, and an
    SQLite connection that is open during a fork misleads every later one in the child.
    """
    with _access:
        yield


def claim(path: str) -> FileIO:
    """Lock the file at `path` until the result is closed or the process ends, however it ends."""
    with alone_in_process():
        file = FileIO(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600))
        try:
            if not try_lock(file.fileno()):
                raise PersistenceError(
                    "another supervisor is writing to it; to share its data, use SharedSnapshotClient"
                )
        except BaseException:
            file.close()
            raise
        _claims.add(file)
    return file


def release(file: FileIO) -> None:
    if not file.closed:
        unlock(file.fileno())
    file.close()


def _before_fork() -> None:
    global _forker
    if _access.acquire(timeout=_FORK_PATIENCE):
        _forker = threading.get_ident()


def _in_parent() -> None:
    global _forker
    if _forker == threading.get_ident():
        _forker = None
        _access.release()


def _in_child() -> None:
    global _access, _forker
    _access, _forker = threading.Lock(), None
    # A worker that outlives its parent must not keep the parent's successor out.
    for file in _claims:
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
