"""What a watch reports, and that it reports nothing twice: an unwanted alert would precede the next one."""

import logging
import random
import sys
import threading
from unittest.mock import patch

import pytest

from benchmarks.mrt_writer import attributes, peer_table, rib
from rpki_supervisor import Vrp, WatchService
from rpki_supervisor.service.watches import route_files, saved, watches
from rpki_supervisor.service.watches.route_files import RouteFiles
from rpki_supervisor.service.watches.vrp_selector import VrpSelector
from rpki_supervisor.testing import wait_for_status
from rpki_supervisor.transports.cancel import Cancel
from tests.support.running import (
    A,
    B,
    C,
    all_healthy,
    caught_up,
    config,
    group,
    json_source,
    many,
    poll,
    single,
    write_export,
)
from tests.support.webhooks import steps, write_routes

HIJACK = Vrp(A.prefix, 24, 64511)
A_INVALID = (A.prefix, A.asn, "valid", "invalid")


def watch_when(sup, predicate):
    return wait_for_status(sup, lambda status: predicate(status.watches["mine"])).watches["mine"]


@pytest.fixture
def upstream(cache):
    return cache([A, B, C])


@pytest.fixture
def sup(start, upstream):
    supervisor = start(single(upstream.source("a")))
    all_healthy(supervisor)
    return supervisor


def test_one_update_is_one_alert_with_the_vrps_responsible(sup, upstream, watching, receiver, caplog):
    with watching(sup):
        upstream.set(vrps=[HIJACK, C])
        alert = receiver.next()
        status = watch_when(sup, lambda watch: watch.webhook.delivered)
    assert steps(alert) == [A_INVALID, (B.prefix, B.asn, "valid", "not-found")]
    assert (alert["watch"], alert["level"], alert["cause"]) == ("mine", "warning", "data_changed")
    assert alert["counts"] == status.counts == {"valid": 0, "not-found": 1, "invalid": 1}
    assert alert["routes"]["counts"] == {"valid to invalid": 1, "valid to not-found": 1}
    assert [vrp["asn"] for vrp in alert["routes"]["listed"][0]["added"]] == [64511]
    assert alert["text"].splitlines() == [
        "RPKI watch `mine`: 1 route became invalid, 1 route became not-found.",
        "```",
        f"192.0.2.0/24 AS64496: valid to invalid (added {HIJACK}, removed {A})",
        f"198.51.100.0/24 AS64497: valid to not-found (removed {B})",
        "```",
    ]
    assert (status.alerts, status.last_alert) == (1, "1 route became invalid, 1 route became not-found")
    assert [r.levelno for r in caplog.records if "valid to invalid" in r.message] == [logging.WARNING]


def test_an_alert_about_many_routes_counts_all_and_lists_the_worst(start, cache, watching, receiver, mine):
    vrps = many(400)
    upstream = cache(vrps)
    sup = start(single(upstream.source("a")))
    write_routes(mine, *vrps)
    with watching(sup):
        upstream.set(vrps=[Vrp(vrps[-1].prefix, 24, 1)])
        alert = receiver.next()
    assert (alert["routes"]["total"], len(steps(alert))) == (400, 100)
    assert steps(alert)[0] == (vrps[-1].prefix, 65000, "valid", "invalid")
    assert "and 390 more" in alert["text"]


def test_vrps_for_its_prefixes_and_asns_are_reported_whichever_as_they_name(
    sup, upstream, watching, receiver
):
    around, inside, by_asn = (
        Vrp("192.0.0.0/16", 16, 1),
        Vrp("192.0.2.128/25", 25, 2),
        Vrp("10.0.0.0/8", 8, C.asn),
    )
    deep, beside = Vrp("2001:db9::100/120", 120, 3), Vrp("2001:db9::200/120", 120, 3)
    with watching(sup, prefixes=[A.prefix, "2001:db9::100/121"], asns=[f"AS{C.asn}"]):
        upstream.set(vrps=[A, B, HIJACK, around, inside, by_asn, deep, beside, Vrp("192.0.3.0/24", 24, 4)])
        alert = receiver.next()
        assert watch_when(sup, lambda watch: watch.alerts).vrps == 6
    added = {(vrp["prefix"], vrp["asn"]) for vrp in alert["added"]["listed"]}
    assert added == {(vrp.prefix, vrp.asn) for vrp in (HIJACK, around, inside, by_asn, deep)}
    assert [vrp["prefix"] for vrp in alert["removed"]["listed"]] == [C.prefix]
    assert not steps(alert)


