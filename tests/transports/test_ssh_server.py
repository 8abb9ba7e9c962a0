"""Serving routers over SSH: to RTRlib's client, to OpenSSH's, and to our own."""

import logging
import socket
import subprocess
import time
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import paramiko
import pytest

from rpki_supervisor import ConfigurationError, RtrService, RtrSource, Secret, Ssh, Supervisor
from rpki_supervisor.testing import RtrCache
from rpki_supervisor.transports.routers import listener
from tests.rtr.wire import A, B, C, Router, many, record, reset_query, split
from tests.support.peers import rtrclient
from tests.support.programs import need
from tests.support.running import single, until
from tests.support.secure import HOST, PASSWORD, SshKey, write_key

VRPS = [A, C, *many(5000)]


@pytest.fixture
def stack():
    with ExitStack() as made:
        yield made


@pytest.fixture
def site(stack, tmp_path):
    """A supervisor with data, the keys of a server and a router, and `serve`, which starts SSH."""
    cache = stack.enter_context(RtrCache(VRPS))
    sup = stack.enter_context(Supervisor.start(single(cache.source())))
    sup.wait_ready(20)
    made = SimpleNamespace(cache=cache, sup=sup, authorized=tmp_path / "authorized", known=tmp_path / "known")
    made.host, made.user = SshKey(tmp_path / "host"), SshKey(tmp_path / "user")
    made.authorized.write_text(f"{made.user.line} router1\n")

    def serve(**fields):
        files = {"host_key_file": made.host.file, "authorized_keys_file": made.authorized}
        made.server = sup.serve_rtr(ssh_listen=[f"{HOST}:0"], **files | fields)
        made.port = made.server.addresses[-1][1]
        made.known.write_text(f"[{HOST}]:{made.port} {made.host.line}\n")

    def follow(**login):
        ssh = Ssh(username="rpki", host_keys=(made.host.line,), **login or {"key_file": made.user.file})
        source = RtrSource(id="a", host=HOST, port=made.port, ssh=ssh)
        return stack.enter_context(Supervisor.start(single(source)))

    made.serve, made.follow = serve, follow
    return made


def openssh_client(site, *words, sending=b"", password=None):
    options = [
        f"BatchMode={'no' if password else 'yes'}",
        "IdentitiesOnly=yes",
        "IdentityAgent=none",
        f"UserKnownHostsFile={site.known}",
    ]
    command = [need("ssh"), "-F", "none", "-p", str(site.port), "-i", site.user.file, "-l", "rpki"]
    command += [f"-o{option}" for option in options]
    typist = site.known.with_name("askpass")
    typist.write_text(f"#!/bin/sh\necho {password}\n")
    typist.chmod(0o700)
    env = {"SSH_ASKPASS": str(typist), "SSH_ASKPASS_REQUIRE": "force"}
    return subprocess.run([*command, *words], env=env, input=sending, capture_output=True, timeout=30)


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa", "rsa"])
def test_openssh_and_rtrlib_load_our_records_with_each_kind_of_key(site, tmp_path, kind):
    site.host, site.user = SshKey(tmp_path / "host2", kind), SshKey(tmp_path / "user2", kind)
    site.authorized.write_text(site.user.line)
    site.serve()
    done = openssh_client(site, "-s", HOST, "rpki-rtr", sending=reset_query(1))
    assert done.returncode == 0, done.stderr
    assert sorted(list(split(done.stdout))[1:-1]) == sorted(record(vrp, 1) for vrp in VRPS)
    loaded = rtrclient(site.port, ssh=("rpki", site.user.file, site.known))
    assert loaded == {(vrp.prefix, vrp.max_length, vrp.asn) for vrp in VRPS}


def test_rtrlib_logs_in_with_an_rsa_key_however_slowly_we_name_our_algorithms(site, tmp_path, monkeypatch):
    send = paramiko.Transport._send_message

    def dawdling(transport, message):
        if message.asbytes()[0] == paramiko.common.MSG_EXT_INFO:
            time.sleep(0.1)
        send(transport, message)

    monkeypatch.setattr(paramiko.Transport, "_send_message", dawdling)
    site.user = SshKey(tmp_path / "rsa", "rsa")
    site.authorized.write_text(site.user.line)
    site.serve()
    assert len(rtrclient(site.port, ssh=("rpki", site.user.file, site.known))) == len(VRPS)


def test_a_router_with_the_password_follows_deltas_and_hears_that_we_close(site):
    site.serve(authorized_keys_file=None, ssh_password=PASSWORD)
    loaded = openssh_client(site, "-s", HOST, "rpki-rtr", sending=reset_query(1), password=PASSWORD)
    assert len(list(split(loaded.stdout))) == len(VRPS) + 2
    router = site.follow(password=PASSWORD)
    router.wait_ready(20)
    site.cache.update(add=[B])
    until(router, "a", updates=2)
    assert set(router.snapshot().vrps) == {B, *VRPS}
    listed = site.server.routers[-1]
    assert (listed.host, listed.ssh, listed.tls, listed.queries) == (HOST, True, False, 2)
    site.server.close()
    assert "Cache Restart" in until(router, "a", state="degraded").last_error


