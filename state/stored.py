"""A state as the content of a store, and back.

All that a derivation reads is stored, and nothing that it computes. A restarted supervisor and a reader in
another process therefore derive the same answer as the writer, with the same losses and holds.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from rpki_supervisor.config.schema.client import Source
from rpki_supervisor.model.incidents import Breakdown
from rpki_supervisor.model.records import RecordClass, Vrp
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.session import Session
from rpki_supervisor.model.slurm.slurm_rules import Slurm
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.view import NO_VIEW
from rpki_supervisor.state.derivation import DataState
from rpki_supervisor.state.groups import GroupState, Shortfall
from rpki_supervisor.state.pin import Pin
from rpki_supervisor.state.rules import GroupRules, GuardRules, Rules, SourceRules
from rpki_supervisor.state.selection import Selection
from rpki_supervisor.state.sources.guard import (
    Addition,
    Collapse,
    Loss,
    Peak,
    SourceHistory,
    first_history,
    is_collapse,
)
from rpki_supervisor.state.sources.source_data import DocumentDate, DocumentInfo, SourceData
from rpki_supervisor.state.sources.source_state import Frozen, SourceState
from rpki_supervisor.state.sources.timed_records import NOTHING, TimedRecords, plus
from rpki_supervisor.state.supervisor_state import SupervisorState
from rpki_supervisor.store.head import (
    PIN_CHAIN,
    StoredBreakdown,
    StoredCollapse,
    StoredData,
    StoredDocument,
    StoredGroup,
    StoredHistory,
    StoredLoss,
    StoredPin,
    StoredSource,
    StoredState,
)
from rpki_supervisor.store.moments import Shift


def freshness_of(source: Source) -> tuple[float | None, float | None, bool] | None:
    return (source.max_age, source.stale_after, source.ignore_expiry) if source.kind == "json" else None


def stored_groups(state: SupervisorState, identities: Mapping[str, str | None]) -> tuple[StoredGroup, ...]:
    def stored_source(rules: SourceRules) -> StoredSource:
        source = state.sources[rules.id]
        return StoredSource(
            **rules._asdict(),
            identity=None if source.inherited else identities[rules.id],
            freshness=freshness_of(state.config.sources[rules.id]),
            incarnation=source.incarnation,
            data=None if source.data is None else _stored_data(source.data),
            inherited=source.inherited,
            failed=source.failed,
            last_error=source.last_error,
            last_error_at=source.last_error_at,
            troubled_since=source.troubled_since,
            history=_stored_history(source.history),
            counters=(source.updates, source.errors, source.large_withdrawals),
            level_with=tuple(sorted(source.level_with & state.sources.keys())),
            frozen=source.frozen,
        )

    def stored_group(rules: GroupRules) -> StoredGroup:
        group = state.selection.groups[rules.id]
        return StoredGroup(
            rules.id,
            rules.priority,
            rules.failback_delay,
            tuple(map(stored_source, rules.sources)),
            quorum=rules.quorum,
            partial=rules.partial,
            healthy_since=group.healthy_since,
            start_window=group.start_window,
            left_out=tuple(sorted(group.left_out)),
            level_at=dict(group.level_at),
            shortfall=group.shortfall,
        )

    return tuple(map(stored_group, state.rules.groups))


def stored_pin(pin: Pin | None) -> StoredPin | None:
    return None if pin is None else StoredPin(pin.until, pin.by, pin.made_at, pin.as_of, pin.group)


def restored_pin(
    stored: StoredPin | None, records: Mapping[str, Dataset], shift: Shift, known: Pin | None = None
) -> Pin | None:
    """The pin that the store holds, if any, with its end on our own clock.

    `known` is a pin that was restored before. Its index is used again if the records are the same.
    """
    if stored is None:
        return None
    pinned = records[PIN_CHAIN]
    view = known.view if known is not None and known.view.records is pinned else NO_VIEW.with_records(pinned)
    until = min(stored.until + shift.by, shift.trusted_until)
    return Pin(view, until, stored.by, stored.made_at, stored.as_of, stored.group)


def stored_records(state: DataState) -> dict[str, Dataset]:
    """The large values of `state`, by the names of their chains. The guard's empty sets are left out."""
    records = {} if state.pin is None else {PIN_CHAIN: state.pin.view.records}
    for id, source in state.sources.items():
        if source.data is not None:
            sets = {name: timed.records for name, timed in _timed_sets(source.history).items()}
            if (loss := source.history.loss) is not None:
                sets |= {"held": loss.held, "lost": Dataset(loss.lost)}
            records |= {id: source.data.records} | {f"{id}/{name}": s for name, s in sets.items() if s.size}
    return records


