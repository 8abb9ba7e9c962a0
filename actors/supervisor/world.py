"""The supervisor's whole state as one value, and the steps from one such value to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from rpki_supervisor.actors.reconfigure.bindings import Bindings
from rpki_supervisor.actors.reconfigure.changes import ConfigReceipt
from rpki_supervisor.config.schema.client import ClientConfig
from rpki_supervisor.config.schema.diff import Change
from rpki_supervisor.model.events import Reason
from rpki_supervisor.model.revision import ConfigRevision, SnapshotId
from rpki_supervisor.model.selection import GroupState, Selection, select
from rpki_supervisor.model.source_state import SourceState, handed_over


@dataclass(frozen=True, slots=True, eq=False)
class SupervisorState:
    config: ClientConfig
    bindings: Bindings
    revision: ConfigRevision
    sources: Mapping[str, SourceState]
    selection: Selection
    time: float
    """When `selection` was made."""

    @property
    def active(self) -> GroupState | None:
        return None if self.selection.active is None else self.selection.groups[self.selection.active]

    @property
    def incarnations(self) -> set[int]:
        return {state.incarnation for state in self.sources.values()}

    def with_sources(self, states: Mapping[str, SourceState]) -> "SupervisorState":
        return replace(self, sources={**self.sources, **states})

    def at(self, now: float, *, reprioritised: bool = False) -> "SupervisorState":
        """With the groups judged, and the active one chosen, at `now`."""
        selection = select(
            self.config.groups,
            self.sources,
            self.selection,
            now,
            required=self.config.required,
            startup_timeout=self.config.startup_timeout,
            reprioritised=reprioritised,
        )
        return replace(self, selection=selection, time=now)


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """A change that has passed validation against revision `base`, and proposes `revision`."""

    config: ClientConfig
    bindings: Bindings
    base: ConfigRevision
    revision: ConfigRevision
    changes: tuple[Change, ...]
    added: tuple[str, ...]
    removed: tuple[str, ...]
    replaced: tuple[str, ...]
    handover: float | None
    unbound: tuple[str, ...] = ()

    @property
    def changed(self) -> bool:
        return self.revision != self.base

    @property
    def starting(self) -> tuple[str, ...]:
        return self.added + self.replaced


def before_start(config: ClientConfig, first: ConfigRevision, now: float) -> SupervisorState:
    """The world without sources from which the start, like any other change, leads to revision `first`."""
    nothing = ClientConfig(clock_tolerance=config.clock_tolerance, persistence=config.persistence)
    return SupervisorState(
        nothing, Bindings(), replace(first, revision=first.revision - 1), {}, Selection({}), now
    )


def reconfigured(
    world: SupervisorState, candidate: Candidate, first_incarnation: int, now: float
) -> SupervisorState:
    """`world` after the commit of `candidate`. Its new sources are numbered from `first_incarnation`."""
    config = candidate.config
    sources = {id: state for id, state in world.sources.items() if id in config.sources}
    for incarnation, id in enumerate(candidate.starting, first_incarnation):
        state = SourceState(incarnation, config.sources[id].allow_empty, troubled_since=now)
        if id in sources and candidate.handover:
            state = handed_over(sources[id], state, now + candidate.handover, now)
        sources[id] = state
    priorities = {group.id: group.priority for group in world.config.groups}
    reprioritised = any(priorities.get(group.id, group.priority) != group.priority for group in config.groups)
    after = SupervisorState(config, candidate.bindings, candidate.revision, sources, world.selection, now)
    return after.at(now, reprioritised=reprioritised)


def receipt_for(
    candidate: Candidate, after: SupervisorState, snapshot_id: SnapshotId | None
) -> ConfigReceipt:
    return ConfigReceipt(
        changed=candidate.changed,
        config_revision=after.revision,
        snapshot_id=snapshot_id,
        added_source_ids=candidate.added,
        removed_source_ids=candidate.removed,
        restarted_source_ids=candidate.replaced,
        unbound_source_ids=candidate.unbound,
        changes=candidate.changes,
        leaves_no_data=after.active is None,
    )


def reason_between(before: SupervisorState, after: SupervisorState) -> Reason:
    """Why `after` has another snapshot than `before`."""
    if after.revision != before.revision:
        return Reason.CONFIGURATION_CHANGED
    if after.active is None:
        return Reason.EXPIRED
    if before.active is None:
        return Reason.DATA_CHANGED
    if after.selection.active != before.selection.active:
        return Reason.FAILOVER
    known = {(m.source_id, before.sources[m.source_id].updates) for m in before.active.members}
    news = any((m.source_id, after.sources[m.source_id].updates) not in known for m in after.active.members)
    return Reason.DATA_CHANGED if news else Reason.EXPIRED
