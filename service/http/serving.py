"""uvicorn as a guest in someone else's process: it leaves logging and signals alone, and stops at once."""

import asyncio
import socket
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from rpki_supervisor.transports.tcp import keep_alive

MAX_CONNECTIONS = 1000
IDLE_SECONDS = 75


class _Connection(H11Protocol):
    """httptools would be faster, but puts no bound on the size of a request's head."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # uvicorn's own switch would silence the access log of a host's uvicorn too.
        self.access_log = False
        with suppress(OSError):
            peer = transport.get_extra_info("socket")
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            keep_alive(peer)
        self._end_if_idle()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._end_if_idle()

    def _end_if_idle(self) -> None:
        """uvicorn only starts this timer after a reply, so a request that never comes would be awaited."""
        if self.timeout_keep_alive_task is None and (self.cycle is None or self.cycle.response_complete):
            self.timeout_keep_alive_task = self.loop.call_later(IDLE_SECONDS, self.timeout_keep_alive_handler)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stopped: Future[None]) -> None:
        super().__init__(config)
        self._stopped = stopped

    async def main_loop(self) -> None:
        ticking = asyncio.create_task(super().main_loop())
        await asyncio.wrap_future(self._stopped)
        ticking.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in self.servers:
            listener.close()
        for _ in range(3):  # the turns of the loop that a connection takes from being accepted to being known
            await asyncio.sleep(0)
        while self.server_state.connections:
            for connection in list(self.server_state.connections):
                connection.transport.abort()
            await asyncio.sleep(0)


class Serving:
    """`run` serves `app` on the listening `sockets` until another thread calls `stop`, and closes them."""

    def __init__(self, app: ASGIApp, sockets: list[socket.socket]) -> None:
        self._app, self._sockets = app, sockets
        self._stopped: Future[None] = Future()

    def run(self) -> None:
        config = uvicorn.Config(
            self._handle,
            interface="asgi3",
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            proxy_headers=False,
            server_header=False,
            workers=1,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_keep_alive=IDLE_SECONDS,
        )
        try:
            asyncio.run(_Server(config, self._stopped).serve(self._sockets))
        finally:
            for listener in self._sockets:
                listener.close()

    def stop(self) -> None:
        with suppress(InvalidStateError):
            self._stopped.set_result(None)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except asyncio.CancelledError:
            if not self._stopped.done():  # else uvicorn would log each open request as a crash
                raise
