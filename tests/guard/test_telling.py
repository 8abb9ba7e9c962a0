"""An incident shows everywhere, can be accepted through every interface, and outlasts a restart."""

import asyncio
import json
import logging
import pickle
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from rpki_supervisor import Client, InvalidInputError, Persistence, RtrSource, Status, Supervisor, load_config
from rpki_supervisor.model.incidents import Breakdown
from rpki_supervisor.testing import ManualClock, wait_for_status
from tests.http.test_metrics import scraper
from tests.support.cli import run
from tests.support.daemons import ADMIN, Served, config_text, status_when
from tests.support.running import A, B, caught_up, config, group, json_source, single, until, verdict
from tests.support.stores import table
from tests.support.validators import (
    APNIC,
    FULL,
    HOUR,
    LASTING,
    WITHOUT_APNIC,
    incidents,
    serve,
    settled,
    with_spare,
)

LOST = next(iter(APNIC))


def export_with_anchors(path, clock, **anchors):
    roas = [
        {"prefix": vrp.prefix, "maxLength": vrp.max_length, "asn": vrp.asn, "ta": name}
        for name, vrps in anchors.items()
        for vrp in vrps
    ]
    path.write_text(json.dumps({"metadata": {"generated": int(clock.wall())}, "roas": roas}))
    return path


def test_a_loss_is_told_with_its_cause_size_end_and_remedy(start, cache, clock, caplog):
    caplog.set_level(logging.INFO, "rpki_supervisor")
    main = cache(FULL)
    sup = settled(start(single(main.source("a"))))
    with sup.subscribe() as events:
        serve(sup, "a", main, WITHOUT_APNIC)
        event = events.get(5)
    status = sup.get_status()
    (incident,) = status.incidents
    assert (event.reason, event.delta.size, event.incidents) == ("incident", 0, (incident,))
    assert (incident.size, incident.held, incident.ends_at) == (10_000, 10_000, clock.wall() + HOUR)
    assert (incident.breakdown.families, incident.breakdown.origins) == (
        {"IPv4": 10_000},
        {"AS65002": 10_000},
    )
    assert incident.command == "rpki-supervisor accept a" and Status.from_dict(status.to_dict()) == status
    for snapshot in (sup.snapshot(), sup.snapshot("a"), pickle.loads(pickle.dumps(sup.snapshot()))):
        explanation = snapshot.explain(LOST.prefix, LOST.asn)
        assert explanation.covering[0].held == ("a",) and "the withdrawal is held" in explanation.reason
    assert sup.accept("a") == (incident,) and verdict(sup, LOST) == "not-found"
    assert sup.accept("a") == ()
    with pytest.raises(InvalidInputError, match="there is no source 'b'"):
        sup.accept("b")
    sup.close()
    assert (
        incident.describe() in caplog.text and "the loss of source a has ended: the operator" in caplog.text
    )


def test_a_retained_snapshot_still_says_what_was_held(start, cache):
    main = cache(FULL)
    sup = settled(start(single(main.source("a"))))
    serve(sup, "a", main, WITHOUT_APNIC)
    find, token = sup.engine.snapshot_for_token, sup.snapshot().snapshot_id
    explanation = find(token).explain(LOST.prefix, LOST.asn)
    assert "the withdrawal is held" in explanation.reason

    sup.accept("a")
    assert sup.snapshot().snapshot_id != token
    assert find(token).explain(LOST.prefix, LOST.asn) == explanation
    assert find(token).held == {"a": APNIC}


def test_a_loss_is_broken_down_by_the_trust_anchors_that_another_source_names(start, cache, clock, tmp_path):
    arin, apnic = table(3000), table(1000, first=3000)
    main, file = (
        cache([*arin, *apnic]),
        export_with_anchors(tmp_path / "b.json", clock, arin=arin, apnic=apnic),
    )
    sup = settled(
        start(config(group("main", 1, main.source("a")), group("spare", 2, json_source("b", file))))
    )
    serve(sup, "a", main, arin.page(10, 3000))
    assert (
        "By trust anchor, the missing VRPs are: apnic 1,000, arin 10." in sup.get_status().incidents[0].cause
    )
    found = scraper(sup)()
    assert found["incident", "main", "loss", "a"] == 1 and found["incident", "main", "short", ""] == 0
    assert (
        found["incident_missing_vrps", "main", "loss", "a"]
        == found["source_held_records", "main", "a"]
        == 1010
    )
    assert found["incident_trust_anchor_missing_vrps", "main", "loss", "a", "apnic"] == 1000
    assert found["source_trust_anchor_vrps", "spare", "b", "arin"] == 3000

    serve(sup, "a", main, [*arin.page(10, 3000), *table(46, first=5000)])
    incident = sup.get_status().incidents[0]
    assert incident.size == 1010 and "has lost 1,010 of its 4,000 VRPs" in incident.cause


def test_a_breakdown_adds_up_when_some_vrps_have_no_known_trust_anchor():
    said = Breakdown({"apnic": 1000}, {"IPv4": 1000, "IPv6": 6}).describe()
    assert said == "By trust anchor, the missing VRPs are: apnic 1,000, and 6 more."


