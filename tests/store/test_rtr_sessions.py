"""With a store, a router's session outlasts a restart, and a serial never names two sets."""

import math
import random
import shutil
import signal
from contextlib import ExitStack

import pytest

from rpki_supervisor import Aspa, Persistence, PersistenceError, Slurm, Supervisor
from rpki_supervisor.model.clock import ManualClock
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.rtr.serials import EncodedSerial
from rpki_supervisor.store.rtr_history import load_history, write_history
from rpki_supervisor.store.sqlite import SqliteBackend
from rpki_supervisor.testing import RtrCache
from tests.rtr.wire import (
    ASPA,
    KEY,
    A,
    B,
    C,
    D,
    Router,
    many,
    notify,
    pdu,
    record,
    reset_query,
    serial_query,
    split,
    withdrawal,
)
from tests.support.daemons import ADMIN, Served, config_text, free_port, status_when
from tests.support.running import caught_up, single


def ask(port, held=None, version=1):
    """As a router that holds this session id and serial: what it holds then, and the PDUs sent."""
    with Router(port) as router:
        answer = router.ask(reset_query(version) if held is None else serial_query(held[1], version, held[0]))
    if answer == pdu(version, 8):
        return None, None
    _, *payload, end = split(answer)
    return (int.from_bytes(end[2:4]), int.from_bytes(end[8:12])), payload


class Site:
    """A cache, and a supervisor with a store and an RTR server that can be restarted."""

    def __init__(self, stack, folder):
        self.stack, self.path, self.clock = stack, folder / "state.db", ManualClock()
        self.cache = stack.enter_context(RtrCache([A, *many(50)]))

    def start(self, max_version=2, **fields):
        settings = single(self.cache.source("a"), persistence=Persistence(path=self.path), **fields)
        self.sup = self.stack.enter_context(Supervisor.start(settings, clock=self.clock))
        self.server = self.sup.serve_rtr("127.0.0.1:0", max_version=max_version)
        self.change()

    def change(self, add=(), remove=()):
        self.cache.update(add, remove)
        caught_up(self.sup, "a", self.cache)
        assert self.sup.engine.context.rtr_serials.serial_of(self.sup.snapshot().snapshot_id) is not None

    def ask(self, held=None, version=1):
        return ask(self.server.addresses[0][1], held, version)

    def stop(self):
        self.sup.flush()
        self.sup.close()


@pytest.fixture
def site(tmp_path):
    with ExitStack() as stack:
        made = Site(stack, tmp_path)
        made.start()
        yield made


def test_routers_resume_from_the_last_and_from_earlier_serials_through_several_restarts(site):
    oldest, _ = site.ask()
    site.change(add=[B])
    site.change(add=[C])
    last, _ = site.ask(oldest)
    site.stop()
    site.start()
    assert site.ask(last) == (last, [])
    site.stop()
    site.cache.update(remove=[A, B])
    site.start(slurm=Slurm([D]), max_version=1)
    newest, delta = site.ask(last)
    assert delta == [withdrawal(A, 1), withdrawal(B, 1), record(D, 1)]
    assert newest[0] == last[0] and 0 < (newest[1] - last[1]) % 2**32 < 2**31
    site.stop()
    site.start(slurm=Slurm([D]))
    assert site.ask(oldest) == (newest, [withdrawal(A, 1), record(D, 1), record(C, 1)])


def test_in_version_0_a_full_load_has_a_new_session_id_after_a_restart_and_old_ones_still_resume(site):
    held = [site.ask(version=0)[0]]
    for vrp in B, C:
        site.stop()
        site.start()
        site.change(add=[vrp])
        for n, old in enumerate(held):
            held[n], delta = site.ask(old, version=0)
            assert (held[n][0], delta) == (old[0], [record(vrp, 0)])
        held.append(site.ask(version=0)[0])
    assert len(set(held)) == 3
    with Router(site.server.addresses[0][1]) as router:
        router.ask(serial_query(held[0][1], 0, held[0][0]))
        site.change(add=[D])
        assert router.read() == notify((held[0][1] + 1) % 2**32, 0, held[0][0])


def test_in_version_0_full_loads_of_two_sets_never_share_a_session_id(site):
    with Router(site.server.addresses[0][1]) as stays:
        *_, end = split(stays.ask(reset_query(0)))
        held = [(int.from_bytes(end[2:4]), int.from_bytes(end[8:12]))]
        site.change(add=[B])
        assert stays.read() == notify(held[0][1] + 1, 0, held[0][0])
        kept_id = stays.ask(reset_query(0))[2:4]
        for n in range(40):
            site.change(remove=[B]) if n % 2 == 0 else site.change(add=[B])
            held.append(site.ask(version=0)[0])
            assert held[-1][0] not in [id for id, _ in held[-32:-1]]
            assert site.ask(version=0)[0] == held[-1]
        # The server has forgotten this id by now, but not for the router that is using it.
        answer = split(stays.ask(serial_query(held[0][1] + 1, 0, int.from_bytes(kept_id))))
        assert [(each[1], each[2:4]) for each in answer] == [(3, kept_id), (7, kept_id)]


