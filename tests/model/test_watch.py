import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.records import Vrp
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.model.validate.rov import VrpIndex
from rpki_supervisor.model.validate.verdicts import Validity
from rpki_supervisor.model.validate.watch import WatchedRoutes
from tests.support.snapshots import PREFIXES, datasets, snapshot_of

ROUTES = [(prefix, origin) for origin in (1, None) for prefix in (*PREFIXES, "10.1.2.128/25", "ff00::/8")]


def covering(vrps, prefix):
    route = ipaddress.ip_network(prefix)
    return {vrp for vrp in vrps if vrp.network.version == route.version and route.subnet_of(vrp.network)}


@given(st.lists(datasets, min_size=2, max_size=5))
def test_the_changes_are_those_of_validating_everything_again(steps):
    watched = WatchedRoutes(Routes.parse(*zip(*ROUTES, strict=True)))
    old, before = Dataset(), [None] * len(ROUTES)
    for new in steps:
        snapshot, delta = snapshot_of(new), old.diff(new)
        after = [None if new.vrps is None else snapshot.validate(*route) for route in ROUTES]
        changes = list(watched.update(snapshot, delta))
        assert [(c.row, c.prefix, c.origin, c.before, c.after) for c in changes] == [
            (row, *route, before[row], after[row])
            for row, route in enumerate(ROUTES)
            if before[row] != after[row]
        ]
        for change in changes:
            if change.before is None or change.after is None:
                assert change.added == change.removed == ()
            else:
                assert set(change.added) == covering(delta.added.vrps, change.prefix)
                assert set(change.removed) == covering(delta.removed.vrps, change.prefix)
                assert change.added + change.removed
        old, before = new, after


def test_only_the_routes_that_a_delta_covers_are_checked(monkeypatch):
    watched = WatchedRoutes(Routes.parse([f"10.{n}.0.0/16" for n in range(256)], [1] * 256))
    before = snapshot_of([])
    assert {change.after for change in watched.update(before)} == {Validity.NOT_FOUND}
    after = snapshot_of([Vrp("10.4.0.0/14", 16, 2), Vrp("10.5.0.0/16", 16, 1)])
    checked, codes = [], VrpIndex.codes
    monkeypatch.setattr(
        VrpIndex, "codes", lambda index, routes: checked.append(len(routes)) or codes(index, routes)
    )
    changes = watched.update(after, before.diff(after))
    assert (checked, changes.rows.tolist(), changes.after.tolist()) == ([4], [4, 5, 6, 7], [2, 0, 2, 2])


def test_a_malformed_route_is_not_watched():
    with pytest.raises(InvalidInputError, match="row 1"):
        WatchedRoutes(Routes.parse(["10.0.0.0/8", "10/8"], [1, 1], errors="mark"))
