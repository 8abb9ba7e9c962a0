"""A published state as a `Status`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from rpki_supervisor.actors.context import Context
from rpki_supervisor.actors.state_publisher import Published
from rpki_supervisor.model.clock import Clock
from rpki_supervisor.model.selection import GroupConfig, Selection
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.source_state import SourceState
from rpki_supervisor.model.status import GroupStatus, SourceCondition, SourceStatus, Status


class Described(Protocol):
    """A source, as configured or as stored."""

    @property
    def id(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def endpoint(self) -> str: ...


class DescribedGroup(GroupConfig, Protocol):
    @property
    def sources(self) -> Sequence[Described]: ...


def status_of(state: Published, context: Context) -> Status:
    world = state.world
    groups = sorted(world.config.groups, key=lambda group: group.priority)
    return replace(
        data_status(state.snapshot, groups, world.sources, world.selection, world.time, context.clock),
        dropped_messages=state.dropped_messages,
        failovers=state.failovers,
        retiring_workers=tuple(context.workers.retiring(world.incarnations).values()),
        notices=state.notices,
    )


def data_status(
    snapshot: Snapshot,
    groups: Sequence[DescribedGroup],
    states: Mapping[str, SourceState],
    selection: Selection,
    judged_at: float,
    clock: Clock,
) -> Status:
    """The part that a supervisor and a reader of its store have in common. The counters are left at 0."""
    in_view = {member.source_id for standing in selection.groups.values() for member in standing.members}
    return Status(
        time=clock.wall(),
        config_revision=snapshot.config_revision,
        snapshot_id=snapshot.snapshot_id,
        active_group=selection.active,
        ready=selection.active is not None,
        healthy=selection.active is not None and selection.groups[selection.active].healthy,
        counts=snapshot.view.records.counts(),
        deadline=snapshot.expires_at,
        groups={group.id: _group_status(group, selection, clock) for group in groups},
        sources={
            s.id: _source_status(s, group.id, states[s.id], s.id in in_view, judged_at, clock)
            for group in groups
            for s in group.sources
        },
        dropped_messages=0,
        failovers=0,
    )


def _group_status(group: GroupConfig, selection: Selection, clock: Clock) -> GroupStatus:
    standing, order = selection.groups[group.id], list(selection.groups)
    failback_at = None
    if standing.healthy_since is not None and order.index(group.id) < order.index(selection.active or ""):
        failback_at = clock.to_wall(standing.healthy_since + group.failback_delay)
    return GroupStatus(
        id=group.id,
        priority=group.priority,
        sources=tuple(source.id for source in group.sources),
        usable=standing.usable,
        healthy=standing.healthy,
        failback_at=failback_at,
    )


def _condition(state: SourceState, now: float) -> SourceCondition:
    if state.data is None:
        return "failed" if state.failed else "not-loaded"
    if state.usable_data(now) is None:
        return "expired"
    return "healthy" if state.healthy(now) else "degraded"


def _source_status(
    source: Described, group: str, state: SourceState, in_view: bool, judged_at: float, clock: Clock
) -> SourceStatus:
    def utc(moment: float | None) -> float | None:
        return None if moment is None or moment == math.inf else clock.to_wall(moment)

    usable = state.usable_data(judged_at)
    status = SourceStatus(
        id=source.id,
        group=group,
        kind=source.kind,
        endpoint=source.endpoint,
        incarnation=state.incarnation,
        state=_condition(state, judged_at),
        activity=state.activity,
        problem=state.problem(judged_at),
        in_view=in_view,
        handover=state.inherited and usable is not None,
        counts={} if usable is None else usable.records.counts(),
        last_error=state.last_error,
        last_error_at=utc(state.last_error_at),
        next_try=utc(state.next_try),
        updates=state.updates,
        errors=state.errors,
        large_withdrawals=state.large_withdrawals,
        acknowledged_revision=state.acknowledged,
    )
    if (data := state.data) is None:
        return status
    now = clock.now()
    left = None if data.deadline == math.inf else max(data.deadline - now, 0.0)
    status = replace(
        status, age=now - data.received_at, deadline=utc(data.deadline), time_left=left, notes=data.notes
    )
    if (session := data.session) is not None:
        status = replace(status, version=session.version, session=session.session_id, serial=session.serial)
    if (document := data.document) is not None:
        status = replace(
            status,
            age=now + document.utc_offset - document.generation.time,
            generated_at=document.generation.time,
            time_basis=document.generation.basis,
            dialect=document.dialect,
            skipped=document.skipped,
        )
    return status
