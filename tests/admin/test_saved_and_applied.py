import os
import threading
from dataclasses import replace

import pytest

from rpki_supervisor import (
    ConfigurationConflictError,
    ConfigurationError,
    LiveConfig,
    PatchConfig,
    ResourceLimitError,
    Supervisor,
    Watcher,
)
from rpki_supervisor.actors.engine import Engine
from rpki_supervisor.actors.messages import Commit, SourceActivity
from rpki_supervisor.config.files.edit import Edit
from rpki_supervisor.testing import RtrCache, wait_for_status
from tests.support.daemons import PORT, SOURCE, edit, records
from tests.support.running import Detour, apply, single

TIMEOUT = "groups.main.sources.a.query_timeout"
APPLIED, PENDING = ("applied_live", None), ("pending", None)
QUEUED = ("queued_for_reload", "daemon_reload_required")


def patch(sup, changes, **options):
    return sup.ask(PatchConfig(changes, sup.get_config().revision), **options)


@pytest.fixture
def saving(monkeypatch):
    """Holds each save until `proceed` is set."""
    begun, proceed, save = threading.Event(), threading.Event(), Edit.save
    monkeypatch.setattr(Edit, "save", lambda self: (begun.set(), proceed.wait(20), save(self)))
    yield begun, proceed
    proceed.set()


def test_a_patch_reserves_then_saves_then_publishes_and_cannot_be_cancelled_between(sup, file, saving):
    begun, proceed = saving
    commits = Detour(sup, lambda message: isinstance(message, Commit))
    future = patch(sup, {"startup_timeout": 31}, block=False)
    assert begun.wait(10) and not future.cancel()
    with pytest.raises(ResourceLimitError):
        apply(sup, startup_timeout=32)
    proceed.set()
    commits.wait_for(Commit)
    assert "= 31" in file.read_text() and sup.get_config().config.startup_timeout == 30
    commits.deliver()
    assert future.result(10).config_revision == sup.get_config().revision
    assert sup.get_status().differs_from_files is False


def test_a_patch_that_is_cancelled_before_its_save_changes_nothing(sup, live, file):
    text = file.read_text()
    with live.lock:
        assert patch(sup, {"startup_timeout": 31}, block=False).cancel()
        (worker,) = (thread for thread in threading.enumerate() if thread.name == "rpki-patch")
    worker.join(10)
    assert file.read_text() == text and apply(sup, startup_timeout=5).config_revision.revision == 2


def test_a_patch_that_would_be_refused_is_never_written(sup, saving):
    with pytest.raises(ConfigurationError) as caught:
        patch(sup, {"clock_tolerance": 1})
    assert caught.value.code == "restart_required" and not saving[0].is_set()


def test_a_failure_before_publishing_restores_the_file(sup, file):
    text = file.read_text()
    commits = Detour(sup, lambda message: isinstance(message, Commit))
    future = patch(sup, {"startup_timeout": 31}, block=False)
    commits.wait_for(Commit)
    assert file.read_text() != text
    sup.close()
    assert future.exception(10).code == "closed"
    assert file.read_text() == text and os.listdir(file.parent) == [file.name]


def test_a_failure_after_publishing_is_reported_as_committed(sup, live, file, monkeypatch):
    propose = Engine._propose
    monkeypatch.setattr(Engine, "_propose", lambda *args, **more: propose(*args, **more).result() and 1 / 0)
    receipt = patch(sup, {"startup_timeout": 31})
    assert receipt.changed and receipt.snapshot_id == sup.snapshot().snapshot_id
    assert "= 31" in file.read_text() and live.current.client.startup_timeout == 31


def test_a_change_is_applied_only_once_its_source_has_acknowledged_it(sup):
    assert records(sup.get_status()) == {}
    words = Detour(sup, lambda message: isinstance(message, SourceActivity))
    patch(sup, {TIMEOUT: 5, "startup_timeout": 31})
    words.wait_for(SourceActivity)
    status = sup.get_status()
    assert records(status) == {TIMEOUT: PENDING, "startup_timeout": APPLIED}
    assert status.ledger.records[0].incarnation == status.sources["a"].incarnation
    assert [record.path for record in status.ledger.of_daemon().records] == [("startup_timeout",)]
    words.deliver()
    wait_for_status(sup, lambda status: records(status)[TIMEOUT] == APPLIED)


