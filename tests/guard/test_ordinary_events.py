"""Nothing fires on what happens every day, and nothing leaves routers worse off than plain failover would."""

import json
import lzma
from contextlib import suppress
from dataclasses import replace

import pytest

from rpki_supervisor import InvalidInputError, Vrp, VrpTable, load_snapshot
from rpki_supervisor.testing import wait_for_status
from tests.support.running import caught_up, config, group, json_source, single, until, verdict, write_export
from tests.support.stores import table
from tests.support.validators import (
    ANCHORS,
    APNIC,
    FULL,
    HOUR,
    LASTING,
    WITHOUT_APNIC,
    incidents,
    roa,
    serve,
    settled,
    with_spare,
)


def nothing_fired(sup):
    return not incidents(sup) and not any("accept" in notice.text for notice in sup.get_status().notices)


def test_a_validator_restarts(start, cache, clock):
    main, spare = cache(FULL), cache(FULL)
    sup = settled(start(with_spare(main, spare)))
    main.restart()
    until(sup, "a", activity="waiting")
    sup.refresh("a")
    caught_up(sup, "a", main)
    clock.advance(60)
    assert (sup.get_status().active_group, sup.snapshot().vrps) == ("main", FULL) and nothing_fired(sup)


@pytest.mark.parametrize("ahead", ["a", "b"])
def test_one_validator_lags_by_half_an_hour(start, cache, clock, ahead):
    caches = {id: cache(FULL, **LASTING) for id in "ab"}
    sup, behind = settled(start(with_spare(*caches.values()))), "ab".replace(ahead, "")
    states = [VrpTable.union([FULL.page(40 * n, len(FULL)), table(50 * n, first=60_000)]) for n in range(20)]
    for n in range(1, 20):
        clock.advance(600)
        serve(sup, ahead, caches[ahead], states[n]), serve(sup, behind, caches[behind], states[max(n - 3, 0)])
        assert sup.get_status().active_group == "main"
    assert nothing_fired(sup)


def test_a_spare_has_the_as0_trust_anchors(start, cache, clock):
    main, spare = cache(FULL, **LASTING), cache(VrpTable.union([FULL, table(20_000, 0, 60_000)]), **LASTING)
    sup = settled(start(with_spare(main, spare)))
    for n in range(1, 5):
        clock.advance(HOUR)
        serve(sup, "b", spare, VrpTable.union([FULL, table(20_000 - 2000 * n, 0, 60_000 + 3000 * n)]))
    assert sup.get_status().active_group == "main" and nothing_fired(sup)


def test_a_group_has_a_source_for_each_trust_anchor(start, cache, clock):
    parts = ANCHORS | {"twin": table(2000, first=60_000)}  # as large as another, which never changes
    caches = {name: cache(vrps, **LASTING) for name, vrps in parts.items()}
    sup = settled(start(single(*(each.source(name) for name, each in caches.items()))))
    for number in range(4):
        clock.advance(HOUR)
        caches["twin"].update(add=[roa(number)])
        caught_up(sup, "twin", caches["twin"])
    assert sup.get_status().healthy and nothing_fired(sup)
    caches["apnic"].stop()
    until(sup, "apnic", state="degraded")
    clock.advance(HOUR)
    assert not FULL.difference(sup.snapshot().vrps) and not sup.get_status().healthy


@pytest.mark.parametrize("spare_has_it", [False, True])
def test_a_mistake_is_withdrawn_again(start, cache, clock, spare_has_it):
    main, spare = cache(FULL, **LASTING), cache(FULL, **LASTING)
    sup = settled(start(with_spare(main, spare)))
    mistaken = VrpTable.union([FULL, table(60_000, 64511, 60_000)])
    for _ in range(2):
        serve(sup, "a", main, mistaken), serve(sup, "b", spare, mistaken if spare_has_it else FULL)
        clock.advance(HOUR - 1)
        serve(sup, "a", main, FULL)
        assert (sup.get_status().active_group, sup.snapshot().vrps) == ("main", FULL)
        serve(sup, "b", spare, FULL)
    assert not [notice for notice in sup.get_status().notices if "accept a" in notice.text]


