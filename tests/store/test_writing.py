import asyncio
import os
import random
import threading
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpki_supervisor import (
    Aspa,
    Client,
    ClosedError,
    ConfigurationError,
    Persistence,
    PersistenceError,
    RouterKey,
    Vrp,
)
from rpki_supervisor.actors.outputs import store_actor
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.store.chains import MOST_STEPS, extended, load_chains
from rpki_supervisor.store.parts import size_of
from rpki_supervisor.store.steps import after_step, step_between
from rpki_supervisor.testing import wait_for_status
from tests.support.running import A, B, apply, caught_up, many, single, until, verdict
from tests.support.stores import MemoryBackend, loaded, output_of, sql, table


@pytest.fixture
def backend():
    return MemoryBackend()


@pytest.fixture
def in_memory(backend, path):
    return lambda *sources: single(*sources, persistence=Persistence(path, backend=backend))


@pytest.fixture
def only_urgent_writes(monkeypatch):
    monkeypatch.setattr(store_actor, "WRITE_INTERVAL", 3600)


def test_a_backend_of_the_users_takes_the_place_of_the_file(start, cache, in_memory, backend, path):
    server = cache([A])
    loaded(start(in_memory(server.source()))).close()
    server.stop()
    assert not backend.is_open
    assert verdict(start(in_memory(server.source())), A) == "valid" and not path.exists()


def test_an_object_that_is_no_backend_is_refused(start, path):
    with pytest.raises(ConfigurationError, match=r"persistence\.backend: needs an object with open"):
        start(single(persistence=Persistence(path, backend=object())))


def test_updates_are_gathered_and_a_commit_and_close_write_at_once(
    start, cache, in_memory, backend, only_urgent_writes
):
    server = cache([A])
    sup = loaded(start(in_memory(server.source())))

    def updates(vrps):
        for vrp in vrps:
            server.update(add=[vrp])
            caught_up(sup, "cache", server)

    revision = apply(sup, startup_timeout=4).config_revision
    wait_for_status(sup, lambda status: status.persisted_revision == revision)
    before = len(backend.writes)
    updates(many(20)[:10])
    revision = apply(sup, startup_timeout=5).config_revision
    wait_for_status(sup, lambda status: status.persisted_revision == revision)
    updates(many(20)[10:])
    sup.close()
    assert len(backend.writes) - before <= 3
    server.stop()
    assert len(start(in_memory(server.source())).snapshot().vrps) == 21


def test_an_update_is_written_unasked(start, cache, stored, follow, monkeypatch):
    monkeypatch.setattr(store_actor, "WRITE_INTERVAL", 0.05)
    server = cache([A])
    sup = loaded(start(stored(server.source())))
    server.update(add=[Aspa(1, (2,)), B])
    caught_up(sup, "cache", server)
    reader, seen = follow(), threading.Event()
    with reader._changes.listening(lambda: len(reader._adopted.snapshot.vrps) == 2 and seen.set()):
        assert seen.wait(10)


def test_the_size_of_a_write_follows_what_changed(
    start, cache, in_memory, backend, clock, only_urgent_writes
):
    server = cache(table(100_000))
    sup = loaded(start(in_memory(server.source("a"), server.source("b"))))
    assert 1_000_000 < sum(backend.writes) < 1_100_000, "equal sets are stored once"

    backend.writes.clear()
    sup.flush()
    assert not backend.writes
    clock.advance(10)
    sup.refresh("a")
    until(sup, "a", updates=2)
    sup.flush()
    assert 0 < sum(backend.writes) < 2000
    server.update(add=many(10), remove=table(10))
    caught_up(sup, "a", server)
    sup.flush()
    assert sum(backend.writes) < 5000


def test_neither_the_log_nor_the_file_grows_without_bound(start, cache, stored, path):
    server = cache(table(5000))
    sup = loaded(start(stored(server.source())))
    size = path.stat().st_size
    for n in range(40):
        server.set(vrps=table(5000, first=10 * n + 10))
        caught_up(sup, "cache", server)
        sup.flush()
        # The records, the new ones and the withdrawn ones each have a base and a log.
        assert len(sql(path, "SELECT name FROM parts")) <= 3 * (1 + MOST_STEPS) + 2
    assert path.stat().st_size < 1.5 * size
    sup.close()
    server.stop()
    assert start(stored(server.source())).snapshot().vrps == table(5000, first=400)


def test_a_long_log_is_folded_without_writing_the_base_again():
    store, chain, old, chance = {}, (), Dataset(), random.Random(1)
    vrps = table(50_000)
    for n in range(3 * MOST_STEPS):
        vrps = vrps.apply(table(10, asn=n, first=chance.randrange(50_000)), table(10, first=10 * n))
        parts, new = {}, Dataset(vrps)
        chain, old = extended(chain, old, new, parts, lambda names: store), new
        store.update(parts)
        assert n == 0 or sum(map(size_of, parts)) < 5000
        assert (
            len(chain) <= MOST_STEPS + 1 and load_chains([chain], {}, lambda names: store)[chain].vrps == vrps
        )


