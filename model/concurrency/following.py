"""The base classes through which a program reads events, from this process or from another.

Subscriptions and watches should all be read in the same way: with `get`, in a loop, or from asyncio. A
subclass only says how to fetch the next event. A wait that times out or is cancelled loses no event, and a
loop ends quietly only after an orderly close.
"""

from abc import abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, suppress
from typing import Any, Generic, Self, TypeVar, cast

from rpki_supervisor.model.concurrency.closing import Closing
from rpki_supervisor.model.concurrency.waiting import await_for, wait_for
from rpki_supervisor.model.errors import ClosedError

T = TypeVar("T")


def nothing_within(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"nothing happened within {timeout:g} s")


class Events(Closing, Generic[T]):
    """Works with `with` and `for`. It is for one reader at a time, and a loop ends when it is closed."""

    @abstractmethod
    def get(self, timeout: float | None = None) -> T: ...

    def _wait(self, timeout: float | None) -> T:
        """Block for the next event, also where a subclass has made `get` awaitable."""
        return self.get(timeout)

    def _raise_unless_orderly(self) -> None:
        """Called when a loop meets `ClosedError`. Raise here if the loop should fail and not just end."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return self._wait(None)
        except ClosedError:
            self._raise_unless_orderly()
            raise StopIteration from None


class QueuedEvents(Events[T]):
    """Events that another thread queues. These work with `async with` and `async for` too."""

    @abstractmethod
    def _poll(self) -> T | None: ...

    @abstractmethod
    def _listening(self, listener: Callable[[], None]) -> AbstractContextManager[None]: ...

    def get(self, timeout: float | None = None) -> T:
        """Block for the next event. Raises `TimeoutError`, `ResyncRequired` or `ClosedError`."""
        return self._wait(timeout)

    def _wait(self, timeout: float | None) -> T:
        found = wait_for(self._poll, self._listening, timeout)
        if found is None:
            raise nothing_within(timeout)
        return found

    async def aget(self, timeout: float | None = None) -> T:
        """As `get`, but awaited, so that it does not block the event loop. Cancelling it loses no event."""
        import asyncio

        try:
            async with asyncio.timeout(timeout):
                return await self._next()
        except TimeoutError:
            raise nothing_within(timeout) from None

    async def _next(self) -> T:
        found = await await_for(self._poll, self._listening, None)
        assert found is not None
        return found

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self._next()
        except ClosedError:
            self._raise_unless_orderly()
            raise StopAsyncIteration from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class AwaitedEvents(QueuedEvents[T]):
    """The events of a `Client`, whose users expect to await whatever waits."""

    def get(self, timeout: float | None = None) -> Coroutine[Any, Any, T]:  # type: ignore[override]
        """In a coroutine, write `await events.get()`. On a thread without an event loop, it blocks."""
        import asyncio

        with suppress(RuntimeError):
            asyncio.get_running_loop()
            return self.aget(timeout)
        return cast(Any, self._wait(timeout))  # type: ignore[no-any-return]
