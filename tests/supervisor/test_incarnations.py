"""Late messages, crashes, and work that cannot be interrupted."""

import logging
import os
import subprocess
import sys
import threading

import pykka
import pytest

from rpki_supervisor import (
    ClientConfig,
    ClosedError,
    DataUnavailableError,
    Limits,
    Payload,
    ResourceLimitError,
)
from rpki_supervisor.actors.messages import Built, EndOfData, JsonLoaded, Relay, SourceFailed
from rpki_supervisor.actors.sources.source_actor import Retune
from rpki_supervisor.actors.supervisor import builder
from rpki_supervisor.state import derivation
from rpki_supervisor.testing import wait_for_status
from tests.support.running import (
    A,
    B,
    C,
    Detour,
    GatedReader,
    all_healthy,
    apply,
    json_source,
    single,
    until,
    verdict,
    write_export,
)


def retire_and_deliver(sup, detour, successor):
    """Remove source `x`, add `successor` under its id, and let the old messages in. Nothing may change."""
    apply(sup, single())
    apply(sup, single(successor))
    before = all_healthy(sup)
    wait_for_status(sup, lambda s: not s.retiring_workers)
    sup.engine._settle()
    dropped = sup.get_status().dropped_messages
    late = detour.deliver()
    after = wait_for_status(sup, lambda s: s.dropped_messages >= dropped + len(late))
    assert after.dropped_messages == dropped + len(late)
    assert (after.sources, after.snapshot_id) == (before.sources, before.snapshot_id)
    assert [verdict(sup, vrp) for vrp in (A, B, C)] == ["not-found", "not-found", "valid"]


def hold_back(sup, *kinds):
    old = sup.get_status().sources["x"].incarnation
    return Detour(sup, lambda m: isinstance(m, kinds) and m.incarnation == old)


def test_an_old_end_of_data_error_and_timer_die_at_the_gate(start, cache, clock):
    old, new = cache([A]), cache([C])
    sup = start(single(old.source("x")))
    all_healthy(sup)
    detour = hold_back(sup, EndOfData, SourceFailed, Relay)
    old.update(add=[B])
    detour.wait_for(EndOfData)
    old.stop(flush=True)
    detour.wait_for(SourceFailed)
    clock.advance(600)
    detour.wait_for(Relay)
    retire_and_deliver(sup, detour, new.source("x"))
    assert len(new.queries) == 1


def test_an_old_document_dies_at_the_gate(start, tmp_path):
    sup = start(single(json_source("x", tmp_path / "old.json", [A])))
    all_healthy(sup)
    detour = hold_back(sup, JsonLoaded)
    write_export(tmp_path / "old.json", [B])
    sup.refresh()
    detour.wait_for(JsonLoaded)
    retire_and_deliver(sup, detour, json_source("x", tmp_path / "new.json", [C]))


def test_an_old_build_result_dies_at_the_gate(start, cache):
    old, new = cache([A]), cache([C])
    sup = start(single(old.source("x")))
    all_healthy(sup)
    detour = Detour(sup, lambda m: isinstance(m, Built))
    old.update(add=[B])
    detour.wait_for(Built)
    apply(sup, single(new.source("x")))
    wait_for_status(sup, lambda s: not s.retiring_workers)
    sup.engine._settle()
    dropped = sup.get_status().dropped_messages
    detour.deliver()
    assert all_healthy(sup).dropped_messages == dropped + 1
    assert set(sup.snapshot().vrps) == {C}


