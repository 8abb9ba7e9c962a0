import asyncio
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rpki_supervisor import (
    AdminClient,
    ApplyConfig,
    Client,
    ClientConfig,
    ClosedError,
    ConfigurationConflictError,
    ConfigurationError,
    InvalidInputError,
    JsonSource,
    Limits,
    NotRunningError,
    PatchConfig,
    ResourceLimitError,
    ResyncRequired,
    RtrSource,
    Secret,
    Ssh,
    Supervisor,
)
from rpki_supervisor.remote.admin_client import AdminEvents
from rpki_supervisor.testing import RtrCache, wait_for_status
from tests.support.daemons import PORT, edit, free_port
from tests.support.running import A, B, C, apply, caught_up, single, verdict

PIN = "SHA256:" + "+/" * 21 + "A"


def test_a_change_from_another_process_gets_the_plan_and_receipt_of_one_in_process(sup, admin, file):
    text = file.read_text()
    with RtrCache([B]) as other:
        config, revision = admin.get_config()
        assert (config, revision) == sup.get_config()
        new = single(other.source("b"))
        plan = admin.plan_config(new)
        assert plan == sup.plan_config(new) and sup.get_config().revision == revision
        receipt = admin.apply_config(new, expected_revision=revision)
        assert replace(receipt, snapshot_id=None) == plan and receipt.added_source_ids == ("b",)
        sup.wait_ready()
        assert verdict(admin.snapshot(), B) == verdict(admin.snapshot("b"), B) == "valid"
        status = admin.get_status()
    assert status.config_revision == revision.next() and status.sources["b"].healthy
    assert status.differs_from_files and not status.pending_reload and file.read_text() == text


def test_errors_arrive_with_their_type_code_and_problems(sup, admin):
    config, revision = admin.get_config()
    for message in (
        ApplyConfig(replace(config, clock_tolerance=1), revision),
        ApplyConfig(config, revision.next()),
        PatchConfig({PORT: 0, "startup_timeout": -1}, revision),
        PatchConfig({"startup_timeot": 1}, revision),
        PatchConfig({PORT: 1}, revision.next()),
    ):
        with pytest.raises(ConfigurationError) as here:
            sup.ask(message)
        with pytest.raises(ConfigurationError) as there:
            admin.ask(message)
        seen = [(type(e), e.code, e.problems, str(e)) for e in (here.value, there.value)]
        assert seen[0] == seen[1]
    with sup.engine.reserve(), pytest.raises(ResourceLimitError):
        admin.apply_config(config, expected_revision=revision)
    with pytest.raises(InvalidInputError, match="no source"):
        admin.snapshot("z")
    with pytest.raises(ConfigurationError, match="another process"):
        admin.ask(ApplyConfig(config, revision, readers={}))


@pytest.mark.parametrize("kinds", ["apply apply", "patch patch", "apply patch"])
def test_of_two_admins_with_the_same_revision_exactly_one_wins(sup, admin, file, kinds):
    together = threading.Barrier(2)

    def attempt(kind, seconds, config, revision):
        message = ApplyConfig(replace(config, startup_timeout=seconds), revision)
        with AdminClient(admin.address) as own:
            own.get_status()
            together.wait()
            try:
                own.ask(message if kind == "apply" else PatchConfig({"startup_timeout": seconds}, revision))
            except (ConfigurationConflictError, ResourceLimitError):
                assert f"= {seconds}\n" not in file.read_text()
                return None
        return seconds

    with ThreadPoolExecutor(2) as pool:
        for turn in range(100, 110, 2):
            current = admin.get_config()
            tries = [pool.submit(attempt, kind, turn + n, *current) for n, kind in enumerate(kinds.split())]
            (winner,) = filter(None, (each.result() for each in tries))
            config, revision = sup.get_config()
            assert (config.startup_timeout, revision) == (winner, current.revision.next())


def test_secrets_stay_with_their_owner_and_their_server(sup, admin, caplog):
    caplog.set_level(logging.DEBUG, "rpki_supervisor")
    port = free_port()
    url = f"http://127.0.0.1:{port}/vrps.json"
    web = JsonSource(id="web", location=url, headers={"Authorization": "hunter1"})
    ssh = RtrSource(id="ssh", host="127.0.0.1", port=port, ssh=Ssh(password="hunter2", host_keys=(PIN,)))
    admin.apply_config(single(web, ssh), expected_revision=admin.get_config().revision)
    assert sup.get_config().config == single(web, ssh)

    config, revision = admin.get_config()
    assert b"hunter" not in repr(admin._link.call("get_config", 20)).encode()
    web, ssh = config.sources["web"], config.sources["ssh"]
    elsewhere = free_port()
    for moved in (
        replace(web, location=url.replace(str(port), str(elsewhere))),
        replace(ssh, port=elsewhere),
        replace(ssh, host="127.0.0.2"),
    ):
        with pytest.raises(ConfigurationError, match="would go to another server"):
            admin.apply_config(single(moved), expected_revision=revision)
    assert not admin.apply_config(config, expected_revision=revision).changed
    admin.apply_config(single(replace(web, location=url + ".gz")), expected_revision=revision)
    assert sup.get_config().config.sources["web"].headers["Authorization"].reveal() == "hunter1"
    assert "hunter" not in caplog.text


