import logging
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.serialization import PrivateFormat

from rpki_supervisor.config.schema.client import Ssh, SshCredentials
from tests.support.connecting import assert_cancellable, failure_of, opened, source_at, syncs
from tests.support.programs import need
from tests.support.secure import HOST, PASSWORD, ScriptedSsh, Stall, refusing_port, serving, write_key


@pytest.fixture
def at(keys):
    def source(port, connect_timeout=10, **fields):
        pins = () if "known_hosts" in fields else (keys.host.line,)
        return source_at(port, ssh=Ssh(**{"host_keys": pins, **fields}), connect_timeout=connect_timeout)

    return source


@pytest.fixture
def at_sshd(at, sshd, keys):
    return lambda **fields: at(sshd.port, **{"username": sshd.user, "key_file": keys.user.file, **fields})


def test_syncs_from_stayrtr_with_a_password(stayrtr, at, caplog):
    caplog.set_level(logging.DEBUG)
    assert syncs(at(stayrtr.ssh_port, password=PASSWORD))
    assert "paramiko" in caplog.text and PASSWORD not in caplog.text


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa", "rsa"])
def test_syncs_from_stayrtr_and_openssh_with_a_key(stayrtr, at, at_sshd, keys, kind):
    assert syncs(at(stayrtr.ssh_port, key_file=keys.users[kind].file))
    assert syncs(at_sshd(key_file=keys.users[kind].file))


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("ed25519", PrivateFormat.OpenSSH),
        ("ed25519", PrivateFormat.PKCS8),
        ("ecdsa", PrivateFormat.TraditionalOpenSSL),
    ],
)
def test_encrypted_keys_work_however_they_were_saved(stayrtr, at, keys, tmp_path, kind, format):
    file = write_key(tmp_path / "key", keys.users[kind].key, format, PASSWORD)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert syncs(at(stayrtr.ssh_port, key_file=file, key_password=PASSWORD))
    assert "key_password is wrong" in failure_of(
        at(stayrtr.ssh_port, key_file=file, key_password=PASSWORD * 2)
    )
    assert "key_password is not set" in failure_of(at(stayrtr.ssh_port, key_file=file))


def test_a_refused_login_names_user_and_method(stayrtr, at, at_sshd, keys):
    cause = failure_of(at(stayrtr.ssh_port, password=PASSWORD + "x"))
    assert cause == "SSH authentication failed for user rpki: the server refused the password"
    assert "refused the key" in failure_of(at_sshd(key_file=keys.stranger.file))
    assert "takes no password, only publickey" in failure_of(at_sshd(key_file=None, password=PASSWORD))


def test_the_password_is_tried_after_a_refused_key(stayrtr, at, keys):
    assert syncs(at(stayrtr.ssh_port, key_file=keys.stranger.file, password=PASSWORD))


def test_a_server_may_want_both_key_and_password(at, keys):
    with ScriptedSsh(keys.host, key_first=True).listening() as port:
        assert "key alone is not enough" in failure_of(at(port, key_file=keys.user.file))
        with opened(at(port, key_file=keys.user.file, password=PASSWORD)) as stream:
            stream.write(b"?")
            assert stream.read() == b"?"


def test_a_missing_subsystem_is_named(jump_host, at, keys):
    cause = failure_of(at(jump_host.port, username=jump_host.user, key_file=keys.user.file))
    assert cause == "SSH subsystem rpki-rtr failed: the server does not offer it"


@pytest.mark.parametrize("form", ["line", "fingerprint"])
def test_a_wrong_host_key_is_shown_and_gets_no_credential(at, keys, form):
    server = ScriptedSsh(keys.host)
    with server.listening() as port:
        cause = failure_of(at(port, password=PASSWORD, host_keys=(getattr(keys.stranger, form),)))
    assert "host key refused" in cause and keys.host.fingerprint in cause
    assert server.steps == []


@pytest.mark.parametrize("form", ["line", "fingerprint"])
def test_any_of_a_servers_keys_can_be_the_pinned_one(at_sshd, keys, form):
    assert syncs(at_sshd(host_keys=(getattr(keys.hosts["rsa"], form),)))


