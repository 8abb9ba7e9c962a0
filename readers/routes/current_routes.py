"""The distinct routes of a file, without those that a newer dump in the same file has withdrawn.

BIRD and GoBGP append each dump of a table to one file. The older dumps in it are history: a route that is
only there must not be watched, nor be given a ROA. But one file may also hold dumps that belong together, of
several routers, tables or address families. So a dump is left out only for a newer one that names the same
router and table, and has routes of a family in common with it.

Repeats and old dumps are dropped on the way, so that they fill no memory.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.text.prefixes import BITS
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.readers.routes.route_rows import RouteRows, TableDump

_MOST_UNSORTED = 2_000_000
_NO_DUMP = TableDump(b"", 0, 0)


class _DumpedRoutes:
    """The routes of one dump so far."""

    def __init__(self) -> None:
        self.families: set[int] = set()
        self.parts: list[Routes] = []
        self._unsorted = 0

    def add(self, routes: Routes) -> None:
        self.families.update(family for family in BITS if family in routes.prefixes.family)
        self.parts.append(routes)
        self._unsorted += len(routes)
        if self._unsorted > max(len(self.parts[0]), _MOST_UNSORTED):
            self.parts, self._unsorted = [Routes.concat(self.parts).distinct()], 0


def current_routes(
    batches: Iterator[RouteRows], wanted: Callable[[RouteRows], NDArray[np.bool_] | None] = lambda _: None
) -> Routes:
    """The distinct routes of `batches`, sorted. `wanted` sees each batch, and may choose some of its rows."""
    tables: dict[bytes, dict[int, _DumpedRoutes]] = {}
    for batch in batches:
        routes, positions = batch.routes, batch.positions
        if (rows := wanted(batch)) is not None and not rows.all():
            routes, positions = routes.take(rows), positions[rows]
        dumps = _NO_DUMP, *batch.table_dumps
        starts = [0, *positions.searchsorted([dump.record for dump in batch.table_dumps]).tolist(), None]
        for dump, (start, stop) in zip(dumps, pairwise(starts), strict=True):
            if len(part := routes.take(slice(start, stop))):
                by_time = tables.setdefault(dump.table, {})
                if dump.time not in by_time:
                    _drop_outdated(by_time)
                by_time.setdefault(dump.time, _DumpedRoutes()).add(part)
    for by_time in tables.values():
        _drop_outdated(by_time)
    parts = [part for by_time in tables.values() for dump in by_time.values() for part in dump.parts]
    tables.clear()
    routes = Routes.concat(parts)
    parts.clear()
    return routes.distinct()


def _drop_outdated(by_time: dict[int, _DumpedRoutes]) -> None:
    newer: set[int] = set()
    for time in sorted(by_time, reverse=True):
        families = by_time[time].families
        if families & newer:
            del by_time[time]
        newer |= families
