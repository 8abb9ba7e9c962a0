"""The user's transports and readers, and the rules that bind them to sources."""

import socket
import threading

import pytest

from rpki_supervisor import ApplyConfig, ConfigurationError, ConnectedTransport, Payload, RtrSource, Ssh, Tls
from rpki_supervisor.actors.messages import Commit
from rpki_supervisor.testing import wait_for_status
from rpki_supervisor.transports.cancel import Cancel
from tests.support.running import (
    A,
    B,
    Detour,
    GatedReader,
    all_healthy,
    apply,
    caught_up,
    json_source,
    single,
    until,
    verdict,
)

HOST_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIElTsFUyNyHK3I4cJCKc2AHfYw5f+GNifUu6CF/OpV0f"


class Redirect:
    """Connects to its own cache, whatever the source says. All instances claim to be equal."""

    def __init__(self, cache):
        self.cache = cache

    def connect(self, source, timeout):
        return socket.create_connection((self.cache.host, self.cache.port), timeout)

    def __eq__(self, other):
        return True


class Fixed:
    def read(self, data):
        return Payload(vrps=[B])


def test_none_keeps_bindings_a_mapping_replaces_them_and_an_empty_one_restores_the_built_ins(start, cache):
    a, b = cache([A]), cache([B])
    factory = Redirect(b)
    given = {"a": factory}
    sup = start(single(a.source("a")), transports=given)
    given.clear()
    all_healthy(sup)
    assert verdict(sup, B) == "valid"
    assert apply(sup, startup_timeout=1).restarted_source_ids == ()
    assert not apply(sup, transports={"a": factory}).changed
    assert apply(sup, transports={"a": Redirect(b)}).restarted_source_ids == ("a",)
    assert apply(sup, transports={}).restarted_source_ids == ("a",)
    all_healthy(sup)
    assert set(sup.snapshot().vrps) == {A}


def test_the_binding_of_a_removed_source_does_not_come_back_with_its_id(start, cache):
    a, b = cache([A]), cache([B])
    sup = start(single(a.source("a")), transports={"a": Redirect(b)})
    apply(sup, single())
    apply(sup, single(a.source("a")))
    all_healthy(sup)
    assert set(sup.snapshot().vrps) == {A}


@pytest.mark.parametrize(
    ("bindings", "cause"),
    [
        ({"transports": {"nobody": Redirect(None)}}, "no source"),
        ({"transports": {"plain": Redirect(None)}}, "kind json"),
        ({"transports": {"rtr": Fixed()}}, r"connect\(\)"),
        ({"transports": {"rtr": Redirect}}, r"connect\(\)"),
        ({"readers": {"custom": Fixed(), "rtr": Fixed()}}, "kind rtr"),
        ({"readers": {"custom": Fixed(), "plain": Fixed()}}, 'needs format="custom"'),
        ({"readers": {}}, "needs a reader"),
    ],
)
def test_a_wrong_binding_is_refused_before_the_commit(start, cache, tmp_path, bindings, cause):
    path = tmp_path / "a.json"
    sources = (
        cache([A]).source("rtr"),
        json_source("plain", path, [A]),
        json_source("custom", path, format="custom"),
    )
    sup = start(single(*sources), readers={"custom": Fixed()})
    with pytest.raises(ConfigurationError, match=cause):
        apply(sup, **bindings)
    assert all_healthy(sup).config_revision.revision == 1 and verdict(sup, B) == "valid"


def test_calls_into_a_shared_reader_take_turns_and_the_wait_counts_against_the_timeout(
    start, clock, tmp_path
):
    reader = GatedReader()
    first = json_source("first", tmp_path / "a", [], format="custom")
    second = json_source("second", tmp_path / "a", format="custom", request_timeout=5)
    sup = start(single(first), readers={"first": reader})
    assert reader.entered.acquire(timeout=10)
    apply(sup, single(first, second), readers={"first": reader, "second": reader})
    until(sup, "second", activity="fetching")
    clock.advance(5)
    assert "request_timeout" in until(sup, "second", state="failed", activity="waiting").last_error
    assert not reader.entered.acquire(blocking=False)
    reader.proceed.set()
    sup.refresh("second")
    all_healthy(sup)


