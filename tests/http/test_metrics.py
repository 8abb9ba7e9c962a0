import math

import pytest
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from rpki_supervisor import Aspa, Persistence
from rpki_supervisor.service.http import disagreement, metrics_collector
from rpki_supervisor.testing import wait_for_status
from tests.support.http import samples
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
    until,
)


def scraper(sup, **options):
    registry = CollectorRegistry()
    registry.register(metrics_collector(sup, **options))
    return lambda: samples(generate_latest(registry))


def test_metrics_follow_a_withdrawal_a_failover_expiry_and_a_removal(start, cache, serve, clock, tmp_path):
    first = cache(many(5000))
    spare = json_source("b", tmp_path / "b.json", [B], max_age=None, stale_after=None)
    sup = start(config(group("main", 1, first.source("a")), group("spare", 2, spare, partial=True)))
    all_healthy(sup)
    api = serve(sup)

    def holds(expected):
        found = samples(api.get("/metrics").data)
        assert {key: found.get(key) for key in expected} == expected

    clock.advance(100)
    holds(
        {
            ("healthy",): 1,
            ("records", "vrps"): 5000,
            ("time_left_seconds",): 7100,
            ("group_active", "main"): 1,
            ("group_active", "spare"): 0,
            ("source_state", "main", "a", "healthy"): 1,
            ("source_state", "main", "a", "failed"): 0,
            ("source_records", "vrps", "spare", "b"): 1,
            ("source_age_seconds", "main", "a"): 100,
            ("source_time_left_seconds", "main", "a"): 7100,
            ("source_time_left_seconds", "spare", "b"): math.inf,
            ("source_skipped_records", "spare", "b"): 0,
            ("dropped_messages_total",): 0,
            ("routers",): 0,
            ("persisted_revision",): None,
        }
    )
    failovers = sup.get_status().failovers
    first.set(vrps=many(4000))
    caught_up(sup, "a", first)
    first.stop()
    until(sup, "a", errors=1)
    holds(
        {
            ("source_large_withdrawals_total", "main", "a"): 1,
            ("source_errors_total", "main", "a"): sup.get_status().sources["a"].errors,
            ("source_healthy", "main", "a"): 0,
            ("failovers_total",): failovers + 1,
            ("group_active", "spare"): 1,
        }
    )
    clock.advance(7200)
    holds({("source_state", "main", "a", "expired"): 1, ("source_time_left_seconds", "main", "a"): 0})
    apply(sup, groups=())
    holds({("config_revision",): 2, ("ready",): 0, ("source_healthy", "main", "a"): None})


def test_the_persisted_revision_and_the_routers_are_counted(start, upstream, tmp_path):
    sup = start(single(upstream.source("a"), persistence=Persistence(path=tmp_path / "state.db")))
    sup.wait_ready(10)
    apply(sup, startup_timeout=5)
    sup.flush()
    host, port = sup.serve_rtr("127.0.0.1:0").addresses[0][:2]
    start(single(upstream.source("router", host=host, port=port))).wait_ready(10)
    found = scraper(sup)()
    assert (found["persisted_revision",], found["store_healthy",], found["routers",]) == (2, 1, 1)


def test_a_hosts_registry_outlives_the_supervisor(sup):
    registry = CollectorRegistry(auto_describe=True)
    Gauge("own", "The host's.", registry=registry).set(7)
    registry.register(metrics_collector(sup, labels={"site": 'a"\nb'}))
    assert samples(generate_latest(registry))["ready", 'a"\nb'] == 1
    sup.close()
    found = samples(generate_latest(registry))
    assert (found["own",], found["up", 'a"\nb'], found["ready", 'a"\nb']) == (7, 0, 0)


@pytest.fixture
def pair(start, cache):
    caches = {"a": cache([A], aspas=[Aspa(1, [2])]), "b": cache([A], aspas=[Aspa(1, [2])])}
    sup = start(config(*(group(id, n, c.source(id)) for n, (id, c) in enumerate(caches.items(), 1))))
    wait_for_status(sup, lambda status: all(source.healthy for source in status.sources.values()))

    def update(id, **changes):
        caches[id].update(**changes)
        caught_up(sup, id, caches[id])

    return scraper(sup, normal_lag=100), update


def test_sources_that_always_lag_but_catch_up_are_not_in_dispute(pair, clock):
    scrape, update = pair
    behind = []
    for vrp in many(6):
        update("a", add=[vrp])
        if behind:
            update("b", add=behind)
        behind = [vrp]
        scrape()
        clock.advance(90)
        assert scrape()["disputed_records", "vrps"] == 0


def test_each_record_is_disputed_from_when_it_outlasts_the_lag_until_it_is_agreed(pair, clock):
    scrape, update = pair

    def disputed():
        found = scrape()
        return found["disputed_records", "vrps"], *(
            found["source_lacking_records", "vrps", id] for id in "ab"
        )

    update("a", add=[B, Aspa(1, [2, 3])])
    assert disputed() == (0, 0, 0)
    clock.advance(60)
    update("b", add=[C])
    assert disputed() == (0, 0, 0)
    clock.advance(60)
    assert disputed() == (1, 0, 1) and scrape()["disputed_records", "aspas"] == 2
    clock.advance(60)
    assert disputed() == (2, 1, 1)
    update("b", add=[B])
    assert disputed() == (1, 1, 0)
    update("b", remove=[B])
    assert disputed() == (1, 1, 0)


def test_the_servers_metrics_take_the_lag_from_its_config(start, cache, serve, clock):
    sup = start(single(cache([A]).source("a"), cache([B]).source("b")))
    all_healthy(sup)
    api = serve(sup, normal_lag=5)
    api.get("/metrics")
    clock.advance(6)
    assert samples(api.get("/metrics").data)["disputed_records", "vrps"] == 2


def test_a_scrape_compares_no_tables_unless_a_source_was_updated(pair, clock, monkeypatch):
    scrape, update = pair
    update("a", add=[B])
    scrape()
    monkeypatch.setattr(disagreement, "_lacking", None)
    clock.advance(101)
    assert scrape()["disputed_records", "vrps"] == 1