def test_a_wrong_key_or_password_is_refused_and_logged_without_the_password(site, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    site.serve(ssh_password=PASSWORD)
    stranger = SshKey(tmp_path / "stranger")
    for login in {"key_file": stranger.file}, {"password": PASSWORD + "x"}:
        with site.follow(**login) as router:
            assert "authentication failed" in until(router, "a", state="failed").last_error
    site.follow().wait_ready(20)
    assert f"its key {stranger.fingerprint} is not in authorized_keys_file" in caplog.text
    assert "its password is wrong" in caplog.text
    assert PASSWORD not in caplog.text + repr(site.server.service) + repr(site.sup.get_status())


def test_nothing_is_offered_but_one_session_with_the_rtr_subsystem(site, stack):
    site.serve()
    for words in (
        (HOST, "true"),
        ("-s", HOST, "sftp"),
        ("-T", HOST),
        ("-W", f"{HOST}:{site.cache.port}", HOST),
    ):
        done = openssh_client(site, *words)
        assert (done.returncode, done.stdout) == (255, b"") and b"failed" in done.stderr
    transport = stack.enter_context(paramiko.Transport((HOST, site.port)))
    transport.start_client()
    with pytest.raises(paramiko.AuthenticationException):
        transport.auth_none("rpki")
    transport.auth_publickey("rpki", paramiko.PKey.from_path(site.user.file))
    stack.enter_context(transport.open_session())
    with pytest.raises(paramiko.ChannelException):
        transport.open_session()


def test_stalled_handshakes_delay_nobody_make_way_and_are_dropped(site, stack):
    site.serve(listen=[f"{HOST}:0"], max_connections=6)
    stalled = [stack.enter_context(Router(site.port)) for _ in range(6)]
    for each in stalled:
        assert each.read(8) == b"SSH-2.0-"
    for each in stalled[3:]:
        each.sock.sendall(b"SSH-2.0-slow\r\n\0\0")
    site.follow().wait_ready(20)
    assert stack.enter_context(Router(site.server.addresses[0][1])).ask(reset_query())[1] == 3
    running = site.server._listener
    running.options = replace(running.options, stall_timeout=0.2)
    running._wake()
    for each in stalled:
        assert len(each.read(1 << 20)) < 1 << 20  # it returns when the connection ends
    assert [router.queries for router in site.server.routers] == [1, 1]


def test_an_ssh_router_counts_with_all_its_descriptors(site, monkeypatch):
    monkeypatch.setattr(listener, "connection_limit", lambda kind, wanted: min(wanted, 8))
    site.serve()
    for _ in range(2):
        site.follow().wait_ready(20)
    until(site.follow(), "a", state="failed")
    assert len(site.server.routers) == 2 and site.sup.get_status().rtr_servers[0].refused


def test_a_packet_too_large_for_a_login_ends_the_connection(site):
    site.serve()
    with Router(site.port) as router:
        router.sock.sendall(b"SSH-2.0-large\r\n" + (2**30 - 4).to_bytes(4) + bytes(4))
        assert router.read(1 << 20).startswith(b"SSH-2.0-")


def test_the_allow_list_applies_before_the_handshake(site):
    site.serve(allow=["192.0.2.0/24"])
    with socket.create_connection((HOST, site.port), 20) as sock:
        assert sock.recv(100) == b""


def test_changed_keys_and_a_changed_password_apply_to_later_logins(site, tmp_path):
    site.serve()
    first = site.follow()
    first.wait_ready(20)
    second = SshKey(tmp_path / "second")
    site.authorized.write_bytes(f"\ufeff# routers\r\n\r\nrestrict,no-pty {second.line} r2\r\n".encode())
    assert site.server.renewed() == ["authorized_keys_file"]
    assert site.server.retune(replace(site.server.service, ssh_password=Secret(PASSWORD)))
    with site.server.renewing():
        pass
    site.follow(key_file=second.file).wait_ready(20)
    site.follow(password=PASSWORD).wait_ready(20)
    assert "refused the key" in until(site.follow(), "a", state="failed").last_error
    assert first.get_status().healthy


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ('from="192.0.2.1" {}', "has options that are not supported on line 2"),
        ("cert-authority {}", "has options that are not supported on line 2"),
        ("ssh-ed25519 AAAA", "has no OpenSSH public key on line 2"),
        ("", "holds no key"),
    ],
)
def test_an_authorized_keys_file_that_cannot_be_followed_is_refused(site, line, fault):
    site.authorized.write_text("# routers\n" + line.format(site.user.line))
    with pytest.raises(ConfigurationError, match=rf"service\.rtr\.authorized_keys_file: .*{fault}"):
        site.serve()


def test_a_bad_host_key_and_incomplete_settings_are_named(site, tmp_path):
    encrypted = write_key(tmp_path / "encrypted", site.host.key, password=PASSWORD)
    for file, fault in (site.authorized, "is not a private key"), (encrypted, "is encrypted, and a host key"):
        with pytest.raises(ConfigurationError, match=rf"service\.rtr\.host_key_file: .*{fault}"):
            site.serve(host_key_file=file)
    with pytest.raises(ConfigurationError, match=r"(?s)host_key_file: is required.*unless ssh_password"):
        RtrService(ssh_listen=[f"{HOST}:0"])
    with pytest.raises(ConfigurationError, match="ssh_password: has no effect without ssh_listen"):
        RtrService(listen=[f"{HOST}:0"], ssh_password=PASSWORD)
