"""Transports as a user meets them: through the supervisor."""

import hashlib
import runpy
import socket
import ssl
import struct
import threading
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest

from rpki_supervisor import ConfigurationError, ConnectedTransport, JsonSource, Ssh, Supervisor, Tls, Validity
from rpki_supervisor.testing import ManualClock, wait_for_status
from tests.support.connecting import config_of, source_at
from tests.support.secure import (
    HOST,
    NAME,
    PASSWORD,
    ScriptedSsh,
    Stall,
    echo,
    over_tls,
    serving,
    unanswered_port,
)
from tests.support.web import WebServer

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def last_error(source, **options):
    with Supervisor.start(config_of(source), **options) as supervisor:
        status = wait_for_status(supervisor, lambda status: status.sources["a"].last_error)
    assert PASSWORD not in repr(status) and not status.ready
    return status.sources["a"].last_error


def test_syncs_over_tls_and_ssh(stayrtr, sshd, ca, keys):
    pins = (keys.host.fingerprint,)
    for source in (
        source_at(stayrtr.tls_port, tls=Tls(ca_file=ca.file, server_name=NAME)),
        source_at(stayrtr.ssh_port, ssh=Ssh(password=PASSWORD, host_keys=pins)),
        source_at(sshd.port, ssh=Ssh(username=sshd.user, key_file=keys.user.file, host_keys=pins)),
    ):
        with Supervisor.start(config_of(source)) as supervisor:
            supervisor.wait_ready(timeout=10)
            assert supervisor.validate("2001:db8::/48", 64497) is Validity.VALID
            assert supervisor.validate("192.0.2.0/24", 64497) is Validity.INVALID


def test_status_names_each_tls_failure(stayrtr, ca, other_ca, stack):
    def server(**options):
        return stack.enter_context(serving(over_tls(ca.server_context(HOST, **options), echo)))

    good = Tls(ca_file=ca.file)
    for port, tls, cause in (
        (stayrtr.tls_port, Tls(ca_file=other_ca.file), "not signed by a trusted CA"),
        (stayrtr.tls_port, Tls(ca_file=ca.file, server_name="other.example"), "for another name"),
        (server(not_after=datetime(2020, 1, 1, tzinfo=UTC)), good, "has expired"),
        (server(clients=ca), good, "requires a client certificate"),
    ):
        assert cause in last_error(source_at(port, tls=tls))


def test_status_names_each_ssh_failure(stayrtr, jump_host, keys):
    pins = (keys.host.line,)
    for port, ssh, cause in (
        (stayrtr.ssh_port, Ssh(password=PASSWORD, host_keys=(keys.stranger.line,)), "host key refused"),
        (stayrtr.ssh_port, Ssh(password=PASSWORD * 2, host_keys=pins), "refused the password"),
        (jump_host.port, Ssh(username=jump_host.user, key_file=keys.user.file, host_keys=pins), "rpki-rtr"),
    ):
        assert cause in last_error(source_at(port, ssh=ssh))


def test_status_names_the_step_that_timed_out(ca):
    with serving(Stall()) as port:
        source = source_at(port, tls=Tls(ca_file=ca.file), connect_timeout=1)
        assert "TLS handshake failed: timed out" in last_error(source)


def test_a_change_with_a_bad_file_is_refused_and_the_source_goes_on(stayrtr, ca, tmp_path):
    with Supervisor.start(config_of(source_at(stayrtr.tls_port, tls=Tls(ca_file=ca.file)))) as supervisor:
        before = supervisor.wait_ready(timeout=10)
        broken = config_of(source_at(stayrtr.tls_port, tls=Tls(ca_file=tmp_path / "absent")))
        with pytest.raises(ConfigurationError, match=r"sources\.a\.tls\.ca_file: .*absent cannot be read"):
            supervisor.apply_config(broken, expected_revision=before.config_revision)
        assert supervisor.get_status().snapshot_id == before.snapshot_id


def test_a_connected_transport_serves_one_incarnation(stayrtr):
    sock, clock = socket.create_connection((HOST, stayrtr.port)), ManualClock()
    config, bound = config_of(source_at(stayrtr.port)), {"a": ConnectedTransport(sock)}
    with Supervisor.start(config, transports=bound, clock=clock) as supervisor:
        revision = supervisor.wait_ready(timeout=10).config_revision
        with pytest.raises(ConfigurationError, match="used or closed"):
            supervisor.apply_config(
                config_of(source_at(stayrtr.port, max_version=0)), expected_revision=revision
            )
        assert sock.fileno() != -1
        sock.shutdown(socket.SHUT_RDWR)
        status = wait_for_status(supervisor, lambda status: status.sources["a"].activity == "ended")
        assert status.sources["a"].next_try is None

        bound = {"a": ConnectedTransport(socket.create_connection((HOST, stayrtr.port)))}
        supervisor.apply_config(config, expected_revision=revision, transports=bound)
        assert supervisor.wait_ready(timeout=10).sources["a"].incarnation != status.sources["a"].incarnation