def test_a_reader_that_never_returns_is_reported_and_counted_and_blocks_nothing_else(
    start, cache, clock, tmp_path
):
    stuck, fine = GatedReader([B]), cache([A])
    path = write_export(tmp_path / "a.json", [C])
    limits = Limits(max_retiring_workers=1, max_parses=1)
    sources = (json_source("x", path, format="custom", request_timeout=5), fine.source("fine"))
    sup = start(single(*sources, limits=limits, cleanup_timeout=0.05), readers={"x": stuck})
    try:
        assert stuck.entered.acquire(timeout=10)
        until(sup, "fine", state="healthy")
        apply(sup, groups=single(*sources, json_source("plain", path)).groups)
        until(sup, "plain", state="healthy")
        clock.advance(5)
        assert "request_timeout" in until(sup, "x", state="failed").last_error
        clock.advance(5)
        until(sup, "x", activity="blocked")
        assert "reader of source x" in map(str, sup.get_status().retiring_workers)

        apply(sup, groups=single(fine.source("fine")).groups)
        wait_for_status(sup, lambda s: [str(w) for w in s.retiring_workers] == ["reader of source x"])
        with pytest.raises(ResourceLimitError, match="max_retiring_workers"):
            apply(sup, groups=single(fine.source("fine"), fine.source("more")).groups)
        assert "reader of source x" in map(str, sup.close())
    finally:
        stuck.proceed.set()


def test_the_document_of_a_reader_that_outlived_its_source_is_dropped(start, tmp_path):
    slow = GatedReader([B])
    path = write_export(tmp_path / "a.json", [C])
    sup = start(single(json_source("x", path, format="custom")), readers={"x": slow})
    assert slow.entered.acquire(timeout=10)
    apply(sup, single())
    apply(sup, single(json_source("x", path)))
    before = all_healthy(sup)
    slow.proceed.set()
    wait_for_status(sup, lambda s: s.dropped_messages > before.dropped_messages and not s.retiring_workers)
    assert set(sup.snapshot().vrps) == {C}


@pytest.mark.parametrize("raised", [ValueError("line 3 is odd"), SystemExit(3), KeyboardInterrupt()])
def test_nothing_that_a_reader_raises_stops_an_actor(start, tmp_path, raised):
    class Reader:
        def read(self, data):
            if not hasattr(self, "failed"):
                self.failed = True
                raise raised
            return Payload(vrps=[A])

    sup = start(single(json_source("x", tmp_path / "a", [], format="custom")), readers={"x": Reader()})
    error = until(sup, "x", state="failed", activity="waiting").last_error
    assert type(raised).__name__ in error and str(raised) in error
    sup.refresh()
    assert sup.wait_ready().healthy


def test_a_log_filter_that_raises_stops_no_actor(start):
    def refuse(record):
        raise SystemExit

    logger = logging.getLogger("rpki_supervisor.actors.outputs.notice_logger")
    logger.setLevel(logging.INFO)
    logger.addFilter(refuse)
    try:
        sup = start(ClientConfig())
        with sup.subscribe() as events:
            for n in (2, 3):
                apply(sup, startup_timeout=n)
                assert events.get(5).config_revision.revision == n
        sup.close()
    finally:
        logger.removeFilter(refuse)
        logger.setLevel(logging.NOTSET)


def test_the_hosts_pykka_registry_has_no_hold_on_us(start, cache):
    sup = start(single(cache([A]).source("a")))
    pykka.ActorRegistry.stop_all()
    assert sup.wait_ready().healthy


def test_a_crashed_source_restarts_as_a_new_incarnation_and_keeps_its_data(start, cache, clock):
    a = cache([A])
    sup = start(single(a.source("a")))
    old = all_healthy(sup).sources["a"]
    sup.engine.context.report(
        Relay("a", old.incarnation, Retune(sup.get_config().config.sources["a"], None, 1))
    )
    crashed = until(
        sup,
        "a",
        incarnation=old.incarnation + 1,
        state="degraded",
        next_try=pytest.approx(clock.wall() + 1, abs=0.3),
    )
    assert "crashed: AttributeError" in crashed.last_error and crashed.deadline == old.deadline
    assert verdict(sup, A) == "valid"
    clock.advance(1)
    until(sup, "a", state="healthy")
    assert a.connections == 2


