"""The listener, through real sockets."""

import errno
import select
import socket
import ssl
import threading
import tracemalloc
from contextlib import ExitStack
from ipaddress import ip_network
from types import SimpleNamespace

import numpy as np
import pytest
import trustme

from rpki_supervisor.model.clock import SYSTEM_CLOCK, ManualClock
from rpki_supervisor.model.errors import TransportError
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.tables.vrp_table import Rows, VrpTable
from rpki_supervisor.rtr import serials
from rpki_supervisor.rtr.pdu import ErrorCode
from rpki_supervisor.transports.routers.listener import ListenAddress, ListenerOptions, RtrListener
from tests.rtr.wire import SESSION, A, B, C, Router, error, notify, reset_query, response, serial_query

LOCAL = ListenAddress("127.0.0.1", 0)
LARGE = 500_000
LARGE_BYTES = 8 + 20 * LARGE + 24


def large(asn=1):
    """More than the socket buffers hold."""
    lengths = np.full(LARGE, 24, np.uint8)
    v4 = Rows(np.arange(LARGE, dtype=np.uint32) << 8, lengths, lengths, np.ones(LARGE, np.uint32))
    v4.asn[0] = asn
    return Dataset(VrpTable.from_rows(v4, VrpTable.EMPTY.rows(6)))


class Watch:
    def __init__(self):
        self.changed, self.turns = threading.Condition(), 0

    def until(self, predicate):
        with self.changed:
            assert self.changed.wait_for(predicate, 20)

    def two_turns_of(self, listener):
        """After these, the listener has acted on everything that happened before."""
        for _ in range(2):
            seen = self.turns
            listener._wake()
            self.until(lambda seen=seen: self.turns > seen)


@pytest.fixture
def watch(monkeypatch):
    made, turn = Watch(), RtrListener._turn

    def watched_turn(listener):
        turn(listener)
        with made.changed:
            made.turns += 1
            made.changed.notify_all()

    monkeypatch.setattr(RtrListener, "_turn", watched_turn)
    return made


@pytest.fixture
def stack():
    with ExitStack() as made:
        yield made


@pytest.fixture
def listen(stack, watch):
    def start(records=None, endpoints=(LOCAL,), clock=SYSTEM_CLOCK, **options):
        edition = serials.EncodedSerial.blank(2, SESSION, 1)
        listener = RtrListener(endpoints, ListenerOptions(**options), clock=clock, current=edition)
        stack.enter_context(listener).publish(Dataset.of([A]) if records is None else records)
        return listener

    return start


@pytest.fixture
def connect(stack):
    return lambda listener, n=0, **how: stack.enter_context(Router(*listener.addresses[n][::-1], **how))


def lose_patience(listener):
    listener.options = ListenerOptions(stall_timeout=0.2)
    listener._wake()


def tls_pair(*client_names):
    authority = trustme.CA()
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("localhost").configure_cert(server)
    authority.configure_trust(client)
    if client_names:
        authority.configure_trust(server)
        server.verify_mode = ssl.CERT_REQUIRED
        authority.issue_cert(*client_names).configure_cert(client)
    return server, client


def test_serves_tcp_and_tls_on_several_addresses_and_lists_its_routers(listen, connect):
    server, client = tls_pair()
    listener = listen(large(), [LOCAL, ListenAddress("127.0.0.1", 0, server)])
    plain, secure = connect(listener), connect(listener, 1, tls=client)
    for router in (plain, secure):
        router.sock.sendall(reset_query())
    assert secure.read(LARGE_BYTES) == plain.read(LARGE_BYTES)
    assert secure.ask(serial_query(1)) == response()
    seen = [(r.host, r.tls, r.version, r.serial, r.queries) for r in listener.routers()]
    assert seen == [("127.0.0.1", False, 2, 1, 1), ("127.0.0.1", True, 2, 1, 2)]


@pytest.mark.parametrize(("address", "served"), [("127.0.0.1", True), ("192.0.2.1", False)])
def test_a_client_certificate_must_be_for_the_address_of_the_router(listen, connect, address, served):
    server, client = tls_pair(address)
    router = connect(listen(endpoints=[ListenAddress("127.0.0.1", 0, server)]), tls=client)
    try:
        answer = router.ask(reset_query())
    except OSError:
        answer = b""
    assert answer == (response(A) if served else b"")


def test_a_broken_or_silent_handshake_costs_only_that_router(listen, connect):
    server, client = tls_pair()
    listener = listen(endpoints=[ListenAddress("127.0.0.1", 0, server)])
    silent, plain = connect(listener), connect(listener)
    plain.sock.sendall(reset_query())
    assert connect(listener, tls=client).ask(reset_query()) == response(A)
    assert response(A) not in plain.read(1000)
    lose_patience(listener)
    assert silent.read() == b""


