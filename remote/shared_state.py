"""What a reader makes of a stored state at one moment: the writer's rules, applied without the writer."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rpki_supervisor.actors.supervisor.reporting import data_status
from rpki_supervisor.actors.supervisor.views import ViewSpec, recipe_of
from rpki_supervisor.model.clock import Clock
from rpki_supervisor.model.freshness import pruned
from rpki_supervisor.model.revision import ConfigRevision, SnapshotId
from rpki_supervisor.model.selection import GroupState, Selection, next_change, select
from rpki_supervisor.model.slurm.rules import Slurm
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.source_state import SourceState, date_of, with_pruned
from rpki_supervisor.model.status import Status
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.view import NO_VIEW, build_view
from rpki_supervisor.store.chains import Chain, load_chains
from rpki_supervisor.store.head import HEAD, Head, State, decode_head, load_slurm, state_from
from rpki_supervisor.store.parts import Read
from rpki_supervisor.store.times import Moment, shift_between

_NO_REVISION = ConfigRevision("none", "none", 0)
_NO_STATE = State(str(_NO_REVISION), 0, frozenset(), 0.0, (), None, 0, 0)


@dataclass(frozen=True, eq=False)
class Copy:
    """All of one write."""

    head: Head
    records: Mapping[Chain, Dataset]
    slurm: Slurm | None


def copy_of(read: Read, held: Copy | None) -> Copy | None:
    """Reads only the parts that `held` lacks. None if nothing has been written yet."""
    encoded = read([HEAD]).get(HEAD)
    if encoded is None:
        return None
    head = decode_head(encoded)
    if held is not None and held.head == head:
        return held
    records = load_chains(head.chains.values(), {} if held is None else held.records, read)
    if held is not None and held.head.slurm == head.slurm:
        return Copy(head, records, held.slurm)
    return Copy(head, records, None if head.slurm is None else load_slurm(read, head.slurm))


@dataclass(frozen=True, eq=False)
class ReaderState:
    """Revision and data, as one value that never changes."""

    snapshot: Snapshot
    stored: State = _NO_STATE
    slurm: Slurm | None = None
    sources: Mapping[str, SourceState] = field(default_factory=dict)
    selection: Selection = field(default_factory=lambda: Selection({}))
    recipe: ViewSpec | None = None
    time: float = 0.0
    changes_at: float = math.inf
    """When a deadline, a source's health or a failback calls for a new one."""
    prune_at: float = math.inf


def nothing_yet(why: str) -> ReaderState:
    return ReaderState(Snapshot(NO_VIEW, SnapshotId.of(_NO_REVISION, 0), why_empty=why))


def adopt(copy: Copy, before: ReaderState, clock: Clock) -> ReaderState:
    head, stored = copy.head, copy.head.state
    shift = shift_between(head.written, Moment.of(clock), stored.clock_tolerance, by_date_too=False)

    def ours(moment: float | None) -> float | None:
        return None if moment is None else moment + shift.by

    sources = {
        id: state_from(source, copy.records.get(head.chains.get(id, ())), shift)
        for id, source in stored.sources.items()
    }
    standings = {
        group.id: GroupState((), False, False, ours(group.healthy_since), ours(group.start_window))
        for group in stored.groups
    }
    selection = Selection(standings, stored.active_group)
    return judged(
        replace(before, stored=stored, slurm=copy.slurm, sources=sources, selection=selection), clock
    )


def judged(before: ReaderState, clock: Clock) -> ReaderState:
    """`before` at the present time. Its work grows with the tables, if the records change."""
    now, stored = clock.now(), before.stored
    sources, prune_at = dict(before.sources), math.inf
    for id, state in before.sources.items():
        if (data := state.usable_data(now)) is not None:
            if data.prune_at <= now:
                data = pruned(data, now)
                sources[id] = with_pruned(state, data, now)
            prune_at = min(prune_at, data.prune_at)
    selection = select(
        stored.groups, sources, before.selection, now, required=stored.required, startup_timeout=0
    )
    group = selection.active
    recipe = None if group is None else recipe_of(group, selection.groups[group], before.slurm)
    snapshot = _snapshot(before, selection, recipe, clock)
    changes_at = min(next_change(sources.values(), now), selection.failback_at)
    return ReaderState(snapshot, stored, before.slurm, sources, selection, recipe, now, changes_at, prune_at)


def _snapshot(before: ReaderState, selection: Selection, recipe: ViewSpec | None, clock: Clock) -> Snapshot:
    old, stored, group = before.snapshot, before.stored, selection.active
    view, deadline, date = NO_VIEW, math.inf, None
    if recipe is not None:
        view = old.view if recipe == before.recipe else build_view(recipe.inputs, recipe.slurm, [old.view])
        standing = selection.groups[recipe.group]
        deadline, date = standing.deadline, date_of([member.data for member in standing.members], clock)
    members = () if group is None else tuple(member.source_id for member in selection.groups[group].members)
    described = (old.config_revision, old.deadline, old.group, old.source_ids)
    if view is old.view and described == (stored.revision, deadline, group, members):
        return old
    # A reader may have fallen to other data than the writer's snapshot of this number had.
    name = SnapshotId.of(stored.revision, stored.sequence, f"r{secrets.token_hex(6)}")
    why = "" if group else f"no group in the store has unexpired {' and '.join(sorted(stored.required))}"
    return Snapshot(
        view,
        name,
        deadline=deadline,
        clock=clock,
        source_ids=members,
        group=group,
        why_empty=why,
        generated_at=date,
    )


def status_of(adopted: ReaderState, problem: str | None, clock: Clock) -> Status:
    stored = adopted.stored
    return replace(
        data_status(adopted.snapshot, stored.groups, adopted.sources, adopted.selection, adopted.time, clock),
        dropped_messages=stored.dropped_messages,
        failovers=stored.failovers,
        persisted_revision=None if stored is _NO_STATE else stored.revision,
        store_error=problem,
    )
