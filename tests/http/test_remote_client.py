import asyncio
import base64
import gzip
import socket
import ssl
import traceback
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import trustme

from rpki_supervisor import (
    ConfigurationError,
    DataUnavailableError,
    JsonSource,
    Limits,
    RemoteClient,
    ResourceLimitError,
    ResyncRequired,
    Tls,
    TransportError,
    Validity,
)
from rpki_supervisor.remote import http_wire as wire
from tests.support.programs import free_port
from tests.support.running import A, B, apply, caught_up, single, until
from tests.support.stores import output_of
from tests.support.web import WebServer

ROWS = 500


@pytest.fixture
def between_parts(sup, serve, connect, monkeypatch):
    """Validates a batch that needs many requests, and does something after the first was answered."""

    def validate(action):
        actions, read = [action], wire.codes_from_bytes

        def read_and_act(*arguments):
            while actions:
                actions.pop()()
            return read(*arguments)

        monkeypatch.setattr(wire, "codes_from_bytes", read_and_act)
        return remote.validate_many([A.prefix] * ROWS, [A.asn] * ROWS)

    api = validate.api = serve(sup, max_body_bytes=2000)
    remote = connect(api.url)
    return validate


def test_the_parts_of_a_batch_all_come_from_one_snapshot(between_parts, sup, upstream):
    before = sup.snapshot().snapshot_id
    found = between_parts(lambda: (upstream.update(remove=[A]), caught_up(sup, "a", upstream)))
    assert (found.counts()["valid"], found.snapshot_id) == (ROWS, before)


def test_a_batch_starts_again_if_its_snapshot_is_evicted(between_parts, sup, upstream):
    def evict():
        upstream.update(remove=[A])
        caught_up(sup, "a", upstream)
        between_parts.api.json("/api/v1/snapshot")

    apply(sup, limits=Limits(max_retained_snapshots=1))
    found = between_parts(evict)
    assert (found.counts()["not-found"], found.snapshot_id) == (ROWS, sup.snapshot().snapshot_id)


def test_a_batch_starts_again_if_its_snapshot_expires_and_has_a_successor(between_parts, sup, clock):
    def outlive():
        for updates in (2, 3):
            clock.advance(3600)
            until(sup, "a", updates=updates)

    found = between_parts(outlive)
    assert (found.counts()["valid"], found.snapshot_id) == (ROWS, sup.snapshot().snapshot_id)


def test_a_remote_batch_gives_the_reasons(sup, serve, connect):
    batch = [A.prefix, A.prefix, A.prefix.partition("/")[0]], [A.asn, A.asn + 100, A.asn]
    assert connect(serve(sup).url).validate_many(*batch).reasons() == [None, "as", "length"]


def test_paths_are_split_with_their_roles_and_neighbors(sup, serve, connect):
    random = np.random.default_rng(1)
    paths = [random.integers(64495, 64499, length).tolist() for length in random.integers(0, 5, ROWS)]
    batch = paths, random.choice(["peer", "provider", "x"], ROWS), random.integers(64496, 64498, ROWS)
    found = connect(serve(sup, max_body_bytes=2000).url).verify_paths(*batch, errors="mark")
    expected = sup.verify_paths(*batch, errors="mark")
    assert (found.labels(), found.errors) == (expected.labels(), expected.errors)
    assert len(set(found.labels())) == 4


def test_one_connection_is_kept_and_a_restarted_server_is_found_again(sup, serve, connect):
    api = serve(sup)
    remote = connect(api.url)
    for _ in range(5):
        remote.validate(A.prefix, A.asn)
    assert remote._server._pool.num_connections == 1
    api.server.close()
    serve(sup, listen=(api.url.removeprefix("http://"),))
    assert remote.validate(A.prefix, A.asn) is Validity.VALID


def test_threads_get_their_own_answers(api, connect):
    remote = connect(api.url)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda asn: remote.explain(A.prefix, asn).origin, range(60))) == list(range(60))


def test_a_forked_child_does_not_share_the_parents_connection(api):
    code = """
import os, sys
from rpki_supervisor import RemoteClient
remote = RemoteClient(sys.argv[1], timeout=5)
remote.get_status()
child = os.fork()
asked = range(1000 * bool(child), 1000 * bool(child) + 100)
right = [remote.explain("::/0", asn).origin for asn in asked] == list(asked)
if not child:
    os._exit(not right)
print(right, os.wait()[1])
"""
    assert output_of(code, api.url) == ["True 0"]


def test_an_unreachable_server_is_no_data_and_its_password_is_not_shown(connect):
    url = f"http://user:hunter2@127.0.0.1:{free_port()}"
    remote = connect(url)
    with pytest.raises(DataUnavailableError, match="connection refused") as raised:
        remote.validate(A.prefix, A.asn)
    assert isinstance(raised.value, TransportError)
    assert "hunter2" not in repr(remote) + "".join(traceback.format_exception(raised.value))
    with pytest.raises(TimeoutError, match="connection refused"):
        remote.wait_ready(0.01)


def test_a_silent_server_or_a_wrong_path_is_named(api, connect):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(TransportError, match="timed out"):
        connect(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.05).get_status()
    with pytest.raises(TransportError, match="/elsewhere: HTTP 404"):
        connect(api.url + "/elsewhere").get_status()


OK = b"HTTP/1.1 200 OK\r\n"


