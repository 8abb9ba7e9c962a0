import os
import socket
import sys

import pytest

from rpki_supervisor.config.schema.client import JsonSource, Ssh, Tls
from rpki_supervisor.transports.check import check_source
from tests.support.connecting import source_at
from tests.support.secure import HOST, PASSWORD


@pytest.fixture(autouse=True)
def no_connections(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a check tried to connect"))


def problems(**fields):
    found = {".".join(problem.path): problem.message for problem in check_source(source_at(22, **fields))}
    assert PASSWORD not in str(found)
    return found


def test_good_settings_pass_and_no_provider_is_called(ca, keys):
    calls = []
    assert not problems()
    assert not problems(tls=Tls(ca_file=ca.file, **vars(ca.issue(HOST))))
    assert not problems(tls=Tls(context_provider=lambda: calls.append(1)))
    assert not problems(ssh=Ssh(host_keys=(keys.host.line,), key_file=keys.user.file))
    assert not problems(ssh=Ssh(host_keys=(keys.host.line,), credential_provider=lambda: calls.append(1)))
    assert not calls


def test_every_bad_file_is_listed_with_its_field(tmp_path):
    (tmp_path / "text").write_text("hello")
    found = problems(tls=Tls(ca_file=tmp_path / "absent", cert_file=tmp_path / "text"))
    assert "absent cannot be read: no such file" in found["tls.ca_file"]
    assert "no readable certificate" in found["tls.cert_file"]
    found = problems(ssh=Ssh(known_hosts=tmp_path / "text", key_file=tmp_path / "text"))
    assert f"no host key for {HOST}" in found["ssh.known_hosts"]
    assert "not a private key" in found["ssh.key_file"]


def test_each_fault_of_a_tls_key_is_told_apart(ca):
    mine, other = ca.issue(HOST, password=PASSWORD), ca.issue(HOST)
    assert "key_password is not set" in problems(tls=Tls(**vars(mine)))["tls.key_file"]
    assert (
        "key_password is wrong" in problems(tls=Tls(**vars(mine), key_password=PASSWORD * 2))["tls.key_file"]
    )
    assert (
        "is not the key of"
        in problems(tls=Tls(cert_file=mine.cert_file, key_file=other.key_file))["tls.key_file"]
    )
    assert "no readable private key" in problems(tls=Tls(cert_file=mine.cert_file))["tls.cert_file"]


def test_a_pipe_or_a_huge_file_is_refused_unread(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in problems(tls=Tls(ca_file=tmp_path / "pipe"))["tls.ca_file"]
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(17 << 20)
    assert "larger than" in problems(tls=Tls(ca_file=tmp_path / "huge"))["tls.ca_file"]


def test_a_key_pasted_in_place_of_its_path_is_not_repeated(keys):
    ssh = Ssh(host_keys=(keys.host.line,), key_file=f"-----BEGIN OPENSSH PRIVATE KEY----- {PASSWORD}")
    assert "not the key itself" in problems(ssh=ssh)["ssh.key_file"]


def test_the_files_of_an_https_source_are_checked(tmp_path):
    source = JsonSource(id="a", location="https://cache.example/", tls=Tls(ca_file=tmp_path / "absent"))
    assert [problem.path for problem in check_source(source)] == [("tls", "ca_file")]


def test_a_missing_library_is_a_problem(keys, monkeypatch):
    monkeypatch.setitem(sys.modules, "paramiko", None)
    assert "needs paramiko" in problems(ssh=Ssh(host_keys=(keys.host.line,), password=PASSWORD))["ssh"]
