"""A pin freezes or rolls back every output, for a stated time."""

import asyncio
import json
import tempfile
from dataclasses import replace

import pytest

from rpki_supervisor import (
    AdminClient,
    Aspa,
    Client,
    ClientConfig,
    DataUnavailableError,
    InvalidInputError,
    Journal,
    Persistence,
    SharedSnapshotClient,
    open_journal,
)
from rpki_supervisor.testing import ManualClock, wait_for_status
from tests.cli.conftest import plain_environment  # noqa: F401
from tests.journal.test_recording import path, publish, sup, upstream  # noqa: F401
from tests.supervisor.conftest import cache, clock, stack, start  # noqa: F401
from tests.support.cli import run
from tests.support.http import samples, serving
from tests.support.journals import DAY, HOUR, records_at
from tests.support.running import A, B, C, all_healthy, apply, caught_up, json_source, single, verdict

# ruff: noqa: F811


def test_a_pin_freezes_the_set_until_its_time_is_up(sup, publish, clock, path):
    with sup.subscribe() as events, sup.watch_routes([B.prefix], [B.asn]) as watch:
        status = sup.pin(duration=100)
        assert (status.ready, status.healthy, status.pinned_until) == (True, False, clock.wall() + 100)
        during = publish(B)
        assert set(sup.snapshot().vrps) == {A} and set(sup.snapshot("a").vrps) == {B}
        clock.advance(90)
        assert set(sup.snapshot().vrps) == {B} and sup.get_status().healthy
        told = [(e.reason, set(e.added), set(e.removed)) for e in (events.get(5), events.get(5))]
        assert told == [("pinned", set(), set()), ("unpinned", {B}, {A})]
        assert [watch.get(5).cause, watch.get(5).cause] == ["initial", "pin"]
    sup.flush()
    journal = open_journal(path)
    begun, ended = journal.changes(last=2)
    assert begun.note.startswith("by the program itself") and ended.note == "its time was up"
    assert records_at(journal, during) == {A}


def test_routers_get_a_delta_into_a_past_set_and_out_of_it(sup, publish, clock, start):
    good = publish(A, B)
    publish(A, C)
    host, port = sup.serve_rtr("127.0.0.1:0").addresses[0]
    router = start(ClientConfig.of(f"rtr://{host}:{port}"))
    (before,) = all_healthy(router).sources.values()
    with router.subscribe() as events:
        for change, added, removed in (lambda: sup.pin(good, "2h"), B, C), (sup.unpin, C, B):
            change()
            while not (event := events.get(10)).delta:
                router.refresh()
            assert (set(event.added), set(event.removed)) == ({added}, {removed})
            clock.advance(61)  # a cache notifies a router at most once a minute
    (after,) = router.get_status().sources.values()
    assert (after.session, after.serial) == (before.session, before.serial + 2)


def test_a_pin_serves_records_past_their_deadline_and_without_any_source(start, clock, tmp_path):
    soon = replace(A, expires=int(clock.wall()) + 60)
    sup = start(single(json_source("a", tmp_path / "a.json", [soon])))
    all_healthy(sup), sup.pin(duration=2 * DAY), clock.advance(DAY + HOUR)
    assert verdict(sup, A) == "valid" and sup.wait_ready(0).active_group is None
    assert "expires" not in json.loads(sup.snapshot().export())["roas"][0]
    assert apply(sup, groups=()).changed and verdict(sup, A) == "valid"
    clock.advance(DAY)
    with pytest.raises(DataUnavailableError):
        verdict(sup, A)


def test_what_cannot_be_pinned_changes_nothing(sup, start, clock):
    for duration in 0, -1, float("inf"), float("nan"), "soon", True:
        with pytest.raises(InvalidInputError):
            sup.pin(duration=duration)
    empty = start(single())
    for supervisor, as_of, words in (
        (sup, clock.wall() - HOUR, "does not cover"),
        (sup, clock.wall() + HOUR, "does not cover"),
        (empty, None, "there are no usable VRPs"),
        (empty, "1h ago", r"no \[journal\]"),
    ):
        with pytest.raises(DataUnavailableError, match=words):
            supervisor.pin(as_of)
        assert supervisor.get_status().pinned_until is None
    before = sup.snapshot()
    assert sup.unpin().healthy and sup.snapshot() is before