def _timed_sets(history: SourceHistory) -> dict[str, TimedRecords]:
    sets = {name: getattr(history, name) for name in ("new", "withdrawn", "expired", "retracted")}
    return sets if history.loss is None else sets | {"held-until": history.loss.held_until}


def _stored_data(data: SourceData) -> StoredData:
    session, info, document = data.session, data.document, None
    if info is not None:
        name = info.snapshot_id and str(info.snapshot_id)
        document = StoredDocument(
            info.generation, info.served_digest, info.dialect, info.skipped, info.utc_offset, name
        )
    return StoredData(
        data.received_at,
        data.deadline,
        data.stale_at,
        data.prune_at,
        data.size,
        None if session is None else (session.version, session.session_id, session.serial),
        document,
        data.notes,
        data.upstream_deadline,
    )


def _stored_history(history: SourceHistory) -> StoredHistory:
    def counts(breakdown: Breakdown) -> StoredBreakdown:
        return dict(breakdown.trust_anchors), dict(breakdown.families), dict(breakdown.origins)

    loss, collapse = history.loss, history.collapse
    return StoredHistory(
        history.hour,
        history.week,
        history.count,
        dict(history.trust_anchors),
        history.changed_at,
        history.accepted_count,
        {name: timed.origin for name, timed in _timed_sets(history).items() if len(timed)},
        tuple(
            (time, tuple((v.prefix, v.max_length, v.asn) for v in sample))
            for time, sample in history.additions
        ),
        None
        if loss is None
        else StoredLoss(
            loss.since, loss.highest, counts(loss.breakdown), loss.held_count, loss.confirmed_until
        ),
        None
        if collapse is None
        else StoredCollapse(collapse.since, collapse.highest, collapse.count, counts(collapse.breakdown)),
    )


def restored_state(
    stored: StoredState, records: Mapping[str, Dataset], slurm: Slurm | None, shift: Shift
) -> DataState:
    """The state as its writer knew it, with the times on our own clock. It has yet to be derived."""
    groups = tuple(
        GroupRules(
            g.id,
            g.priority,
            g.failback_delay,
            g.quorum,
            g.partial,
            tuple(
                SourceRules(s.id, s.kind, s.endpoint, s.allow_empty, s.supplement, s.ageless)
                for s in g.sources
            ),
        )
        for g in stored.groups
    )
    return DataState(
        rules=Rules(groups, stored.required, 0.0, GuardRules(*stored.guard), slurm),
        revision=stored.revision,
        sources={id: restored_source(source, records, shift) for id, source in stored.sources.items()},
        selection=Selection(
            {group.id: restored_group(group, shift) for group in stored.groups}, stored.active_group
        ),
    )


def _ours(moment: float | None, shift: Shift) -> float | None:
    return None if moment is None else moment + shift.by


def restored_group(group: StoredGroup, shift: Shift) -> GroupState:
    short = group.shortfall
    return GroupState(
        left_out=frozenset(group.left_out),
        level_at=group.level_at,
        shortfall=short and Shortfall(short[0] + shift.by, *short[1:]),
        healthy_since=_ours(group.healthy_since, shift),
        start_window=_ours(group.start_window, shift),
    )


