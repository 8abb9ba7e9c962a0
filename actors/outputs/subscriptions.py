"""A bounded queue of events for each subscriber.

A slow subscriber must hold up nobody, and must never miss an event unawares. So putting an event never
waits, and a queue that is full ends with `ResyncRequired`.
"""

import threading
from collections import deque
from typing import NamedTuple
from weakref import WeakSet

from rpki_supervisor.config.schema.client import Limits
from rpki_supervisor.model.concurrency.waiting import Listeners
from rpki_supervisor.model.errors import ClosedError, ResourceLimitError, ResyncRequired, RpkiError
from rpki_supervisor.model.events import SnapshotEvent
from rpki_supervisor.model.snapshot import Snapshot


class QueuedEvent(NamedTuple):
    event: SnapshotEvent
    snapshot: Snapshot | None
    """The snapshot after the event, if the feed asked for snapshots."""
    nbytes: int


class Feed(Listeners):
    """One subscriber's queue. The announcer puts and never waits; the subscriber polls when woken."""

    def __init__(self, limits: Limits, *, with_snapshots: bool) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._limits, self._with_snapshots = limits, with_snapshots
        self._steps: deque[QueuedEvent] = deque()
        self._end: RpkiError | None = None
        self.queued_bytes = 0
        self.after = -1
        """Steps up to this sequence number are already in the subscriber's first snapshot."""

    @property
    def queued(self) -> int:
        return len(self._steps)

    @property
    def ended(self) -> bool:
        return self._end is not None

    def put(self, event: SnapshotEvent, before: Snapshot, after: Snapshot) -> None:
        pinned = after.view.nbytes if self._with_snapshots and after.view is not before.view else 0
        step = QueuedEvent(event, after if self._with_snapshots else None, event.delta.nbytes + pinned)
        with self._lock:
            if self._end is not None or event.snapshot_id.sequence <= self.after:
                return
            full = "max_queued_events" if len(self._steps) >= self._limits.max_queued_events else None
            if self.queued_bytes + step.nbytes > self._limits.max_queued_bytes:
                full = "max_queued_bytes"
            if full is None:
                self._steps.append(step)
                self.queued_bytes += step.nbytes
        if full is not None:
            self.end(ResyncRequired(f"the subscriber fell behind by more than limits.{full}"))
        self.notify()

    def poll(self) -> QueuedEvent | None:
        """The next step, if one is there. Raises what the feed ended with."""
        with self._lock:
            while self._steps:
                step = self._steps.popleft()
                self.queued_bytes -= step.nbytes
                if step.event.snapshot_id.sequence > self.after:
                    return step
            if self._end is not None:
                # A new one: a traceback that we kept would hold the subscription and its first snapshot.
                raise type(self._end)(*self._end.args)
            return None

    def end(self, error: RpkiError, *, drain: bool = False) -> None:
        """Nothing more is queued. Unless `drain`, what is queued is dropped."""
        with self._lock:
            if self._end is None:
                self._end = error
            if not drain:
                self._steps.clear()
                self.queued_bytes = 0
        self.notify()


class Subscribers:
    """The open feeds. One that its subscriber has let go of closes by itself."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._feeds: WeakSet[Feed] = WeakSet()
        self._limits = Limits()
        """A copy, because a subscriber that is told to resync can be back before the next publication."""

    def feeds(self) -> list[Feed]:
        with self._lock:
            return [feed for feed in self._feeds if not feed.ended]

    def open(self, *, with_snapshots: bool) -> Feed:
        with self._lock:
            limits = self._limits
            if sum(not feed.ended for feed in self._feeds) >= limits.max_subscriptions:
                raise ResourceLimitError(f"limits.max_subscriptions ({limits.max_subscriptions}) is reached")
            feed = Feed(limits, with_snapshots=with_snapshots)
            self._feeds.add(feed)
            return feed

    def reshape(self, new: Limits) -> None:
        with self._lock:
            old, self._limits, feeds = self._limits, new, [feed for feed in self._feeds if not feed.ended]
        if (old.max_queued_events, old.max_queued_bytes) != (new.max_queued_events, new.max_queued_bytes):
            for feed in feeds:
                feed.end(ResyncRequired("the limits of the event queues have changed"))

    def close(self, why: str) -> None:
        for feed in self.feeds():
            feed.end(ClosedError(why), drain=True)