def test_a_changed_watch_does_not_report_what_it_newly_follows(sup, upstream, watching, receiver, mine):
    with watching(sup, asns=[A.asn]) as watches:
        watches.configure(
            [WatchService(id="mine", routes=[mine], asns=[B.asn, C.asn], webhook=receiver.hook)]
        )
        watch_when(sup, lambda watch: watch.vrps == 2)
        upstream.set(vrps=[A, B])
        alert = receiver.next()
    assert (alert["added"]["total"], alert["removed"]["total"]) == (0, 1)


def test_a_route_is_reported_once_before_its_last_vrp_expires(start, clock, tmp_path, watching, receiver):
    now = int(clock.wall())
    last, spared = Vrp(A.prefix, 24, A.asn, expires=now + 3000), Vrp(B.prefix, 24, B.asn, expires=now + 3000)
    vrps = [last, HIJACK, spared, Vrp("198.51.0.0/16", 24, B.asn, expires=now + 90000)]
    sup = start(
        single(json_source("a", tmp_path / "vrps.json", vrps, poll_interval=86400, stale_after=80000))
    )
    with watching(sup):
        clock.advance(1199)
        clock.advance(1)
        alert = receiver.next()
        assert (alert["cause"], steps(alert, "expiring"), steps(alert)) == ("time", [A_INVALID], [])
        assert f"becomes invalid when {A} expires at" in alert["text"]
        assert watch_when(sup, lambda watch: watch.alerts).expiring == 1
        write_export(tmp_path / "vrps.json", [*vrps, C])
        poll(sup, "a")
    with watching(sup):
        clock.advance(1801)
        alert = receiver.next()
        assert (alert["cause"], steps(alert), alert["expiring"]["total"]) == ("expired", [A_INVALID], 0)


def test_the_return_of_data_reports_only_what_differs(start, clock, tmp_path, watching, receiver):
    file = write_export(tmp_path / "vrps.json", [A, B], generated=clock.wall())
    sup = start(single(json_source("a", file, max_age=1000, poll_interval=86400)))
    with watching(sup):
        clock.advance(1001)
        lost = receiver.next()
        assert watch_when(sup, lambda watch: watch.alerts).counts == {}
        write_export(file, [HIJACK, B], generated=clock.wall())
        poll(sup, "a")
        back = receiver.next()
    assert (lost["data"], lost["level"], steps(lost)) == ("lost", "warning", [])
    assert (back["data"], steps(back)) == ("returned", [A_INVALID])


def test_a_start_without_data_is_reported_after_the_startup_timeout(
    start, clock, tmp_path, watching, receiver
):
    sup = start(single(json_source("a", tmp_path / "missing.json"), startup_timeout=30))
    with watching(sup, checked=False):
        assert not watch_when(sup, lambda watch: watch.routes).alerts
        clock.advance(30)
        assert receiver.next()["data"] == "lost"


def test_a_failover_is_one_alert_with_the_verdicts_that_it_changes(start, cache, watching, receiver):
    main, spare = cache([A, B]), cache([HIJACK, B])
    sup = start(config(group("main", 1, main.source("a")), group("spare", 2, spare.source("b"))))
    all_healthy(sup)
    with watching(sup):
        main.close()
        alert = receiver.next()
    assert (alert["cause"], alert["previous_group"], alert["group"]) == ("failover", "main", "spare")
    assert steps(alert) == [A_INVALID]


def test_a_hold_says_how_many_routes_it_protects(start, cache, clock, watching, receiver, mine):
    vrps, also_covers = many(2000), Vrp("10.0.0.0/23", 24, 65000)
    upstream = cache([*vrps, also_covers])
    sup = start(single(upstream.source("a")))
    write_routes(mine, *vrps[:10], *vrps[-5:])
    with watching(sup):
        upstream.set(vrps=[*vrps[600:], also_covers])
        alert = receiver.next()
        assert [(i["kind"], i["held"], i["protected_routes"]) for i in alert["incidents"]] == [
            ("loss", 600, 8)
        ]
        assert "The hold keeps 8 watched routes valid." in alert["text"]
        assert watch_when(sup, lambda watch: watch.protected).protected == {"a": 8}
        assert "The hold keeps 8 routes of watch mine valid." in sup.get_status().incidents[0].describe()
    with watching(sup):
        sup.accept("a")
        alert = receiver.next()
    assert (alert["incidents"], alert["ended_incidents"]) == ([], [{"kind": "loss", "id": "a"}])
    assert alert["routes"]["counts"] == {"valid to not-found": 8}


