"""Why a connection failed, in words that are safe to show."""

import logging
import os
import socket
import stat
import sys
from collections.abc import Callable
from typing import TypeVar

from rpki_supervisor.model.errors import TransportError, log_traceback
from rpki_supervisor.model.text.printable import printable

T = TypeVar("T")

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 16 << 20


class BadSetting(TransportError):
    """A TLS or SSH setting cannot be used. `path` is its place in the source."""

    def __init__(self, path: tuple[str, ...], reason: str) -> None:
        super().__init__(f"{'.'.join(path)}: {reason}")
        self.path = path
        self.reason = reason


def read_setting(path: tuple[str, ...], file: str | os.PathLike[str]) -> str:
    """The text of a key, certificate or known_hosts file. Raises `BadSetting`."""
    try:
        info = os.stat(file)
        # Opening a pipe would block with no way to cancel.
        if not stat.S_ISREG(info.st_mode):
            raise bad_file(path, file, "is not a regular file")
        if info.st_size > MAX_FILE_BYTES:
            raise bad_file(path, file, f"is larger than {MAX_FILE_BYTES >> 20} MiB")
        with open(file, encoding="utf-8-sig", errors="replace") as stream:
            return stream.read()
    except (OSError, ValueError) as error:
        raise bad_file(path, file, f"cannot be read: {describe(error)}") from None


def bad_file(path: tuple[str, ...], file: str | os.PathLike[str], reason: str) -> BadSetting:
    """The error for the file that a setting names."""
    name = os.fspath(file)
    if "PRIVATE KEY" in name:
        return BadSetting(path, "must be the path of a file, not the key itself")
    return BadSetting(path, f"{printable(name)} {reason}")


def describe(error: BaseException) -> str:
    """The cause of `error`. Never its own text, which code that is not ours may have put a secret in."""
    if isinstance(error, getattr(sys.modules.get("ssl"), "SSLError", ())):
        from rpki_supervisor.transports.tls import describe_tls_error

        return describe_tls_error(error)
    if isinstance(error, socket.gaierror):
        return "the name could not be resolved"
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno > 0:
        return os.strerror(error.errno).lower()
    if isinstance(error, TimeoutError):
        return "timed out"
    return type(error).__name__


def call_user(what: str, call: Callable[[], T], *, quote: bool = False) -> T:
    """Run a user's code, and turn whatever it raises into a `TransportError` that is not chained to it.

    With `quote`, a `TransportError` keeps its text: raising one is how that code says why it failed.
    """
    try:
        return call()
    except BaseException as error:
        log_traceback(log, what, error)
        cause = printable(str(error)) if quote and isinstance(error, TransportError) else describe(error)
    raise TransportError(f"{what} failed: {cause}")