def test_a_connected_transport_serves_one_incarnation_once(start, cache, clock):
    a = cache([A])
    stream = ConnectedTransport(socket.create_connection((a.host, a.port)))
    sup = start(single(a.source("a")), transports={"a": stream})
    all_healthy(sup)
    for refused in (
        {"new": single(a.source("a", trust_profile_id="other"))},
        {"new": single(a.source("b")), "transports": {"b": stream}},
    ):
        with pytest.raises(ConfigurationError, match="used or closed"):
            apply(sup, **refused)
    a.update(add=[B])
    caught_up(sup, "a", a)

    a.drop_connections()
    until(sup, "a", state="degraded", activity="ended")
    sup.refresh()
    clock.advance(1000)
    assert (sup.get_status().sources["a"].activity, a.connections) == ("ended", 1)
    apply(sup, transports={"a": ConnectedTransport(socket.create_connection((a.host, a.port)))})
    all_healthy(sup)


def test_a_refused_change_leaves_its_stream_open_and_a_closed_one_is_refused(start, cache):
    a = cache([A])
    sup = start(single(a.source("a")))
    with socket.create_connection((a.host, a.port)) as sock:
        stream = ConnectedTransport(sock)
        with pytest.raises(ConfigurationError, match="clock_tolerance"):
            apply(sup, transports={"a": stream}, clock_tolerance=1)
        assert stream.usable
    with pytest.raises(ConfigurationError, match="used or closed"):
        apply(sup, transports={"a": stream})


def test_calls_into_a_shared_factory_take_turns_and_the_wait_counts_against_the_timeout(start, cache, clock):
    a, calls, entered, proceed = cache([A]), [], threading.Event(), threading.Event()

    class Gated(Redirect):
        def connect(self, source, timeout):
            calls.append((source.id, timeout))
            entered.set()
            assert proceed.wait(20)
            return super().connect(source, timeout)

    factory, first = Gated(a), a.source("first", connect_timeout=60)
    sup = start(single(first), transports={"first": factory})
    try:
        assert entered.wait(10)
        sources = first, a.source("hasty", connect_timeout=5), a.source("patient", connect_timeout=60)
        apply(sup, single(*sources), transports={source.id: factory for source in sources})
        for id in ("hasty", "patient"):
            until(sup, id, activity="connecting")
        clock.advance(5)
        assert "connect_timeout" in until(sup, "hasty", state="failed", activity="waiting").last_error
        assert [id for id, _ in calls] == ["first"]
    finally:
        proceed.set()
    until(sup, "patient", state="healthy")
    assert calls[1][0] == "patient" and calls[1][1] < 60


def test_a_binding_goes_when_its_source_becomes_another_kind(start, cache, tmp_path):
    a = cache([A])
    sup = start(single(a.source("a")), transports={"a": Redirect(a)})
    apply(sup, single(json_source("a", tmp_path / "a.json", [B])))
    all_healthy(sup)
    assert set(sup.snapshot().vrps) == {B}


def test_a_connected_transport_has_one_owner_even_before_its_first_use(start, cache):
    a = cache([A])
    sup = start(single())
    with socket.create_connection((a.host, a.port)) as sock:
        stream = ConnectedTransport(sock)
        with pytest.raises(ConfigurationError, match="one source only"):
            apply(sup, single(a.source("a"), a.source("b")), transports={"a": stream, "b": stream})
        with sup.engine.context.semaphores.alone_with(stream, Cancel()):  # so that it cannot be taken yet
            apply(sup, single(a.source("a")), transports={"a": stream})
            with pytest.raises(ConfigurationError, match="needs a new one"):
                apply(sup, single(a.source("a", trust_profile_id="other")))
        all_healthy(sup)
        sup.close()


def test_preparing_a_change_calls_none_of_the_users_code(start, cache, tmp_path):
    calls = []

    class Spy:
        def __call__(self, *_):
            calls.append(threading.current_thread().name)
            raise OSError

        connect = read = __call__

    server, sup = cache([A]), start(single())
    new = single(
        server.source("transport"),
        RtrSource(id="tls", host=server.host, port=server.port, tls=Tls(context_provider=Spy())),
        RtrSource(
            id="ssh",
            host=server.host,
            port=server.port,
            ssh=Ssh(credential_provider=Spy(), host_keys=(HOST_KEY,)),
        ),
        json_source("reader", tmp_path / "a", [A], format="custom"),
    )
    bindings = {"transports": {"transport": Spy()}, "readers": {"reader": Spy()}}
    assert len(sup.plan_config(new, **bindings).added_source_ids) == 4
    detour = Detour(sup, lambda message: isinstance(message, Commit))
    receipt = sup.ask(ApplyConfig(new, sup.get_config().revision, **bindings), block=False)
    detour.wait_for(Commit)
    assert (calls, server.connections) == ([], 0)
    detour.deliver()
    assert receipt.result(10).changed
    wait_for_status(sup, lambda status: all(source.errors for source in status.sources.values()))
    assert len(calls) == 4
