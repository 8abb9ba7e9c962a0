"""What the handlers of one application share: the supervisor, and the bounds on their work.

All requests run on one event loop, so an export or a large batch would delay every small request behind it.

- Large requests wait for one of a few places, and do their work on threads. Past the queue, they are refused.
- A large body is not read until its request has a place, which bounds the memory that bodies take.
- Short blocking work has threads of its own, so a scrape never waits behind an export.
- Sets of the past are rebuilt one at a time, and the last one is kept for the next question.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.registry import Collector
from starlette.requests import ClientDisconnect, Request

from rpki_supervisor._supervisor_base import SupervisorBase
from rpki_supervisor.actors.engine import Engine
from rpki_supervisor.model.concurrency.threads import start_thread
from rpki_supervisor.model.errors import (
    DataUnavailableError,
    InvalidInputError,
    PersistenceError,
    ResourceLimitError,
    RpkiError,
)
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.text.typed_times import parse_moment
from rpki_supervisor.remote.error_codec import BodyTooLarge
from rpki_supervisor.service.http.access import AccessPolicy

T = TypeVar("T")

SMALL_BODY_BYTES = 16 * 1024
"""A batch of this size takes about a millisecond, and is answered at once."""
UPLOAD_SECONDS = 120.0
LARGE_AT_ONCE, LARGE_WAITING = 8, 64
WATCHES, WATCHED_ROUTES = 32, 5_000_000


class Quota:
    """A limited amount, of which each request takes a share for as long as it runs."""

    def __init__(self, what: str, most: int) -> None:
        self._what, self._most, self._taken = what, most, 0

    @contextmanager
    def share(self, amount: int = 1) -> Iterator[None]:
        if self._taken + amount > self._most:
            raise ResourceLimitError(f"there would be over {self._most:,} {self._what} at once")
        self._taken += amount
        try:
            yield
        finally:
            self._taken -= amount


class RequestQueue:
    """Admits `width` requests at once, lets `queue` more wait their turn, and refuses the rest."""

    def __init__(self, what: str, width: int, queue: int) -> None:
        self._present, self._places = Quota(what, width + queue), asyncio.Semaphore(width)

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        with self._present.share():
            async with self._places:
                yield


class WorkerThreads:
    """Runs blocking work, `count` pieces at once. A thread lasts for one piece, so there is none to stop."""

    def __init__(self, count: int) -> None:
        self._turns = asyncio.Semaphore(count)

    async def run(self, work: Callable[[], T]) -> T:
        await self._turns.acquire()
        outcome: Future[T] = Future()
        done = asyncio.wrap_future(outcome)
        # The turn ends with the work, which cannot be interrupted, and not with a request that gave up.
        done.add_done_callback(lambda _: self._turns.release())
        try:
            start_thread("http-work", _work, work, outcome)
        except RuntimeError as error:
            outcome.set_exception(ResourceLimitError(str(error)))
        return await asyncio.shield(done)

    async def iterate(self, chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
        """Produce each chunk as a piece of work of its own, so that a slow reader holds no thread."""
        while (chunk := await self.run(lambda: next(chunks, None))) is not None:
            yield chunk


class ApiState:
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
        self.large = RequestQueue("large requests", LARGE_AT_ONCE, LARGE_WAITING)
        self.watches = Quota("route watches", WATCHES)
        self.watched_routes = Quota("watched routes", WATCHED_ROUTES)
        self.threads = WorkerThreads(2)
        self.quick_threads = WorkerThreads(2)
        """For short work that must not wait behind large requests, such as a scrape or a page."""
        self._past_queue = RequestQueue("questions about the past", 1, LARGE_WAITING)
        self._past_thread = WorkerThreads(1)
        self._past: tuple[tuple[str, float], Snapshot] | None = None

    @property
    def engine(self) -> Engine:
        return self.supervisor().engine

    async def look_at_files(self) -> None:
        """Have the status tell of an edit to the config files that nothing is watching."""
        if self.engine.files is not None:
            await self.quick_threads.run(self.engine.look_at_files)

    def moment(self, text: str) -> float:
        return parse_moment(text, self.engine.clock.wall())

    async def past(self, moment: float) -> Snapshot:
        """The set that was served at `moment`. It never expires, so its id must not become a token."""
        journal = self.engine.journal_reader()
        async with self._past_queue.place():
            if self._past is None or self._past[0] != (journal.path, moment):
                found = await self._past_thread.run(lambda: journal.snapshot(moment))
                self._past = (journal.path, moment), found
            return self._past[1]

    async def snapshot(
        self, token: str | None, source: str | None, *, retain: bool = False, as_of: str | None = None
    ) -> Snapshot:
        """The snapshot that a request asks for. Its id becomes a token; without `retain`, only briefly."""
        engine = self.engine
        if as_of is not None:
            if token is not None or source is not None:
                raise InvalidInputError("`as_of` does not go with `snapshot` or `source`")
            return await self.past(self.moment(as_of))
        if token is not None:
            return engine.snapshot_for_token(SnapshotId.parse(token))
        if source is None:
            snapshot = engine.current().snapshot
        else:
            snapshot = await self.quick_threads.run(lambda: self.supervisor().snapshot(source))
        engine.retain(snapshot, passing=not retain)
        return snapshot

    async def ask(
        self,
        token: str | None,
        source: str | None,
        query: Callable[[Snapshot], T],
        threads: WorkerThreads | None = None,
        *,
        retain: bool = False,
        as_of: str | None = None,
    ) -> T:
        """Run `query`, on `threads` if given. If the snapshot expires meanwhile, ask its successor."""
        if as_of is not None:
            threads = threads or self.threads  # a set that was just rebuilt has no index yet

        async def run(snapshot: Snapshot) -> T:
            return query(snapshot) if threads is None else await threads.run(lambda: query(snapshot))

        snapshot = await self.snapshot(token, source, retain=retain, as_of=as_of)
        try:
            return await run(snapshot)
        except DataUnavailableError:
            if token is not None or as_of is not None or not snapshot.expired:
                raise
        return await run(await self.snapshot(token, source, retain=retain))

    @asynccontextmanager
    async def body(
        self, request: Request, *, costly: bool = False
    ) -> AsyncIterator[tuple[bytes, WorkerThreads | None]]:
        """The body, and the threads to work on it. A large one is not read until it has a place."""
        declared = request.headers.get("content-length", "")
        size = int(declared) if declared.isdecimal() and len(declared) < 20 else None
        self._check_size(size or 0)
        if size is not None and size <= SMALL_BODY_BYTES:
            yield await self._read(request), self.quick_threads if costly else None
        else:
            async with self.large.place():
                yield await self._read(request), self.threads

    async def run_large(self, work: Callable[[], T]) -> T:
        """Run `work` on a thread, once the request has a place."""
        async with self.large.place():
            return await self.threads.run(work)

    async def stream(self, chunks: Iterator[bytes]) -> AsyncGenerator[bytes, None]:
        """Produce the chunks of a large reply on threads, once the request has a place."""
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


def api_state_of(request: Request) -> ApiState:
    api: ApiState = request.app.state.api
    return api


def without_frames(error: RpkiError) -> RpkiError:
    """Drop the traceback, whose frames would keep the request's body alive until a garbage collection."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def _work(work: Callable[[], T], outcome: Future[T]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(work())
        except PersistenceError as error:  # to a client, a journal that cannot be read is a lack of data
            outcome.set_exception(DataUnavailableError(str(error)))
        except RpkiError as error:
            outcome.set_exception(without_frames(error))
        except BaseException as error:
            outcome.set_exception(error)
