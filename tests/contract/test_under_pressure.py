"""Starvation, backlogs, leaks and races, each brought about on purpose."""

import gc
import logging
import threading
import weakref
from dataclasses import replace

import pytest

from rpki_supervisor import ConfigurationError, Limits, ResyncRequired, Slurm, Supervisor
from rpki_supervisor.actors.messages import Built, EndOfData
from rpki_supervisor.actors.outputs.notice_logger import LINES_QUEUED
from rpki_supervisor.actors.supervisor.supervisor_actor import SupervisorActor
from rpki_supervisor.testing import ManualClock, RtrCache
from tests.contract.wire import Wire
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
    verdict,
)


def test_a_busy_sibling_does_not_keep_an_expired_record_alive(tmp_path):
    clock = ManualClock()
    export = json_source("export", tmp_path / "vrps.json", [replace(A, expires=int(clock.wall()) + 10), B])
    with RtrCache([C]) as cache, Supervisor.start(single(export, cache.source()), clock=clock) as sup:
        all_healthy(sup)
        wire = Wire(sup, clock)
        wire.holding = (Built, EndOfData)
        for number, vrp in enumerate(many(8)):
            # Each update has arrived by the time that the builder is done with its last job.
            cache.update(add=[vrp])
            wire.send(wire.await_held(EndOfData))
            wire.flush()
            if number == 0:
                clock._elapsed += 10  # advance() would wait for the builder
            else:
                wire.send(wire.await_held(Built))
            wire.flush()
        assert (verdict(sup, A), verdict(sup, many(1)[0])) == ("not-found", "valid")


def test_new_rules_for_many_groups_take_a_few_rounds_and_not_one_for_each(tmp_path, monkeypatch):
    groups = [group(f"g{n}", n, json_source(f"s{n}", tmp_path / f"{n}.json", many(n))) for n in range(1, 41)]
    with Supervisor.start(config(*groups), clock=ManualClock()) as sup:
        all_healthy(sup)
        rounds, reconcile = [], SupervisorActor._reconcile
        monkeypatch.setattr(SupervisorActor, "_reconcile", lambda self: rounds.append(reconcile(self)))
        apply(sup, slurm=Slurm([C]))
        assert verdict(sup, C) == "valid"
        assert len(rounds) <= 4


class StuckHandler(logging.Handler):
    """As a handler is whose pipe or syslog server has stopped reading."""

    def __init__(self):
        super().__init__()
        self.entered, self.proceed, self.lines = threading.Event(), threading.Event(), []

    def emit(self, record):
        self.entered.set()
        self.proceed.wait(60)
        self.lines.append(record.getMessage())


@pytest.fixture
def stuck_log(caplog):
    handler, logger = StuckHandler(), logging.getLogger("rpki_supervisor.actors")
    with caplog.at_level(logging.INFO, logger.name):
        logger.addHandler(handler)
        yield handler
        handler.proceed.set()
        logger.removeHandler(handler)


def test_a_stuck_log_handler_holds_up_no_event(stuck_log):
    with RtrCache([A]) as cache, Supervisor.start(single(cache.source())) as sup:
        sup.wait_ready(10)
        assert stuck_log.entered.wait(10)
        try:
            events = sup.subscribe()
            cache.update(add=[B])
            assert list(events.get(10).added) == [B]
        finally:
            stuck_log.proceed.set()


def test_a_stuck_log_handler_costs_lines_and_not_memory(stuck_log):
    with Supervisor.start(config(cleanup_timeout=30)) as sup:
        apply(sup, startup_timeout=0)
        assert stuck_log.entered.wait(10)
        for seconds in range(1, LINES_QUEUED + 6):
            apply(sup, startup_timeout=seconds)
        stuck_log.proceed.set()
    assert len(stuck_log.lines) == 1 + LINES_QUEUED + 1
    assert "the log fell behind, and 5 lines were left out" in stuck_log.lines


def test_a_refused_change_keeps_no_tables_alive():
    with RtrCache([A]) as cache, Supervisor.start(single(cache.source(), cleanup_timeout=30)) as sup:
        sup.wait_ready(10)
        old = weakref.ref(sup.snapshot().view)
        with pytest.raises(ConfigurationError) as refusal:
            apply(sup, clock_tolerance=1)
        cache.update(add=[B])
        caught_up(sup, "cache", cache)
        sup.close()
        assert (old(), refusal.value.code) == (None, "restart_required")


def test_tables_are_freed_without_the_garbage_collector(tmp_path):
    """A host with many objects seldom gets a full collection, and some turn it off."""
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        with RtrCache([A]) as cache, Supervisor.start(config(cleanup_timeout=30)) as sup:
            for profile in ("one", "two"):
                export = json_source("export", tmp_path / "vrps.json", [B], trust_profile_id=profile)
                apply(sup, single(export, cache.source(trust_profile_id=profile), cleanup_timeout=30))
                all_healthy(sup)
            events = sup.subscribe()
            events.close()
            assert not list(events)
            del events
            sup.close()
            gc.collect()
        assert not {type(item).__name__ for item in gc.garbage} & {"VrpTable", "VrpCollector", "Subscription"}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_a_subscriber_that_resyncs_at_once_gets_the_new_queue():
    with Supervisor.start(config(cleanup_timeout=30)) as sup:
        first, second = sup.subscribe(), []
        with first._feed.listening(lambda: second.append(sup.subscribe())):
            apply(sup, limits=Limits(max_queued_events=2))
        for seconds in range(3):
            apply(sup, startup_timeout=seconds)
        sup.close()
        with pytest.raises(ResyncRequired, match="max_queued_events"):
            list(second[0])
