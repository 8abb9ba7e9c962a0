"""BIRD, FRR, GoBGP and OpenBGPD hold exactly our records through a load, a delta, a failover and a restart.

Only BIRD runs by default. `RPKI_TEST_ROUTERS=all` adds the others, and the timing of a real restart.
"""

import os
import signal
import socket
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest

from rpki_supervisor import Persistence, Supervisor, Vrp, load_snapshot
from rpki_supervisor.testing import ManualClock, RtrCache
from tests.peers.routers import ROUTERS
from tests.rtr.test_with_peers import KEY
from tests.rtr.wire import ASPA, many
from tests.support.daemons import ADMIN, Served, config_text, free_port, status_when
from tests.support.running import A, B, C, all_healthy, caught_up, config, group, until

longer_run = pytest.mark.skipif(
    os.environ.get("RPKI_TEST_ROUTERS") != "all", reason="RPKI_TEST_ROUTERS is not 'all'"
)
OURS = [Vrp("203.0.113.0/24", 26, 64496), Vrp("2001:db8:1::/48", 64, 64496)]
"""Their origin is the routers' own AS, so that OpenBGPD has valid routes to show."""
RELOADS_ON_EVERY_CONNECTION = {"GoBGP"}


@pytest.fixture
def stack():
    with ExitStack() as made:
        yield made


def router_when(status_of, predicate, timeout):
    """The status of the routers changes without anything being published, so it is polled."""
    deadline = time.monotonic() + timeout
    while not (found := [router for router in status_of().routers if predicate(router)]):
        assert time.monotonic() < deadline, status_of().routers
        time.sleep(0.05)
    return found[0]


@pytest.mark.parametrize("name", [pytest.param(n, marks=[longer_run] * (n != "BIRD")) for n in ROUTERS])
def test_a_router_follows_a_load_a_delta_a_failover_and_a_restart(name, stack, tmp_path):
    clock, port, common = ManualClock(), free_port(), many(800)
    main = stack.enter_context(RtrCache([A, C, OURS[0], *common], [KEY], [ASPA]))
    spare = stack.enter_context(RtrCache([B, *OURS, *common]))
    groups = group("main", 1, main.source("main")), group("spare", 2, spare.source("spare"))
    settings = config(*groups, persistence=Persistence(path=tmp_path / "state.db"))

    def start():
        sup = stack.enter_context(Supervisor.start(settings, clock=clock))
        sup.serve_rtr(f"127.0.0.1:{port}", retry=1)
        return sup

    def follows(sup, timeout=30):
        sup.engine.context.rtr_serials.serial_of(sup.snapshot().snapshot_id)
        clock.advance(60)  # routers are notified at most once a minute
        router.wait_until_it_holds(sup.snapshot(), timeout)
        return router_when(sup.get_status, lambda each: each.changes_behind == 0, timeout)

    sup = start()
    all_healthy(sup)
    router = stack.enter_context(ROUTERS[name](tmp_path, port))
    loaded = follows(sup)

    main.update(add=[OURS[1]], remove=[A])
    caught_up(sup, "main", main)
    follows(sup)

    main.stop()
    until(sup, "main", state="degraded")
    assert B in sup.snapshot().vrps
    assert follows(sup).bytes_sent - loaded.bytes_sent < 1000
    assert sup.get_status().rtr_servers[0].accepted == 1

    sup.flush()
    sup.close()
    spare.update(add=[C], remove=[OURS[0]])
    sup = start()
    caught_up(sup, "spare", spare)
    until(sup, "main", state="degraded")
    assert C in sup.snapshot().vrps and OURS[0] not in sup.snapshot().vrps
    assert (follows(sup, timeout=45).bytes_sent < 1000) == (name not in RELOADS_ON_EVERY_CONNECTION)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[longer_run] * (n != "BIRD")) for n in ROUTERS])
def test_the_manual_makes_a_router_leave_a_server_that_sent_a_long_retry_interval(name, stack, tmp_path):
    old = stack.enter_context(RtrCache([A, B], retry=600))
    cache = stack.enter_context(RtrCache([B, C, *OURS]))
    sup = stack.enter_context(Supervisor.start(config(group("main", 1, cache.source("main")))))
    all_healthy(sup)
    router = stack.enter_context(ROUTERS[name](tmp_path, old.port))
    router.wait_until_it_holds(sup.snapshot().with_changes(add=[A], remove=[C, *OURS]))
    old.stop()
    sup.serve_rtr(f"127.0.0.1:{old.port}")
    router.reconnect()
    router.wait_until_it_holds(sup.snapshot(), 45)