def test_a_retired_incarnation_loses_its_records_and_cannot_acknowledge_its_successor(sup):
    old = sup.get_status().sources["a"].incarnation
    words = Detour(sup, lambda message: isinstance(message, SourceActivity))
    patch(sup, {TIMEOUT: 5})
    with RtrCache() as other:
        patch(sup, {PORT: other.port})
        assert records(sup.get_status()) == {PORT: PENDING}
        words._send(SourceActivity("a", old, "idle", None, 99))
        assert records(wait_for_status(sup, lambda status: status.dropped_messages)) == {PORT: PENDING}
        words.deliver()
        wait_for_status(sup, lambda status: records(status) == {PORT: APPLIED})
        apply(sup, single())
    assert [(record.path, record.incarnation) for record in sup.get_status().ledger.records] == [
        (SOURCE, None)
    ]


def test_the_ledger_keeps_the_latest_record_of_each_path_up_to_its_limit(sup, tmp_path):
    sup.serve_admin(f"ipc://{tmp_path}/admin.sock", record_limit=2)

    def held():
        ledger = sup.get_status().ledger
        return [(record.path[0], record.revision) for record in ledger.records], ledger.truncated

    apply(sup, startup_timeout=1)
    apply(sup, cleanup_timeout=1)
    apply(sup, startup_timeout=2)
    assert held() == ([("cleanup_timeout", 3), ("startup_timeout", 4)], False)
    apply(sup, required={"vrps", "aspas"})
    assert held() == ([("startup_timeout", 4), ("required", 5)], True)


def test_a_saved_listener_stays_queued_through_unrelated_edits(sup):
    receipt = patch(sup, {"service.rtr.listen": ["127.0.0.1:0"]})
    assert not receipt.changes and [change.path for change in receipt.queued] == [("service", "rtr")]
    (queued,) = sup.get_status().ledger.records
    patch(sup, {"startup_timeout": 31})
    status = sup.get_status()
    assert (
        status.pending_reload and records(status)["service.rtr"] == QUEUED and queued in status.ledger.records
    )
    patch(sup, {"service.rtr": None})
    assert not sup.get_status().pending_reload and "service.rtr" not in records(sup.get_status())


def test_status_tells_of_files_that_are_edited_broken_refused_and_repaired(sup, live, admin, file):
    text, watcher = file.read_text(), Watcher(live, settle=0, on_error=lambda error: None)
    edit(file, "= 30", "= 31")
    status = admin.get_status()
    assert status.pending_reload and records(status) == {
        "": ("queued_for_reload", "change_scope_unavailable")
    }
    edit(file, "= 31", '= "hunter2"')
    assert not watcher.poll()
    status = sup.get_status()
    assert records(status) == {"": ("rejected", "change_scope_unavailable")} and "hunter" not in repr(status)
    edit(file, '= "hunter2"', "= 30\nclock_tolerance = 1")
    assert not watcher.poll()
    status = sup.get_status()
    assert status.differs_from_files and records(status) == {
        "clock_tolerance": ("rejected", "restart_required")
    }
    file.write_text(text)
    assert not watcher.poll()
    status = sup.get_status()
    assert (status.pending_reload, status.differs_from_files, records(status)) == (False, False, {})


def test_memory_differs_from_the_files_until_they_are_reloaded(sup, live):
    sup.apply_config(
        replace(live.current.client, startup_timeout=1), expected_revision=sup.get_config().revision
    )
    assert sup.get_status().differs_from_files
    live.reload()
    assert sup.get_status().differs_from_files is False


def test_status_names_what_a_degraded_start_left_off(file):
    edit(file, "port =", "tls = { ca_fiel = 'ca.pem' }\nport =")
    live = LiveConfig(file, allow_degraded=True)
    with Supervisor.start(live.current.client) as sup:
        live.attach(sup)
        (off,) = sup.get_status().left_off
    assert off.path == SOURCE and "ca_fiel" in off.problems[0]


@pytest.mark.parametrize(
    ("path", "first", "second"),
    [("service.rtr.listen", ["127.0.0.1:1"], ["127.0.0.1:2"]), ("cleanup_timeout", 1, 2)],
    ids=["queued", "overridden"],
)
def test_a_patch_that_changes_only_the_files_uses_up_its_revision(file, cache, path, first, second):
    live = LiveConfig(file, env={}, assignments=["cleanup_timeout=9"])
    with Supervisor.start(live.current.client) as sup:
        live.attach(sup)
        sup.wait_ready()
        revision = sup.get_config().revision
        receipt = sup.ask(PatchConfig({path: first}, revision))
        text = file.read_text()
        with pytest.raises(ConfigurationConflictError):
            sup.ask(PatchConfig({path: second}, revision))
        assert (
            receipt.changed and receipt.config_revision == revision.next() == sup.snapshot().config_revision
        )
        assert not patch(sup, {path: first}).changed
        assert file.read_text() == text and cache.connections == 1