def test_known_hosts_as_hashed_by_openssh_is_read_again_at_each_connect(stayrtr, at, keys, tmp_path):
    file, name = tmp_path / "known_hosts", f"[{HOST}]:{stayrtr.ssh_port}"
    source = at(stayrtr.ssh_port, password=PASSWORD, known_hosts=file)
    file.write_text(f"{name} {keys.stranger.line}\n")
    assert "host key refused" in failure_of(source)
    file.write_text(f"{name} {keys.stranger.line}\n{name} {keys.host.line}\n")
    subprocess.run([need("ssh-keygen"), "-H", "-f", file], check=True, capture_output=True)
    assert HOST not in file.read_text()
    assert syncs(source)
    file.write_text(f"{file.read_text()}@revoked * {keys.host.line}\n")
    assert "is revoked" in failure_of(source)
    assert "is revoked" in failure_of(replace(source, ssh=replace(source.ssh, host_keys=(keys.host.line,))))


def test_a_provider_is_asked_at_each_connect(stayrtr, at, keys):
    answers = [
        SshCredentials(username="nobody", password=PASSWORD),
        SshCredentials(private_key=keys.user.file.read_text()),
        SshCredentials(password=PASSWORD),
    ]
    source = at(stayrtr.ssh_port, credential_provider=answers.pop)
    assert syncs(source) and syncs(source)
    assert "for user nobody" in failure_of(source)


@pytest.mark.parametrize(
    ("provider", "cause"),
    [
        (lambda: {}[PASSWORD], "ssh.credential_provider failed: KeyError"),
        (lambda: sys.exit(PASSWORD), "failed: SystemExit"),
        (lambda: PASSWORD, "must return SshCredentials, not str"),
        (lambda: SshCredentials(private_key=PASSWORD), "is not a private key"),
        (SshCredentials, "neither a key nor a password"),
    ],
)
def test_a_broken_provider_is_named_but_not_quoted(at, provider, cause):
    with refusing_port() as port:
        assert cause in failure_of(at(port, credential_provider=provider))


def test_keys_in_the_home_folder_are_not_offered(at, keys, tmp_path, monkeypatch):
    (tmp_path / ".ssh").mkdir()
    shutil.copy(keys.user.file, tmp_path / ".ssh" / "id_ed25519")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SSH_AUTH_SOCK", str(tmp_path / "agent"))
    server = ScriptedSsh(keys.host)
    with server.listening() as port:
        assert "refused the password" in failure_of(at(port, password="wrong"))
    assert server.steps == ["authentication"]


def test_weak_algorithms_are_not_offered(at):
    offered = bytearray()

    def listen(peer):
        peer.sendall(b"SSH-2.0-test\r\n")
        while b"none" not in offered and (data := peer.recv(4096)):
            offered.extend(data)

    with serving(listen) as port:
        failure_of(at(port, password=PASSWORD))
    assert b"aes128-gcm" in offered
    assert not [name for name in (b"cbc", b"md5", b"sha1", b"ssh-dss") if name in offered]


def test_a_failed_handshake_is_one_error_and_logs_only_at_debug(at, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    with serving(lambda peer: peer.recv(100)) as port:
        assert (
            failure_of(at(port, password=PASSWORD)) == "SSH handshake failed: the peer closed the connection"
        )
    assert {(r.name.split(".")[0], r.levelname) for r in caplog.records} == {("rpki_supervisor", "DEBUG")}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("greeting", [b"", b"SSH-2.0-test\r\n"])
def test_the_handshake_has_a_deadline_and_can_be_cancelled(at, greeting):
    stall = Stall(greeting)
    with serving(stall) as port:
        assert_cancellable(at(port, password=PASSWORD), stall.reached)
        assert failure_of(at(port, 0.2, password=PASSWORD)) == "SSH handshake failed: timed out"


@pytest.mark.parametrize("step", ["authentication", "session", "subsystem"])
def test_each_later_step_has_a_deadline_and_can_be_cancelled(at, keys, step):
    server = ScriptedSsh(keys.host, stall_at=step)
    with server.listening() as port:
        assert_cancellable(at(port, password=PASSWORD), server.reached)
        assert "timed out" in failure_of(at(port, 0.3, password=PASSWORD))
