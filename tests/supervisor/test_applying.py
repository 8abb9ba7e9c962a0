"""The way of a config change: revisions, conflicts, cancellation and receipts."""

import threading
import weakref
from concurrent.futures import wait
from dataclasses import FrozenInstanceError, replace

import pytest

from rpki_supervisor import (
    ApplyConfig,
    ClientConfig,
    ClosedError,
    ConfigurationConflictError,
    ConfigurationError,
    DataUnavailableError,
    Persistence,
    ResourceLimitError,
    RtrSource,
    Supervisor,
    Tls,
)
from rpki_supervisor.actors.messages import Built, Commit, EndOfData
from rpki_supervisor.testing import wait_for_status
from tests.support.running import (
    A,
    B,
    C,
    Detour,
    all_healthy,
    apply,
    caught_up,
    config,
    group,
    many,
    single,
    until,
    verdict,
)


def submit(sup, new):
    return sup.ask(ApplyConfig(new, sup.get_config().revision), block=False)


def test_revisions_start_at_one_and_only_config_changes_raise_them(start, cache):
    a = cache([A])
    sup = start(single(a.source("a")))
    first = sup.wait_ready().config_revision
    a.update(add=[B])
    caught_up(sup, "a", a)
    assert (first.revision, sup.get_config().revision) == (1, first)
    assert apply(sup, startup_timeout=5).config_revision == first.next() > first


def test_each_start_has_its_own_epoch_and_epochs_have_no_order(start):
    one, other = (start(ClientConfig()).get_config().revision for _ in range(2))
    assert one.revision == other.revision == 1 and one.epoch != other.epoch
    with pytest.raises(TypeError):
        sorted([one, other])


def test_the_config_is_read_through_a_frozen_pair(start):
    current = start(ClientConfig(startup_timeout=7)).get_config()
    assert current.config.startup_timeout == 7
    with pytest.raises(FrozenInstanceError):
        current.config.startup_timeout = 8


def test_a_stale_revision_conflicts_and_changes_nothing(start):
    sup = start(ClientConfig())
    stale = sup.get_config().revision
    apply(sup, startup_timeout=1)
    with pytest.raises(ConfigurationConflictError) as caught:
        sup.apply_config(ClientConfig(startup_timeout=2), expected_revision=stale)
    assert caught.value.code == "configuration_conflict"
    assert sup.get_config().config.startup_timeout == 1


@pytest.mark.parametrize(
    "fields", [{"config": {}}, {"expected_revision": 1}, {"handover": -1}, {"readers": []}]
)
def test_a_malformed_request_is_refused_when_it_is_made(start, fields):
    good = {"config": ClientConfig(), "expected_revision": start(ClientConfig()).get_config().revision}
    with pytest.raises(ConfigurationError, match=next(iter(fields))):
        ApplyConfig(**good | fields)


def test_the_same_config_in_another_order_is_a_no_op(start, cache):
    a, b, c = cache([A]), cache([B]), cache([C])
    sup = start(config(group("x", 1, a.source("a"), b.source("b")), group("y", 2, c.source("c"))))
    before = all_healthy(sup)
    with sup.subscribe() as events:
        receipt = apply(
            sup, config(group("y", 2, c.source("c")), group("x", 1, b.source("b"), a.source("a")))
        )
        assert (receipt.changed, receipt.config_revision) == (False, before.config_revision)
        assert receipt.snapshot_id == before.snapshot_id == sup.snapshot().snapshot_id
        real = apply(sup, startup_timeout=1)
        assert events.get(5).snapshot_id == real.snapshot_id
    assert [x.connections for x in (a, b, c)] == [1, 1, 1]


def test_the_receipt_names_what_was_added_removed_and_restarted(start, cache):
    a, other = cache([A]), cache([B])
    sup = start(single(*(a.source(id) for id in ("kept", "r2", "r1", "gone"))))
    all_healthy(sup)
    new = single(a.source("kept"), other.source("r2"), other.source("r1"), a.source("n2"), a.source("n1"))
    plan, receipt = sup.plan_config(new), apply(sup, new)
    assert receipt.added_source_ids == ("n1", "n2")
    assert receipt.removed_source_ids == ("gone",)
    assert receipt.restarted_source_ids == ("r1", "r2")
    assert receipt.snapshot_id.config_revision == receipt.config_revision == sup.get_config().revision
    assert plan == replace(receipt, snapshot_id=None)


def test_a_plan_gives_a_reason_per_path_and_changes_nothing(start, cache):
    a, b = cache([A]), cache([B])
    sup = start(single(a.source("a")))
    before = all_healthy(sup)
    plan = sup.plan_config(single(b.source("a")))
    assert [change.path for change in plan.changes] == [("groups", "main", "sources", "a", "port")]
    assert plan.changes[0].reason and plan.leaves_no_data
    assert not sup.plan_config(single(b.source("a")), handover=60).leaves_no_data
    with pytest.raises(ConfigurationError, match="clock_tolerance"):
        sup.plan_config(single(a.source("a"), clock_tolerance=1))
    assert sup.get_status().snapshot_id == before.snapshot_id and b.connections == 0


