"""One router's connection to the RTR listener, whether it is plain TCP, TLS or SSH.

Nothing here blocks. Queued output is a list of views into the bytes that all routers share, so a slow router
costs no memory of its own.
"""

import ipaddress
import selectors
import socket
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING

from rpki_supervisor.model.clock import Clock, monotonic
from rpki_supervisor.model.status import RouterInfo
from rpki_supervisor.rtr.router_session import Reply, RouterSession
from rpki_supervisor.rtr.serials import EncodedSerial

if TYPE_CHECKING:
    from ssl import SSLContext

    from rpki_supervisor.transports.ssh.ssh_server import Gateway, SshAccess

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

SSH_DESCRIPTORS = 3
"""An SSH connection takes a pair of local sockets beside its own."""
_TURN = 1 << 20
"""Bytes written to one router before the next gets its turn."""
_SMALL = 1 << 14


class RouterLink:
    """Queues views of shared buffers, never copies. Its I/O raises `OSError` when the connection is lost."""

    def __init__(
        self, sock: socket.socket, peer: IpAddress, port: int, session: RouterSession, clock: Clock
    ) -> None:
        self.sock = sock
        self.peer = peer
        self.port = port
        self.session = session
        self.progressed = self.reply_started = monotonic()
        self.closing: str | None = None
        """Why the connection ends once its output is written."""
        self.gateway: Gateway | None = None
        self.descriptors = 1
        self.loading: int | None = None
        """The serial whose encoding the queued output keeps alive."""
        self.awaited_version: int | None = None
        """The version for which all records must be encoded before its Reset Query can be answered."""
        self.events = selectors.EVENT_READ
        """What the selector waits for. With 0, the socket is not registered."""
        self.handshaking = False
        self._connected_at = clock.wall()
        self._delivered: int | None = None
        """The serial of the last response that was written whole."""
        self._behind_since: float | None = clock.now()
        self._output: deque[memoryview] = deque()
        self._bytes_sent = 0
        self._tls = False
        self._not_ready: tuple[type[OSError], ...] = (BlockingIOError,)

    def __str__(self) -> str:
        return f"{self.peer} port {self.port}"

    @property
    def sending(self) -> bool:
        return bool(self._output)

    @property
    def has_asked(self) -> bool:
        return self.session.version is not None or self.awaited_version is not None

    @property
    def idle(self) -> bool:
        """Whether a PDU may be queued now."""
        return not (self._output or self.closing or self.handshaking)

    def note_lag(self, current: EncodedSerial, now: float) -> None:
        """Call this after each write and each new serial, so that `info` knows since when it is behind."""
        if not self.sending and self._delivered != self.session.serial:
            self._delivered, self._behind_since = self.session.serial, None
        if self._delivered != current.serial and self._behind_since is None:
            self._behind_since = now

    def info(self, current: EncodedSerial, now: float) -> RouterInfo:
        session, held, since = self.session, self._delivered, self._behind_since
        step = None if held is None else current.steps.get(held)
        return RouterInfo(
            str(self.peer),
            self.port,
            self._tls,
            self._connected_at,
            session.version,
            session.serial,
            session.queries,
            self._bytes_sent,
            self.sending,
            ssh=self.gateway is not None,
            lag=0.0 if since is None else max(now - since, 0.0),
            changes_behind=0 if held == current.serial else step and step.delta.size,
        )

    def start_ssh(self, access: "SshAccess") -> None:
        from rpki_supervisor.transports.ssh.ssh_server import Gateway

        self.gateway, self.descriptors = Gateway(self.sock, access), SSH_DESCRIPTORS
        self.sock = self.gateway.socket
        self.sock.setblocking(False)

    def start_tls(self, context: "SSLContext") -> None:
        import ssl

        self.sock = context.wrap_socket(self.sock, server_side=True, do_handshake_on_connect=False)
        self._tls = self.handshaking = True
        self._not_ready = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

    def handshake(self) -> int:
        """Take TLS a step further. Returns the event to wait for."""
        import ssl

        assert isinstance(self.sock, ssl.SSLSocket)
        try:
            self.sock.do_handshake()
        except ssl.SSLWantReadError:
            return selectors.EVENT_READ
        except ssl.SSLWantWriteError:
            return selectors.EVENT_WRITE
        names = (self.sock.getpeercert() or {}).get("subjectAltName", ())
        addresses = [str(name[1]).strip() for name in names if name[0] == "IP Address"]
        if addresses and not any(_same_address(text, self.peer) for text in addresses):
            raise PermissionError("its certificate is for another IP address")
        self.handshaking = False
        return selectors.EVENT_READ

    def read(self) -> bool:
        """Pass what has arrived to the session. False at the end of the stream."""
        try:
            data = self.sock.recv(_SMALL)  # a whole TLS record, so that none of it hides from the selector
        except self._not_ready:
            return True
        if not self.session.expecting:
            self.progressed = monotonic()  # the rest of a PDU does not restart the wait for it
        self.session.feed(data)
        return bool(data)

    def queue(self, reply: Reply) -> None:
        parts = reply.parts
        if sum(map(len, parts)) <= _SMALL:
            parts = (b"".join(parts),)
        self._output.extend(memoryview(part) for part in parts if len(part))
        self.closing = reply.close
        self.progressed = self.reply_started = monotonic()

    def write(self) -> None:
        """Send one turn's worth of the output, or as much as the socket takes."""
        turn_ends = self._bytes_sent + _TURN
        with suppress(*self._not_ready):
            while self._output and self._bytes_sent < turn_ends:
                # TLS encrypts all that it is given before it returns, so it gets a record at a time.
                sent = self.sock.send(self._output[0][: _SMALL if self._tls else _TURN])
                self._bytes_sent += sent
                self.progressed = monotonic()
                if len(rest := self._output.popleft()[sent:]):
                    self._output.appendleft(rest)
        if not self._output:
            self.loading = None

    def close(self, last_words: bytes = b"") -> None:
        with suppress(OSError):
            if last_words and self.idle:
                self.sock.send(last_words)
            # Closing on unread input would reset the connection, and could cost the peer our last PDU.
            self.sock.recv(_TURN)
        self.sock.close()
        if self.gateway is not None:
            self.gateway.close(at_once=self.sending)
        self._output.clear()


def _same_address(text: str, address: IpAddress) -> bool:
    try:
        return ipaddress.ip_address(text).packed == address.packed
    except ValueError:
        return False
