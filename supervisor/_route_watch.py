"""Tells a program when the verdicts of the routes that it named have changed.

A watch is a subscription that checks its routes against each event. That work is done when the reader asks
for an event, and never on an actor's thread, so a large watch delays nobody else. The first event has every
verdict, and no later change is left out without an error.
"""

from typing import TYPE_CHECKING

from rpki_supervisor._subscription import Follower
from rpki_supervisor.actors.engine import Engine, QueuedEvent
from rpki_supervisor.model.concurrency.following import AwaitedEvents
from rpki_supervisor.model.concurrency.waiting import await_for
from rpki_supervisor.model.events import Reason
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.tables.dataset import Delta
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.model.validate.watch import Cause, RouteEvent, WatchedRoutes

if TYPE_CHECKING:
    import asyncio

_CAUSES: dict[Reason, Cause] = {
    Reason.DATA_CHANGED: "data",
    Reason.RENEWED: "data",
    Reason.HOLD_ENDED: "data",
    Reason.INCIDENT: "data",
    Reason.EXPIRED: "expiry",
    Reason.FAILOVER: "failover",
    Reason.CONFIGURATION_CHANGED: "config",
    Reason.PINNED: "pin",
    Reason.UNPINNED: "pin",
}


class RouteWatch(Follower[RouteEvent]):
    """First an `initial` event with every route's verdict, then one for each step that changes any.

    Routes are checked when an event is asked for, on the reader's thread, or for asyncio on another.
    """

    def __init__(self, engine: Engine, routes: Routes) -> None:
        self._watched = WatchedRoutes(routes)
        super().__init__(engine, with_snapshots=True)
        self._initial: Snapshot | None = self._first
        del self._first
        self._checking: asyncio.Future[RouteEvent | None] | None = None
        self.id = str(self._watched.serial)
        """The key under which a plan's `effect` lists this watch in `watches`."""
        self._open_watches = engine.route_watches
        self._open_watches[self.id] = self._watched

    def close(self) -> None:
        """Drop what is queued, and wake the reader. Any thread may call it."""
        self._open_watches.pop(self.id, None)
        super().close()

    def _poll(self) -> RouteEvent | None:
        if self._initial is not None:
            return self._begin()
        while (step := self._poll_step()) is not None:
            if (event := self._follow(step)) is not None:
                return event
        return None

    async def _next(self) -> RouteEvent:
        import asyncio

        loop = asyncio.get_running_loop()
        while True:
            # Kept across a cancellation, so that a timeout around this call loses no event.
            if self._checking is None and self._initial is not None:
                self._checking = loop.run_in_executor(None, self._begin)
            elif self._checking is None:
                step = await await_for(self._poll_step, self._listening, None)
                assert step is not None
                self._checking = loop.run_in_executor(None, self._follow, step)
            event, self._checking = await asyncio.shield(self._checking), None
            if event is not None:
                return event

    def _begin(self) -> RouteEvent:
        snapshot, self._initial = self._initial, None
        assert snapshot is not None
        return self._move_to(snapshot, None, "initial")

    def _follow(self, step: QueuedEvent) -> RouteEvent | None:
        assert step.snapshot is not None
        had_data = self._watched.has_data
        event = self._move_to(step.snapshot, step.event.delta, _CAUSES[step.event.reason])
        return event if len(event.changes) or event.has_data != had_data else None

    def _move_to(self, snapshot: Snapshot, delta: Delta | None, cause: Cause) -> RouteEvent:
        changes = self._watched.update(snapshot, delta)
        return RouteEvent(cause, snapshot.snapshot_id, self._watched.has_data, changes)


class AsyncRouteWatch(AwaitedEvents[RouteEvent], RouteWatch):
    """The `RouteWatch` of a `Client`. Its `get` is awaited."""