def test_accept_with_asyncio(cache):
    async def accept():
        async with Client(single(main.source("a"))) as client:
            await client.wait_ready()
            await asyncio.to_thread(serve, client, "a", main, WITHOUT_APNIC)
            assert [incident.kind for incident in await client.accept("a")] == ["loss"]
            return verdict(client, LOST)

    main = cache(FULL)
    assert asyncio.run(accept()) == "not-found"


def test_accept_from_the_command_line_with_settings_from_a_file(cache, tmp_path):
    main, file = cache(FULL), tmp_path / "rpki.toml"
    file.write_text(config_text(main, ADMIN, "[guard]\nhold = 900\nmax_loss = 50"))
    assert load_config(file).client.guard.hold == 900
    with Served(tmp_path, "-c", file) as served:
        status_when(served.admin, lambda status: status.ready)
        main.update(remove=APNIC.page(0, 50))
        (incident,) = status_when(served.admin, lambda status: status.incidents).incidents
        assert incident.ends_at - incident.since == pytest.approx(900, abs=1)
        assert "accept a" in " ".join(run("status", "-c", file).out.split())
        assert "held" in run("validate", LOST.prefix, LOST.asn, "-c", file).out
        assert "there is no source 'b'" in run("accept", "b", "-c", file).err
        assert "has lost 50 of its 50,000 VRPs" in run("accept", "a", "-c", file).out
        assert run("accept", "a", "-c", file, "--json").json == {"source": "a", "ended": []}
        assert len(served.admin.snapshot().vrps) == 49_950
    assert "accept of source a by" in served.log


def test_a_hold_outlasts_a_restart_and_a_reader_follows_it_without_the_writer(
    start, cache, clock, path, follow
):
    main = cache(FULL, **LASTING)
    cfg = single(main.source("a"), persistence=Persistence(path), cleanup_timeout=20)
    sup = settled(start(cfg))
    serve(sup, "a", main, WITHOUT_APNIC)
    told = sup.get_status().incidents
    sup.close()
    clock.advance(HOUR - 1)
    sup = start(cfg)
    caught_up(sup, "a", main)
    sup.close()
    reader = follow()
    assert (reader.get_status().incidents, reader.snapshot().vrps) == (told, FULL)
    clock.advance(1)
    assert (reader.get_status().incidents, reader.snapshot().vrps) == ((), WITHOUT_APNIC)


def test_a_collapse_outlasts_a_restart_and_can_still_be_accepted(start, cache, path):
    main, spare = cache(FULL), cache(FULL)
    cfg = with_spare(main, spare, persistence=Persistence(path), cleanup_timeout=20)
    sup = settled(start(cfg))
    serve(sup, "a", main, table(5))
    sup.close()
    main.stop()
    sup = start(cfg)
    assert incidents(sup) == {("collapse", "a")}
    until(sup, "a", activity="waiting")
    main.start()
    sup.accept("a")
    wait_for_status(sup, lambda status: status.sources["a"].counts["vrps"] == 5)
    assert incidents(sup) == {("short", "main")}


def test_a_store_of_format_1_is_migrated_whole(path, follow):
    class Down:
        def connect(self, source, timeout):
            raise ConnectionRefusedError

    shutil.copy(Path(__file__).parent.parent / "store/format-1.db", path)
    clock = ManualClock(1_800_000_100)
    source = RtrSource(id="cache", host="127.0.0.1", port=3323, trust_profile_id="fixture")
    cfg = single(source, persistence=Persistence(path, mode="required"), cleanup_timeout=20)
    seen = []
    for _ in range(2):
        with Supervisor.start(cfg, transports={"cache": Down()}, clock=clock) as sup:
            sup.flush()
            status = sup.get_status()
            seen.append(
                (
                    list(sup.snapshot().view.records),
                    status.deadline,
                    status.sources["cache"].serial,
                    status.config_revision.store_id,
                )
            )
            assert status.groups["main"].count == 1002 and verdict(sup, A) == verdict(sup, B) == "valid"
        with closing(sqlite3.connect(path)) as db:
            assert db.execute("PRAGMA user_version").fetchone() == (2,)
    assert seen[0] == seen[1] and list(follow(clock=clock).snapshot().view.records) == seen[0][0]
    assert not list(path.parent.glob("*damaged*"))


def test_a_store_of_format_2_is_read_with_its_hold(path, follow):
    """The file is never made again: each later release has to read it as it is."""
    shutil.copy(Path(__file__).parent.parent / "store/format-2.db", path)
    clock = ManualClock(1_800_000_100)
    reader = follow(clock=clock)
    (incident,) = reader.get_status().incidents
    assert (incident.key, incident.held, incident.ends_at) == (("loss", "cache"), 500, 1_800_003_600)
    assert list(reader.snapshot().vrps) == [*table(2000), A] and len(reader.snapshot().aspas) == 1
    clock.advance(3500)
    assert list(reader.snapshot().vrps) == [*table(1500), A]
