"""A subscriber's end of the events."""

from abc import ABC, abstractmethod
from typing import Generic, Self, TypeVar

from rpki_supervisor.actors.runtime import Runtime
from rpki_supervisor.actors.subscriptions import Step
from rpki_supervisor.actors.waiting import await_for, wait_for
from rpki_supervisor.model.errors import ClosedError
from rpki_supervisor.model.events import SnapshotEvent

T = TypeVar("T")


class Follower(ABC, Generic[T]):
    """Works with `with` and `for`, and with `async with` and `async for`. It is for one reader at a time.

    A loop ends when this object or its supervisor is closed. It raises `ResyncRequired` if the reader
    fell too far behind, and `ClosedError` if the supervisor died.
    """

    def __init__(self, runtime: Runtime, *, with_snapshots: bool) -> None:
        self._board = runtime.board
        self._feed, self._first = runtime.open_feed(with_snapshots=with_snapshots)

    @abstractmethod
    def _poll(self) -> T | None: ...

    @abstractmethod
    async def _next(self) -> T: ...

    def _poll_step(self) -> Step | None:
        if self._board.forked:
            self._board.read()
        return self._feed.poll()

    def get(self, timeout: float | None = None) -> T:
        """Block for the next one. Raises `TimeoutError`, `ResyncRequired` or `ClosedError`."""
        found = wait_for(self._poll, self._feed.listening, timeout)
        if found is None:
            raise TimeoutError(f"nothing happened within {timeout:g} s")
        return found

    def close(self) -> None:
        """Drop what is queued, and wake the reader. Any thread may call it."""
        self._feed.end(ClosedError("the subscription is closed"))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return self.get()
        except ClosedError:
            self._raise_unless_orderly()
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self._next()
        except ClosedError:
            self._raise_unless_orderly()
            raise StopAsyncIteration from None

    def _raise_unless_orderly(self) -> None:
        if self._board.cause is not None or self._board.forked:
            self._board.read()

    async def _next_step(self) -> Step:
        step = await await_for(self._poll_step, self._feed.listening, None)
        assert step is not None
        return step

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class Subscription(Follower[SnapshotEvent]):
    """`snapshot`, then every later event in order, with no gap between."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime, with_snapshots=False)
        self.snapshot = self._first
        """The state that the first event follows. Without usable data it has no `capabilities`."""
        del self._first

    def _poll(self) -> SnapshotEvent | None:
        step = self._poll_step()
        return None if step is None else step.event

    async def _next(self) -> SnapshotEvent:
        return (await self._next_step()).event