@pytest.mark.parametrize("slow", [(saved, "save"), (watches, "derive")], ids=["saving", "counting"])
def test_an_alert_waits_neither_for_the_disk_nor_for_the_count_of_a_hold(
    start, cache, watching, receiver, mine, slow
):
    vrps, entered, released = many(2000), threading.Event(), threading.Event()
    upstream, real = cache(vrps), getattr(*slow)
    sup = start(single(upstream.source("a")))
    write_routes(mine, *vrps[:10], A, B)

    def stuck(*arguments):
        entered.set()
        assert released.wait(30)
        return real(*arguments)

    with watching(sup):
        upstream.set(vrps=vrps[600:])
        assert receiver.next()["incidents"][0]["protected_routes"] == 10
        with patch.object(*slow, stuck):
            upstream.set(vrps=[*vrps[600:], A])
            assert steps(receiver.next()) == [(A.prefix, A.asn, "not-found", "valid")]
            assert entered.wait(10)
            upstream.set(vrps=[*vrps[600:], A, B, vrps[0]])
            assert steps(receiver.next()) == [(B.prefix, B.asn, "not-found", "valid")]
            released.set()
        watch_when(sup, lambda watch: watch.protected == {"a": 9})
        upstream.set(vrps=[*vrps, A, B])
        watch_when(sup, lambda watch: watch.protected == {})


def test_a_route_that_an_appended_dump_lacks_is_no_longer_watched(sup, upstream, watching, receiver, mine):
    def dump(later, *vrps):
        routes = (rib(vrp.prefix, [(0, attributes(f"1 {vrp.asn}"))]) for vrp in vrps)
        return peer_table([1], later=later) + b"".join(routes)

    mine.write_bytes(dump(0, A, B))
    with watching(sup):
        with mine.open("ab") as file:
            file.write(dump(60, A))
        watch_when(sup, lambda watch: watch.routes == 1)
        upstream.set(vrps=[C])
        assert steps(receiver.next()) == [(A.prefix, A.asn, "valid", "not-found")]


def test_a_changed_file_is_read_and_a_broken_one_keeps_its_routes(sup, upstream, watching, receiver, mine):
    with watching(sup):
        write_routes(mine, A, C, "198.51.100.0/25 AS64497", "203.0.113.0/24 {1,2}")
        alert = receiver.next()
        assert (alert["cause"], steps(alert)) == ("route_file", [("198.51.100.0/25", B.asn, None, "invalid")])
        assert f"invalid (covered by {B})" in alert["text"]

        write_routes(mine, A, "192.0.2.0/33 AS1")
        assert "line 2" in receiver.next()["broken_files"][str(mine)]
        status = watch_when(sup, lambda watch: watch.problems())
        assert (status.routes, status.files[0].routes) == (4, 4)
    with watching(sup):
        upstream.set(vrps=[A, B])
        assert steps(receiver.next()) == [(C.prefix, C.asn, "valid", "not-found")]
        write_routes(mine, A)
        assert receiver.next()["repaired_files"] == [str(mine)]
        assert watch_when(sup, lambda watch: watch.routes == 1).problems() == []


@pytest.mark.parametrize("in_place", [False, True], ids=["replaced", "rewritten"])
def test_a_slow_read_counts_unless_the_file_itself_changed_under_it(mine, in_place):
    def next_dump_arrives(rows):
        mine.write_text(f"{C.prefix} 1\n") if in_place else write_routes(mine, C)

    with patch.object(route_files, "_refuse_unknown_origins", next_dump_arrives):
        loaded = RouteFiles(None).look(WatchService(id="mine", routes=[mine]), Cancel())
    assert loaded.watched.routes.prefixes.texts() == ([] if in_place else [A.prefix, B.prefix])


def test_a_file_is_not_read_while_it_is_being_written(mine):
    files, service = RouteFiles(None), WatchService(id="mine", routes=[mine])

    def sizes(looks):
        return [len(files.look(service, Cancel()).watched.routes) for _ in range(looks)]

    assert sizes(1) == [2]
    write_routes(mine, A)
    assert sizes(2) == [2, 1]
    with mine.open("a") as writer:
        print(B.prefix, B.asn, file=writer, flush=True)
        if sys.platform == "linux":
            assert sizes(3) == [1, 1, 1]
        print(C.prefix, C.asn, file=writer)
    assert sizes(2) == [1, 3]