def test_the_allow_list_and_the_connection_limit_turn_routers_away(listen, connect):
    assert connect(listen(allow=(ip_network("192.0.2.0/24"), ip_network("::/0")))).read() == b""
    listener = listen(allow=(ip_network("127.0.0.0/8"),), max_connections=1)
    assert connect(listener).ask(reset_query()) == response(A)
    assert (connect(listener).read(), listener.refused) == (b"", 1)


def test_a_port_in_use_is_a_clear_error_and_holds_nothing(listen):
    host, port = listen().addresses[0]
    with pytest.raises(TransportError, match=f"cannot listen on {host} port {port}: address already in use"):
        RtrListener([LOCAL, ListenAddress(host, port)])


def test_a_notify_within_a_minute_of_the_last_is_delayed(listen, connect, watch):
    clock = ManualClock()
    listener = listen(clock=clock)
    router, mute = connect(listener), connect(listener)
    router.ask(reset_query())
    listener.publish(Dataset.of([B]))
    assert router.read() == notify(2)
    listener.publish(Dataset.of([C]))
    listener.publish(Dataset.of([A]))
    clock.advance(59)
    watch.two_turns_of(listener)
    assert select.select([router.sock, mute.sock], [], [], 0)[0] == []
    clock.advance(1)
    assert router.read() == notify(4)


def test_a_router_stays_through_a_time_without_data_and_hears_of_its_end(listen, connect):
    clock = ManualClock()
    listener = listen(clock=clock)
    listener.publish(Dataset.of([A]), deadline=100)
    router = connect(listener)
    router.ask(reset_query())
    clock.advance(100)
    assert router.ask(serial_query(1))[:4] == error(2)[:4]
    listener.publish(Dataset.of([A]))
    assert router.read() == notify(1)
    assert router.ask(serial_query(1)) == response()


def test_a_stalled_router_delays_no_other_and_gets_one_whole_edition(listen, connect, watch):
    listener = listen(large())
    slow, quick = connect(listener), connect(listener)
    slow.sock.sendall(reset_query())
    watch.until(lambda: any(router.sending for router in listener.routers()))
    quick.sock.sendall(reset_query())
    whole = quick.read(LARGE_BYTES)
    listener.publish(Dataset.of([A]))
    assert quick.read() == notify(2)
    assert (slow.read(LARGE_BYTES), slow.read()) == (whole, notify(2))


def test_stalled_and_silent_routers_are_dropped_and_idle_ones_are_not(listen, connect, watch):
    listener = listen(large())
    idle, half, stalled, silent = (connect(listener, small_buffer=True) for _ in range(4))
    idle.ask(serial_query(1))
    half.ask(serial_query(1) + reset_query()[:5])
    stalled.sock.sendall(reset_query())
    watch.until(lambda: any(router.sending for router in listener.routers()))
    lose_patience(listener)
    assert (silent.read(), half.read(), half.read()) == (b"", error(10), b"")
    watch.until(lambda: len(listener.routers()) == 1)
    assert idle.ask(serial_query(1)) == response()


def test_slow_routers_cannot_keep_any_number_of_old_encodings_alive(listen, connect, watch, monkeypatch):
    monkeypatch.setattr("rpki_supervisor.transports.routers.listener._MAX_OLD_ENCODINGS", 1)
    listener = listen(large())
    for serial in (1, 2, 3):
        connect(listener, small_buffer=True).sock.sendall(reset_query())
        watch.until(lambda serial=serial: serial in [router.serial for router in listener.routers()])
        listener.publish(large(serial + 1))
    watch.until(lambda: [router.serial for router in listener.routers()] == [2, 3])


def test_many_routers_load_at_once_from_one_encoding(listen, connect, watch):
    listener = listen(large())
    with Router(*listener.addresses[0][::-1]) as first:
        first.sock.sendall(reset_query())
        first.read(LARGE_BYTES)
    watch.until(lambda: not listener.routers())
    listener._encoder.join()
    routers = [connect(listener, small_buffer=True) for _ in range(100)]
    tracemalloc.start()
    try:
        for router in routers:
            router.sock.sendall(reset_query())
        watch.until(lambda: sum(router.bytes_sent > 8 for router in listener.routers()) == 100)
        assert tracemalloc.get_traced_memory()[1] < LARGE_BYTES / 10
    finally:
        tracemalloc.stop()


@pytest.fixture
def gate(monkeypatch):
    """Encoding a full load sets `reached`, and then waits for `opened`."""
    made, encode = SimpleNamespace(reached=threading.Event(), opened=threading.Event()), serials.encode

    def gated(delta, versions):
        if delta.size >= LARGE:
            made.reached.set()
            assert made.opened.wait(20)
        return encode(delta, versions)

    monkeypatch.setattr(serials, "encode", gated)
    return made


