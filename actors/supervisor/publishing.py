"""Publishes a derived state, with its snapshot, its event and its notices.

Many states differ only in what the status shows, and subscribers should not be woken for those. So a state
gets a new snapshot and an event only if the old snapshot no longer describes it, or an incident has begun or
ended. The state is posted before it is announced, so whoever hears of it can already query it. This runs on
the supervisor actor, and does no work that grows with the tables.
"""

from collections.abc import Callable

from rpki_supervisor.actors.context import Context
from rpki_supervisor.actors.outputs.announcer import Announce
from rpki_supervisor.actors.state_publisher import Published
from rpki_supervisor.model.clock import Clock
from rpki_supervisor.model.events import Reason
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.status import Notice
from rpki_supervisor.model.view import View
from rpki_supervisor.state.derivation import snapshot_of
from rpki_supervisor.state.notices import notices_between
from rpki_supervisor.state.reporting import incidents_of
from rpki_supervisor.state.supervisor_state import SupervisorState, reason_between
from rpki_supervisor.state.table_work import Results

_NOTICES_KEPT = 50


def numbered_snapshot(state: SupervisorState, sequence: int, clock: Clock) -> Snapshot:
    required = " and ".join(sorted(state.rules.required))
    why_empty = f"no group has unexpired {required}; the status says what each source is doing"
    name = SnapshotId.of(state.revision, sequence)
    return snapshot_of(state, name, clock, why_empty if state.sources else "no source is configured")


def publish(
    state: SupervisorState,
    views: tuple[View, ...],
    results: Results,
    dropped: int,
    context: Context,
    announce: Callable[[Announce | Notice], None],
) -> None:
    """Post `state`. It gets a new snapshot only if the last one no longer describes it."""
    before, utc = context.publisher.last, context.clock.wall()
    old, incidents = before.snapshot, incidents_of(state, context.clock)
    snapshot = numbered_snapshot(state, old.snapshot_id.sequence + 1, context.clock)
    incidents_changed = {item.key for item in incidents} != {item.key for item in before.incidents}
    reason = None
    if not snapshot.answers_as(old):
        reason = reason_between(before.state, state)
    elif incidents_changed:
        reason = Reason.INCIDENT
    lines, note = list(notices_between(before.state, before.incidents, state, incidents)), ""
    if state.pin is not before.state.pin:
        note = state.pin_ending if state.pin is None else state.pin.describe(context.clock.to_wall(0))
        lines.append(
            ("info", f"the pin has ended: {note}") if state.pin is None else ("warning", f"pinned {note}")
        )
    notices = tuple(Notice(utc, level, text) for level, text in lines)
    context.publisher.post(
        Published(
            state,
            context.retention.track(old if reason is None else snapshot),
            views,
            results,
            incidents,
            dropped,
            before.failovers + (reason is Reason.FAILOVER and not _is_first_sync(before.state, state)),
            (*before.notices, *notices)[-_NOTICES_KEPT:],
        )
    )
    if reason is not None:
        announce(Announce(old, snapshot, reason, utc, incidents, incidents_changed, note))
    for notice in notices:
        announce(notice)


def _is_first_sync(before: SupervisorState, after: SupervisorState) -> bool:
    """Whether the new active group merely took longer to load, which does not count as a failover."""
    window = before.selection.groups[after.selection.active or ""].start_window
    left = after.selection.groups[before.selection.active or ""]
    return window is not None and after.time <= window and left.healthy
