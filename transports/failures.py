"""Saying why a connection failed, in words that are safe to show.

The text of a library's exception may hold a password or a URL with a token, and ours reach the log and the
status. So a cause is described by its type and its error number, and the original is never chained.
"""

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

_UNTRUSTED = "the server's certificate is not signed by a trusted CA (check tls.ca_file)"
_WRONG_NAME = "the server's certificate is for another name (check the host, or set tls.server_name)"
# By OpenSSL's X509_V_ERR_* number.
_CERTIFICATE_FAULTS = {
    **dict.fromkeys((2, 7, 18, 19, 20, 21), _UNTRUSTED),
    **dict.fromkeys((62, 64), _WRONG_NAME),
    9: "the server's certificate is not valid yet",
    10: "the server's certificate has expired",
}
# By the end of OpenSSL's name for the reason; its beginning differs between releases.
_REASONS = {
    "ALERT_CERTIFICATE_REQUIRED": "the server requires a client certificate (set tls.cert_file)",
    "ALERT_BAD_CERTIFICATE": "the server refused our client certificate, or wants one (check tls.cert_file)",
    "ALERT_UNKNOWN_CA": "the server does not trust the CA of our client certificate",
    "ALERT_CERTIFICATE_EXPIRED": "the server says that our client certificate has expired",
    "ALERT_HANDSHAKE_FAILURE": "the server wants a client certificate, or shares no cipher with us",
    "ALERT_PROTOCOL_VERSION": "the server shares no TLS version with us (1.2 or later is needed)",
    "UNSUPPORTED_PROTOCOL": "the server shares no TLS version with us (1.2 or later is needed)",
    "WRONG_VERSION_NUMBER": "the server does not speak TLS on this port",
    "RECORD_LAYER_FAILURE": "the server does not speak TLS on this port, or the stream is damaged",
}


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
        return _describe_tls(error)
    if isinstance(error, socket.gaierror):
        return "the name could not be resolved"
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno > 0:
        return os.strerror(error.errno).lower()
    if isinstance(error, TimeoutError):
        return "timed out"
    return type(error).__name__


def _describe_tls(error: BaseException) -> str:
    """The cause of a failed handshake or read, and the setting to look at. Holds no secret."""
    import ssl

    if isinstance(error, ssl.SSLCertVerificationError) and hasattr(error, "verify_code"):
        fault = _CERTIFICATE_FAULTS.get(error.verify_code, "the server's certificate was refused")
        return f"{fault}: {printable(error.verify_message)}"
    if isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError):
        return "the peer closed the connection"
    reason = getattr(error, "reason", None) or "TLS_ERROR"
    known = (text for name, text in _REASONS.items() if reason.endswith(name))
    return next(known, reason.lower().replace("_", " "))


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