def test_a_pin_outlasts_a_restart_and_readers_of_the_store_follow_it(start, cache, clock, tmp_path, stack):
    upstream, store = cache([A], aspas=[Aspa(1, [2])]), tmp_path / "state.db"
    settings = single(upstream.source("a"), persistence=Persistence(store), cleanup_timeout=20)
    sup = start(settings)
    all_healthy(sup)
    until, pinned = sup.pin(duration=500).pinned_until, {A, Aspa(1, [2])}
    upstream.set(vrps=[B])
    caught_up(sup, "a", upstream), sup.close(), clock.advance(100)
    reader, again = stack.enter_context(SharedSnapshotClient(store, clock=clock)), start(settings)
    for each in reader, again:
        assert set(each.snapshot().view.records) == pinned
        assert (each.get_status().pinned_until, each.get_status().healthy) == (until, False)
    all_healthy(again), again.close(), clock.advance(400)
    assert set(reader.snapshot().vrps) == set(start(settings).snapshot().vrps) == {B}


def test_a_restart_with_the_date_set_back_does_not_lengthen_a_pin(start, upstream, clock, tmp_path, stack):
    settings = single(
        upstream.source("a"), persistence=Persistence(tmp_path / "state.db"), cleanup_timeout=20
    )
    sup = start(settings)
    all_healthy(sup), sup.pin(), sup.close()
    again = stack.enter_context(type(sup).start(settings, clock=ManualClock(clock.wall() - DAY)))
    assert again.get_status().pinned_until is None


def test_the_commands_show_what_will_change_and_who_did_it(sup, publish, stack, path):
    good = publish(A, B)
    publish(A, C)
    address = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/admin.sock"
    sup.serve_admin(address)
    admin = "--admin", address
    shown = run("pin", "--as-of", good, "--dry-run", *admin).out
    assert f"adds 1 and removes 1 records.\n  + {B}\n  - {C}\n" in shown and verdict(sup, C) == "valid"
    assert "Pinned until" in run("pin", "--as-of", good, "--for", "2h", *admin).out
    assert verdict(sup, B) == "valid" and run("status", *admin).out.startswith("pinned: 2 VRPs")
    assert "are pinned until" in run("validate", B.prefix, B.asn, *admin).err
    assert run("check", "-", "--nagios", *admin, stdin=f"{B.prefix} {B.asn}\n").status == 1
    with serving(sup) as api, AdminClient(address) as client:
        metrics = samples(api.get("/metrics").data)
        assert [metrics[name,] for name in ("pinned", "pin_time_left_seconds", "healthy")] == [1, 7200, 0]
        who = client.get_status().pinned_by
    assert "The pin has ended" in run("unpin", *admin).out and "no pin" in run("unpin", *admin).out
    assert run("pin", "--for", "forever", *admin).status == 2
    sup.flush()
    begun, ended = open_journal(path).changes(last=2)
    assert who and begun.note.startswith(f"by {who}, to the set of") and ended.note == f"lifted by {who}"


def test_a_client_pins_too(upstream, path):
    async def main():
        async with Client(single(upstream.source("a"), journal=Journal(path))) as client:
            await client.wait_ready()
            assert (await client.pin("now")).pinned_until
            upstream.set(vrps=[B])
            await asyncio.to_thread(wait_for_status, client, lambda s: s.sources["a"].updates > 1)
            assert verdict(client, A) == "valid"
            await client.unpin()
            assert verdict(client, B) == "valid"

    asyncio.run(main())


def test_a_pin_is_on_the_disk_when_it_is_confirmed_and_a_later_start_names_it(start, upstream, clock, path):
    store = path.with_name("state.db")
    settings = single(
        upstream.source("a"), persistence=Persistence(store), journal=Journal(path), cleanup_timeout=20
    )
    sup = start(settings)
    all_healthy(sup)
    for order in sup.pin, sup.unpin, sup.pin:
        until = order().pinned_until
        assert open_journal(path).changes()[-1].reason == ("pinned" if until else "unpinned")
        with SharedSnapshotClient(store, clock=clock) as reader:
            assert reader.get_status().pinned_until == until
    sup.close(), clock.advance(10), start(settings).flush()
    (started,) = open_journal(path).changes(since=clock.wall())
    assert started.reason == "started" and started.note.startswith("pinned by the program itself")
