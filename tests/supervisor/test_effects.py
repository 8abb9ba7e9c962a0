"""What each kind of change does to the running sources."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rpki_supervisor import Aspa, ClientConfig, DataUnavailableError, Slurm
from rpki_supervisor.rtr.pdu import ErrorCode
from rpki_supervisor.testing import wait_for_status
from tests.rtr.wire import error, pdu
from tests.support.running import (
    A,
    B,
    C,
    all_healthy,
    apply,
    caught_up,
    config,
    group,
    json_source,
    many,
    single,
    until,
    verdict,
    write_export,
)


def test_an_added_source_joins_as_not_loaded_and_displaces_nobody(start, cache):
    a, b = cache([A]), cache([B])
    sup = start(config(group("old", 5, a.source("a"))))
    sup.wait_ready()
    hold = b.hold()
    apply(sup, config(group("old", 5, a.source("a")), group("new", 1, b.source("b"))))
    hold.wait()
    status = sup.get_status()
    assert (status.sources["b"].state, status.sources["b"].counts, status.active_group) == (
        "not-loaded",
        {},
        "old",
    )
    hold.release()
    sup.wait_ready(source="b")
    assert (verdict(sup, A), verdict(sup, B)) == ("not-found", "valid")


def test_a_removed_sources_records_go_unless_another_holds_them(start, cache):
    a, b = cache([A, C]), cache([B, C])
    sup = start(single(a.source("a"), b.source("b")))
    all_healthy(sup)
    before = sup.snapshot()
    apply(sup, single(a.source("a")))
    assert [verdict(sup, vrp) for vrp in (A, B, C)] == ["valid", "not-found", "valid"]
    assert verdict(before, B) == "valid"
    b.wait_for(lambda cache: not cache.routers)


@pytest.mark.parametrize("empty", [ClientConfig(), single()])
def test_without_sources_it_runs_unavailable_until_one_comes(start, cache, empty):
    a = cache([A])
    sup = start(single(a.source("a")))
    sup.wait_ready()
    assert apply(sup, empty).leaves_no_data
    with pytest.raises(DataUnavailableError, match="no source"):
        verdict(sup, A)
    with pytest.raises(TimeoutError, match="no sources"):
        sup.wait_ready(0.01)
    apply(sup, single(a.source("a")))
    sup.wait_ready()
    assert verdict(sup, A) == "valid"


def test_priorities_and_membership_change_at_once_and_keep_the_sessions(start, cache):
    a, b = cache([A]), cache([B])
    sup = start(config(group("x", 1, a.source("a")), group("y", 2, b.source("b"))))
    all_healthy(sup)
    apply(sup, config(group("x", 3, a.source("a")), group("y", 2, b.source("b"))))
    assert (sup.get_status().active_group, verdict(sup, B)) == ("y", "valid")
    apply(sup, config(group("y", 2, b.source("b"), a.source("a"))))
    assert (verdict(sup, A), verdict(sup, B)) == ("valid", "valid")
    assert (a.connections, b.connections, len(a.queries), sup.get_status().failovers) == (1, 1, 1, 0)


def test_a_replaced_source_starts_with_no_data_and_no_session(start, cache):
    a = cache([A])
    sup = start(single(a.source("a")))
    old = all_healthy(sup).sources["a"]
    hold = a.hold()
    assert apply(sup, single(a.source("a", trust_profile_id="new"))).restarted_source_ids == ("a",)
    hold.wait()
    new = sup.get_status().sources["a"]
    assert (new.state, new.session, new.deadline) == ("not-loaded", None, None)
    assert new.incarnation > old.incarnation and a.queries[-1].reset
    with pytest.raises(DataUnavailableError):
        verdict(sup, A)


@pytest.mark.parametrize("end", ["synced", "time is up", "own deadline"])
def test_a_handover_answers_from_the_old_data_until_it_ends(start, cache, clock, end):
    a, b = cache([A], refresh=500, retry=500, expire=600), cache([B])
    sup = start(single(a.source("a")))
    all_healthy(sup)
    hold = b.hold()
    receipt = apply(
        sup, single(b.source("a", query_timeout=9999)), handover=100 if end == "time is up" else 900
    )
    hold.wait()
    a.wait_for(lambda cache: not cache.routers)
    clock.advance(99)
    assert (
        not receipt.leaves_no_data and verdict(sup, A) == "valid" and sup.get_status().sources["a"].handover
    )
    with pytest.raises(TimeoutError):
        sup.wait_ready(0, source="a")
    if end == "synced":
        hold.release()
        sup.wait_ready(source="a")
        assert (verdict(sup, A), verdict(sup, B)) == ("not-found", "valid")
    else:
        clock.advance(1 if end == "time is up" else 501)
        with pytest.raises(DataUnavailableError):
            verdict(sup, A)


def test_new_freshness_settings_judge_the_old_input_by_its_own_time(start, clock, tmp_path):
    path = write_export(tmp_path / "a.json", [A], modified=clock.wall())
    sup = start(single(json_source("a", path, poll_interval=9999)))
    generated = all_healthy(sup).sources["a"].generated_at
    clock.advance(1000)
    write_export(path, [A], modified=clock.wall())
    assert apply(sup, single(json_source("a", path, max_age=2000))).restarted_source_ids == ("a",)
    assert until(sup, "a", state="healthy").deadline == generated + 2000
    apply(sup, single(json_source("a", path, max_age=500)))
    assert "max_age" in until(sup, "a", state="failed").last_error


def test_timeouts_change_on_the_open_session_and_a_query_keeps_its_own(start, cache, clock):
    a = cache([A])
    sup = start(single(a.source("a", query_timeout=100)))
    before = all_healthy(sup).sources["a"]
    hold = a.hold(0)
    sup.refresh()
    hold.wait()
    receipt = apply(sup, single(a.source("a", query_timeout=10, check_order=True)))
    assert until(sup, "a", acknowledged_revision=2).deadline == before.deadline
    clock.advance(50)
    hold.release()
    after = until(sup, "a", updates=2, activity="idle")
    assert (receipt.restarted_source_ids, after.errors, a.connections) == ((), 0, 1)

    hold = a.hold(0)
    sup.refresh()
    hold.wait()
    clock.advance(10)
    assert "query_timeout" in until(sup, "a", errors=1).last_error


def test_a_new_poll_interval_moves_the_next_poll_and_no_deadline(start, clock, tmp_path):
    source = json_source("a", tmp_path / "a.json", [A], poll_interval=3000)
    sup = start(single(source))
    before = all_healthy(sup).sources["a"]
    apply(sup, single(replace(source, poll_interval=20)))
    after = until(sup, "a", acknowledged_revision=2)
    assert (after.next_try, after.deadline) == (clock.wall() + 20, before.deadline)


def test_required_decides_which_group_is_usable(start, cache):
    old, new = cache([A], max_version=1), cache([B], aspas=[Aspa(64496, (64497,))])
    sup = start(config(group("x", 1, old.source("old")), group("y", 2, new.source("new"))))
    assert all_healthy(sup).active_group == "x"
    with pytest.raises(DataUnavailableError, match="ASPA"):
        sup.verify_path([64497, 64496], role="customer")
    with pytest.raises(TimeoutError):
        sup.wait_ready(0, required=["aspas"])
    apply(sup, required={"vrps", "aspas"})
    assert sup.wait_ready(0).active_group == "y"
    assert sup.verify_path([64497, 64496], role="customer").value == "valid"


def test_slurm_rules_change_with_the_revision_and_are_no_data_by_themselves(start, cache, tmp_path):
    rules = tmp_path / "slurm.json"
    rules.write_text(
        '{"slurmVersion": 1, "validationOutputFilters": {"prefixFilters": [{"asn": 64496}],'
        ' "bgpsecFilters": []},'
        ' "locallyAddedAssertions": {"prefixAssertions": [{"prefix": "198.51.100.0/24", "asn": 64497}],'
        ' "bgpsecAssertions": []}}'
    )
    a = cache([A])
    sup = start(single(a.source("a")))
    sup.wait_ready()
    apply(sup, slurm=Slurm.load(rules))
    assert (verdict(sup, A), verdict(sup, B), verdict(sup.snapshot("a"), A)) == (
        "not-found",
        "valid",
        "valid",
    )
    a.update(add=[C])
    caught_up(sup, "a", a)
    assert set(sup.snapshot().vrps) == {B, C} and a.connections == 1
    apply(sup, groups=())
    with pytest.raises(DataUnavailableError):
        verdict(sup, B)


def test_a_later_group_gets_the_start_window_in_force_when_it_is_added(start, cache, clock):
    a, b = cache([A]), cache([B])
    sup = start(config(group("old", 5, a.source("a"))))
    all_healthy(sup)
    hold = b.hold()
    apply(sup, config(group("old", 5, a.source("a")), group("new", 1, b.source("b")), startup_timeout=5))
    hold.wait()
    clock.advance(6)
    hold.release()
    assert wait_for_status(sup, lambda s: s.groups["new"].healthy).active_group == "old"
    clock.advance(60)
    assert sup.get_status().active_group == "new"


def test_a_wait_under_way_keeps_its_own_terms_and_a_later_one_takes_the_new(start, cache, monkeypatch):
    a, waiting = cache([A], max_version=1), threading.Event()
    sup = start(single(required={"vrps", "aspas"}, startup_timeout=20))
    listening = sup.engine.publisher.listening
    monkeypatch.setattr(sup.engine.publisher, "listening", lambda wake: waiting.set() or listening(wake))
    with ThreadPoolExecutor(1) as pool:
        earlier = pool.submit(sup.wait_ready)
        assert waiting.wait(10)
        apply(sup, startup_timeout=0, required={"vrps"})
        with pytest.raises(TimeoutError, match="after 0 s"):
            sup.wait_ready()
        apply(sup, groups=single(a.source("a")).groups)
        sup.wait_ready(10)
        with pytest.raises(TimeoutError):
            earlier.result(0.1)
        apply(sup, groups=single(cache([A], aspas=[Aspa(64496, [64497])]).source("b")).groups)
        assert "aspas" in earlier.result(10).counts


def test_a_handover_does_not_make_a_failed_source_look_healthy(start, cache):
    a, b, successor = cache([A]), cache([B]), cache([C])
    spare = group("spare", 2, b.source("b"))
    sup = start(config(group("main", 1, a.source("a"), failback_delay=0), spare))
    all_healthy(sup)
    a.stop()
    until(sup, "a", state="degraded")
    with successor.hold():
        apply(sup, config(group("main", 1, successor.source("a"), failback_delay=0), spare), handover=60)
        status = sup.get_status()
        assert status.sources["a"].handover and status.active_group == "spare"


@pytest.mark.parametrize("count", [0, 1])
def test_a_successor_is_not_judged_by_the_data_that_was_handed_over(start, clock, tmp_path, count):
    old = write_export(tmp_path / "old.json", many(1000), generated=clock.wall())
    new = write_export(tmp_path / "new.json", many(count), generated=clock.wall() - 60)
    sup = start(single(json_source("a", old)))
    all_healthy(sup)
    apply(sup, single(json_source("a", new)), handover=600)
    status = until(sup, "a", updates=1)
    assert (status.counts.get("vrps", 0), status.errors, status.healthy) == (count, 0, bool(count))


def test_a_successor_that_shuts_down_does_not_take_the_handed_over_data_along(start, cache):
    a, successor = cache([A]), cache([B])
    sup = start(single(a.source("a")))
    all_healthy(sup)
    successor.reply_with(pdu(2, 3) + error(ErrorCode.CACHE_SHUTDOWN), close=True)
    apply(sup, single(successor.source("a")), handover=600)
    assert until(sup, "a", errors=1).handover and verdict(sup, A) == "valid"
