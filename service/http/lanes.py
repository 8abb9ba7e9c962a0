"""Keeping large requests off the event loop, and few at a time."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

from rpki_supervisor.model.errors import ResourceLimitError, RpkiError

T = TypeVar("T")


class Quota:
    """An amount that the requests on one loop share."""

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


class Lane:
    """Admits `width` requests at once, lets `queue` more wait their turn, and refuses the rest."""

    def __init__(self, what: str, width: int, queue: int) -> None:
        self._present, self._places = Quota(what, width + queue), asyncio.Semaphore(width)

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        with self._present.share():
            async with self._places:
                yield


class Threads:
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
            threading.Thread(target=_work, args=(work, outcome), name="rpki-http-work", daemon=True).start()
        except RuntimeError as error:
            outcome.set_exception(ResourceLimitError(str(error)))
        return await asyncio.shield(done)

    async def iterate(self, chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
        """Each chunk takes a turn of its own, so a slow reader holds no thread."""
        while (chunk := await self.run(lambda: next(chunks, None))) is not None:
            yield chunk


def without_frames(error: RpkiError) -> RpkiError:
    """Its frames hold the request's body and, through a future, the error: only a collection frees those."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def _work(work: Callable[[], T], outcome: Future[T]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(work())
        except RpkiError as error:
            outcome.set_exception(without_frames(error))
        except BaseException as error:
            outcome.set_exception(error)