def test_a_patch_saves_a_secret_encrypted_and_does_not_let_its_placeholder_move(sup, admin, file):
    path, url = "groups.main.sources.web", f"http://127.0.0.1:{free_port()}/vrps.json"

    def patch(location, token):
        table = {"kind": "json", "location": location, "headers": {"Authorization": token}}
        return admin.ask(PatchConfig({path: table}, admin.get_config().revision))

    assert patch(url, Secret("hunter1")).added_source_ids == ("web",)
    text = file.read_text()
    assert "hunter" not in text and not patch(url, "<unchanged>").changed
    for location in "http://127.0.0.2:1/vrps.json", "http://127.0.0.2:1/vrps.json?<unchanged>":
        with pytest.raises(ConfigurationError, match="would go to another server"):
            patch(location, "<unchanged>")
    assert file.read_text() == text


def test_each_change_is_logged_with_who_made_it(admin, caplog):
    caplog.set_level(logging.INFO, "rpki_supervisor.remote")
    revision = admin.get_config().revision
    admin.ask(PatchConfig({"startup_timeout": 4711}, revision))
    with pytest.raises(ConfigurationConflictError):
        admin.apply_config(ClientConfig(), expected_revision=revision)
    who = f"uid {os.getuid()} (pid {os.getpid()})"
    assert [record.getMessage() for record in caplog.records if ".remote" in record.name] == [
        f"patch by {who}: revision {revision.next()}; changed: startup_timeout",
        f"apply by {who}: refused (configuration_conflict)",
    ]


@pytest.mark.parametrize(
    ("old", "new"), [("= 30", "= 31\nclock_tolerance = 1"), ("admin.sock", "other.sock")]
)
def test_an_embedded_reload_applies_what_is_live_and_cannot_rebuild(sup, admin, file, old, new):
    text = file.read_text()
    edit(file, old, new)
    for call in admin.plan_reload, admin.reload:
        with pytest.raises(ConfigurationError) as caught:
            call()
        assert caught.value.code == "restart_required"
    assert sup.get_config().revision.revision == 1
    file.write_text(text.replace("= 30", "= 32"))
    assert admin.plan_reload().changes == admin.reload().changes != ()
    assert sup.get_config().config.startup_timeout == 32


def test_without_files_there_is_nothing_to_patch_or_reload(tmp_path):
    async def main():
        async with Client(ClientConfig()) as client:
            server = await client.serve_admin(f"ipc://{tmp_path}/run/admin.sock")
            with AdminClient(server.addresses[0]) as admin:
                status = admin.get_status()
                assert status.differs_from_files is None
                for call in admin.reload, lambda: admin.ask(PatchConfig({}, status.config_revision)):
                    with pytest.raises(ConfigurationError, match="no config files"):
                        call()

    asyncio.run(main())
    assert os.listdir(tmp_path / "run") == []


def test_a_client_says_not_running_and_finds_the_server_again(sup, server, admin, live):
    admin.get_status()
    server.close()
    with pytest.raises(NotRunningError, match="not running"):
        admin.get_status()
    sup.serve_admin(live=live)
    assert admin.get_status().ready
    admin.close()
    with pytest.raises(ClosedError):
        admin.get_status()


def test_events_replay_to_the_current_records(sup, admin, cache):
    with admin.events() as events:
        held = events.snapshot.view.records
        with pytest.raises(TimeoutError):
            events.get(timeout=0)
        cache.update(add=[B], remove=[A])
        caught_up(sup, "a", cache)
        receipt = apply(sup, startup_timeout=5)
        first, second = events.get(10), events.get(10)
    assert list(held.apply(first.delta).apply(second.delta).vrps) == [B]
    assert (first.reason, second.reason) == ("data_changed", "configuration_changed")
    assert second.snapshot_id == receipt.snapshot_id and first.sequence < second.sequence
    assert first.epoch == receipt.config_revision.epoch
    assert list(events) == [] and sup.engine.context.subscribers.feeds() == []


def test_a_subscriber_notices_a_lost_event(sup, admin):
    with admin.events() as events:
        for seconds in 5, 6:
            apply(sup, startup_timeout=seconds)
        assert events._link.call("next_event", 20, feed=events._feed, wait=4.0)
        for _ in range(2):
            with pytest.raises(ResyncRequired, match="lost"):
                events.get(10)


def test_a_subscriber_that_falls_behind_is_told_and_slows_nobody(sup, admin, cache):
    apply(sup, limits=Limits(max_queued_events=1))
    with admin.events() as events:
        (feed,) = sup.engine.context.subscribers.feeds()
        ended = threading.Event()
        with feed.listening(lambda: feed.ended and ended.set()):
            for vrp in B, C:
                cache.update(add=[vrp])
                caught_up(sup, "a", cache)
            assert ended.wait(10)
        with pytest.raises(ResyncRequired, match="max_queued_events"):
            events.get(10)


def test_a_subscriber_notices_a_new_epoch(sup, admin, live):
    with admin.events() as events:
        sup.close()
        with Supervisor.start(live.current.client) as successor:
            successor.serve_admin(admin.address)
            wait_for_status(successor, lambda status: status.ready)
            with pytest.raises(ResyncRequired):
                events.get(10)


def test_closing_wakes_a_reader(admin):
    events = admin.events()
    assert isinstance(events, AdminEvents)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, events)
        admin.get_status()
        events.close()
        assert reading.result(3) == []


def test_tell_commits_or_leaves_a_notice_and_logs_who_sent_it(sup, admin, caplog):
    config, revision = admin.get_config()
    admin.tell(ApplyConfig(replace(config, clock_tolerance=1), revision))
    wait_for_status(sup, lambda status: any("refused: clock_tolerance" in n.text for n in status.notices))
    assert admin.tell(PatchConfig({"startup_timeout": 7}, revision)) is None
    wait_for_status(sup, lambda status: status.config_revision > revision)
    assert sup.get_config().config.startup_timeout == 7
    sup.close()
    assert any(
        line.startswith("apply by") and "refused (restart_required)" in line for line in caplog.messages
    )
