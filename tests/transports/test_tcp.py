import socket
import subprocess
import sys
import threading
import time

import pytest

from rpki_supervisor.transports import tcp
from rpki_supervisor.transports.cancel import Cancel
from tests.support.connecting import assert_cancellable, failure_of, source_at, syncs
from tests.support.secure import HOST, NAME, echo, refusing_port, serving, unanswered_port


def resolve_to(monkeypatch, *ports):
    found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (HOST, port)) for port in ports]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)


def test_syncs_from_stayrtr(stayrtr):
    assert syncs(source_at(stayrtr.port))


def test_addresses_that_refuse_or_never_answer_do_not_hide_one_that_works(stayrtr, monkeypatch):
    with refusing_port() as refusing, unanswered_port() as silent, monkeypatch.context() as patch:
        resolve_to(patch, refusing, silent, stayrtr.port)
        assert syncs(source_at(323, NAME))


def test_a_refusal_names_host_port_and_address(monkeypatch):
    with refusing_port() as port:
        assert failure_of(source_at(port)) == f"cannot connect to {HOST} port {port}: connection refused"
        resolve_to(monkeypatch, port)
        assert f"{NAME} port {port}: {HOST}: connection refused" in failure_of(source_at(port, NAME))


def test_an_unknown_name_says_so(monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert failure_of(source_at(323, NAME)) == f"cannot resolve {NAME}: Name or service not known"


def test_connecting_has_a_deadline():
    with unanswered_port() as port:
        assert "timed out" in failure_of(source_at(port, connect_timeout=0.05))


def test_connecting_can_be_cancelled(monkeypatch):
    waiting, select = threading.Event(), tcp._Selector.select
    monkeypatch.setattr(tcp._Selector, "select", lambda *args: waiting.set() or select(*args))
    with unanswered_port() as port:
        assert_cancellable(source_at(port), waiting)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's socket options")
def test_a_dead_peer_is_found_within_two_minutes_idle_or_not():
    with serving(echo) as port, tcp.open_tcp(HOST, port, time.monotonic() + 10, Cancel()) as sock:
        names = (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT, socket.TCP_USER_TIMEOUT)
        idle, interval, probes, unacknowledged = (sock.getsockopt(socket.IPPROTO_TCP, n) for n in names)
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert idle + interval * probes < 120
    assert 0 < unacknowledged < 120_000


def test_plain_tcp_does_not_import_tls_or_ssh():
    program = "import sys; from rpki_supervisor.transports import check, connect; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"paramiko", "cryptography", "rpki_supervisor.transports.tls"} & set(loaded)