def restored_source(source: StoredSource, records: Mapping[str, Dataset], shift: Shift) -> SourceState:
    own = records.get(source.id)
    data = None if source.data is None or own is None else _restored_data(source.data, own, shift)
    updates, errors, large_withdrawals = source.counters
    return SourceState(
        source.incarnation,
        _ours(source.troubled_since, shift),
        data=data,
        inherited=source.inherited,
        failed=source.failed,
        last_error=source.last_error,
        last_error_at=_ours(source.last_error_at, shift),
        history=_restored_history(source, data, records, shift),
        activity="stored",
        updates=updates,
        errors=errors,
        large_withdrawals=large_withdrawals,
        level_with=frozenset(source.level_with),
        frozen=source.frozen and Frozen(source.frozen[0] + shift.by, source.frozen[1]),
    )


def _restored_data(data: StoredData, records: Dataset, shift: Shift) -> SourceData:
    deadline, info, document = data.deadline + shift.by, data.document, None
    if min(data.deadline, data.prune_at) < math.inf:
        deadline = min(deadline, shift.trusted_until)
    if info is not None:
        document = DocumentInfo(
            DocumentDate(*info.generation),
            info.served_digest,
            info.dialect,
            info.skipped,
            info.utc_offset - shift.by,
            snapshot_id=None if info.snapshot_id is None else SnapshotId(info.snapshot_id),
        )
    return SourceData(
        records,
        data.received_at + shift.by,
        deadline,
        stale_at=data.stale_at + shift.by,
        prune_at=data.prune_at + shift.by,
        size=data.size,
        session=None if data.session is None else Session(*data.session),
        document=document,
        notes=data.notes,
        upstream_deadline=data.upstream_deadline + shift.by,
    )


def _restored_history(
    source: StoredSource, data: SourceData | None, records: Mapping[str, Dataset], shift: Shift
) -> SourceHistory:
    stored, by = source.history, shift.by
    hour, week = (
        tuple(Peak(until + by, count) for until, count in peaks) for peaks in (stored.hour, stored.week)
    )
    history = SourceHistory(hour=hour, week=week, accepted_count=stored.accepted_count)
    if (old := stored.collapse) is not None:
        history = replace(
            history, collapse=Collapse(old.since + by, old.highest, old.count, Breakdown(*old.breakdown))
        )
    if data is None:
        return history
    if stored.count is None:
        return _counted(history, data, source)

    def part(name: str) -> Dataset:
        return plus(NOTHING, records.get(f"{source.id}/{name}", NOTHING))

    def timed(name: str) -> TimedRecords:
        return TimedRecords(part(name), stored.origins.get(name, 0.0) + by)

    loss = (
        None
        if stored.loss is None
        else Loss(
            stored.loss.since + by,
            stored.loss.highest,
            part("lost").table(RecordClass.VRPS),
            Breakdown(*stored.loss.breakdown),
            part("held"),
            stored.loss.held_count,
            timed("held-until"),
            stored.loss.confirmed_until + by,
        )
    )
    return replace(
        history,
        count=stored.count,
        trust_anchors=stored.trust_anchors,
        changed_at=_ours(stored.changed_at, shift),
        new=timed("new"),
        withdrawn=timed("withdrawn"),
        expired=timed("expired"),
        retracted=timed("retracted"),
        additions=tuple(
            Addition(time + by, tuple(Vrp(*vrp) for vrp in sample)) for time, sample in stored.additions
        ),
        loss=loss,
    )


def _counted(history: SourceHistory, data: SourceData, source: StoredSource) -> SourceHistory:
    """The history of a source from a migrated store, whose data may be what the guard would have refused."""
    history = first_history(data.records, data.received_at, history)
    highest = history.week[0].vrps if history.week else 0
    if source.allow_empty or not is_collapse(history.count, highest):
        return history
    return replace(history, collapse=Collapse(data.received_at, highest, history.count, Breakdown()))
