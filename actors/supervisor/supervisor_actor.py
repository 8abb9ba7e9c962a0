"""The supervisor actor: the one place that decides, and the one that publishes.

It does no I/O, waits for nobody, runs no user code and does no work that grows with the tables.
News only changes its notes; `_reconcile` then publishes whatever can be published, and asks the
builder for the first thing that is missing.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from rpki_supervisor.actors.base import Actor
from rpki_supervisor.actors.context import Context
from rpki_supervisor.actors.messages import (
    Built,
    Commit,
    Pruned,
    PublishBarrier,
    Reconcile,
    RefreshSources,
    Relay,
    SourceCrashed,
    SourceReport,
    SupervisorMessage,
    Wake,
)
from rpki_supervisor.actors.outputs.announcer import Announce
from rpki_supervisor.actors.reconfigure.limits import check_limits
from rpki_supervisor.actors.reconfigure.preparation import check_revision
from rpki_supervisor.actors.sources.source_actor import Refresh
from rpki_supervisor.actors.supervisor.builder import Build, Job, Prune, TrimMemory
from rpki_supervisor.actors.supervisor.children import Children
from rpki_supervisor.actors.supervisor.pending_updates import PendingUpdates
from rpki_supervisor.actors.supervisor.publishing import publish
from rpki_supervisor.actors.supervisor.views import Views
from rpki_supervisor.actors.supervisor.world import SupervisorState, receipt_for, reconfigured
from rpki_supervisor.model.errors import RpkiError
from rpki_supervisor.model.selection import next_change
from rpki_supervisor.model.source_state import SourceState, with_failure
from rpki_supervisor.model.status import Notice

BUILD_AHEAD = 60.0
"""This long before data expires, the views without it are built, so that expiry is a pointer swap."""


class SupervisorActor(Actor[SupervisorMessage]):
    def __init__(
        self,
        context: Context,
        build: Callable[[Job], None],
        announce: Callable[[Announce | Notice], None],
    ) -> None:
        super().__init__()
        self._context, self._build, self._announce = context, build, announce
        self._world = context.publisher.last.world
        """As last published. The sources' states may have moved on, in `_intake`."""
        self._intake = PendingUpdates(dict(self._world.sources), context.sightings)
        self._views = Views()
        self._children = Children(context)
        self._last_incarnation = max(self._world.incarnations, default=0)
        self._commit: Commit | None = None
        self._settling: list[PublishBarrier] = []
        self._dropped = 0
        self._building = self._has_built = self._pruned_last = self._reconcile_queued = False

    def begin(self) -> None:
        for id in self._world.sources:
            self._children.start(self._world, id)
        self._reconcile()

    def finish(self) -> None:
        self._context.scheduler.cancel(self)
        self._children.stop_all()
        for settle in self._settling:
            settle.done.set()

    def handle(self, message: SupervisorMessage) -> None:
        if isinstance(message, Built | Pruned):
            self._building, self._has_built = False, True
        match message:
            case Reconcile():
                self._reconcile_queued = False
                self._reconcile()
                return
            case SourceReport() | Built() if not self._is_current(message):
                self._dropped += 1
            case Relay(source_id=id, order=order):
                self._children.order(id, order)
                return
            case SourceCrashed():
                self._restart(message)
            case SourceReport():
                self._intake.take(message, self._world.config, self._context.clock.now())
            case Built(views):
                for recipe, view in views:
                    self._views.add(recipe, view)
            case Commit():
                self._commit = message
            case RefreshSources(wanted):
                for id in self._world.sources.keys() & ({wanted} if wanted else self._world.sources):
                    self._children.order(id, Refresh())
            case PublishBarrier():
                self._settling.append(message)
        if not self._reconcile_queued:
            self._reconcile_queued = True
            self.send(Reconcile())

    def _is_current(self, message: SourceReport | Built) -> bool:
        """The gate. Nothing of a retired incarnation gets past it, even under an id that is in use again."""
        if isinstance(message, Built):
            # A candidate's handover has incarnations that are not current yet.
            current = {state.incarnation for state in self._intake.live.values()}
            used = {n for recipe, _ in message.views for n in recipe.incarnations}
            return all(n in current or n > self._last_incarnation for n in used)
        state = self._intake.live.get(message.source_id)
        return state is not None and state.incarnation == message.incarnation

    def _restart(self, crash: SourceCrashed) -> None:
        self._last_incarnation += 1
        now = self._context.clock.now()

        def reborn(state: SourceState) -> SourceState:
            data = state.data if state.data is None else replace(state.data, session=None)
            state = replace(state, incarnation=self._last_incarnation, data=data, activity="starting")
            return with_failure(state, crash.reason, now)

        self._intake.change(crash.source_id, reborn)
        self._children.restart(self._live(), crash.source_id)

    def _live(self) -> SupervisorState:
        return self._world.with_sources(self._intake.live)

    def _reconcile(self) -> None:
        now = self._context.clock.now()
        self._publish(self._live().at(now))
        while True:
            if self._commit is None:
                self._intake.stage()
            revision = self._world.revision
            waiting = [world for step in (self._apply_staged, self._apply_commit) if (world := step(now))]
            can_stage = self._commit is None and self._intake.held and not self._intake.staged
            if self._world.revision == revision and not can_stage:
                break

        live = self._live().at(now)
        changes_at = next_change(live.sources.values(), now)
        build_at = changes_at - BUILD_AHEAD
        ahead = [live.at(changes_at)] if build_at <= now else []
        prune_at = self._next_job([live, *waiting, *ahead], now)
        wake_at = min(
            changes_at, live.selection.failback_at, prune_at, build_at if build_at > now else math.inf
        )
        self._context.scheduler.set(self, wake_at, lambda: self.send(Wake()))

        if self._views.active(live) is not None:
            for settle in [s for s in self._settling if not (s.fully and self._building)]:
                self._settling.remove(settle)
                settle.done.set()

    def _apply_staged(self, now: float) -> SupervisorState | None:
        """Publish the staged data. If its views are not built yet, return the world that waits for them."""
        if not self._intake.staged:
            return None
        world = self._live().with_sources(self._intake.staged).at(now)
        if not self._views.complete(world):
            return world
        self._intake.promote()
        self._publish(world)
        return None

    def _apply_commit(self, now: float) -> SupervisorState | None:
        """Commit the candidate. If its views are not built yet, return the world that waits for them.

        That world is derived anew each time, so it takes in any failure or expiry since the last.
        """
        if self._commit is None or not self._commit.pending.open:
            self._commit = None
            return None
        pending, candidate, before = self._commit.pending, self._commit.candidate, self._live()
        after = reconfigured(before, candidate, self._last_incarnation + 1, now)
        if not self._views.complete(after):
            return after
        self._commit = None
        try:
            check_revision(candidate.base, before.revision)
            check_limits(candidate, before, self._intake.all_data(), self._context)
        except RpkiError as refusal:
            pending.decide(refusal)
            return None
        if pending.claim():
            self._last_incarnation += len(candidate.starting)
            self._dropped += self._intake.discard(candidate.removed + candidate.replaced)
            self._intake.live = dict(after.sources)
            self._context.subscribers.reshape(after.config.limits)
            self._context.retention.trim(after.config.limits)
            self._context.ledger.committed(candidate.changes, after.revision.revision, after.sources)
            self._publish(after)
            self._children.follow(before, after)
            pending.answer(receipt_for(candidate, after, self._context.publisher.last.snapshot.snapshot_id))
        return None

    def _publish(self, world: SupervisorState) -> None:
        """Publishes nothing if the view of the active group is not built."""
        view = self._views.active(world)
        if view is not None:
            self._world = world
            publish(world, view, self._views.of(world), self._dropped, self._context, self._announce)

    def _next_job(self, worlds: list[SupervisorState], now: float) -> float:
        """Give an idle builder its most urgent job. Returns when records next have to be pruned.

        The first of `worlds` is the live one.
        """
        recipes, prune, soonest = self._views.plan(worlds), None, math.inf
        for id, state in self._intake.live.items():
            if (data := self._intake.newest(id).usable_data(now)) is None:
                continue
            if data.prune_at > now:
                soonest = min(soonest, data.prune_at)
            elif prune is None or data.prune_at < prune.data.prune_at:
                prune = Prune(id, state.incarnation, data, now)
        if not self._building:
            # The two take turns, or a stream of updates would keep expired records in the view.
            builds_turn = self._pruned_last or self._views.active(worlds[0]) is None
            job = Build(recipes, self._views.known()) if recipes and (builds_turn or not prune) else prune
            if job is not None:
                self._building, self._pruned_last = True, job is prune
                self._build(job)
        if self._has_built and not self._building:
            self._has_built = False
            self._build(TrimMemory())
        return soonest