def test_a_large_set_is_encoded_when_a_router_asks_and_no_other_waits_for_that(listen, connect, gate):
    listener = listen(large())
    assert listener.current.full == {}
    loading = connect(listener)
    loading.sock.sendall(reset_query() + serial_query(1))
    loading.sock.shutdown(socket.SHUT_WR)
    assert gate.reached.wait(20)
    assert connect(listener).ask(serial_query(1)) == response()
    gate.opened.set()
    assert loading.read(LARGE_BYTES)[-24:] == response()[-24:]
    assert loading.read(len(response())) == response()
    assert len(listener.current.full) == 1
    listener.publish(large(2))
    assert listener.current.full == {}


def test_a_router_that_awaits_an_encoding_is_not_dropped_as_silent(listen, connect, gate, watch):
    listener = listen(large(), max_connections=1)
    loading = connect(listener)
    loading.sock.sendall(reset_query())
    assert gate.reached.wait(20)
    connect(listener)
    watch.until(lambda: listener.refused == 1)
    gate.opened.set()
    assert loading.read(LARGE_BYTES)[-24:] == response()[-24:]


def test_an_encoding_that_fails_is_tried_again(listen, connect, monkeypatch, caplog):
    monkeypatch.setattr("rpki_supervisor.transports.routers.listener._PAUSE_AFTER_FAILED_ENCODING", 0)
    listener, encode, faults = listen(large()), serials.encode, [MemoryError()]

    def failing(*arguments):
        if faults:
            raise faults.pop()
        return encode(*arguments)

    monkeypatch.setattr(serials, "encode", failing)
    router = connect(listener)
    router.sock.sendall(reset_query())
    assert router.read(LARGE_BYTES)[-24:] == response()[-24:]
    assert "cannot encode a full load" in caplog.text


def test_pipelined_queries_are_all_answered_in_order(listen, connect):
    router = connect(listen())
    router.sock.sendall((reset_query() + serial_query(1)) * 1000)
    expected = (response(A) + response()) * 1000
    assert router.read(len(expected)) == expected


def test_publishing_works_on_the_thread_of_its_caller(listen, connect, monkeypatch):
    threads, encode = set(), serials.encode
    monkeypatch.setattr(serials, "encode", lambda *a: threads.add(threading.current_thread()) or encode(*a))
    listener = listen()
    listener.publish(Dataset.of([A, B]))
    assert connect(listener).ask(serial_query(1)) == response(B, serial=2)
    assert threads == {threading.current_thread()}


def test_survives_accept_errors_and_logs_them_once(listen, connect, monkeypatch, caplog):
    listener, accept = listen(), socket.socket.accept
    faults = [OSError(errno.EMFILE, "too many"), ConnectionAbortedError(), OSError(errno.ENOBUFS, "no room")]

    def failing(sock):
        if faults:
            raise faults.pop()
        return accept(sock)

    monkeypatch.setattr(socket.socket, "accept", failing)
    assert (connect(listener).ask(reset_query()), faults) == (response(A), [])
    assert caplog.text.count("cannot accept") == 1


@pytest.mark.parametrize(("how", "code"), [((), 12), ((ErrorCode.CACHE_SHUTDOWN,), 13)])
def test_closing_tells_version_2_routers_and_waits_for_none(listen, connect, how, code):
    listener = listen(large())
    new, old, stalled = connect(listener), connect(listener), connect(listener, small_buffer=True)
    stalled.sock.sendall(reset_query())
    new.ask(serial_query(1))
    old.ask(serial_query(1, 1, SESSION - 1))
    listener.close(*how)
    assert (new.read(), new.read(), old.read(), listener.routers()) == (error(code), b"", b"", ())


def test_each_router_is_listed_with_how_far_behind_it_is(listen, connect, watch):
    clock = ManualClock()
    listener = listen(clock=clock)

    def behind():
        watch.two_turns_of(listener)
        return [(router.lag, router.changes_behind) for router in listener.routers()]

    router = connect(listener)
    assert behind() == [(0, None)]
    clock.advance(5)
    assert behind() == [(5, None)]
    router.ask(reset_query())
    clock.advance(100)
    assert behind() == [(0, 0)]
    listener.publish(Dataset.of([B]))
    assert router.read() == notify(2)
    clock.advance(10)
    listener.publish(Dataset.of([B, C]))
    clock.advance(20)
    assert behind() == [(30, 3)]
    router.ask(serial_query(1))
    assert behind() == [(0, 0)]


def test_a_connection_that_sent_no_query_makes_way_for_a_router(listen, connect):
    listener = listen(max_connections=2)
    settled, silent = connect(listener), connect(listener)
    settled.ask(reset_query())
    assert connect(listener).ask(reset_query()) == response(A)
    assert (silent.read(), settled.ask(serial_query(1))) == (b"", response())