def endless(start, piece, pause=0):
    def script(request):
        request.wfile.write(start)
        while not request.server.closing.wait(pause):
            request.wfile.write(piece)

    return script


@pytest.mark.parametrize(
    "start",
    [OK + b"A: ", OK + b"\r\n", OK + b"Transfer-Encoding: chunked\r\n\r\n"],
    ids=["header", "body", "chunk"],
)
def test_a_dripping_reply_meets_the_timeout(connect, start):
    with WebServer(endless(start, b"1", 0.01)) as server, pytest.raises(TransportError, match="timed out"):
        connect(server.url, timeout=0.2).get_status()


LARGE_REPLIES = {
    "endless": endless(OK + b"\r\n", b" " * 65536),
    "announced": endless(OK + b"Content-Length: 99999999999\r\n\r\n", b" ", 1),
    "compressed": lambda request: request.answer(gzip.compress(b" " * 2**22), Content_Encoding="gzip"),
    "a refusal": endless(b"HTTP/1.1 503 No\r\n\r\n", b" " * 65536),
}


@pytest.mark.parametrize("name", LARGE_REPLIES)
def test_a_reply_that_is_too_large_is_refused(connect, name):
    with WebServer(LARGE_REPLIES[name]) as server, pytest.raises(ResourceLimitError, match="max_reply_bytes"):
        connect(server.url, max_reply_bytes=2**20).get_status()


def test_a_compression_bomb_is_refused_long_before_max_reply_bytes(connect):
    bomb = gzip.compress(b" " * 2**23) * 100
    with (
        WebServer(lambda request: request.answer(bomb, Content_Encoding="gzip")) as server,
        pytest.raises(ResourceLimitError, match="times its size"),
    ):
        connect(server.url).get_status()


def test_a_client_goes_on_after_a_reply_that_was_too_large(api, connect):
    remote = connect(api.url, max_reply_bytes=400)
    with pytest.raises(ResourceLimitError, match="max_reply_bytes"):
        remote.get_status()
    assert remote.validate(A.prefix, A.asn) is Validity.VALID


def test_a_proxy_is_verified_and_gets_the_credentials(connect, tmp_path):
    seen = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["authorization"], self.headers["x-team"]))
            self.send_error(502)

    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("proxy.example").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy, ThreadPoolExecutor() as pool:
        proxy.socket, proxy.timeout = context.wrap_socket(proxy.socket, server_side=True), 10
        url = f"https://me:p%40ss@127.0.0.1:{proxy.server_port}/rpki"
        for name, cause in ("other.example", "certificate"), ("proxy.example", "HTTP 502"):
            served, tls = (
                pool.submit(proxy.handle_request),
                Tls(ca_file=tmp_path / "ca.pem", server_name=name),
            )
            with pytest.raises(DataUnavailableError, match=cause):
                connect(url, tls=tls, headers={"x-team": "noc"}).get_status()
            served.result()
    assert seen == [("/rpki/api/v1/status", f"Basic {base64.b64encode(b'me:p@ss').decode()}", "noc")]


def test_waiting_outlasts_a_server_that_is_not_up_yet(sup, serve, connect):
    address = f"127.0.0.1:{free_port()}"
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(connect(f"http://{address}").wait_ready, 20)
        serve(sup, listen=(address,))
        assert waiting.result().ready


@pytest.mark.parametrize("url", ["127.0.0.1:8323", "rtr://127.0.0.1", "http://", "http://[", "http://h/?a=1"])
def test_a_url_that_is_not_the_apis_root_is_refused(url):
    with pytest.raises(ConfigurationError, match="such as http://"):
        RemoteClient(url)


@pytest.mark.parametrize(
    "cause", ["connection was lost", "limits of the event queues", "supervisor is closed"]
)
def test_a_watch_that_may_have_missed_events_says_so(api, sup, connect, cause):
    watch = connect(api.url).watch_routes([B.prefix], [B.asn])
    watch.get(10)
    if "queues" in cause:
        apply(sup, limits=Limits(max_queued_events=5))
    else:
        (sup if "supervisor" in cause else api.server).close()
    for _ in range(2):
        with pytest.raises(ResyncRequired, match=cause):
            next(watch)


def test_a_watch_is_followed_in_asyncio_and_a_timeout_loses_no_event(api, upstream, connect):
    async def follow():
        async with await asyncio.to_thread(connect(api.url).watch_routes, [B.prefix], [B.asn]) as watch:
            assert (await anext(watch)).cause == "initial"
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(watch), 0.01)
            upstream.update(remove=[B])
            assert [change.after for change in await anext(watch)] == [Validity.NOT_FOUND]
            asyncio.get_running_loop().call_soon(watch.close)
            assert [event async for event in watch] == []

    asyncio.run(follow())


def test_the_real_table_gets_the_same_verdicts_as_locally(real_data, start, serve, connect):
    export = max(real_data.glob("global/*.bz2"))
    sup = start(single(JsonSource(id="global", location=export, ignore_expiry=True)))
    words = gzip.decompress((real_data / "routes/prefix_origin.txt.gz").read_bytes()).decode().split()
    remote = connect(serve(sup).url)
    remote.wait_ready(100)
    found = remote.validate_many(words[::2], words[1::2])
    assert found.counts()["valid"] == 643_628
    assert np.array_equal(found.codes, sup.validate_many(words[::2], words[1::2]).codes)
    assert remote.snapshot().vrps == sup.snapshot().vrps