def test_a_restart_repeats_no_alert_and_reports_what_changed(sup, upstream, watching, receiver, mine):
    write_routes(mine, A, B, "2001:db8::/64 AS64498")
    with watching(sup, asns=[B.asn]):
        first = receiver.next()
        watch_when(sup, lambda watch: watch.webhook.delivered)
    assert (first["cause"], steps(first)) == ("start", [("2001:db8::/64", C.asn, None, "invalid")])
    assert "1 newly watched route is invalid" in first["text"]
    with watching(sup, asns=[B.asn]):
        assert not sup.get_status().watches["mine"].alerts
    upstream.set(vrps=[A, C])
    caught_up(sup, "a", upstream)
    with watching(sup, asns=[B.asn]):
        alert = receiver.next()
    assert (alert["cause"], steps(alert)) == ("restart", [(B.prefix, B.asn, "valid", "not-found")])
    assert alert["removed"]["total"] == 1
    assert "since the last run" in alert["text"]


def test_a_watch_works_when_it_cannot_save(sup, upstream, watching, receiver, tmp_path, caplog):
    (tmp_path / "rpki.toml.watches").write_bytes(b"not a database, " * 100)
    with watching(sup):
        upstream.set(vrps=[HIJACK, B])
        assert steps(receiver.next()) == [A_INVALID]
        assert "rpki.toml.watches" in watch_when(sup, lambda watch: watch.error).error
    assert "starts afresh" in caplog.text


def test_the_alerts_of_any_history_add_up_to_the_present_verdicts(sup, upstream, watching, receiver, mine):
    chance = random.Random(1)
    nets = [f"10.{a}.{b}.0/{length}" for a in (0, 1) for b, length in ((0, 16), (0, 24), (1, 24))]
    pool = [Vrp(net, 24, asn) for net in (*nets, "10.0.0.0/8") for asn in (1, 2)]
    routes = [(net, asn) for net in nets for asn in (1, 2)]
    write_routes(mine, *(f"{net} {asn}" for net, asn in routes))
    told = dict.fromkeys(routes, "not-found")
    for _ in range(8):
        with watching(sup):
            for _ in range(4):
                upstream.set(vrps=[A, *chance.sample(pool, 3)])
                caught_up(sup, "a", upstream)
    now = {route: sup.validate(*route).value for route in routes}
    with watching(sup):
        watch_when(sup, lambda watch: not watch.webhook.queued)
    while not receiver.calls.empty():
        for prefix, origin, before, after in steps(receiver.next()):
            assert told[prefix, origin] == before
            told[prefix, origin] = after
    assert told == now


def test_a_routers_own_routes_need_its_as_and_unnamed_columns_their_names(tmp_path):
    dump, odd = tmp_path / "dump.txt", tmp_path / "odd.txt"
    dump.write_text("TABLE_DUMP2|1400000000|B|0.0.0.0|0|192.0.2.0/24||IGP|0.0.0.0|0|0||NAG||\n")
    odd.write_text("192.0.2.0/24 100 64496\n")

    def look(file, **fields):
        loaded = RouteFiles(None).look(WatchService(id="a", routes=[file], **fields), Cancel())
        return loaded.files[0].error or loaded.watched.routes.pairs()

    assert "set local_asn" in look(dump)
    assert "the setting `columns`" in look(odd)
    assert (
        look(dump, local_asn="AS64496") == look(odd, columns=["prefix", "med", "asn"]) == [(A.prefix, A.asn)]
    )


def test_a_failed_check_shows_in_the_status_and_its_news_is_not_lost(sup, upstream, watching, receiver):
    with watching(sup, asns=[A.asn]):
        with patch.object(VrpSelector, "select", side_effect=MemoryError):
            upstream.set(vrps=[HIJACK, B])
            assert "MemoryError" in watch_when(sup, lambda watch: watch.error).error
        upstream.set(vrps=[HIJACK, B, C])
        assert steps(receiver.next()) == [A_INVALID]
        watch_when(sup, lambda watch: not watch.error)


def test_a_pin_defers_the_changes_and_their_alert_until_it_ends(sup, upstream, watching, receiver):
    with watching(sup):
        sup.pin()
        upstream.set(vrps=[HIJACK, B])
        caught_up(sup, "a", upstream)
        effect = sup.plan_config(sup.get_config().config).effect
        assert (effect.added, effect.removed, effect.watches["mine"].total) == ({}, {}, 0)
        sup.unpin()
        alert = receiver.next()
    assert (steps(alert), alert["previous_group"], alert["cause"]) == ([A_INVALID], None, "unpinned")