@pytest.mark.parametrize("field", ["clock_tolerance", "persistence"])
def test_a_field_that_needs_a_restart_refuses_the_whole_change(start, cache, tmp_path, field):
    a = cache([A])
    sup = start(ClientConfig())
    value = {"clock_tolerance": 1, "persistence": Persistence(tmp_path / "state.db")}[field]
    with pytest.raises(ConfigurationError) as caught:
        apply(sup, single(a.source("a"), **{field: value}))
    assert caught.value.code == "restart_required"
    assert sup.get_status().sources == {} and a.connections == 0


def test_a_bad_file_of_one_new_source_refuses_all_and_connects_to_none(start, cache, tmp_path):
    a, b = cache([A]), cache([B])
    sup = start(single(a.source("a")))
    sup.wait_ready()
    broken = RtrSource(id="t", host="127.0.0.1", port=b.port, tls=Tls(ca_file=tmp_path / "absent.pem"))
    with pytest.raises(ConfigurationError, match=r"groups\.main\.sources\.t\.tls\.ca_file"):
        apply(sup, single(b.source("b"), broken))
    with pytest.raises(ConfigurationError, match="ca_file"):
        Supervisor.start(single(broken))
    assert verdict(sup, A) == "valid" and b.connections == 0


def test_a_second_change_is_refused_while_one_is_prepared(start):
    sup = start(ClientConfig())
    detour = Detour(sup, lambda m: isinstance(m, Commit))
    first = submit(sup, ClientConfig(startup_timeout=1))
    with pytest.raises(ResourceLimitError, match="being prepared"):
        apply(sup, startup_timeout=2)
    detour.wait_for(Commit)
    assert sup.get_config().revision.revision == 1
    detour.deliver()
    assert first.result(5).config_revision.revision == 2
    assert apply(sup, startup_timeout=2).config_revision.revision == 3


def test_the_commit_checks_the_revision_again(start):
    sup = start(ClientConfig())
    detour = Detour(sup, lambda m: isinstance(m, Commit))
    first = submit(sup, ClientConfig(startup_timeout=1))
    detour.wait_for(Commit)
    sup.engine._slot = threading.Lock()  # as if the single slot had failed
    detour._wanted = lambda message: False
    apply(sup, startup_timeout=2)
    detour.deliver()
    assert isinstance(first.exception(5), ConfigurationConflictError)


def test_a_cancelled_change_publishes_nothing_and_frees_the_slot(start, cache):
    a = cache([A])
    sup = start(ClientConfig())
    detour = Detour(sup, lambda m: isinstance(m, Commit))
    future = submit(sup, single(a.source("a")))
    detour.wait_for(Commit)
    assert future.cancel() and wait([future], 5).done
    detour.deliver()
    assert apply(sup, startup_timeout=1).config_revision.revision == 2
    assert sup.get_status().sources == {} and a.connections == 0


def test_a_committed_change_cannot_be_cancelled(start):
    sup = start(ClientConfig())
    future = submit(sup, ClientConfig(startup_timeout=1))
    wait_for_status(sup, lambda s: s.config_revision.revision == 2)
    assert not future.cancel() and future.result(5).changed


def test_a_change_that_times_out_is_withdrawn(start):
    sup = start(ClientConfig())
    detour = Detour(sup, lambda m: isinstance(m, Commit))
    with pytest.raises(TimeoutError, match="withdrawn"):
        sup.ask(ApplyConfig(ClientConfig(startup_timeout=1), sup.get_config().revision), timeout=0.05)
    detour.deliver()
    assert apply(sup, cleanup_timeout=2).config_revision.revision == 2


def test_a_callback_of_the_future_may_block_and_make_another_change(start):
    sup = start(ClientConfig())
    detour = Detour(sup, lambda m: isinstance(m, Commit))
    submit(sup, ClientConfig(startup_timeout=1)).add_done_callback(lambda _: apply(sup, startup_timeout=2))
    detour.deliver()
    wait_for_status(sup, lambda s: s.config_revision.revision == 3)


