"""What the handlers of one application share: the supervisor, and the bounds on large requests."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from typing import TypeVar

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.registry import Collector
from starlette.requests import ClientDisconnect, Request

from rpki_supervisor._supervisor_base import SupervisorBase
from rpki_supervisor.actors.engine import Engine
from rpki_supervisor.model.errors import DataUnavailableError, InvalidInputError
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.remote.error_codec import BodyTooLarge
from rpki_supervisor.service.http.access import AccessPolicy
from rpki_supervisor.service.http.lanes import Lane, Quota, Threads

T = TypeVar("T")

SMALL_BODY_BYTES = 16 * 1024
"""A batch of this size takes about a millisecond, and is answered at once."""
UPLOAD_SECONDS = 120.0
LARGE_AT_ONCE, LARGE_WAITING = 8, 64
WATCHES, WATCHED_ROUTES = 32, 5_000_000


class Backend:
    def __init__(
        self,
        supervisor: Callable[[], SupervisorBase],
        max_body_bytes: int,
        metrics: Collector,
        access: AccessPolicy,
    ) -> None:
        self.access = access
        self.supervisor = supervisor
        self.registry = CollectorRegistry()
        self.registry.register(metrics)
        self.registry.register(ProcessCollector(registry=None))
        self.max_body_bytes = max_body_bytes
        self.large = Lane("large requests", LARGE_AT_ONCE, LARGE_WAITING)
        self.watches = Quota("route watches", WATCHES)
        self.watched_routes = Quota("watched routes", WATCHED_ROUTES)
        self.threads = Threads(2)
        self.side_threads = Threads(2)
        """For short work that must not wait behind large requests, such as a scrape or a page."""

    @property
    def engine(self) -> Engine:
        return self.supervisor().engine

    async def look_at_files(self) -> None:
        """Have the status tell of an edit to the config files that nothing is watching."""
        if self.engine.files is not None:
            await self.side_threads.run(self.engine.look_at_files)

    async def snapshot(self, token: str | None, source: str | None, *, retain: bool = False) -> Snapshot:
        """The snapshot that a request asks for. Its id becomes a token; without `retain`, only briefly."""
        engine = self.engine
        if token is not None:
            return engine.snapshot_for_token(SnapshotId.parse(token))
        if source is None:
            snapshot = engine.current().snapshot
        else:
            snapshot = await self.side_threads.run(lambda: self.supervisor().snapshot(source))
        engine.context.retention.keep(snapshot, engine.publisher.last.world.config.limits, passing=not retain)
        return snapshot

    async def ask(
        self,
        token: str | None,
        source: str | None,
        query: Callable[[Snapshot], T],
        threads: Threads | None = None,
        *,
        retain: bool = False,
    ) -> T:
        """Run `query`, on `threads` if given. If the snapshot expires meanwhile, ask its successor."""

        async def run(snapshot: Snapshot) -> T:
            return query(snapshot) if threads is None else await threads.run(lambda: query(snapshot))

        snapshot = await self.snapshot(token, source, retain=retain)
        try:
            return await run(snapshot)
        except DataUnavailableError:
            if token is not None or not snapshot.expired:
                raise
        return await run(await self.snapshot(token, source, retain=retain))

    @asynccontextmanager
    async def body(
        self, request: Request, *, costly: bool = False
    ) -> AsyncIterator[tuple[bytes, Threads | None]]:
        """The body, and the threads to work on it. A large one is not read until it has a place."""
        declared = request.headers.get("content-length", "")
        size = int(declared) if declared.isdecimal() and len(declared) < 20 else None
        self._check_size(size or 0)
        if size is not None and size <= SMALL_BODY_BYTES:
            yield await self._read(request), self.side_threads if costly else None
        else:
            async with self.large.place():
                yield await self._read(request), self.threads

    async def stream(self, chunks: Iterator[bytes]) -> AsyncGenerator[bytes, None]:
        """A large reply, made off the loop."""
        async with self.large.place():
            async for chunk in self.threads.iterate(chunks):
                yield chunk

    async def _read(self, request: Request) -> bytes:
        parts, size = [], 0
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for part in request.stream():
                    self._check_size(size := size + len(part))
                    parts.append(part)
        except (TimeoutError, ClientDisconnect):
            raise InvalidInputError(f"the body did not arrive whole within {UPLOAD_SECONDS:g} s") from None
        return b"".join(parts)

    def _check_size(self, size: int) -> None:
        if size > self.max_body_bytes:
            raise BodyTooLarge(f"the body is over max_body_bytes ({self.max_body_bytes}); send it in parts")


def backend_of(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend
