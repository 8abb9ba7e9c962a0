"""Health, the choice of the active group, and expiry."""

import pytest

from rpki_supervisor import Aspa, DataUnavailableError, Validity
from rpki_supervisor.actors.messages import Built, Relay, Wake
from rpki_supervisor.model.concurrency.waiting import backoff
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

SHORT = {"refresh": 500, "retry": 500, "expire": 600}


def two_groups(a, b, **fields):
    return config(group("main", 1, a.source("a"), **fields), group("spare", 2, b.source("b")))


def kill(sup, source_id, cache):
    cache.stop()
    until(sup, source_id, activity="waiting")


def revive(sup, source_id, cache):
    cache.start()
    sup.refresh(source_id)
    until(sup, source_id, state="healthy", activity="idle")


def test_before_the_first_sync_there_is_no_answer(start, cache):
    a = cache([A])
    hold = a.hold()
    sup = start(single(a.source("a")))
    hold.wait()
    for query in (
        lambda: verdict(sup, B),
        lambda: sup.explain(B.prefix, 1),
        lambda: sup.validate_many([], []),
    ):
        with pytest.raises(DataUnavailableError):
            query()
    until(sup, "a", activity="syncing")
    with pytest.raises(TimeoutError, match=r"a \(.*\): not-loaded, syncing"):
        sup.wait_ready(0)


def test_an_empty_set_is_no_data_unless_it_is_allowed(start, cache):
    a = cache([])
    sup = start(single(a.source("a")))
    assert caught_up(sup, "a", a).problem == "its set is empty" and not sup.get_status().ready
    for answerer in (sup, sup.snapshot("a")):
        with pytest.raises(DataUnavailableError):
            answerer.validate(A.prefix, A.asn)
    apply(sup, single(a.source("a", allow_empty=True)))
    assert sup.wait_ready().healthy
    assert sup.validate(A.prefix, A.asn) is Validity.NOT_FOUND


def test_an_update_is_invisible_until_its_end_of_data(start, cache):
    a = cache([A])
    sup = start(single(a.source("a")))
    all_healthy(sup)
    hold = a.hold()
    a.set([B])
    hold.wait()
    kill(sup, "a", a)
    assert (verdict(sup, A), verdict(sup, B)) == ("valid", "not-found")


def test_failover_is_immediate_and_failback_waits_for_steady_health(start, cache, clock):
    a, b = cache([A]), cache([B])
    sup = start(two_groups(a, b, failback_delay=30))
    all_healthy(sup)
    assert (verdict(sup, A), verdict(sup, B)) == ("valid", "not-found")
    kill(sup, "a", a)
    assert (verdict(sup, A), verdict(sup, B)) == ("not-found", "valid")

    revive(sup, "a", a)
    clock.advance(29)
    kill(sup, "a", a)
    revive(sup, "a", a)
    assert sup.get_status().groups["main"].failback_at == clock.wall() + 30
    clock.advance(29)
    assert sup.get_status().active_group == "spare"
    clock.advance(1)
    status = sup.get_status()
    assert (status.active_group, status.failovers) == ("main", 2)


def test_failback_does_not_wait_while_the_active_group_is_unhealthy(start, cache):
    a, b = cache([A]), cache([B])
    sup = start(two_groups(a, b))
    all_healthy(sup)
    kill(sup, "a", a)
    kill(sup, "b", b)
    status = sup.get_status()
    assert (status.active_group, status.ready, status.healthy) == ("spare", True, False)
    revive(sup, "a", a)
    assert sup.get_status().active_group == "main"


@pytest.mark.parametrize(("late", "active"), [(29, "main"), (31, "spare")])
def test_a_preferred_cache_that_is_down_at_the_start_takes_over_later(start, cache, clock, late, active):
    a, b = cache([A]), cache([B])
    a.stop()
    sup = start(two_groups(a, b))
    sup.wait_ready()
    until(sup, "a", activity="waiting")
    a.start()
    clock.advance(late)
    until(sup, "a", state="healthy")
    assert (sup.get_status().active_group, sup.get_status().failovers) == (active, 0)
    clock.advance(60)
    assert sup.get_status().active_group == "main"


