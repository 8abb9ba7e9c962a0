"""What every kind of stream promises."""

import random
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from rpki_supervisor.config.schema.client import Ssh, Tls
from rpki_supervisor.model.errors import TransportError
from tests.support.connecting import opened, read_exactly, source_at
from tests.support.secure import HOST, PASSWORD, ScriptedSsh, Stall, echo, over_tls, serving


def foreign(source, timeout):
    sock = socket.create_connection((source.host, source.port))

    def close():
        with sock:
            sock.shutdown(socket.SHUT_RDWR)

    return SimpleNamespace(recv=sock.recv, sendall=sock.sendall, close=close)


@pytest.fixture(params=["tcp", "tls", "ssh", "foreign"])
def stream_to(request, ca, keys):
    @contextmanager
    def connected(handle):
        server, fields, factory = serving(handle), {}, None
        if request.param == "tls":
            server, fields = serving(over_tls(ca.server_context(HOST), handle)), {"tls": Tls(ca_file=ca.file)}
        elif request.param == "ssh":
            server = ScriptedSsh(keys.host, handle=handle).listening()
            fields = {"ssh": Ssh(password=PASSWORD, host_keys=(keys.host.line,))}
        elif request.param == "foreign":
            factory = SimpleNamespace(connect=foreign)
        with server as port, opened(source_at(port, **fields), factory) as stream:
            yield stream

    return connected


def test_one_thread_writes_while_another_reads(stream_to):
    data = random.Random(1).randbytes(6 << 20)
    with ThreadPoolExecutor(1) as pool, stream_to(echo) as stream:
        writing = pool.submit(stream.write, data)
        assert read_exactly(stream, len(data)) == data
        writing.result(10)


def test_last_words_come_before_the_end(stream_to):
    with stream_to(lambda peer: peer.recv(1) and peer.sendall(b"bye")) as stream:
        stream.write(b"?")
        assert read_exactly(stream, 3) == b"bye"
        assert stream.read() == b""


def test_abort_wakes_a_reader_and_ends_the_connection(stream_to):
    stall = Stall()
    with ThreadPoolExecutor(1) as pool, stream_to(stall) as stream:
        reading = pool.submit(stream.read)
        stream.write(b"?")
        assert stall.reached.wait(10)
        stream.abort()
        assert reading.result(10) == b""
        assert stall.left.wait(10)
        with pytest.raises(TransportError):
            stream.write(b"?")
        stream.close()
        stream.abort()
        assert stream.read() == b""


@pytest.mark.parametrize("ended_by", ["deadline", "abort"])
def test_a_peer_that_does_not_read_cannot_hold_a_writer(stream_to, ended_by):
    begun, done = threading.Event(), threading.Event()

    def deaf(peer):
        peer.recv(1)
        begun.set()
        done.wait(30)

    with ThreadPoolExecutor(1) as pool, stream_to(deaf) as stream:
        try:
            stream._write_timeout = 0.05 if ended_by == "deadline" else 30
            writing = pool.submit(stream.write, bytes(32 << 20))
            if ended_by == "deadline":
                assert "timed out" in str(writing.exception(10))
            else:
                assert begun.wait(10)
                stream.abort()
                assert isinstance(writing.exception(10), TransportError)
        finally:
            done.set()


def test_a_reset_is_an_error_and_not_an_end():
    def reset(peer):
        peer.recv(1)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    with serving(reset) as port, opened(source_at(port)) as stream:
        stream.write(b"?")
        with pytest.raises(TransportError, match="connection reset"):
            stream.read()


def test_a_read_over_tls_gathers_the_records_that_have_arrived(ca):
    sent = threading.Event()

    def many(peer):
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(5):
            peer.sendall(bytes(20))
        sent.set()

    with (
        serving(over_tls(ca.server_context(HOST), many)) as port,
        opened(source_at(port, tls=Tls(ca_file=ca.file))) as stream,
    ):
        assert sent.wait(10)
        assert len(stream.read()) == 100