def assert_closes_at_once(source, reached):
    """Each peer stalls for longer than `cleanup_timeout`, so a thread that was not woken would be named."""
    with Supervisor.start(replace(config_of(source), cleanup_timeout=5)) as supervisor:
        assert reached(supervisor)
        assert supervisor.close() == ()


def test_closes_while_connecting():
    def connecting(supervisor):
        return wait_for_status(supervisor, lambda status: status.sources["a"].activity == "connecting")

    with unanswered_port() as port:
        assert_closes_at_once(source_at(port), connecting)


def test_closes_while_waiting_to_retry(tmp_path):
    def waiting(supervisor):
        return wait_for_status(supervisor, lambda status: status.sources["a"].activity == "waiting")

    with serving(lambda peer: None) as port:
        assert_closes_at_once(source_at(port), waiting)
    assert_closes_at_once(JsonSource("a", tmp_path / "missing.json"), waiting)


def test_closes_mid_fetch():
    def unfinished(request):
        request.answer(b'{"roas": [', Content_Length=1000)
        sent.set()
        request.server.closing.wait(10)

    sent = threading.Event()
    with WebServer(unfinished) as server:
        assert_closes_at_once(JsonSource("a", server.url), lambda _: sent.wait(10))


@pytest.fixture
def fields(ca, keys):
    ssh = Ssh(password=PASSWORD, host_keys=(keys.host.line,))
    return {"tcp": {}, "tls": {"tls": Tls(ca_file=ca.file)}, "ssh": {"ssh": ssh}}


@pytest.mark.parametrize("kind", ["tls", "ssh"])
def test_closes_mid_handshake(fields, kind):
    stall = Stall()
    with serving(stall) as port:
        assert_closes_at_once(source_at(port, **fields[kind]), lambda _: stall.reached.wait(10))
        assert stall.left.wait(10)


@pytest.mark.parametrize("kind", ["tcp", "tls", "ssh"])
def test_closes_mid_transfer(fields, ca, keys, kind):
    sent, left = threading.Event(), threading.Event()

    def unfinished(peer):
        version = peer.recv(8)[0]
        prefixes = (struct.pack("!BBHI4BII", version, 4, 0, 20, 1, 24, 24, 0, n << 8, 1) for n in range(5000))
        peer.sendall(struct.pack("!BBHI", version, 3, 1, 8) + b"".join(prefixes)[:-5])
        sent.set()
        try:
            peer.recv(1)
        finally:
            left.set()

    server = {
        "tcp": serving(unfinished),
        "tls": serving(over_tls(ca.server_context(HOST), unfinished)),
        "ssh": ScriptedSsh(keys.host, handle=unfinished).listening(),
    }[kind]
    with server as port:
        assert_closes_at_once(source_at(port, **fields[kind]), lambda _: sent.wait(10))
        assert left.wait(10)


def test_the_pinned_tls_example(stayrtr, capsys):
    example = runpy.run_path(str(EXAMPLES / "pinned_tls.py"))
    pin = hashlib.sha256(ssl.PEM_cert_to_DER_cert(stayrtr.certificate.cert_file.read_text())).digest()
    example["main"](HOST, str(stayrtr.tls_port), f"sha256 Fingerprint={pin.hex(':').upper()}")
    assert capsys.readouterr().out == "2 VRPs\n"
    cause = last_error(source_at(stayrtr.tls_port), transports={"a": example["PinnedTls"](bytes(32))})
    assert "not the pinned one" in cause


def test_the_jump_host_example_leaves_no_connection_behind(jump_host, sshd, keys, tmp_path, capsys):
    example, known = runpy.run_path(str(EXAMPLES / "ssh_jump_host.py")), tmp_path / "known_hosts"
    login = (sshd.user, str(keys.user.file), str(known))

    def know(cache_key):
        known.write_text(
            f"[{HOST}]:{jump_host.port} {keys.host.line}\n[{HOST}]:{sshd.port} {cache_key.line}\n"
        )

    know(keys.host)
    before = set(threading.enumerate())
    example["main"](HOST, str(jump_host.port), HOST, str(sshd.port), *login)
    assert capsys.readouterr().out == "2 VRPs\n"
    assert not [thread for thread in set(threading.enumerate()) - before if hasattr(thread, "packetizer")]
    know(keys.stranger)
    factory = example["ThroughJumpHost"]((HOST, jump_host.port), *login)
    assert "BadHostKey" in last_error(source_at(sshd.port), transports={"a": factory})
