"""Reading config files so that every change is noticed, and writing them so that a crash loses nothing.

Files are compared by their bytes, because an edit can keep a file's size and time. A file is written beside
its place and then renamed, so a reader sees either the whole old text or the whole new one. The one file
lock of the package is here too.
"""

import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.errors import ResourceLimitError

MAX_CONFIG_BYTES = 4 * 2**20
LOCK_TIMEOUT = 30.0


@dataclass(frozen=True)
class FileContent:
    """A file at one moment. Two are equal if their bytes are, whatever their times."""

    data: bytes = field(repr=False)
    error: str | None = None
    inode: int = field(default=0, compare=False)
    mode: int = field(default=0o600, compare=False)
    limit: int = field(default=MAX_CONFIG_BYTES, compare=False)

    @classmethod
    def of(cls, path: Path, limit: int = MAX_CONFIG_BYTES) -> "FileContent":
        """Read `path`. A failure is a state like any other, held in `error`."""
        try:
            with open(path, "rb", opener=_open_at_once if os.name == "posix" else None) as file:
                status = os.fstat(file.fileno())
                data = b"" if status.st_size > limit else file.read((status.st_size or limit) + 1)
        except (OSError, ValueError) as error:
            return cls(b"", getattr(error, "strerror", None) or "not a valid path", limit=limit)
        if max(status.st_size, len(data)) > limit:
            return cls(b"", f"larger than the limit of {limit // 2**20} MiB", limit=limit)
        return cls(data, None, status.st_ino, status.st_mode, limit)


def _open_at_once(name: str, flags: int) -> int:
    """Open without waiting. A pipe that nobody writes to reads as empty, instead of blocking for ever."""
    descriptor = os.open(name, flags | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor


class Files(dict[Path, FileContent]):
    """The files that one load has used, each as it was when first read."""

    def read(self, path: Path, limit: int = MAX_CONFIG_BYTES) -> FileContent:
        if path not in self:
            self[path] = FileContent.of(path, limit)
        return self[path]

    def again(self) -> "Files":
        """The same files as they are now."""
        return Files({path: FileContent.of(path, content.limit) for path, content in self.items()})


def is_open_for_writing(path: Path) -> bool:
    """Whether any process has it so. False where that cannot be known.

    Linux grants a read lease, to the file's owner or to root, only while there is no writer: see fcntl(2).
    """
    if sys.platform != "linux":
        return False
    import fcntl

    with suppress(OSError), ExitStack() as stack:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        stack.callback(os.close, descriptor)
        # A writer that comes during the lease is announced by a signal. The default one would end us.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return True
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def try_lock(descriptor: int) -> bool:
    """Take the exclusive lock on an open file, unless someone else holds it. Raises `OSError`."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock(descriptor: int) -> None:
    """Call this before closing. A child that was forked meanwhile would otherwise keep the lock held."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def locked(paths: Iterable[Path]) -> Iterator[None]:
    """Keep other editors of `paths` out, in any process. Raises `ResourceLimitError` or `OSError`.

    The lock is on the folder: a file is replaced by each save, and a lock file would be left lying about.
    """
    deadline = monotonic() + LOCK_TIMEOUT
    with ExitStack() as stack:
        for folder in sorted({path.resolve().parent for path in paths}):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            stack.callback(unlock, descriptor)
            while not try_lock(descriptor):
                if monotonic() > deadline:
                    raise ResourceLimitError(f"another edit has held {folder} for {LOCK_TIMEOUT:g} s")
                time.sleep(0.01)
        yield


def write_private(path: Path, data: bytes, *, owner_of: Path) -> None:
    """Replace `path` in one step by a file that only its owner can read. Call it under `locked`.

    It gets the owner of `owner_of` where that is allowed, so that root's edit does not lock the daemon out.
    """
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            with suppress(FileNotFoundError, PermissionError):
                status = owner_of.stat()
                os.fchown(file.fileno(), status.st_uid, status.st_gid)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
