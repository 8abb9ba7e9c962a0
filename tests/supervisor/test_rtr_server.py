"""The RTR server's start, its timers, and how it recovers from a failure."""

import select
import socket
import struct
from http.client import HTTPConnection

import pytest

from rpki_supervisor import ConfigurationError, HttpService, RtrService
from rpki_supervisor.actors.messages import PublishBarrier
from rpki_supervisor.actors.outputs import rtr_server
from rpki_supervisor.service.cli.display import show_status
from rpki_supervisor.service.http.server import HttpServer
from rpki_supervisor.testing import wait_for_status
from rpki_supervisor.transports.routers import listener
from tests.rtr.wire import Follower, Router, notify, reset_query, response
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
)
from tests.support.secure import refusing_port


def port_of(server):
    return server.addresses[0][1]


def asking(stack, server):
    """A router whose query the server has read, and has not answered."""
    router = stack.enter_context(Router(port_of(server)))
    router.sock.sendall(reset_query(1))
    for _ in range(2):  # a refusal is not held, and a second connection's comes after the query is read
        with Router(port_of(server)) as later:
            assert later.ask(reset_query(9))[:4] == bytes([2, 10, 0, 4])
    assert 1 in [each.version for each in server.routers] and not select.select([router.sock], [], [], 0)[0]
    return router


def test_the_first_query_waits_until_every_source_has_data_or_has_failed(start, cache, stack):
    fast, slow = cache([A]), cache([B])
    dead = slow.source("dead", port=stack.enter_context(refusing_port()))
    hold = slow.hold()
    sup = start(
        config(group("x", 1, slow.source("slow")), group("y", 2, fast.source("fast")), group("z", 3, dead))
    )
    sup.wait_ready(20)
    router = asking(stack, sup.serve_rtr("127.0.0.1:0"))
    hold.release()
    assert router.read()[1] == 3 and router.read()[-4:] == B.asn.to_bytes(4)


@pytest.mark.parametrize("has_spare", [True, False])
def test_after_the_startup_timeout_it_is_answered_with_what_there_is(start, cache, stack, clock, has_spare):
    slow, spare = cache([B]), cache([A])
    slow.hold()
    spares = [group("y", 2, spare.source("spare"))] * has_spare
    sup = start(config(group("x", 1, slow.source("slow")), *spares, startup_timeout=20))
    if has_spare:
        sup.wait_ready(20)
    server = sup.serve_rtr("127.0.0.1:0")
    clock.advance(19)
    router = asking(stack, server)
    clock.advance(1)
    first = router.read()
    assert first[1] == 3 if has_spare else first[:4] == bytes([1, 10, 0, 2])


def test_the_timers_are_set_by_the_config_and_can_change_while_routers_stay(start, cache):
    sup = start(single(cache([A]).source("a")))
    all_healthy(sup)
    server = sup.serve_rtr("127.0.0.1:0")
    with Router(port_of(server)) as router:
        assert struct.unpack("!III", router.ask(reset_query(1))[-12:]) == (3600, 30, 7200)
        assert server.retune(RtrService(listen=["127.0.0.1:0"], refresh=100, retry=5, expire=900))
        assert struct.unpack("!III", router.ask(reset_query(1))[-12:]) == (100, 5, 900)
        # Another supervisor would read these as data that has no time left.
        assert server.retune(RtrService(listen=["127.0.0.1:0"], refresh=30, retry=13, expire=600))
        assert struct.unpack("!III", router.ask(reset_query(1))[-12:]) == (30, 14, 600)
    for wrong, fault in (
        ({"expire": 599}, "expire"),
        ({"retry": 0}, "retry"),
        ({"expire": 3600}, "less than expire"),
    ):
        with pytest.raises(ConfigurationError, match=fault):
            RtrService(listen=["127.0.0.1:0"], **wrong)


@pytest.fixture
def served(start, cache, stack):
    """An upstream cache, a supervisor, its RTR server, and a function that asks the health checks."""
    upstream = cache([A])
    sup = start(single(upstream.source("a")))
    all_healthy(sup)
    server = sup.serve_rtr("127.0.0.1:0")
    web = stack.enter_context(HttpServer(sup, HttpService(listen=["127.0.0.1:0"])))

    def get(path):
        connection = HTTPConnection(*web.addresses[0], timeout=20)
        stack.callback(connection.close)
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()

    def health():
        (up,) = [
            line for line in get("/metrics")[1].splitlines() if line.startswith("rpki_supervisor_rtr_up")
        ]
        return get("/healthz")[0], float(up.split()[-1])

    assert health() == (200, 1)
    return upstream, sup, server, health


