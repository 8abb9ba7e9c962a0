"""What a watch has to report: the difference between what it has reported and what is true now.

A watch never reports an event. It compares, so a delta, a failover, the return of data, a new route file and
a restart of the daemon are all the same case. Nothing is reported twice, and nothing is missed when updates
are skipped. While there is no data the last verdicts are kept, so that the return of data reports only the
routes that differ from before.

There is no I/O, no thread and no clock here.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.incidents import Incident
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.tables.dataset import Dataset, Delta
from rpki_supervisor.model.tables.vrp_block import Rows, pack_keys
from rpki_supervisor.model.tables.vrp_keys import Keys
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.text.prefixes import BITS
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.model.validate.rov import VrpIndex
from rpki_supervisor.model.validate.verdicts import INVALID_CODE, VALID_CODE
from rpki_supervisor.model.validate.watch import NO_DATA_CODE, RouteChanges, WatchedRoutes
from rpki_supervisor.service.watches.route_files import LoadedRoutes
from rpki_supervisor.service.watches.vrp_selector import VrpSelector

EXPIRY_WARNING_SECONDS = 1800
_EXPIRY_ALERT_SPACING = 60
"""In a stale export some VRP comes within the warning time every second. They are reported together."""
_NO_ROWS: NDArray[np.intp] = np.empty(0, np.intp)


@dataclass(frozen=True, eq=False, kw_only=True)
class Reported:
    """The state of things as a watch last reported it. This is what outlasts a restart."""

    routes: Routes = field(default_factory=lambda: Routes.concat([]))
    """They are distinct and sorted, as `Routes.distinct` leaves them."""
    codes: NDArray[np.uint8] = field(default_factory=lambda: np.empty(0, np.uint8))
    """The verdicts when there last was data."""
    expiring: NDArray[np.intp] = field(default_factory=lambda: _NO_ROWS)
    """The rows whose coming expiry has been reported."""
    filter: VrpSelector = field(default_factory=lambda: VrpSelector((), ()))
    vrps: VrpTable = VrpTable.EMPTY
    """What `filter` selected when there last was data."""
    has_data: bool = True
    group: str | None = None
    incidents: frozenset[tuple[str, str]] = frozenset()
    broken_files: frozenset[str] = frozenset()


class Observation(NamedTuple):
    """What the supervisor has published, and the time in Unix seconds."""

    snapshot: Snapshot
    incidents: tuple[Incident, ...]
    utc: float
    previous: Snapshot | None = None
    """The snapshot with data that came before."""
    delta: Delta | None = None
    """The change from `previous`, if there is data."""


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What differs from the last report. It is false if nothing does."""

    routes: RouteChanges | None = None
    """The changed verdicts. An invalid route that is new to the watch has no verdict before."""
    expiring: RouteChanges | None = None
    """The verdicts that will change within the warning time, unless a VRP is renewed."""
    added: VrpTable = VrpTable.EMPTY
    removed: VrpTable = VrpTable.EMPTY
    data: str | None = None
    """It is `lost` or `returned`."""
    previous_group: str | None = None
    """The group that answered before, if another one does now."""
    began: tuple[Incident, ...] = ()
    ended: tuple[tuple[str, str], ...] = ()
    broken: Mapping[str, str] = field(default_factory=dict)
    repaired: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return any(vars(self).values())


class Tracker:
    """Moves one watch's `reported` on from moment to moment. It is for one thread."""

    def __init__(self, reported: Reported) -> None:
        self.reported = reported
        self._watched: WatchedRoutes | None = None
        self._snapshot: Snapshot | None = None
        """The snapshot to which `reported` and `_watched` belong."""
        self.next_expiry_check = math.inf
        """When the next VRP comes within the warning time, in Unix seconds."""

    def advance(self, loaded: LoadedRoutes, filter: VrpSelector, observed: Observation) -> Findings:
        """What has changed since the last call. Afterwards it counts as reported."""
        old, snapshot = self.reported, observed.snapshot
        has_data = snapshot.view.records.vrps is not None
        errors = {file.path: file.error for file in loaded.files if file.error}
        # A file that has not been tried yet is neither broken nor repaired.
        good = {file.path for file in loaded.files if file.routes is not None and not file.error}
        still_broken = (old.broken_files - good) & {file.path for file in loaded.files}
        incidents = frozenset(incident.key for incident in observed.incidents)
        group = snapshot.group or old.group
        found = Findings(
            data=None if has_data == old.has_data else "returned" if has_data else "lost",
            previous_group=None if group == old.group else old.group,
            began=tuple(incident for incident in observed.incidents if incident.key not in old.incidents),
            ended=tuple(sorted(old.incidents - incidents)),
            broken={path: error for path, error in errors.items() if path not in old.broken_files},
            repaired=tuple(sorted(old.broken_files & good)),
        )
        new = replace(
            old, has_data=has_data, group=group, incidents=incidents, broken_files=still_broken.union(errors)
        )
        if has_data:
            new, found = self._with_verdicts(new, found, loaded.watched, filter, observed)
        else:
            self.next_expiry_check = math.inf
        self.reported = new
        return found

    def _with_verdicts(
        self,
        old: Reported,
        found: Findings,
        watched: WatchedRoutes,
        filter: VrpSelector,
        observed: Observation,
    ) -> tuple[Reported, Findings]:
        snapshot = observed.snapshot
        is_same = self._snapshot is not None and snapshot.view is self._snapshot.view
        delta = Delta() if is_same else observed.delta if observed.previous is self._snapshot else None
        has_new_routes = watched is not self._watched
        expiry_check = self.next_expiry_check
        # If anything below fails, the next call starts from `reported` alone.
        self._snapshot, self._watched, self.next_expiry_check = None, None, math.inf

        warned, codes = old.expiring, old.codes
        if has_new_routes:
            watched.update(snapshot)
            codes = watched.codes
            changes, warned = _against_other_routes(old, watched.routes, codes, delta)
            found = replace(found, routes=changes)
        elif not is_same and len(changes := watched.update(snapshot, delta)):
            codes, found = watched.codes, replace(found, routes=changes)

        vrps, added, removed = _selected(old, filter, snapshot.view.vrp_index.table, delta)
        found, expiring = replace(found, added=added, removed=removed), warned
        if has_new_routes or not is_same or observed.utc >= expiry_check:
            coming, expiry_check = _expiring(watched, codes, snapshot.view.vrp_index, observed.utc)
            if not np.array_equal(coming.rows, warned):
                expiring = coming.rows
                found = replace(found, expiring=coming.take(~np.isin(expiring, warned)))

        if found.expiring:
            expiry_check = max(expiry_check, observed.utc + _EXPIRY_ALERT_SPACING)
        self._snapshot, self._watched, self.next_expiry_check = snapshot, watched, expiry_check
        return replace(
            old, routes=watched.routes, codes=codes, expiring=expiring, filter=filter, vrps=vrps
        ), found


