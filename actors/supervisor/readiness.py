"""Answers two questions about a published state: whether it is ready, and what one source alone holds.

Both run on the caller's thread, and leave the state as it is. A source that only has the data of the source
that it replaced is not ready, because whoever waits for it wants to know that the replacement works.
"""

from weakref import WeakKeyDictionary

from rpki_supervisor.actors.context import Context
from rpki_supervisor.actors.state_publisher import Published
from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.view import NO_VIEW, View, build_view
from rpki_supervisor.state.sources.source_data import SourceData, date_of
from rpki_supervisor.state.supervisor_state import state_of

_source_views: WeakKeyDictionary[SourceData, View] = WeakKeyDictionary()


def is_ready(
    published: Published, required: frozenset[RecordClass], source_id: str | None, now: float
) -> bool:
    """Whether the active group supplies `required`; or, with `source_id`, that source itself does."""
    if source_id is None:
        snapshot = published.snapshot
        return published.state.ready and now < snapshot.deadline and required <= snapshot.capabilities
    source = state_of(published.state, source_id)
    classes = source.records.capabilities
    return (
        bool(classes) and required <= classes and not source.inherited and source.usable_data(now) is not None
    )


def source_snapshot(published: Published, source_id: str, context: Context) -> Snapshot:
    """One source's records, with those that are held and without SLURM.

    The first call for each update may have to build an index.
    """
    source, now = state_of(published.state, source_id), context.clock.now()
    variant = f"i{source.incarnation}u{source.updates}"
    data = source.usable_data(now)
    if data is None or not source.records.capabilities:
        name = SnapshotId.of(published.state.revision, published.snapshot.snapshot_id.sequence, variant)
        return Snapshot(
            NO_VIEW, name, why_empty=f"source {source_id}: {source.problem or 'its data has expired'}"
        )
    view = _source_views.get(data)
    if view is None or view.records.size != source.records.size:
        view = _source_views[data] = build_view([source.records], None, published.views)
    # Records that reach their own expiry, and the end of a hold, change the set without an update.
    name = SnapshotId.of(
        published.state.revision, published.snapshot.snapshot_id.sequence, f"{variant}n{source.records.size}"
    )
    snapshot = Snapshot(
        view,
        name,
        deadline=data.deadline,
        clock=context.clock,
        source_ids=(source_id,),
        generated_at=date_of([data], context.clock),
        held={source_id: source.held.vrps} if source.held.vrps else None,
    )
    return context.retention.track(snapshot)
