"""Finds the records on which any number of sources disagree.

The records are split by exactly which sources hold them, so each record is in one part, and the parts stay
tables that are cheap to count. A source that does not supply a class of records is left out for that class,
and does not count as lacking them all.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

from rpki_supervisor.model.records import RecordClass, record_to_dict
from rpki_supervisor.model.status import Status
from rpki_supervisor.model.tables.aspa_table import AspaTable
from rpki_supervisor.model.tables.dataset import Dataset, Record
from rpki_supervisor.model.tables.key_table import RouterKeyTable
from rpki_supervisor.model.tables.vrp_counts import count_by_trust_anchor
from rpki_supervisor.model.tables.vrp_table import VrpTable


@dataclass(frozen=True, slots=True)
class Disagreement:
    """All the records of one class that exactly these `holders` have, and the `missing` sources lack."""

    record_class: RecordClass
    holders: tuple[str, ...]
    missing: tuple[str, ...]
    records: VrpTable | RouterKeyTable | AspaTable
    trust_anchors: Mapping[str, int]
    """How many of these VRPs each trust anchor has, as far as any source names it."""


@dataclass(frozen=True, slots=True)
class Comparison:
    """A source that does not supply a class takes no part in the comparison of that class."""

    counts: Mapping[str, Mapping[str, int]]
    """The number of records that each source has in each class that it supplies."""
    agreed: Mapping[str, int]
    """The number of records that every source holds, for each class."""
    disagreements: tuple[Disagreement, ...]
    """The disputed records, ordered by class, and within a class with the largest part first."""

    @property
    def disputed(self) -> dict[str, int]:
        """By class, the number of records that some source holds and another lacks."""
        sizes = dict.fromkeys(self.agreed, 0)
        for part in self.disagreements:
            sizes[part.record_class] += len(part.records)
        return sizes

    def lacking(self, source: str) -> int:
        """How many records others hold and `source` does not."""
        return sum(len(part.records) for part in self.disagreements if source in part.missing)

    def only_in(self, source: str) -> int:
        """How many records `source` holds and no other does."""
        return sum(len(part.records) for part in self.disagreements if part.holders == (source,))

    def records(self) -> Iterator[tuple[Record, tuple[str, ...]]]:
        """Each disputed record, with the sources that hold it."""
        for part in self.disagreements:
            for record in part.records:
                yield record, part.holders


def compare(sources: Mapping[str, Dataset]) -> Comparison:
    """Compare named sets of records. Two ASPAs of one customer with other providers are two records."""
    agreed = {}
    disagreements = []
    for name in RecordClass:
        tables = {source: data.table(name) for source, data in sources.items() if name in data.capabilities}
        if tables:
            parts = _by_holders(tables)
            agreed[name.value] = len(parts.pop(tuple(tables), ()))
            for holders in sorted(parts, key=lambda holders: (-len(parts[holders]), holders)):
                missing = tuple(source for source in tables if source not in holders)
                namers = (tables[holder] for holder in holders)
                anchors = count_by_trust_anchor(parts[holders], namers) if name is RecordClass.VRPS else {}
                disagreements.append(Disagreement(name, holders, missing, parts[holders], anchors))
    return Comparison(
        {source: data.counts() for source, data in sources.items()}, agreed, tuple(disagreements)
    )


def plain_comparison(comparison: Comparison, status: Status, limit: int | None) -> dict[str, Any]:
    """As JSON values, with each source's age, and up to `limit` records for each kind of disagreement."""
    return {
        "sources": {
            id: {"counts": comparison.counts.get(id), "age": source.age, "problem": source.problem}
            for id, source in status.sources.items()
        },
        "agreed": comparison.agreed,
        "disputed": comparison.disputed,
        "disagreements": [
            {
                "class": part.record_class,
                "holders": part.holders,
                "missing": part.missing,
                "count": len(part.records),
                "trust_anchors": part.trust_anchors,
                "records": list(map(record_to_dict, islice(cast(Any, part.records), limit))),
            }
            for part in comparison.disagreements
        ],
    }


def _by_holders(tables: dict[str, Any]) -> dict[tuple[str, ...], Any]:
    """Split all records by who holds them. The largest part goes first, so that the rest is small work."""
    parts: dict[tuple[str, ...], Any] = {}
    for source, unplaced in tables.items():
        split = {}
        for holders, part in sorted(parts.items(), key=lambda item: -len(item[1])):
            unplaced, lacked = part.diff(unplaced)
            split[holders], split[*holders, source] = lacked, part.apply(part.EMPTY, lacked)
        split[(source,)] = unplaced
        parts = {holders: part for holders, part in split.items() if len(part)}
    return parts
