"""Real routers on `serve_rtr`, while the supervisor's sources change."""

import pytest
import trustme

from benchmarks import made_up
from rpki_supervisor import (
    ClientConfig,
    ConfigurationError,
    JsonSource,
    RtrSource,
    Supervisor,
    Tls,
    TransportError,
)
from rpki_supervisor.state import derivation
from tests.rtr.wire import Router, reset_query
from tests.support.peers import Bird, Process, rtrclient, rtrdump, triples
from tests.support.programs import need
from tests.support.running import (
    A,
    B,
    C,
    all_healthy,
    apply,
    caught_up,
    config,
    group,
    single,
    until,
    verdict,
)


def triples_of(vrps):
    return {(vrp.prefix, vrp.max_length, vrp.asn) for vrp in vrps}


def routers_hold_our_records(export, stack):
    sup = stack.enter_context(
        Supervisor.start(single(JsonSource(id="a", location=export, ignore_expiry=True)))
    )
    sup.wait_ready(60)
    port, ours = sup.serve_rtr("127.0.0.1:0").addresses[0][1], triples_of(sup.snapshot().vrps)
    with Bird(port) as bird:
        bird.wait_synced()
        assert bird.records() == ours
        assert [router.version for router in sup.get_status().routers] == [1]
    assert rtrclient(port) == ours
    assert triples(rtrdump(port)) == ours
    return len(ours)


def test_three_clients_load_exactly_our_records(stack, tmp_path):
    assert (
        routers_hold_our_records(made_up.write_export(tmp_path / "a.json", made_up.vrps(5000)), stack) == 5000
    )


def test_three_clients_load_the_real_global_set(stack, real_data):
    assert routers_hold_our_records(max((real_data / "global").iterdir()), stack) == 723_524


def test_rtrclient_and_rtrdump_follow_deltas(start, cache, stack):
    upstream = cache([A, B])
    sup = start(single(upstream.source("a")))
    all_healthy(sup)
    server = sup.serve_rtr("127.0.0.1:0")
    port = server.addresses[0][1]
    command = need("stdbuf"), "-oL", need("rtrclient"), "tcp", "-p", "127.0.0.1", port
    rtrlib = stack.enter_context(Process(*command))

    def announced(sign, vrp):
        address, length = vrp.prefix.split("/")
        rtrlib.wait_for(rf"^\{sign} +{address} +{length} - +{vrp.max_length} +{vrp.asn}", timeout=20)

    announced("+", A), announced("+", B)
    session = server._listener.current.session(1)
    upstream.update(add=[C], remove=[A])
    announced("+", C), announced("-", A)
    assert sum(line.startswith(("+", "-")) for line in rtrlib.lines) == 4 and server._listener.accepted == 1

    # Its document lists the withdrawn records too, without telling them apart.
    delta = rtrdump(port, "-serial", "-serial.value", session.serial, "-session.id", session.session_id)
    assert triples(delta) == triples_of([A, C])


def test_bird_keeps_its_session_and_a_table_while_sources_come_go_and_die(start, cache, stack, clock):
    a, b, c = cache([A]), cache([B]), cache([C])
    sup = start(single(a.source("a")))
    all_healthy(sup)
    server = sup.serve_rtr("127.0.0.1:0")
    bird = stack.enter_context(Bird(server.addresses[0][1], log_packets=True))
    bird.wait_synced()
    session = bird.session()["Session ID"]

    def follows(*vrps):
        assert set(sup.snapshot().vrps) == set(vrps)
        while bird.records() != triples_of(vrps):
            mark = bird.mark()
            clock.advance(60)  # routers are notified at most once a minute
            if (held := bird.records()) != triples_of(vrps):
                assert held
                bird.wait_for("End of Data|to Established", since=mark, timeout=20)

    a.update(add=[C])
    caught_up(sup, "a", a)
    follows(A, C)
    apply(sup, config(group("main", 1, a.source("a"), b.source("b")), group("spare", 2, c.source("c"))))
    all_healthy(sup)
    follows(A, B, C)
    apply(sup, config(group("main", 1, b.source("b")), group("spare", 2, c.source("c"))))
    follows(B)
    apply(sup, config(group("main", 3, b.source("b")), group("spare", 2, c.source("c"))))
    follows(C)
    c.stop()
    until(sup, "c", state="degraded")
    follows(B)

    apply(sup, groups=())
    clock.advance(60)
    assert bird.records() == triples_of([B])
    apply(sup, single(a.source("a")))
    all_healthy(sup)
    follows(A, C)
    assert bird.session()["Session ID"] == session
    assert sum("Reset Query" in line for line in bird.lines) == 1 and server._listener.accepted == 1


