"""The records on which the sources disagree, filtered and in pages.

To compare full tables is real work, and a reader turns many pages of one comparison. So the last comparison
is kept for as long as every source holds the very same records.
"""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from weakref import ref

from rpki_supervisor.model.compare import Comparison, Disagreement, compare
from rpki_supervisor.model.records import Aspa, RouterKey, record_to_dict
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.service.http.page.listing import Records, between, paged
from rpki_supervisor.service.http.page.search_text import SearchText

Part = tuple[Disagreement, Records]
"""A kind of disagreement, and those of its records that a filter keeps."""

_MOST_KINDS = 20


class LastComparison:
    """Remembers the last comparison, without keeping the sources' tables alive. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._compared: dict[str, ref[Dataset]] = {}
        self._comparison = compare({})

    def of(self, sources: Mapping[str, Dataset]) -> Comparison:
        with self._lock:
            if {id: records() for id, records in self._compared.items()} != sources:
                found = compare(sources)
                parts = tuple(_with_trust_anchors(part, sources) for part in found.disagreements)
                self._comparison = replace(found, disagreements=parts)
                self._compared = {id: ref(records) for id, records in sources.items()}
            return self._comparison


def _with_trust_anchors(part: Disagreement, sources: Mapping[str, Dataset]) -> Disagreement:
    """Take the VRPs from a holder that names their trust anchors, if there is one."""
    if isinstance(part.records, VrpTable):
        for vrps in (sources[id].vrps for id in part.holders):
            if vrps is not None and any(block.ta is not None for block in vrps.blocks):
                return replace(part, records=vrps.intersection(part.records))
    return part


def matching(comparison: Comparison, text: SearchText | None, lacking: str | None) -> list[Part]:
    """The disputed records that have to do with `text`, and that the source `lacking` does not have."""
    parts = (
        (part, _matching(part, text))
        for part in comparison.disagreements
        if lacking is None or lacking in part.missing
    )
    return [(part, records) for part, records in parts if len(records)]


def _matching(part: Disagreement, text: SearchText | None) -> Records:
    if isinstance(vrps := part.records, VrpTable):
        if text is not None and text.prefix is not None:
            vrps = VrpTable.union([vrps.covering(text.prefix), vrps.within(text.prefix)])
        return vrps if text is None or not text.hops else vrps.for_asn(text.hops[-1])
    others: list[Aspa | RouterKey] = list(vrps)
    if text is None:
        return others
    asn = text.origin if text.prefix is None else None
    return [r for r in others if asn in ((r.customer, *r.providers) if isinstance(r, Aspa) else (r.asn,))]


def differences_page(comparison: Comparison, parts: list[Part], page: int) -> dict[str, Any]:
    """As JSON values: the largest kinds of disagreement, and one page of the records of all kinds."""

    def rows(start: int, stop: int) -> Iterator[dict[str, Any]]:
        for part, records in parts:
            for record in between(records, max(start, 0), max(stop, 0)):
                yield record_to_dict(record) | {"holders": part.holders, "missing": part.missing}
            start, stop = start - len(records), stop - len(records)

    kinds = [
        {
            "class": part.record_class,
            "count": len(records),
            "holders": part.holders,
            "missing": part.missing,
            "trust_anchors": part.trust_anchors if len(records) == len(part.records) else {},
        }
        for part, records in sorted(parts, key=lambda each: -len(each[1]))[:_MOST_KINDS]
    ]
    return {
        "compared": list(comparison.counts),
        "disputed": sum(comparison.disputed.values()),
        "kinds": kinds,
        "more_kinds": len(parts) - len(kinds),
    } | paged(sum(len(records) for _, records in parts), page, rows)