def problem_of(sup, wanted):
    return wait_for_status(sup, lambda s: bool(s.rtr_servers[0].problem) == wanted).rtr_servers[0].problem


def out_of_memory(*_):
    raise MemoryError


def test_a_passing_failure_in_an_update_is_shown_and_overcome(served, stack, monkeypatch, capsys):
    upstream, sup, server, health = served
    router = stack.enter_context(Follower(port_of(server)))
    router.next()
    monkeypatch.setattr(rtr_server, "_LONGEST_RETRY", 0.02)
    monkeypatch.setattr(rtr_server, "_FAILURES_BEFORE_NO_DATA", 10**6)
    with monkeypatch.context() as broken:
        broken.setattr(server._listener, "publish", out_of_memory)
        upstream.update(add=[B])
        assert "MemoryError" in problem_of(sup, True)
        assert health() == (503, 0)
        show_status(sup.get_status())
        assert "MemoryError" in capsys.readouterr().out
    done = router.next()
    assert (set(done.records), done.full) == ({A, B}, False)
    problem_of(sup, False)
    assert health() == (200, 1)


def test_routers_are_not_renewed_from_data_that_cannot_be_kept_up(served, stack, monkeypatch):
    upstream, sup, server, _ = served
    monkeypatch.setattr(rtr_server, "_LONGEST_RETRY", 0.01)
    publish = server._listener.publish
    monkeypatch.setattr(
        server._listener, "publish", lambda *data: out_of_memory() if data[0] else publish(*data)
    )
    upstream.update(add=[B])
    wait_for_status(sup, lambda status: status.rtr_servers[0].serial is None)
    assert stack.enter_context(Router(port_of(server))).ask(reset_query(1))[:4] == bytes([1, 10, 0, 2])


@pytest.mark.parametrize("fault", ["its thread fails", "its socket dies"])
def test_a_listener_that_fails_is_started_again_with_its_session(served, stack, monkeypatch, fault):
    upstream, sup, server, health = served
    router = stack.enter_context(Follower(port_of(server)))
    router.next()
    with monkeypatch.context() as broken:
        broken.setattr(listener, "listen_on", out_of_memory)
        if fault == "its thread fails":
            broken.setattr(server._listener, "_review", out_of_memory)
            server._listener._wake()
        else:
            server._listener._servers[0].shutdown(socket.SHUT_RDWR)
        assert "the listener is down" in problem_of(sup, True)
        assert not router.next().flush and health() == (503, 0)
        upstream.update(add=[B])
        caught_up(sup, "a", upstream)
        sup.engine.context.rtr_serials.serial_of(sup.snapshot().snapshot_id)
    problem_of(sup, False)
    done = router.next()
    assert (set(done.records), done.full, health()) == ({A, B}, False, (200, 1))


def test_the_serial_of_each_snapshot_can_be_looked_up(start, cache):
    upstream = cache([A])
    sup = start(single(upstream.source("a")))
    all_healthy(sup)
    serial_of, first = sup.engine.context.rtr_serials.serial_of, sup.snapshot().snapshot_id
    assert serial_of(first) is None
    sup.serve_rtr("127.0.0.1:0")
    upstream.update(add=[C])
    caught_up(sup, "a", upstream)
    assert (
        serial_of(sup.snapshot().snapshot_id)
        == serial_of(first) + 1
        == sup.get_status().rtr_servers[0].serial
    )


def test_a_source_that_is_far_ahead_stops_reading_and_its_actor_goes_on(start, cache):
    upstream = cache([A])
    sup = start(single(upstream.source("a")))
    all_healthy(sup)
    detour, more = Detour(sup, lambda message: isinstance(message, PublishBarrier)), iter(many(100))
    while not detour.held:
        upstream.update(add=[next(more)])
        wait_for_status(sup, lambda status: detour.held or status.sources["a"].serial == upstream.serial)
    for _ in range(3):
        upstream.update(add=[next(more)])
    apply(sup, single(upstream.source("a", query_timeout=5)))
    assert until(sup, "a", acknowledged_revision=2).serial < upstream.serial
    detour.deliver()
    caught_up(sup, "a", upstream)


def test_many_updates_in_one_read_are_reported_as_one(start, cache):
    upstream = cache([A], session_id=7)
    sup = start(single(upstream.source("a")))
    all_healthy(sup)
    upstream.reply_with(
        b"".join(response(serial=n, session=7) + notify(n + 1, session=7) for n in range(2, 30))
    )
    upstream.hold(after=0)
    sup.refresh()
    assert until(sup, "a", serial=29).updates == 2
