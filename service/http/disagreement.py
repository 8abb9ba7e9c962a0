"""Counts, for the metrics, the records on which the sources have disagreed for too long.

Sources always differ a little, because an update reaches them at different times. So a record counts only if
it was disputed at every look for longer than the normal lag. Records that became disputed at about the same
time are remembered together, as a cohort, which bounds the number of tables that are kept.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import ref

from rpki_supervisor.actors.engine import Published
from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.state.sources.source_data import SourceData
from rpki_supervisor.state.supervisor_state import state_of

Subject = tuple[str | None, RecordClass]
"""What one source lacks of a class; or, with `None`, what any source lacks."""

_COHORTS_PER_LAG = 60


class _Cohort(NamedTuple):
    since: float
    records: Any
    """A `VrpTable`, or a frozenset of other records. Only what both can do is used."""


def data_by_source(
    published: Published, now: float, only: Iterable[str] | None = None
) -> dict[str, SourceData]:
    """The data of the sources that have any. Raises `InvalidInputError` for an unknown id in `only`."""
    ids = sorted(published.state.sources if only is None else only)
    return {id: data for id in ids if (data := state_of(published.state, id).usable_data(now)) is not None}


def records_by_source(published: Published, now: float, only: Iterable[str] | None) -> dict[str, Dataset]:
    return {id: data.records for id, data in data_by_source(published, now, only).items()}


class LastingDisagreement:
    """Remembers since when each disputed record has been disputed, as far as it has been asked to look.

    Sources that merely get their updates at different times always differ, but never long on one record.
    """

    def __init__(self, lag: float) -> None:
        self._lag = lag
        self._lock = threading.Lock()
        self._seen: dict[str, ref[SourceData]] = {}
        self._cohorts: dict[Subject, list[_Cohort]] = {}

    def look(self, sources: Mapping[str, SourceData], now: float) -> dict[Subject, int]:
        """The number of records disputed for over `lag`. Tables are compared only if a source was updated."""
        with self._lock:
            if {id: data() for id, data in self._seen.items()} != sources:
                self._seen = {id: ref(data) for id, data in sources.items()}
                self._cohorts = {
                    subject: self._aged(self._cohorts.get(subject, []), records, now)
                    for subject, records in _lacking(sources)
                }
            return {
                subject: sum(len(cohort.records) for cohort in cohorts if now - cohort.since > self._lag)
                for subject, cohorts in self._cohorts.items()
            }

    def _aged(self, cohorts: list[_Cohort], disputed: Any, now: float) -> list[_Cohort]:
        kept: list[_Cohort] = []
        for since, records in [*cohorts, _Cohort(now, disputed)]:
            if not len(still := disputed.intersection(records)):
                continue
            disputed = disputed.difference(still)
            # Merging those that are past the lag, or close in time, bounds their number.
            if kept and (now - since > self._lag or self._step(since) == self._step(kept[-1].since)):
                still = _union([kept.pop().records, still])
            kept.append(_Cohort(since, still))
        return kept

    def _step(self, moment: float) -> float:
        return moment * _COHORTS_PER_LAG // (self._lag or 1)


def _lacking(sources: Mapping[str, SourceData]) -> Iterator[tuple[Subject, Any]]:
    for name in RecordClass:
        tables = {id: d.records.table(name) for id, d in sources.items() if name in d.records.capabilities}
        if name is not RecordClass.VRPS:  # their tables would merge a customer's differing ASPAs into one
            tables = {id: frozenset(table) for id, table in tables.items()}
        if tables:
            everything = _union(list(tables.values()))
            lacks = {id: everything.difference(table) for id, table in tables.items()}
            yield (None, name), _union(list(lacks.values()))
            yield from (((id, name), records) for id, records in lacks.items())


def _union(parts: list[Any]) -> Any:
    return VrpTable.union(parts) if isinstance(parts[0], VrpTable) else frozenset().union(*parts)