def test_a_dead_cache_is_retried_for_ever_with_growing_waits(start, cache, clock):
    a = cache([A], retry=100)
    sup = start(single(a.source("a")))
    all_healthy(sup)
    a.stop()
    waits = []
    for errors in range(1, 12):
        status = wait_for_status(
            sup,
            lambda s, n=errors: s.sources["a"].errors == n and (s.sources["a"].next_try or 0) > clock.wall(),
        )
        waits.append(status.sources["a"].next_try - clock.wall())
        if errors == 11:
            a.start()
        clock.advance(waits[-1] + 0.001)
    assert 0.7 < waits[0] <= 1.001 and waits[:7] == sorted(waits[:7]) and 74 < waits[-1] <= 100.001
    until(sup, "a", state="healthy", activity="idle")
    kill(sup, "a", a)
    assert sup.get_status().sources["a"].next_try <= clock.wall() + 1.001
    assert len({backoff(1, 600) for _ in range(5)}) > 1


def test_data_lasts_to_its_deadline_and_not_a_moment_longer(start, cache, clock):
    a = cache([A], **SHORT)
    sup = start(single(a.source("a")))
    all_healthy(sup)
    held = sup.snapshot()
    kill(sup, "a", a)
    clock.advance(599.5)
    assert verdict(sup, A) == "valid"
    clock.advance(0.5)
    assert sup.get_status().sources["a"].state == "expired"
    for answerer in (sup, held):
        with pytest.raises(DataUnavailableError):
            verdict(answerer, A)


def test_a_renewal_is_a_new_snapshot_that_shares_the_tables(start, cache, clock):
    a = cache([A], **SHORT)
    sup = start(single(a.source("a")))
    all_healthy(sup)
    old = sup.snapshot()
    clock.advance(500)
    until(sup, "a", updates=2)
    new = sup.snapshot()
    assert new.snapshot_id != old.snapshot_id and new.view is old.view
    assert (old.deadline, new.deadline) == (600, 1100)


def test_the_view_without_an_expiring_source_is_built_ahead(start, cache, clock):
    a, b, c = cache([A], **SHORT), cache([B]), cache([C])
    sup = start(single(a.source("a"), b.source("b"), c.source("c")))
    all_healthy(sup)
    Detour(sup, lambda m: isinstance(m, Relay))  # no refresh
    clock.advance(599)
    Detour(sup, lambda m: isinstance(m, Built))
    clock.advance(1)
    assert [verdict(sup, vrp) for vrp in (A, B, C)] == ["not-found", "valid", "valid"]


def test_queries_do_not_fail_when_the_machine_wakes_from_suspension(start, cache, clock):
    a, b, c = cache([A], **SHORT), cache([B]), cache([C])
    sup = start(single(a.source("a"), b.source("b"), c.source("c")))
    all_healthy(sup)
    Detour(sup, lambda m: isinstance(m, Wake | Relay))
    clock._elapsed += 700  # time has passed, and no timer knows yet
    assert [verdict(sup, vrp) for vrp in (A, B, C)] == ["not-found", "valid", "valid"]


def test_a_failed_source_leaves_the_union_after_ten_minutes_but_only_for_what_a_sibling_supplies(
    start, cache, clock
):
    a, b = cache([A], aspas=[Aspa(64496, [64497])]), cache([B], max_version=1)
    sup = start(single(a.source("a"), b.source("b")))
    all_healthy(sup)
    kill(sup, "a", a)
    clock.advance(599)
    assert verdict(sup, A) == "valid" and sup.get_status().healthy
    clock.advance(1)
    assert verdict(sup, A) == "not-found" and "aspas" in sup.snapshot().capabilities
    kill(sup, "b", b)
    assert verdict(sup, A) == "valid"


def test_a_restarted_cache_that_refuses_our_session_costs_no_data(start, cache):
    a = cache([A], max_version=1)
    sup = start(single(a.source("a")))
    all_healthy(sup)
    a.reply_with_error(0, "session id mismatch")
    hold = a.hold()
    a.drop_connections()
    until(sup, "a", activity="waiting")
    sup.refresh()
    hold.wait()
    assert [query.reset for query in a.queries[-2:]] == [False, True] and verdict(sup, A) == "valid"
    hold.release()
    until(sup, "a", state="healthy")


def test_a_cache_that_shuts_down_for_good_takes_its_data_along(start, cache):
    a, b = cache([A]), cache([B])
    sup = start(single(a.source("a"), b.source("b")))
    all_healthy(sup)
    a.stop(flush=True)
    until(sup, "a", state="expired")
    assert (verdict(sup, A), verdict(sup, B)) == ("not-found", "valid")


def test_a_small_set_may_shrink_and_even_go(start, cache):
    a = cache(many(999))
    sup = start(single(a.source("a")))
    all_healthy(sup)
    a.set(many(1))
    assert caught_up(sup, "a", a).healthy
    a.set([])
    assert caught_up(sup, "a", a).errors == 0 and not sup.get_status().ready