def route_keys(routes: Routes, family: int) -> Keys:
    """One key for each route of a family. Those of distinct, sorted routes are distinct and sorted."""
    rows = np.flatnonzero(routes.prefixes.family == family)
    address, origins = routes.prefixes.addresses(family, rows), routes.origins[rows]
    return pack_keys(family, Rows(address, routes.prefixes.length[rows], origins < 0, origins))


def _against_other_routes(
    old: Reported, routes: Routes, codes: NDArray[np.uint8], delta: Delta | None
) -> tuple[RouteChanges, NDArray[np.intp]]:
    """The changes worth reporting, and the rows of `routes` whose coming expiry was reported."""
    absent, start, parts = len(old.routes), 0, []
    for family in BITS:
        known, wanted = route_keys(old.routes, family), route_keys(routes, family)
        places = np.minimum(known.searchsorted(wanted), len(known) - 1)
        parts.append(np.where(known[places] == wanted if len(known) else False, start + places, absent))
        start += len(known)
    old_rows = np.concatenate(parts)
    before = np.append(old.codes, np.uint8(NO_DATA_CODE))[old_rows]
    rows = np.flatnonzero((before != codes) & ((before != NO_DATA_CODE) | (codes == INVALID_CODE)))
    warned = np.flatnonzero(np.isin(old_rows, old.expiring))
    return RouteChanges(routes, rows, before[rows], codes[rows], delta), warned


def _selected(
    old: Reported, filter: VrpSelector, vrps: VrpTable, delta: Delta | None
) -> tuple[VrpTable, VrpTable, VrpTable]:
    """What `filter` selects now, and of that what came and what went."""
    if filter is old.filter and delta is not None:
        added, removed = filter.select(delta.added.vrps), filter.select(delta.removed.vrps)
        return old.vrps.apply(added, removed), added, removed
    selected = filter.select(vrps)
    added, removed = old.vrps.diff(selected)
    # A VRP that only one of the two filters selects has not come or gone.
    return selected, old.filter.select(added), filter.select(removed)


def _expiring(
    watched: WatchedRoutes, codes: NDArray[np.uint8], index: VrpIndex, utc: float
) -> tuple[RouteChanges, float]:
    """The valid routes that only VRPs about to expire keep valid, and when to look again."""
    table, horizon = index.table, utc + EXPIRY_WARNING_SECONDS
    soon, later = [], math.inf
    for block in table.blocks if table.annotated and len(codes) else ():
        ends = block.expiries()
        # A VRP that is served past its expiry comes from an archive or a pin, and is not going to leave.
        soon.append(block.take(np.flatnonzero((ends > int(utc)) & (ends <= int(horizon)))))
        if len(beyond := ends[ends > int(horizon)]):
            later = min(later, int(beyond.min()))
    leaving = VrpTable(*soon) if soon else VrpTable.EMPTY
    rows = watched.rows_under(leaving) if leaving else _NO_ROWS
    rows = rows[codes[rows] == VALID_CODE]
    after = codes[rows]
    if len(rows):
        after = VrpIndex(table.difference(leaving), index).codes(watched.routes.take(rows))
    changes = RouteChanges(watched.routes, rows, codes[rows], after, Delta(removed=Dataset(leaving)))
    return changes.take(after != VALID_CODE), later - EXPIRY_WARNING_SECONDS
