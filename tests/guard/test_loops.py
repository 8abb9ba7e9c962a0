"""Supervisors that read each other over RTR do not keep data alive."""

import pytest

from rpki_supervisor import DataUnavailableError, RtrSource
from rpki_supervisor.testing import wait_for_status
from tests.support.running import A, B, apply, caught_up, config, group, single, verdict
from tests.support.validators import HOUR, settled


def peer(stack, sup):
    host, port = stack.enter_context(sup.serve_rtr("127.0.0.1:0")).addresses[0]
    return RtrSource(id="peer", host=host, port=port)


def pass_time(clock, sups, seconds):
    """Every source asks again each minute, which is far more often than its timers would have it ask."""

    def attempts(status):
        return {id: source.updates + source.errors for id, source in status.sources.items()}

    for _ in range(seconds // 60):
        clock.advance(60)
        for sup in sups:
            before = attempts(
                wait_for_status(
                    sup, lambda s: all(x.activity in ("idle", "waiting") for x in s.sources.values())
                )
            )
            sup.refresh()
            wait_for_status(
                sup, lambda status, old=before: all(n > old[id] for id, n in attempts(status).items())
            )


@pytest.mark.parametrize("expire", [1800, 600])
def test_two_fallbacks_for_each_other_stop_answering(start, stack, cache, clock, expire):
    validator = cache([A], refresh=300, expire=expire)
    sups = [settled(start(single(validator.source("v")))) for _ in range(2)]
    for sup, other in zip(sups, reversed(sups), strict=True):
        apply(sup, config(group("main", 1, validator.source("v")), group("spare", 2, peer(stack, other))))
        settled(sup)
    validator.no_data()
    pass_time(clock, sups, expire - 60)
    assert [verdict(sup, A) for sup in sups] == ["valid", "valid"]
    pass_time(clock, sups, 60 + 600)
    for sup in sups:
        with pytest.raises(DataUnavailableError):
            verdict(sup, A)
    validator.set([A, B])
    pass_time(clock, sups, 120)
    assert all(source.healthy for sup in sups for source in sup.get_status().sources.values())


def test_a_withdrawal_gets_through_with_the_peer_in_the_same_group(start, stack, cache, clock):
    validator = cache([A, B], refresh=600, expire=1800)
    sups = [settled(start(single(validator.source("v")))) for _ in range(2)]
    downstream = settled(start(single(peer(stack, sups[0]))))
    for sup, other in zip(sups, reversed(sups), strict=True):
        apply(sup, single(validator.source("v"), peer(stack, other)))
        settled(sup)
    validator.set([A])
    for sup in sups:
        caught_up(sup, "v", validator)
    everyone = [*sups, downstream]
    for _ in range(HOUR // 60):
        pass_time(clock, everyone, 60)
        assert [verdict(sup, A) for sup in everyone] == ["valid"] * 3
        assert clock.now() < 1800 + 600 or [verdict(sup, B) for sup in everyone] == ["not-found"] * 3


def test_a_chain_behind_a_cache_that_always_grants_ten_minutes_keeps_working(start, stack, cache, clock):
    chain = [settled(start(single(cache([A], refresh=300, retry=300, expire=600).source("v"))))]
    for _ in range(2):
        chain.append(settled(start(single(peer(stack, chain[-1])))))
    pass_time(clock, chain, 1800)
    assert all(sup.get_status().healthy and verdict(sup, A) == "valid" for sup in chain)