@longer_run
def test_a_running_openbgpd_judges_routes_by_our_export(stack, tmp_path):
    cache = stack.enter_context(RtrCache([A, C, *OURS, *many(50)], [KEY], [ASPA]))
    sup = stack.enter_context(Supervisor.start(config(group("main", 1, cache.source("main")))))
    all_healthy(sup)
    (tmp_path / "roas.conf").write_text(sup.snapshot().export("openbgpd"))
    router = stack.enter_context(ROUTERS["OpenBGPD"](tmp_path, None, f'include "{tmp_path}/roas.conf"'))
    router.wait_until_it_holds(sup.snapshot())


@longer_run
@pytest.mark.timeout(120)
def test_gobgp_drops_what_was_withdrawn_while_its_connection_was_lost(stack, tmp_path):
    cache = stack.enter_context(RtrCache([A, B]))
    sup = stack.enter_context(Supervisor.start(config(group("main", 1, cache.source("main")))))
    server = sup.serve_rtr("127.0.0.1:0")
    all_healthy(sup)
    router = stack.enter_context(ROUTERS["GoBGP"](tmp_path, server.addresses[0][1]))
    router.wait_until_it_holds(sup.snapshot())

    # Its connection is cut, and it is refused until the server has the new set.
    assert server.retune(replace(server.service, allow=("192.0.2.0/24",)))
    (link,) = server._listener._links
    link.sock.shutdown(socket.SHUT_RDWR)
    cache.update(add=[C], remove=[A])
    caught_up(sup, "main", cache)
    sup.engine.context.rtr_serials.serial_of(sup.snapshot().snapshot_id)
    assert server.retune(replace(server.service, allow=None))
    router.wait_until_it_holds(sup.snapshot(), 45)


@longer_run
@pytest.mark.timeout(600)
def test_with_default_settings_all_four_are_current_within_45_seconds_of_a_restart(stack, tmp_path):
    """With `RPKI_TEST_DATA` it uses the global set. `pytest -s` shows the times."""
    vrps = many(20_000)
    if folder := os.environ.get("RPKI_TEST_DATA"):
        vrps = load_snapshot(f"{folder}/global/rpki-client_20250720T100145Z.json.bz2").vrps
    upstream, port = stack.enter_context(RtrCache(vrps)), free_port()
    tables = ADMIN, '[persistence]\npath = "state.db"', f'[service.rtr]\nlisten = ["127.0.0.1:{port}"]'
    (tmp_path / "rpki.toml").write_text(config_text(upstream, *tables))
    routers = {}
    with Served(tmp_path, "-c", "rpki.toml") as daemon:
        status_when(daemon.admin, lambda status: status.ready)
        for name, kind in ROUTERS.items():
            (tmp_path / name).mkdir()
            routers[name] = stack.enter_context(kind(tmp_path / name, port))
        for router in routers.values():
            router.wait_until_it_holds(daemon.admin.snapshot(), 120)
        stopped = time.monotonic()
        daemon.process.send_signal(signal.SIGTERM)
        assert daemon.process.wait(30) == 0
    upstream.update(add=OURS, remove=[next(iter(vrps))])

    with Served(tmp_path, "-c", "rpki.toml") as daemon:
        print(f"\nthe restart took {time.monotonic() - stopped:.1f} s")
        current = {}
        while len(current) < len(routers):
            new = router_when(
                daemon.admin.get_status, lambda r: r.changes_behind == 0 and r.port not in current, 45
            )
            current[new.port] = new.bytes_sent
            print(
                f"a router is current after {time.monotonic() - stopped:.1f} s and {new.bytes_sent:,} bytes"
            )
        assert time.monotonic() - stopped < 45
        assert sum(size > 1000 for size in current.values()) == len(RELOADS_ON_EVERY_CONNECTION)
        snapshot = daemon.admin.snapshot()
        assert OURS[0] in snapshot.vrps
        for router in routers.values():
            router.wait_until_it_holds(snapshot, 120)
