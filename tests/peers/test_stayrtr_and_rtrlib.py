"""The main job against other programs: StayRTR serves the records, and RTRlib judges the verdicts."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import made_up, real
from benchmarks.replay import Replay
from benchmarks.rtrlib import rtrlib_validate
from benchmarks.table import verdicts
from rpki_supervisor import ClientConfig, Supervisor
from rpki_supervisor.testing import wait_for_status
from tests.support.peers import StayRtr, needed

pytestmark = pytest.mark.timeout(300)


def made_up_world(folder):
    before = made_up.vrps(10_000)
    added, removed = made_up.delta(before, 0)
    after = (before - removed[:6] + added[:9]).sorted()
    routes = made_up.routes(after, 20_000) + added + removed
    counts = np.bincount(verdicts(after, routes)).tolist()
    return SimpleNamespace(
        earlier=made_up.write_export(folder / "earlier.json", before),
        later=made_up.write_export(folder / "later.json", after),
        routes=routes,
        counts=dict(zip(("valid", "not-found", "invalid"), counts, strict=True)),
    )


def real_world(folder, data):
    earlier, later = (real.as_if_fresh(path, folder / path.stem) for path in real.exports(data)[-2:])
    counts = {"valid": 643_628, "not-found": 548_614, "invalid": 54_954}
    return SimpleNamespace(earlier=earlier, later=later, routes=real.routes(data), counts=counts)


@pytest.fixture(scope="module", params=["made-up", "real"])
def world(request, tmp_path_factory):
    """Two exports that are +9 and -6 VRPs apart, and routes with RTRlib's verdicts against the later one."""
    folder = tmp_path_factory.mktemp("world")
    if request.param == "real":
        world = real_world(folder, request.getfixturevalue("real_data"))
    else:
        world = made_up_world(folder)
    world.vrps = real.vrps(world.later)
    with Replay(world.vrps) as cache:
        routes_file = made_up.write_routes(folder / "routes.txt", world.routes)
        world.codes = needed(rtrlib_validate)(cache.port, routes_file).codes
    return world


def assert_answers_as_rtrlib(supervisor, world):
    prefixes, origins = world.routes.prefixes(), world.routes.asn.tolist()
    batch = supervisor.validate_many(prefixes, origins)
    assert len(supervisor.snapshot().vrps) == len(world.vrps)
    assert batch.counts() == world.counts
    np.testing.assert_array_equal(batch.codes, world.codes)
    assert list(map(supervisor.validate, prefixes, origins)) == list(batch)


def triples(vrps):
    return {(vrp.prefix, vrp.max_length, vrp.asn) for vrp in vrps}


def test_verdicts_from_a_json_export_are_those_of_rtrlib(world):
    with Supervisor.start(ClientConfig.of(str(world.later))) as supervisor:
        supervisor.wait_ready(timeout=120)
        assert_answers_as_rtrlib(supervisor, world)


def test_verdicts_through_stayrtr_are_those_of_rtrlib(world):
    with (
        StayRtr(world.later, refresh=3600) as cache,
        Supervisor.start(ClientConfig.of(cache.url)) as supervisor,
    ):
        supervisor.wait_ready(timeout=120)
        assert_answers_as_rtrlib(supervisor, world)


def test_a_new_export_in_stayrtr_arrives_as_a_delta_with_no_full_reload(world):
    with (
        StayRtr(world.earlier, "-loglevel", "debug") as cache,
        Supervisor.start(ClientConfig.of(cache.url)) as supervisor,
    ):
        supervisor.wait_ready(timeout=120)
        before, since = supervisor.snapshot(), cache.mark()
        cache.replace(world.later)
        wait_for_status(supervisor, lambda status: status.counts["vrps"] == len(world.vrps), 120)
        delta = before.diff(supervisor.snapshot())

        cache.wait_for("Received PDU Reset Query")
        cache.wait_for("Received PDU Serial Query", since=since)
        assert not [line for line in cache.lines[since:] if "Reset" in line or "Accepted" in line]
        earlier = real.vrps(world.earlier)
        assert (len(delta.added.vrps), len(delta.removed.vrps)) == (9, 6)
        assert triples(delta.added.vrps) == set((world.vrps - earlier).triples())
        assert triples(delta.removed.vrps) == set((earlier - world.vrps).triples())
        assert_answers_as_rtrlib(supervisor, world)
