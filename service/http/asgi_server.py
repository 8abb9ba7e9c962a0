"""Serving an ASGI application on listening sockets, as a guest in someone else's process.

uvicorn speaks the protocol, but its own server does not fit: it accepts connections without bound, cannot
change its certificate, waits for open requests when it stops, and installs signal handlers. So this module
accepts the connections and hands each to uvicorn's protocol class. That class is not a public interface,
which is why pyproject.toml caps uvicorn's version, and why no other module imports uvicorn.

- The number of connections is bounded, counting those that are still in their TLS handshake.
- Nothing here waits for one client, so a stalled client delays no other.
- A connection that has not sent a whole request head for `IDLE_SECONDS` is closed.
"""

import asyncio
import errno
import logging
import socket
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from email.utils import formatdate
from typing import TYPE_CHECKING

import h11
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.transports.descriptors import ConnectionTable, connection_limit
from rpki_supervisor.transports.failures import describe
from rpki_supervisor.transports.tcp import keep_alive, shut_down

if TYPE_CHECKING:
    from ssl import SSLContext

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1000
IDLE_SECONDS = 75
HANDSHAKE_SECONDS = 10
_ACCEPTS_PER_TURN = 4
"""An evicted connection is only closed some turns of the loop later, so few are accepted in each."""

Shortcut = Callable[[bytes, bytes], bytes | None]
"""Takes bytes that start a request, and the date. Returns the whole reply, or `None` to decline."""


class _ClientConnection(H11Protocol):
    """One client. It is parsed by h11, because httptools puts no bound on the size of a request's head."""

    def __init__(self, server: "AsgiServer", sock: socket.socket) -> None:
        super().__init__(server.config, server.state, {})
        self.access_log = False  # uvicorn's own switch would silence the access log of a host's uvicorn too
        self.idle_since: float | None = monotonic()
        self._server, self._sock = server, sock

    def data_received(self, data: bytes) -> None:
        shortcut = self._server.shortcut
        if shortcut and self._between_requests() and (reply := shortcut(data, self._server.date)):
            self.transport.write(reply)
            self._note(busy=False)
            return
        super().data_received(data)
        if self._answering():
            self._note(busy=True)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unset_keepalive_if_required()  # `AsgiServer` closes idle connections
        self._note(busy=self._answering())

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        super().connection_lost(exc)

    def close_if_idle(self, now: float) -> None:
        idle = self.idle_since is not None and now - self.idle_since > IDLE_SECONDS
        if idle and self.transport is not None and not self.transport.is_closing():
            self.transport.close()

    def drop(self) -> None:
        """End the connection at once, in any state. During the handshake it has no transport yet."""
        shut_down(self._sock)
        if self.transport is not None:
            self.transport.abort()

    def _between_requests(self) -> bool:
        """Whether all earlier input is answered, and the client is reading its replies."""
        return self.conn.their_state is h11.IDLE and not (
            self.conn.trailing_data[0] or self.flow.write_paused
        )

    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _note(self, *, busy: bool) -> None:
        self.idle_since = None if busy else monotonic()
        if self in self._server.connections:
            self._server.connections.note(self, busy=busy)


class AsgiServer:
    """`run` serves `app` on the listening `sockets` until another thread calls `stop`, and closes them."""

    def __init__(
        self,
        app: ASGIApp,
        sockets: list[socket.socket],
        *,
        tls: "SSLContext | None" = None,
        shortcut: Shortcut | None = None,
    ) -> None:
        self.tls = tls
        """Any thread may replace it. Later connections then use the new one."""
        self.shortcut, self.date = shortcut, b""
        self.connections = ConnectionTable[_ClientConnection](connection_limit("http", MAX_CONNECTIONS))
        self.state = ServerState()
        self.config = uvicorn.Config(
            self._handle,
            interface="asgi3",
            http=H11Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            proxy_headers=False,
            workers=1,
        )
        self._app, self._sockets = app, sockets
        self._opening: set[asyncio.Task[None]] = set()
        self._stopped: Future[None] = Future()

    def run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(self._serve())
        finally:
            for listener in self._sockets:
                listener.close()

    def stop(self) -> None:
        with suppress(InvalidStateError):
            self._stopped.set_result(None)

    async def _serve(self) -> None:
        loop, stopped = asyncio.get_running_loop(), asyncio.wrap_future(self._stopped)
        while not stopped.done():
            with suppress(MemoryError):  # which passes, as after a large update
                self.date = formatdate(usegmt=True).encode()
                self.state.default_headers = [(b"date", self.date)]
                for listener in self._sockets:  # each time, to resume one that `_accept` has paused
                    listener.setblocking(False)
                    loop.add_reader(listener, self._accept, listener)
                for connection in self.connections:
                    connection.close_if_idle(monotonic())
                await asyncio.wait([stopped], timeout=1)
        for listener in self._sockets:
            loop.remove_reader(listener)
        for connection in self.connections:
            connection.drop()
        while self._opening or self.state.connections:
            await asyncio.sleep(0)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                sock, _ = listener.accept()
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
                    # The connection stays queued, so going on would spin.
                    log.warning("cannot accept an HTTP client: %s", describe(error))
                    asyncio.get_running_loop().remove_reader(listener)
                return
            connection = _ClientConnection(self, sock)
            self.connections.note(connection, busy=False)
            for evicted in self.connections.evict():
                evicted.drop()
            task = asyncio.create_task(self._open(connection, sock))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, connection: _ClientConnection, sock: socket.socket) -> None:
        tls = self.tls
        try:
            keep_alive(sock)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection, sock, ssl=tls, ssl_handshake_timeout=HANDSHAKE_SECONDS if tls else None
            )
        except OSError as error:
            log.debug("an HTTP client did not complete its handshake: %s", describe(error))
            self.connections.discard(connection)
            sock.close()

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except asyncio.CancelledError:
            if not self._stopped.done():  # else uvicorn would log each open request as a crash
                raise