def test_data_that_arrives_during_preparation_is_applied_after_and_failover_does_not_wait(
    start, cache, clock
):
    a, b, c = cache([A]), cache([B]), cache([C])
    sup = start(
        config(group("x", 1, a.source("a")), group("y", 2, b.source("b")), group("z", 3, c.source("c")))
    )
    all_healthy(sup)
    detour = Detour(sup, lambda m: isinstance(m, Built))
    future = submit(sup, config(group("x", 1, a.source("a")), group("y", 2, b.source("b"), c.source("c"))))
    detour.wait_for(Built)

    arrivals = Detour(sup, lambda m: isinstance(m, EndOfData))
    b.update(add=[A])
    arrivals.wait_for(EndOfData)
    arrivals.deliver()
    a.stop()
    wait_for_status(sup, lambda s: s.active_group == "y")
    assert (verdict(sup, A), verdict(sup, C), future.done()) == ("not-found", "not-found", False)

    detour.deliver()
    assert future.result(5).changed
    caught_up(sup, "b", b)
    assert [verdict(sup, vrp) for vrp in (A, B, C)] == ["valid"] * 3


def test_a_new_source_that_fails_fails_alone(start, cache):
    a, dead = cache([A]), cache([B])
    dead.stop()
    sup = start(single(a.source("a")))
    sup.wait_ready()
    receipt = apply(sup, single(a.source("a"), dead.source("dead")))
    assert "refused" in until(sup, "dead", state="failed").last_error
    assert sup.get_status().config_revision == receipt.config_revision
    assert verdict(sup, A) == "valid" and a.connections == 1


def test_closing_cancels_a_preparation_and_refuses_changes(start):
    sup = start(ClientConfig(cleanup_timeout=20))
    revision = sup.get_config().revision
    detour = Detour(sup, lambda m: isinstance(m, Commit))
    future = submit(sup, ClientConfig(startup_timeout=1))
    detour.wait_for(Commit)
    assert sup.close() == ()
    assert isinstance(future.exception(5), ClosedError)
    with pytest.raises(ClosedError):
        sup.apply_config(ClientConfig(), expected_revision=revision)


def test_queries_see_no_error_and_no_mixed_state_through_a_thousand_changes(start, cache):
    steady, left, right = cache([A]), cache([B]), cache([C])
    configs = [single(steady.source("steady"), other.source("other")) for other in (right, left)]
    sup = start(configs[1])
    all_healthy(sup)
    stop, faults, rounds = threading.Event(), [], []

    def query():
        while not stop.wait(0.0002):
            try:
                result = sup.validate_many([v.prefix for v in (A, B, C)], [v.asn for v in (A, B, C)])
                a, b, c = (v.value for v in result)
                retired = c if result.snapshot_id.config_revision.revision % 2 else b
                assert (a, retired, verdict(sup, A)) == ("valid", "not-found", "valid")
                rounds.append(1)
            except (AssertionError, DataUnavailableError) as fault:
                faults.append(fault)

    threads = [threading.Thread(target=query) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for n in range(1000):
            apply(sup, configs[n % 2])
            if n % 7 == 0:
                sup.wait_ready(10, source="other")
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert faults == [] and len(rounds) > 100
    assert sup.get_config().revision.revision == 1001 and steady.connections == 1


def test_updates_that_come_as_fast_as_views_are_built_do_not_starve_a_change(start, cache):
    a, b = cache([A]), cache([B])
    sup = start(config(group("x", 1, a.source("a")), group("y", 2, b.source("b"))))
    all_healthy(sup)
    builds, records = Detour(sup, lambda m: isinstance(m, Built)), many(5)

    def update(vrp):
        arrivals = Detour(sup, lambda m: isinstance(m, EndOfData))
        a.update(add=[vrp])
        arrivals.wait_for(EndOfData)
        arrivals.deliver()

    update(C)
    builds.wait_for(Built)
    proposal = Detour(sup, lambda m: isinstance(m, Commit))
    future = submit(sup, single(a.source("a"), b.source("b")))
    proposal.wait_for(Commit)
    proposal.deliver()
    for vrp in records:
        builds.wait_for(Built)
        update(vrp)
        builds.deliver(and_hold_more=True)
    assert future.done()
    builds.deliver()
    caught_up(sup, "a", a)
    assert set(sup.snapshot().vrps) == {A, B, C, *records}


def test_a_cancelled_change_lets_go_of_what_it_had_prepared(start, cache):
    class Factory:
        def connect(self, source, timeout):
            raise AssertionError

    a, b, factory, freed = cache([A]), cache([B]), Factory(), threading.Event()
    sup = start(config(group("x", 1, a.source("a")), group("y", 2, b.source("b"))))
    revision = all_healthy(sup).config_revision
    builds = Detour(sup, lambda m: isinstance(m, Built))
    new = single(a.source("a"), b.source("b"), b.source("c"))
    future = sup.ask(ApplyConfig(new, revision, transports={"c": factory}), block=False)
    weakref.finalize(factory, freed.set)
    del factory
    builds.wait_for(Built)
    assert not freed.is_set()
    assert future.cancel() and freed.wait(5)
    builds.deliver()
