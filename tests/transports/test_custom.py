import socket
import ssl
from types import SimpleNamespace

import pytest

from rpki_supervisor.model.errors import TransportError
from rpki_supervisor.transports.cancel import Cancel, Cancelled
from rpki_supervisor.transports.connect import connect
from rpki_supervisor.transports.custom import ConnectedTransport
from tests.support.connecting import failure_of, opened, source_at, syncs
from tests.support.secure import HOST, PASSWORD

UNUSED = source_at(323, "cache.example")


def factory_of(function):
    return SimpleNamespace(connect=function)


def raising(error):
    def call(*_):
        raise error

    return call


def test_a_socket_and_an_ssl_socket_are_taken_as_they_are_and_closed(stayrtr, ca):
    plain = socket.create_connection((HOST, stayrtr.port), 10)
    context = ssl.create_default_context(cafile=ca.file)
    secured = context.wrap_socket(socket.create_connection((HOST, stayrtr.tls_port)), server_hostname=HOST)
    for sock in (plain, secured):
        assert syncs(UNUSED, ConnectedTransport(sock))
        assert sock.fileno() == -1


def test_a_connected_transport_works_once_and_a_second_try_leaves_the_stream_alone():
    ours, theirs = socket.socketpair()
    once = ConnectedTransport(ours)
    assert once.usable
    with theirs, opened(UNUSED, once) as stream:
        assert not once.usable
        assert "used or closed" in failure_of(UNUSED, once)
        theirs.sendall(b"!")
        assert stream.read() == b"!"


def test_a_cancelled_connect_does_not_use_up_a_connected_transport():
    cancel = Cancel()
    cancel.cancel()
    with socket.socket() as sock:
        once = ConnectedTransport(sock)
        with pytest.raises(Cancelled):
            connect(UNUSED, once, cancel)
        assert once.usable
    assert not once.usable


def test_a_connected_transport_needs_a_stream():
    with pytest.raises(TypeError, match="recv, sendall and close"):
        ConnectedTransport("cache.example")


def test_a_stream_that_comes_after_cancel_or_the_deadline_is_closed():
    cancel, first, second = Cancel(), socket.socket(), socket.socket()
    with pytest.raises(Cancelled):
        connect(UNUSED, factory_of(lambda *_: cancel.cancel() or first), cancel)
    with pytest.raises(TransportError, match="timed out"):
        connect(UNUSED, factory_of(lambda *_: second), Cancel(), timeout=1e-9)
    assert first.fileno() == second.fileno() == -1


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (raising(ValueError(PASSWORD)), "the transport factory failed: ValueError"),
        (raising(OSError(2, PASSWORD, PASSWORD)), "failed: no such file"),
        (raising(ssl.SSLError(PASSWORD)), "failed: tls error"),
        (raising(TransportError("not the\npinned one")), "failed: not the\\npinned one"),
        (lambda *_: PASSWORD, "returned str, not a stream"),
        (
            lambda *_: SimpleNamespace(recv=raising(KeyError(PASSWORD)), sendall=len, close=list),
            "recv failed",
        ),
        (lambda *_: SimpleNamespace(recv=lambda _: PASSWORD, sendall=len, close=list), "str, not bytes"),
        (
            lambda *_: SimpleNamespace(recv=bytes, sendall=raising(KeyError(PASSWORD)), close=list),
            "sendall failed",
        ),
    ],
)
def test_a_broken_factory_or_stream_is_named_and_quoted_only_if_it_asks(function, cause):
    assert cause in failure_of(UNUSED, factory_of(function))


def test_a_foreign_stream_is_closed_once_even_if_that_raises():
    calls = []
    inner = SimpleNamespace(recv=bytes, sendall=len, close=lambda: calls.append(1) or 1 / 0)
    with opened(UNUSED, ConnectedTransport(inner)) as stream:
        stream.abort()
    assert calls == [1]
