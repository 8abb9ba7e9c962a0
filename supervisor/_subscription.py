"""The object from which a subscriber reads a supervisor's events.

The queue of events is opened before the first snapshot is taken, so no event falls between the two. A reader
that falls too far behind gets `ResyncRequired`, and never a stream with a gap.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from rpki_supervisor.actors.engine import Engine, QueuedEvent
from rpki_supervisor.model.concurrency.following import AwaitedEvents, QueuedEvents
from rpki_supervisor.model.errors import ClosedError
from rpki_supervisor.model.events import SnapshotEvent

T = TypeVar("T")


class Follower(QueuedEvents[T]):
    """Works with `with` and `for`, and with `async with` and `async for`. It is for one reader at a time.

    A loop ends when this object or its supervisor is closed. It raises `ResyncRequired` if the reader
    fell too far behind, and `ClosedError` if the supervisor died.
    """

    def __init__(self, engine: Engine, *, with_snapshots: bool) -> None:
        self._publisher = engine.publisher
        self._feed, self._first = engine.open_feed(with_snapshots=with_snapshots)

    def _listening(self, listener: Callable[[], None]) -> AbstractContextManager[None]:
        return self._feed.listening(listener)

    def _poll_step(self) -> QueuedEvent | None:
        if self._publisher.forked:
            self._publisher.read()
        return self._feed.poll()

    def close(self) -> None:
        """Drop what is queued, and wake the reader. Any thread may call it."""
        self._feed.end(ClosedError("the subscription is closed"))

    def _raise_unless_orderly(self) -> None:
        if self._publisher.cause is not None or self._publisher.forked:
            self._publisher.read()


class Subscription(Follower[SnapshotEvent]):
    """Gives you a `snapshot` to start from, and then every later event, in order and with no gap."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, with_snapshots=False)
        self.snapshot = self._first
        """The state that the first event follows. Without usable data it has no `capabilities`."""
        del self._first

    def _poll(self) -> SnapshotEvent | None:
        step = self._poll_step()
        return None if step is None else step.event


class AsyncSubscription(AwaitedEvents[SnapshotEvent], Subscription):
    """The `Subscription` of a `Client`. Its `get` is awaited."""
