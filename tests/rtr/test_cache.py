"""The scriptable cache, followed by our client."""

import pytest

from rpki_supervisor._cache import RtrCache
from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.records import Aspa
from rpki_supervisor.model.session import Session, Timers
from tests.rtr.wire import ASPA, KEY, A, B, C, Follower, Router, error, reset_query, response


@pytest.fixture
def cache():
    with RtrCache([A], [KEY], [ASPA], session_id=7) as made:
        yield made


@pytest.fixture
def follower(cache):
    with Follower(cache.port, check_order=True) as made:
        assert made.next().session == Session(2, 7, 1)
        yield made


def test_changes_reach_a_client_at_once_as_deltas(cache, follower):
    changed = Aspa(ASPA.customer, (1,))
    cache.update(add=[B, changed], remove=[A])
    assert set(follower.next().records) == {B, KEY, changed}
    cache.set(vrps=[C], aspas=[])
    assert set(follower.next().records) == set(cache.records) == {C, KEY}
    assert ([query.serial for query in cache.queries], cache.connections, cache.serial) == (
        [None, 1, 2],
        1,
        3,
    )


def test_a_lower_version_and_its_timers():
    with (
        RtrCache([A], [KEY], [ASPA], max_version=1, refresh=5, expire=900) as cache,
        Follower(cache.port) as f,
    ):
        done = f.next()
        assert (set(done.records), done.timers) == ({A, KEY}, Timers(5, 600, 900))
        assert [query.version for query in cache.queries] == [2, 1]
        assert (cache.source("a", max_version=1).port, cache.url) == (
            cache.port,
            f"rtr://127.0.0.1:{cache.port}",
        )


@pytest.mark.parametrize(
    ("action", "full"), [("drop_connections", False), ("stop", False), ("restart", True)]
)
def test_a_session_outlives_all_but_a_restart(cache, follower, action, full):
    getattr(cache, action)()
    assert not follower.next().flush
    cache.update(add=[B])
    cache.start()
    done = follower.next()
    assert (B in set(done.records), done.full, cache.connections) == (True, full, 2)


def test_a_shutdown_tells_clients_to_flush(cache, follower):
    cache.stop(flush=True)
    assert follower.next().flush


def test_no_data_lasts_until_the_next_change(cache):
    cache.no_data()
    with Follower(cache.port) as follower:
        assert "No Data Available" in follower.next().reason
        cache.update()
        assert (follower.next().records.size, cache.connections) == (3, 1)


def test_scripted_replies_apply_to_one_query_each(cache):
    cache.reply_with_error(1, "out of memory")
    cache.reply_with(response(C), close=True)
    with Follower(cache.port) as follower:
        assert follower.next().reason == "the cache sent error 1 (Internal Error): out of memory"
        assert set(follower.next().records) == {C}
        assert "closed" in follower.next().reason
        assert A in set(follower.next().records)
        cache.send(error(12))
        assert "Cache Restart" in follower.next().reason


def test_a_held_response_goes_on_as_it_began_with_nothing_in_between(cache):
    with Router(cache.port) as router:
        whole = router.ask(reset_query())
        with cache.hold(after=10) as hold:
            router.sock.sendall(reset_query())
            hold.wait()
            assert router.read(10) == whole[:10]
            cache.update(add=[B])
            assert cache.routers[0].bytes_sent <= len(whole) + 10
        assert (router.read(len(whole) - 10), router.read()[1]) == (whole[10:], 0)


def test_a_client_that_leaves_during_a_hold_is_noticed(cache):
    with cache.hold() as hold:
        with Router(cache.port) as router:
            router.sock.sendall(reset_query())
            hold.wait()
        cache.wait_for(lambda c: not c.routers)


def test_mistakes_of_a_test_are_named(cache):
    with pytest.raises(TimeoutError, match="0 connections"):
        cache.wait_for(lambda c: c.connections, timeout=0.01)
    with pytest.raises(InvalidInputError, match="is no Vrp"):
        cache.set(vrps=["192.0.2.0/24"])
    with pytest.raises(ValueError, match="max_version"):
        RtrCache(max_version=3)
