"""Which stored data a starting supervisor may answer from, and for how long.

Stored data is used only by a source with the same identity, and only until its original deadline. The
settings of the new start can shorten its life, but never lengthen it. What the guard knew of the source
comes back with it, so a restart does not end a loss or a collapse.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from rpki_supervisor.config.schema.client import JsonSource, Limits, Source
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.state.selection import Selection
from rpki_supervisor.state.sources.freshness import DATE_JITTER
from rpki_supervisor.state.sources.source_data import SourceData
from rpki_supervisor.state.stored import freshness_of, restored_group, restored_pin, restored_source
from rpki_supervisor.state.supervisor_state import SupervisorState
from rpki_supervisor.store.head import Head, StoredSource
from rpki_supervisor.store.moments import Moment, shift_between


def warmed(
    state: SupervisorState,
    head: Head,
    stored_ids: Mapping[str, str],
    records: Mapping[str, Dataset],
    present: Moment,
) -> SupervisorState:
    """`state` with the stored data. It has yet to be derived.

    `stored_ids` gives, for each configured source that is in the store, the id under which it was stored.
    """
    config, now, sources, in_store = state.config, present.now, {}, head.state.sources
    shift = shift_between(head.written, present, config.clock_tolerance, by_date_too=True)
    for id, stored_id in stored_ids.items():
        settings, stored = config.sources[id], in_store[stored_id]
        source = restored_source(stored, records, shift)
        data = source.data
        if data is not None and not _admissible(data, stored, settings, config.limits):
            continue
        if data is not None and settings.kind == "json":
            data = _under_settings(data, settings, stored.freshness != freshness_of(settings), present)
        elif data is not None and data.deadline <= now:
            data = replace(data, session=None)
        sources[id] = replace(
            source,
            incarnation=state.sources[id].incarnation,
            data=data,
            activity="starting",
            updates=0,
            errors=0,
            large_withdrawals=0,
        )

    kept = [
        g
        for g in head.state.groups
        if any(s.id in sources.keys() & state.rules.members.get(g.id, ()) for s in g.sources)
    ]
    ids = {group.id for group in kept}
    groups = {
        group.id: replace(
            restored_group(group, shift),
            level_at={id: count for id, count in group.level_at.items() if id in ids},
            healthy_since=None,
            start_window=now + config.startup_timeout,
        )
        for group in kept
    }
    active = head.state.active_group if head.state.active_group in ids else None
    return replace(
        state,
        sources={**state.sources, **sources},
        selection=Selection(groups, active),
        pin=restored_pin(head.state.pin, records, shift),
    )


def _admissible(data: SourceData, stored: StoredSource, source: Source, limits: Limits) -> bool:
    """Whether the present config would have let this data in. The one that stored it may have been laxer."""
    if source.kind == "json" and stored.freshness and stored.freshness[2] and not source.ignore_expiry:
        return False
    return data.records.size <= limits.max_records


def _under_settings(data: SourceData, source: JsonSource, changed: bool, present: Moment) -> SourceData:
    """The present settings can only shorten the stored data's life. Reading it again may lengthen it."""
    info = data.document
    if info is None:
        return data
    set_back = info.utc_offset > present.utc_offset + DATE_JITTER
    offset = max(info.utc_offset, present.utc_offset)

    def after(seconds: float | None) -> float:
        return (
            math.inf if seconds is None or source.ignore_expiry else info.generation.time + seconds - offset
        )

    deadline = min(data.deadline, after(source.max_age))
    # A poll skips the document that is held. Judged anew by a date that was set back, it would be renewed.
    digest = "" if changed and not set_back else info.served_digest
    forgotten = deadline <= present.now and not set_back
    return replace(
        data,
        deadline=deadline,
        stale_at=min(data.stale_at, after(source.stale_after)),
        prune_at=data.prune_at + info.utc_offset - offset,
        document=None if forgotten else replace(info, served_digest=digest, utc_offset=offset),
    )