def test_in_version_0_a_session_id_outlasts_many_serials_and_a_restart(site):
    site.change(add=[B])
    held, _ = site.ask(version=0)
    for n in range(41):
        site.change(add=[C]) if n % 2 == 0 else site.change(remove=[C])
    site.stop()
    site.start()
    now, delta = site.ask(held, version=0)
    assert (now[0], delta) == (held[0], [record(C, 0)])


def test_a_store_restored_from_a_backup_never_gives_a_serial_to_another_set(site, tmp_path):
    backed_up, _ = site.ask()
    site.stop()
    shutil.copy(site.path, tmp_path / "backup")
    lost = []
    for vrp in B, C, D:
        shutil.copy(tmp_path / "backup", site.path)
        site.start()
        site.change(add=[vrp], remove=[each for each in (B, C, D) if each != vrp])
        held, delta = site.ask(backed_up)
        assert delta == [record(vrp, 1)]
        for _ in range(3):
            assert [site.ask(pair) for pair in lost] == [(None, None)] * len(lost)
            site.change(add=many(1, start=1000))
            site.change(remove=many(1, start=1000))
        lost += [held, site.ask(held)[0]]
        site.stop()
    assert len(set(lost)) == 6


def test_serials_whose_write_failed_are_not_used_again(site, monkeypatch):
    stored, _ = site.ask()
    site.sup.flush()
    with monkeypatch.context() as full_disk:
        full_disk.setattr(SqliteBackend, "write", lambda *_: (_ for _ in ()).throw(OSError(28, "disk full")))
        site.change(add=[B])
        unwritten, _ = site.ask(stored)
        with pytest.raises(PersistenceError):
            site.sup.flush()
        site.sup.close()
    site.cache.update(add=[C], remove=[B])
    site.start()
    assert site.ask(unwritten) == (None, None)
    assert site.ask(stored)[1] == [record(C, 1)]


def test_after_sigkill_a_router_gets_the_right_delta_or_a_cache_reset(tmp_path):
    port, vrps, held = free_port(), many(50), []
    with RtrCache(vrps) as cache:
        tables = ADMIN, '[persistence]\npath = "state.db"', f'[service.rtr]\nlisten = ["127.0.0.1:{port}"]'
        (tmp_path / "rpki.toml").write_text(config_text(cache, *tables))

        def follow(daemon, vrp):
            """Add `vrp`, and keep a router that has loaded the result."""
            cache.update(add=[vrp])
            status_when(daemon.admin, lambda _: record(vrp, 1) in ask(port)[1])
            held.append(ask(port))

        with Served(tmp_path, "-c", "rpki.toml") as daemon:
            follow(daemon, A)
            daemon.process.terminate()
            daemon.process.wait(30)
        with Served(tmp_path, "-c", "rpki.toml") as daemon:
            for vrp in many(5, start=100):
                follow(daemon, vrp)
            daemon.process.send_signal(signal.SIGKILL)
        cache.set(vrps)
        with Served(tmp_path, "-c", "rpki.toml") as daemon:
            for vrp in many(5, start=200):
                follow(daemon, vrp)
            assert ask(port, held[0][0])[1]
            for pair, table in held:
                if (delta := ask(port, pair)[1]) is not None:
                    flipped = {raw[:8] + b"\1" + raw[9:] for raw in delta}
                    assert set(table) ^ flipped == set(held[-1][1])
                    assert all((raw[:8] + b"\1" + raw[9:] in table) != raw[8] for raw in delta)


def test_a_server_on_another_address_goes_on_with_the_session(site):
    held, _ = site.ask()
    site.server.close()
    site.server = site.sup.serve_rtr("127.0.0.1:0")
    site.change(add=[B])
    assert site.ask(held)[1] == [record(B, 1)]


def test_a_session_that_no_router_can_hold_any_more_is_forgotten(site):
    held, _ = site.ask()
    site.stop()
    site.clock.advance(7200 + 601)
    site.start()
    assert site.ask(held) == (None, None)


def test_each_change_is_written_once_and_every_delta_is_read_back():
    rng, pool = random.Random(1), [*many(12), KEY, ASPA]
    current, written, parts = EncodedSerial.blank(2, serial=2**32 - 5), None, {}

    def read(names):
        return {name: parts[name] for name in names}

    for _ in range(40):
        records = [A, *rng.sample(pool, 6), Aspa(1, rng.sample(range(2, 6), 2))]
        current = current.successor(Dataset.of(records), math.inf, keep=8)
        history, new = current.history(ManualClock()), {}
        written = write_history(history, written, new, read)
        parts |= new
        assert len(new.keys() & set(written.stored.changes)) <= 2
        loaded = load_history(written.stored, {}, read).history
        assert list(loaded.deltas.items()) == list(history.deltas.items())
        assert (loaded.serial, set(loaded.records)) == (current.serial, set(records))
        if rng.random() < 0.7:
            current.served.add(current.serial)
    assert len(history.deltas) >= 6