@pytest.mark.parametrize("first", ["a", "b"])
def test_a_real_mass_revocation_goes_through_once_both_validators_have_it(start, cache, clock, first):
    caches = {id: cache(FULL, **LASTING) for id in "ab"}
    sup, second = settled(start(with_spare(*caches.values()))), "ab".replace(first, "")
    serve(sup, first, caches[first], WITHOUT_APNIC)
    clock.advance(600)
    serve(sup, second, caches[second], WITHOUT_APNIC)
    assert (sup.snapshot().vrps, incidents(sup)) == (WITHOUT_APNIC, set())


@pytest.mark.parametrize("stuck_for", [0, 3 * HOUR])
def test_a_real_mass_revocation_beside_a_stuck_spare(start, cache, clock, stuck_for):
    main, spare = cache(FULL, **LASTING), cache(FULL, **LASTING)
    sup = settled(start(with_spare(main, spare)))

    def publish_roas(seconds, numbers):
        for number in numbers:
            clock.advance(seconds / 3)
            main.update(add=[roa(number)])
            caught_up(sup, "a", main)

    publish_roas(stuck_for, range(3 if stuck_for else 0))
    main.update(remove=APNIC)
    caught_up(sup, "a", main)
    publish_roas(HOUR if stuck_for else 2 * HOUR, range(3, 6))
    assert (sup.get_status().active_group, incidents(sup)) == ("main", {("frozen", "b")})
    assert not sup.snapshot().vrps.intersection(APNIC) and verdict(sup, roa(5)) == "valid"


def test_expiry_confirms_no_loss(start, cache, clock, tmp_path):
    full, now = table(5000), int(clock.wall())
    file = write_export(
        tmp_path / "b.json",
        [*(replace(v, expires=now + 60) for v in full.page(0, 600)), *full.page(600, 5000)],
        now,
    )
    main = cache(full, **LASTING)
    sup = settled(
        start(config(group("main", 1, main.source("a")), group("spare", 2, json_source("b", file))))
    )
    serve(sup, "a", main, full.page(600, 5000))
    clock.advance(60)
    wait_for_status(sup, lambda status: status.sources["b"].counts["vrps"] == 4400)
    assert sup.snapshot().vrps == full and sup.get_status().sources["a"].held == 600


def test_two_real_exports_in_a_row_give_no_hold(start, cache, clock, real_data):
    earlier, later = (load_snapshot(path).vrps for path in sorted(real_data.glob("global/*.bz2")))
    main = cache(earlier)
    sup = settled(start(single(main.source("a"))))
    clock.advance(1800)
    serve(sup, "a", main, later)
    assert sup.snapshot().vrps == later and nothing_fired(sup)


def test_three_years_of_dn42_give_exactly_one_hold(start, cache, clock, real_data):
    with lzma.open(real_data / "series/dn42_series.jsonl.xz", "rt") as lines:
        first, *steps = map(json.loads, lines)

    def well_formed(rows):
        """A few of the prefixes have bits set past their length, and no validator would pass those on."""
        for row in rows:
            with suppress(InvalidInputError):
                yield Vrp(*row)

    main = cache(well_formed(first["added"]), **LASTING)
    sup, time, holds = settled(start(single(main.source("a")))), first["time"], []
    for step in steps:
        while (gap := min(step["time"] - time, 80_000)) > 0:
            clock.advance(gap)
            time += gap
            if gap == 80_000 or step["time"] == time:
                updates = sup.get_status().sources["a"].updates
                sup.refresh()
                wait_for_status(sup, lambda status, seen=updates: status.sources["a"].updates > seen)
        before = incidents(sup)
        main.update(well_formed(step["added"]), well_formed(step["removed"]))
        status = caught_up(sup, "a", main)
        holds += [status.held] if incidents(sup) - before else []
    assert (len(steps) + 1, holds) == (874, [1095])
