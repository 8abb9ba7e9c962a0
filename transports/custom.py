"""Connections that the user's own code makes.

That code can raise anything, block for ever or return the wrong thing, and its error texts may hold secrets.
Whatever it returns is wrapped in a `Stream` that we own and can abort. Sockets, TLS sockets and paramiko
channels get the same streams as our own connections.
"""

import socket
import sys
import threading
from contextlib import suppress
from typing import Protocol, runtime_checkable

from rpki_supervisor.config.schema.client import RtrSource
from rpki_supervisor.model.errors import TransportError
from rpki_supervisor.transports.cancel import Cancelled
from rpki_supervisor.transports.failures import call_user
from rpki_supervisor.transports.stream import (
    READ_SIZE,
    WRITE_TIMEOUT,
    SocketStream,
    Stream,
    watchdog,
    write_timed_out,
)
from rpki_supervisor.transports.tcp import keep_alive


@runtime_checkable
class ByteStream(Protocol):
    """What a factory returns: a `socket`, an `SSLSocket`, a paramiko `Channel`, or anything like them."""

    def recv(self, size: int, /) -> bytes:
        """Block until there are bytes, and return at most `size`. No bytes mean the end."""

    def sendall(self, data: bytes, /) -> object:
        """Send all of `data`. Called while another thread is in `recv`."""

    def close(self) -> object:
        """Free everything, and wake `recv` and `sendall`. Called once, from any thread."""


@runtime_checkable
class TransportFactory(Protocol):
    """Makes the connections of an RTR source, in place of the built-in TCP, TLS and SSH."""

    def connect(self, source: RtrSource, timeout: float, /) -> ByteStream:
        """Open a connection within `timeout` seconds. Runs on a worker thread, one call at a time.

        The supervisor owns the result and closes it; with a paramiko `Channel`, also the SSH connections
        that carry it. A call that raises must close what it has opened. The text of a `TransportError`
        appears in the source's status; that of other exceptions does not, since it may hold a secret.
        """


class ConnectedTransport:
    """A factory that hands over one open stream, once. When that ends, the source stays failed.

    Until the hand-over the stream is the caller's to close: a refused config leaves it open.
    """

    def __init__(self, stream: ByteStream) -> None:
        if not isinstance(stream, ByteStream):
            raise TypeError(f"a stream needs recv, sendall and close; {type(stream).__name__} lacks them")
        self._stream: ByteStream | None = stream
        self._lock = threading.Lock()

    @property
    def usable(self) -> bool:
        """Whether the stream is neither handed over nor, as far as it tells, closed."""
        stream = self._stream
        if isinstance(stream, socket.socket):
            return stream.fileno() != -1
        return stream is not None and getattr(stream, "closed", False) is not True

    def connect(self, source: RtrSource, timeout: float) -> ByteStream:
        """Hand the stream over. Raises `TransportError` unless it is `usable`."""
        with self._lock:
            if self._stream is None or not self.usable:
                raise TransportError(
                    "the stream of this ConnectedTransport is used or closed: bind a new one"
                )
            stream, self._stream = self._stream, None
        return stream


def adopt(opened: object, write_timeout: float = WRITE_TIMEOUT) -> Stream:
    """Take over what a factory returned. Raises `TransportError` if that is no open stream."""
    # An object of a library's class means that the library is imported already.
    if isinstance(opened, socket.socket):
        if opened.fileno() == -1:
            raise TransportError("the transport factory returned a closed socket")
        keep_alive(opened)
        if "ssl" in sys.modules:
            from ssl import SSLSocket

            from rpki_supervisor.transports.tls import TlsStream

            if isinstance(opened, SSLSocket):
                return TlsStream(opened, write_timeout)
        return SocketStream(opened, write_timeout)
    if "paramiko" in sys.modules:
        from paramiko import Channel

        from rpki_supervisor.transports.ssh.channel_stream import ChannelStream

        if isinstance(opened, Channel):
            return ChannelStream(opened, write_timeout)
    if isinstance(opened, ByteStream):
        return ForeignStream(opened, write_timeout)
    kind = type(opened).__name__
    raise TransportError(f"the transport factory returned {kind}, not a stream with recv, sendall and close")


class ForeignStream:
    """A stream over an object of the user's. Its `close` is the only way to wake it."""

    def __init__(self, inner: ByteStream, write_timeout: float) -> None:
        self._inner = inner
        self._write_timeout = write_timeout
        self._aborted = threading.Lock()

    def read(self) -> bytes:
        try:
            return (
                b"" if self._aborted.locked() else call_user("the stream's recv", self._receive, quote=True)
            )
        except TransportError:
            if self._aborted.locked():
                return b""
            raise

    def _receive(self) -> bytes:
        data: object = self._inner.recv(READ_SIZE)
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TransportError(f"it returned {type(data).__name__}, not bytes")
        return bytes(data)

    def write(self, data: bytes) -> None:
        if self._aborted.locked():
            raise Cancelled("cancelled")
        with watchdog(self._write_timeout, self.abort) as expired:
            try:
                call_user("the stream's sendall", lambda: self._inner.sendall(data), quote=True)
            except TransportError:
                if not expired.is_set():
                    raise
        if expired.is_set():
            raise write_timed_out(self._write_timeout)

    def abort(self) -> None:
        if self._aborted.acquire(blocking=False):
            with suppress(TransportError):
                call_user("the stream's close", self._inner.close)

    def close(self) -> None:
        self.abort()