def test_if_a_core_actor_dies_calls_fail_at_once_with_the_cause(start, cache, monkeypatch):
    sup = start(ClientConfig())
    events = sup.subscribe()
    monkeypatch.setattr(derivation, "build_view", lambda *_, **__: 1 / 0)
    apply(sup, single(cache([A]).source("a"), cleanup_timeout=20))
    for call in (sup.wait_ready, sup.get_status, lambda: verdict(sup, A), lambda: list(events)):
        with pytest.raises(ClosedError, match=r"view builder.*ZeroDivisionError"):
            call()
    assert sup.close() == ()


def test_a_passing_shortage_of_memory_only_delays_an_update(start, cache, monkeypatch):
    a = cache([A])
    sup = start(single(a.source("a")))
    sup.wait_ready()
    build_view, failures = derivation.build_view, [MemoryError()]

    def short_of_memory(*arguments, **options):
        if failures:
            raise failures.pop()
        return build_view(*arguments, **options)

    monkeypatch.setattr(derivation, "build_view", short_of_memory)
    a.update(add=[B])
    wait_for_status(sup, lambda _: verdict(sup, B) == "valid")
    assert not failures and verdict(sup, A) == "valid"


def test_a_lasting_shortage_of_memory_stops_the_supervisor(start, cache, monkeypatch):
    def short_of_memory(*_, **__):
        raise MemoryError

    sup = start(ClientConfig())
    monkeypatch.setattr(builder, "_PAUSES_WITHOUT_MEMORY", (0, 0))
    monkeypatch.setattr(derivation, "build_view", short_of_memory)
    apply(sup, single(cache([A]).source("a"), cleanup_timeout=20))
    with pytest.raises(ClosedError, match=r"view builder.*MemoryError"):
        sup.wait_ready()


def test_after_closing_calls_fail_and_snapshots_work(start, cache):
    sup = start(single(cache([A]).source("a"), cleanup_timeout=20))
    sup.wait_ready()
    snapshot = sup.snapshot()
    assert sup.close() == sup.close() == ()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("rpki-a-")]
    for call in (sup.snapshot, sup.get_status, sup.subscribe, sup.refresh, lambda: verdict(sup, A)):
        with pytest.raises(ClosedError):
            call()
    assert verdict(snapshot, A) == "valid"
    assert not issubclass(ClosedError, DataUnavailableError)


PROGRAM = """
import os, sys
from rpki_supervisor import ClientConfig, ClosedError, Supervisor
sup = Supervisor.start(ClientConfig.of(sys.argv[1]))
sup.wait_ready()
snapshot = sup.snapshot()
if os.fork() == 0:
    try:
        sup.validate("192.0.2.0/24", 64496)
    except ClosedError as error:
        told = "SharedSnapshotClient" in str(error)
        print(told, snapshot.validate("192.0.2.0/24", 64496).value, sup.close())
    sys.exit()
os.wait()
print(sup.validate("192.0.2.0/24", 64496).value)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_pointed_elsewhere_and_an_unclosed_supervisor_lets_python_exit(tmp_path):
    path = write_export(tmp_path / "a.json", [A])
    done = subprocess.run([sys.executable, "-c", PROGRAM, path], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.returncode) == ("True valid ()\nvalid\n", 0)


def test_no_incarnation_is_used_twice(start, cache):
    a = cache([A])
    sup, seen = start(single()), []
    for ids in ("x", "", "x", "xy", "y", "xy"):
        added = apply(sup, single(*map(a.source, ids))).added_source_ids
        seen += [sup.get_status().sources[id].incarnation for id in added]
    assert len(set(seen)) == len(seen) == 4


def test_a_source_that_keeps_crashing_waits_longer_each_time(start, cache, clock):
    sup = start(single(cache([A]).source("a")))
    first = all_healthy(sup).sources["a"].incarnation
    poison = Retune(sup.get_config().config.sources["a"], None, 1)
    for n, wait in enumerate((1, 2, 4, 8)):
        sup.engine.context.report(Relay("a", first + n, poison))
        until(
            sup,
            "a",
            incarnation=first + n + 1,
            next_try=pytest.approx(clock.wall() + wait * 0.875, abs=wait * 0.13),
        )