_small, _expiry = st.integers(1, 3), st.sampled_from([None, 1000, 2000])
_records = st.lists(
    st.builds(
        lambda prefix, asn, ta, expires: Vrp(prefix, 32, asn, ta, expires),
        st.sampled_from(["10.0.0.0/8", "2001:db8::/32"]),
        _small,
        st.sampled_from([None, "x", "y"]),
        _expiry,
    )
    | st.builds(Aspa, _small, st.tuples(st.integers(4, 5)), _expiry)
    | st.builds(RouterKey, st.just(bytes(20)), _small, st.just(b"key"), _expiry),
    min_size=8,
    max_size=25,
).map(Dataset.of)


@given(_records, _records)
def test_a_step_is_exact_in_trust_anchors_and_expiries_too(old, new):
    def exactly(records):
        return [(record, getattr(record, "ta", None), record.expires) for record in records]

    step = step_between(old, new)
    assert exactly(old if step is None else after_step(old, step)) == exactly(new)
    assert step_between(new, Dataset.from_bytes(new.to_bytes())) is None


def test_a_class_that_is_no_longer_supplied_is_stored_as_such():
    parts, old, new = {}, Dataset.of(many(500)), Dataset(VrpTable.of(many(500)))
    chain = extended(extended((), Dataset(), old, parts, None), old, new, parts, None)
    assert load_chains([chain], {}, lambda names: parts)[chain].capabilities == {"vrps"}


@pytest.mark.parametrize("error", [OSError(28, os.strerror(28)), SystemExit("stop")])
def test_a_failed_write_undoes_nothing_and_is_tried_again(
    start, cache, in_memory, backend, error, monkeypatch
):
    monkeypatch.setattr(store_actor, "_LONGEST_RETRY", 0.02)
    sup = loaded(start(in_memory(cache([A]).source())))
    first, backend.error = sup.get_status().persisted_revision, error
    second = apply(sup, startup_timeout=5).config_revision
    with pytest.raises(PersistenceError, match="cannot be written"):
        sup.flush()
    status = sup.get_status()
    assert (status.config_revision, status.persisted_revision, verdict(sup, A)) == (second, first, "valid")
    assert str(error.args[-1]) in status.store_error
    backend.error = None
    assert wait_for_status(sup, lambda status: status.store_error is None).persisted_revision == second


def test_a_stuck_disk_holds_up_nothing_but_flush(start, cache, in_memory, backend):
    server = cache([A])
    sup = loaded(start(in_memory(server.source())))
    backend.proceed.clear()
    persistence = replace(sup.get_config().config.persistence, flush_timeout=0.05)
    apply(sup, persistence=persistence, cleanup_timeout=0.2)
    server.update(add=[B])
    caught_up(sup, "cache", server)
    with pytest.raises(PersistenceError, match=r"within 0\.05 s") as raised:
        sup.flush()
    assert isinstance(raised.value, TimeoutError) and verdict(sup, B) == "valid"
    assert "store actor" in map(str, sup.close())
    backend.proceed.set()
    with pytest.raises(ClosedError):
        sup.flush()


_EXITS_DURING_THE_LAST_WRITE = """
import sys, threading, time
from rpki_supervisor import ClientConfig, Persistence, Supervisor
from tests.support.stores import MemoryBackend

class Slow(MemoryBackend):
    def close(self):
        while threading.main_thread().is_alive():
            time.sleep(0.01)
        time.sleep(float(sys.argv[1]))
        print("written", flush=True)

persistence = Persistence("slow", backend=Slow(), flush_timeout=float(sys.argv[2]))
sup = Supervisor.start(ClientConfig(persistence=persistence, cleanup_timeout=0.05))
print("store actor" in map(str, sup.close()), flush=True)
"""


def test_the_process_waits_at_exit_for_the_last_write_but_only_for_flush_timeout():
    assert output_of(_EXITS_DURING_THE_LAST_WRITE, 0.5, 30) == ["True", "written"]
    assert output_of(_EXITS_DURING_THE_LAST_WRITE, 600, 0.1) == ["True"]


def test_a_flush_under_way_keeps_its_timeout(start, in_memory, backend):
    sup, results = start(in_memory()), []
    sup.flush()
    backend.proceed.clear(), backend.entered.clear()
    apply(sup, startup_timeout=5)
    assert backend.entered.wait(10)
    store = sup.engine._store
    store._hurry.clear()
    flushing = threading.Thread(target=lambda: results.append(sup.flush()))
    flushing.start()
    assert store._hurry.wait(10)
    apply(sup, persistence=replace(sup.get_config().config.persistence, flush_timeout=0.01))
    with pytest.raises(TimeoutError):
        sup.flush()
    backend.proceed.set()
    flushing.join()
    assert results == [sup.get_status().config_revision]


def test_flush_in_asyncio_and_without_a_store(start, stored):
    async def main():
        async with Client(stored()) as client:
            assert (
                await client.flush() == client.get_status().persisted_revision == client.get_config().revision
            )

    asyncio.run(main())
    assert start(single()).flush() is None
