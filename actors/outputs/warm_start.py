"""Which stored data a starting supervisor may answer from, and for how long."""

import math
from collections.abc import Mapping
from dataclasses import replace

from rpki_supervisor.actors.supervisor.world import SupervisorState
from rpki_supervisor.config.schema.client import JsonSource, Limits, Source
from rpki_supervisor.model.freshness import pruned
from rpki_supervisor.model.source_state import SourceData, SourceState, with_pruned, with_stored
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.store.head import Head, StoredSource, state_from
from rpki_supervisor.store.times import Moment, shift_between

_SET_BACK = 1.0
"""Less than this is the jitter of reading two clocks."""


def freshness_of(source: Source) -> tuple[float | None, float | None, bool] | None:
    return (source.max_age, source.stale_after, source.ignore_expiry) if source.kind == "json" else None


def warmed(
    world: SupervisorState, head: Head, records: Mapping[str, Dataset], present: Moment
) -> SupervisorState:
    """`world`, with `records`: those of the stored sources whose identity is that of a configured one."""
    config, now, stored = world.config, present.now, head.state.sources
    shift = shift_between(head.written, present, config.clock_tolerance, by_date_too=True)
    states = {}
    for id in records:
        source, old = config.sources[id], state_from(stored[id], records[id], shift)
        if old.data is None or not _admissible(old.data, stored[id], source, config.limits):
            continue
        data = old.data
        if source.kind == "json":
            data = _under_settings(data, source, stored[id].freshness != freshness_of(source), present)
        elif data.deadline <= now:
            data = replace(data, session=None)
        states[id] = _pruned(with_stored(world.sources[id], old, data, now), now)
    return world.with_sources(states).at(now)


def _admissible(data: SourceData, stored: StoredSource, source: Source, limits: Limits) -> bool:
    """False for what only a laxer config let in."""
    if source.kind == "json" and stored.freshness and stored.freshness[2] and not source.ignore_expiry:
        return False
    if stored.allow_empty and not source.allow_empty and not data.vrp_count:
        return False
    return data.records.size <= limits.max_records


def _under_settings(data: SourceData, source: JsonSource, changed: bool, present: Moment) -> SourceData:
    """The present settings can only shorten the stored data's life. Reading it again may lengthen it."""
    info = data.document
    if info is None:
        return data
    set_back = info.utc_offset > present.utc_offset + _SET_BACK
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


def _pruned(state: SourceState, now: float) -> SourceState:
    data = state.usable_data(now)
    return state if data is None or data.prune_at > now else with_pruned(state, pruned(data, now), now)
