"""From a world whose view is built to the published state, with its snapshot and its announcements."""

import math
from collections.abc import Callable

from rpki_supervisor.actors.context import Context
from rpki_supervisor.actors.outputs.announcer import Announce
from rpki_supervisor.actors.state_publisher import Published
from rpki_supervisor.actors.supervisor.notices import notices_between
from rpki_supervisor.actors.supervisor.world import SupervisorState, reason_between
from rpki_supervisor.model.clock import Clock
from rpki_supervisor.model.events import Reason
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.source_state import date_of
from rpki_supervisor.model.status import Notice
from rpki_supervisor.model.view import View

_NOTICES_KEPT = 50


def snapshot_of(world: SupervisorState, view: View, sequence: int, clock: Clock) -> Snapshot:
    active = world.active
    why_empty = ""
    if active is None:
        required = " and ".join(sorted(world.config.required))
        why_empty = (
            f"no group has unexpired {required}; the status says what each source is doing"
            if world.sources
            else "no source is configured"
        )
    return Snapshot(
        view,
        SnapshotId.of(world.revision, sequence),
        deadline=math.inf if active is None else active.deadline,
        clock=clock,
        source_ids=() if active is None else tuple(member.source_id for member in active.members),
        group=world.selection.active,
        why_empty=why_empty,
        generated_at=None if active is None else date_of([member.data for member in active.members], clock),
    )


def publish(
    world: SupervisorState,
    view: View,
    views: tuple[View, ...],
    dropped: int,
    context: Context,
    announce: Callable[[Announce | Notice], None],
) -> Published:
    """Post `world`. It gets a new snapshot only if the last one no longer describes it."""
    before, utc = context.publisher.last, context.clock.wall()
    old = before.snapshot
    snapshot = snapshot_of(world, view, old.snapshot_id.sequence + 1, context.clock)
    if world.revision == before.world.revision and _same(old, snapshot):
        snapshot = old
    reason = None if snapshot is old else reason_between(before.world, world)
    notices = tuple(Notice(utc, level, text) for level, text in notices_between(before.world, world))
    state = Published(
        world,
        context.retention.track(snapshot),
        views,
        dropped,
        before.failovers + (reason is Reason.FAILOVER and not _is_first_sync(before.world, world)),
        (*before.notices, *notices)[-_NOTICES_KEPT:],
    )
    context.publisher.post(state)
    # A subscriber joins the hub before it reads the board, so looking after the post misses nobody.
    if reason is not None and context.subscribers.feeds():
        announce(Announce(old, snapshot, reason, utc))
    for notice in notices:
        announce(notice)
    return state


def _is_first_sync(before: SupervisorState, after: SupervisorState) -> bool:
    """A preferred group that merely took longer to load takes over from one that never failed."""
    window = before.selection.groups[after.selection.active or ""].start_window
    left = after.selection.groups[before.selection.active or ""]
    return window is not None and after.time <= window and left.healthy


def _same(old: Snapshot, new: Snapshot) -> bool:
    return old.view is new.view and (old.deadline, old.group, old.source_ids) == (
        new.deadline,
        new.group,
        new.source_ids,
    )