def test_routers_are_told_the_time_that_is_left_and_then_that_there_is_no_data(start, cache, clock):
    upstream = cache([A])
    sup = start(single(upstream.source("a")))
    all_healthy(sup)
    upstream.stop()
    with Router(sup.serve_rtr("127.0.0.1:0").addresses[0][1]) as router:
        for seconds, expire in (5000, 2200), (2199, 600):
            clock.advance(seconds)
            assert int.from_bytes(router.ask(reset_query(1))[-4:]) == expire
        clock.advance(1)
        assert router.ask(reset_query(1))[:4] == bytes([1, 10, 0, 2])


def test_the_highest_version_the_allow_list_and_the_connection_limit_reach_the_listener(start):
    sup = start(ClientConfig(startup_timeout=0))
    port = sup.serve_rtr("127.0.0.1:0", max_version=1, max_connections=1).addresses[0][1]
    with Router(port) as first:
        assert first.ask(reset_query(2))[:4] == bytes([1, 10, 0, 4])
        assert first.ask(reset_query(1))[:4] == bytes([1, 10, 0, 2])
        with Router(port) as second:
            assert second.read() == b""
    with Router(sup.serve_rtr("127.0.0.1:0", allow=["192.0.2.0/24"]).addresses[0][1]) as stranger:
        assert stranger.read() == b""


def test_routers_are_let_go_when_the_supervisor_dies(start, cache, monkeypatch):
    upstream = cache([A])
    sup = start(single(upstream.source("a")))
    all_healthy(sup)
    with Router(sup.serve_rtr("127.0.0.1:0").addresses[0][1]) as router:
        router.ask(reset_query(1))
        monkeypatch.setattr(derivation, "build_view", lambda *_, **__: 1 / 0)
        upstream.update(add=[B])
        assert router.read() == b""


def test_a_supervisor_feeds_another_over_tls_and_says_so_when_it_has_no_data(start, cache, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    files = {"cert_file": tmp_path / "both.pem", "client_ca_file": tmp_path / "ca.pem"}
    upper = start(ClientConfig(startup_timeout=0))
    port = upper.serve_rtr(tls_listen=["127.0.0.1:0"], **files).addresses[0][1]

    def source(id, **identity):
        return RtrSource(id=id, host="127.0.0.1", port=port, tls=Tls(ca_file=tmp_path / "ca.pem", **identity))

    lower = start(single(source("known", cert_file=tmp_path / "both.pem"), source("anonymous")))
    assert "No Data" in until(lower, "known", state="failed").last_error
    assert "certificate" in until(lower, "anonymous", state="failed").last_error
    apply(upper, single(cache([A]).source("a")))
    lower.wait_ready(source="known")
    assert verdict(lower, A) == "valid"


def test_a_server_that_cannot_start_says_why_and_leaves_nothing(start, tmp_path):
    sup = start(ClientConfig(cleanup_timeout=20))
    with pytest.raises(ConfigurationError, match=r"service\.rtr\.cert_file"):
        sup.serve_rtr(tls_listen=["127.0.0.1:0"], cert_file=tmp_path / "absent.pem")
    with sup.serve_rtr("127.0.0.1:0") as server:
        address = f"127.0.0.1:{server.addresses[0][1]}"
        with pytest.raises(TransportError, match="in use"):
            sup.serve_rtr(address)
    sup.serve_rtr(address)
    assert sup.close() == ()
