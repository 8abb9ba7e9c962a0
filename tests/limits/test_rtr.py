"""RTR peers that go past the default limits are dropped, and the last good data keeps answering."""

import itertools
import socket
import struct
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest

from rpki_supervisor import RtrSource, Supervisor
from rpki_supervisor.config.schema.service import RtrService
from rpki_supervisor.model.tables import record_table
from rpki_supervisor.testing import ManualClock, RtrCache, wait_for_status
from tests.limits.capped import capped
from tests.rtr import wire
from tests.support.running import all_healthy, single, verdict

START = wire.pdu(2, 3, wire.SESSION)


@contextmanager
def synced_with(pieces, **options):
    """A supervisor whose cache gave a good response, and has begun a second one of `pieces`."""

    def serve():
        with suppress(OSError), server.accept()[0] as sock:
            sock.recv(100)
            sock.sendall(wire.response(wire.A))
            sock.recv(100)
            for piece in itertools.chain([START], pieces):
                sock.sendall(piece)
            sock.recv(100)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        source = RtrSource(id="a", host="127.0.0.1", port=server.getsockname()[1])
        with Supervisor.start(single(source), **options) as sup:
            all_healthy(sup)
            sup.refresh("a")
            yield sup


def check_refused(sup, cause):
    error = (
        wait_for_status(sup, lambda status: status.sources["a"].errors, timeout=90).sources["a"].last_error
    )
    assert cause in error, error
    assert verdict(sup, wire.A) == "valid"


def aspas(providers):
    listed = wire.u32(*range(2**31, 2**31 + providers))
    return (wire.pdu(2, 11, 256, wire.u32(customer) + listed) for customer in itertools.count(1))


def router_keys(size):
    return (wire.pdu(2, 9, 256, struct.pack(f"!20xI{size}x", asn)) for asn in itertools.count(1))


def in_thousands(pdus):
    while True:
        yield b"".join(itertools.islice(pdus, 1000))


ENDLESS = {
    "IPv4": (itertools.repeat(wire.record(wire.B) * 50_000), "max_records"),
    "IPv6": (itertools.repeat(wire.record(wire.C) * 50_000), "max_response_bytes"),
    "long ASPAs": (aspas(16_000), "providers"),
    "long router keys": (router_keys(60_000), "max_response_bytes"),
    "router keys": (in_thousands(router_keys(91)), "router keys"),
}


@pytest.mark.parametrize("name", ENDLESS)
@capped(megabytes=1000, seconds=40)
def test_an_endless_response(name):
    pieces, cause = ENDLESS[name]
    with synced_with(pieces) as sup:
        check_refused(sup, cause)


def test_deltas_do_not_add_up_past_the_limit_on_aspas(monkeypatch):
    monkeypatch.setattr(record_table, "MAX_KEYS_AND_ASPAS", 2)
    client = wire.synced(wire.KEY, wire.ASPA)
    client.refresh(1)
    failed, _ = client.received(wire.response(next(aspas(1)), serial=2), 1)
    assert "more than 2 router keys and ASPAs" in failed.reason and not failed.flush


@capped(megabytes=400, seconds=20)
def test_a_dripping_cache():
    clock, turn = ManualClock(), threading.Semaphore(0)
    with synced_with((wire.record(v) for v in wire.many(100) if turn.acquire()), clock=clock) as sup:
        meter, started = sup.engine.context.meters["a"], clock.now()
        for sent in range(1, 37):
            turn.release()
            while meter.records < sent:
                sup.engine._settle()
            assert not sup.get_status().sources["a"].errors
            clock.advance(50)
        check_refused(sup, f"took over {clock.now() - started:g} s")


@capped(megabytes=400, seconds=20)
def test_too_many_routers():
    import resource

    most = RtrService(listen=("127.0.0.1:0",)).max_connections
    resource.setrlimit(resource.RLIMIT_NOFILE, (3 * most, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with ExitStack() as stack:
        cache = stack.enter_context(RtrCache(wire.many(20_000)))
        sup = stack.enter_context(Supervisor.start(single(cache.source("a"))))
        all_healthy(sup)
        _, port = stack.enter_context(sup.serve_rtr("127.0.0.1:0")).addresses[0]
        first = stack.enter_context(wire.Router(port))
        whole = first.ask(wire.reset_query())
        for _ in range(most - 1):
            idle = stack.enter_context(wire.Router(port, small_buffer=True))
            idle.sock.sendall(wire.serial_query(0, session=0) + b"\2")
        for _ in range(50):
            with wire.Router(port) as extra:
                assert extra.read() == b""
        assert first.ask(wire.reset_query())[:-12] == whole[:-12]
        assert verdict(sup, wire.many(2)[1]) == "valid"
