"""What `wait_ready` waits for, and the snapshot of a single source."""

from weakref import WeakKeyDictionary

from rpki_supervisor.actors.context import Context
from rpki_supervisor.actors.state_publisher import Published
from rpki_supervisor.actors.supervisor.world import SupervisorState
from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.source_state import SourceData, SourceState, date_of
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.view import NO_VIEW, View, build_view

_source_views: WeakKeyDictionary[SourceData, View] = WeakKeyDictionary()


def state_of(world: SupervisorState, source_id: str) -> SourceState:
    if source_id not in world.sources:
        known = ", ".join(sorted(world.sources)) or "none"
        raise InvalidInputError(
            f"there is no source {printable(repr(source_id), 80)}; the sources are: {known}"
        )
    return world.sources[source_id]


def is_ready(state: Published, required: frozenset[RecordClass], source_id: str | None, now: float) -> bool:
    """Whether the active group supplies `required`; or, with `source_id`, that source itself does."""
    if source_id is None:
        snapshot = state.snapshot
        return (
            state.world.active is not None and now < snapshot.deadline and required <= snapshot.capabilities
        )
    source = state_of(state.world, source_id)
    data = source.usable_data(now)
    return data is not None and not source.inherited and required <= data.records.capabilities


def not_ready(source_id: str | None) -> str:
    """In words, that `is_ready` is false."""
    return "no group has the required data" if source_id is None else f"source {source_id} is not ready"


def source_snapshot(state: Published, source_id: str, context: Context) -> Snapshot:
    """One source's own records, without SLURM. The first call for each update may have to build an index."""
    source, now = state_of(state.world, source_id), context.clock.now()
    variant = f"i{source.incarnation}u{source.updates}"
    data = source.usable_data(now)
    if data is None:
        name = SnapshotId.of(state.world.revision, state.snapshot.snapshot_id.sequence, variant)
        return Snapshot(NO_VIEW, name, why_empty=f"source {source_id}: {source.problem(now)}")
    view = _source_views.get(data)
    if view is None:
        view = _source_views[data] = build_view([data.records], None, state.views)
    # Records that reach their own expiry change the set without an update.
    name = SnapshotId.of(
        state.world.revision, state.snapshot.snapshot_id.sequence, f"{variant}n{data.records.size}"
    )
    snapshot = Snapshot(
        view,
        name,
        deadline=data.deadline,
        clock=context.clock,
        source_ids=(source_id,),
        generated_at=date_of([data], context.clock),
    )
    return context.retention.track(snapshot)
