import asyncio
import logging
import queue
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace

import pytest
import urllib3
from fastapi import FastAPI

from rpki_supervisor import (
    Client,
    ConfigurationError,
    HttpService,
    RemoteClient,
    ResourceLimitError,
    Snapshot,
    TransportError,
    Validity,
)
from rpki_supervisor.model.ledger import Ledger, LedgerRecord
from rpki_supervisor.service.http import api_state, create_app, replies, schemas
from rpki_supervisor.service.http.asgi_server import AsgiServer
from rpki_supervisor.service.http.server import HttpServer
from tests.support.http import refusal
from tests.support.programs import free_port
from tests.support.running import A, single

LARGE = {"prefixes": [A.prefix] * 2000, "origins": [A.asn] * 2000}
SMALL = {"prefixes": [A.prefix], "origins": [A.asn]}
UPLOAD = b"POST /api/v1/validate HTTP/1.1\r\nhost: x\r\ncontent-length: 99999\r\nexpect: 100-continue\r\n\r\n"
DOWNLOAD = b"GET /api/v1/export.json HTTP/1.1\r\nhost: x\r\n\r\n"


def is_dropped(peer):
    with suppress(ConnectionResetError):
        return peer.recv(100) == b""
    return True


def test_it_listens_on_every_address_and_leaves_signals_alone(sup, serve):
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    server = serve(sup, listen=("127.0.0.1:0", "127.0.0.1:0")).server
    with urllib3.PoolManager() as pool:
        assert [pool.request("HEAD", f"{url}/readyz").status for url in set(server.urls)] == [200, 200]
    assert handlers == (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))


def test_it_holds_nothing_if_one_address_is_taken(sup, api):
    first, (_, taken) = free_port(), api.server.addresses[0]
    with pytest.raises(TransportError, match=f"port {taken}: address already in use"):
        HttpServer(sup, HttpService(listen=(f"127.0.0.1:{first}", f"127.0.0.1:{taken}")))
    socket.create_server(("127.0.0.1", first)).close()


def test_closing_ends_every_kind_of_open_request_quietly(sup, api, connect, caplog):
    threads = {thread.name for thread in threading.enumerate()}
    watch = connect(api.url).watch_routes([A.prefix], [A.asn])
    watch.get(10)
    with api.raw(b"") as idle, api.raw(DOWNLOAD[:-2]) as half, api.raw(UPLOAD) as upload:
        assert b"100 Continue" in upload.recv(100)
        api.server.close()
        assert "rpki-http" in threads - {thread.name for thread in threading.enumerate()}
        assert all(map(is_dropped, (idle, half, upload)))
    socket.create_server(api.server.addresses[0]).close()
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_closing_does_not_wait_for_work_that_is_under_way(api, monkeypatch, caplog):
    workers, proceed = queue.SimpleQueue(), threading.Event()

    def held_up():
        workers.put(threading.current_thread())
        proceed.wait(30)
        yield b"{}"

    monkeypatch.setattr(Snapshot, "export_chunks", lambda *_: held_up())
    with api.raw(DOWNLOAD):
        worker = workers.get(timeout=10)
        api.server.close()
        assert worker.is_alive()
        proceed.set()
        worker.join()
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_a_request_that_never_ends_loses_its_connection(sup, serve, monkeypatch):
    monkeypatch.setattr("rpki_supervisor.service.http.asgi_server.IDLE_SECONDS", 0.1)
    api = serve(sup)
    with api.raw(b"") as silent, api.raw(DOWNLOAD[:-2]) as half:
        assert is_dropped(silent) and is_dropped(half)


def test_it_mounts_in_a_host_over_a_client_that_is_opened_later(upstream):
    client, host = Client(single(upstream.source())), FastAPI()
    host.mount("/{site}", create_app(client))
    listener = socket.create_server(("127.0.0.1", 0))
    url, serving = f"http://127.0.0.1:{listener.getsockname()[1]}/rpki/", AsgiServer(host, [listener])
    with (
        ThreadPoolExecutor() as pool,
        asyncio.Runner() as loop,
        RemoteClient(url) as remote,
        ExitStack() as end,
    ):
        pool.submit(serving.run)
        end.callback(serving.stop)
        with pytest.raises(TimeoutError, match="not open"):
            remote.wait_ready(0)
        loop.run(client.start())
        end.callback(lambda: loop.run(client.aclose()))
        remote.wait_ready(10)
        assert remote.validate(A.prefix, A.asn) is Validity.VALID


def test_without_the_extra_the_message_says_what_to_install(sup, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    for make in create_app, lambda sup: HttpServer(sup, HttpService(listen=("127.0.0.1:0",))):
        with pytest.raises(ConfigurationError, match=r"need fastapi: pip install 'rpki-supervisor\[http\]'"):
            make(sup)


def test_a_body_over_the_limit_is_refused_whether_or_not_it_states_its_size(sup, serve, monkeypatch):
    api = serve(sup, max_body_bytes=1000)
    with api.raw(UPLOAD) as peer:
        assert peer.recv(12) == b"HTTP/1.1 413"
    assert refusal(api.post("/api/v1/validate", iter([b" " * 600] * 2))) == (413, "body_too_large")
    assert api.post("/api/v1/validate", SMALL).status == 200
    monkeypatch.setattr(schemas, "MAX_VALUES", 0)
    assert refusal(api.post("/api/v1/validate", SMALL)) == (413, "body_too_large")


def test_large_requests_are_bounded_and_hold_up_no_small_one(sup, serve, monkeypatch):
    entered, proceed = threading.Semaphore(0), threading.Event()
    validate_many = Snapshot.validate_many

    def held_up():
        entered.release()
        assert proceed.wait(30)
        yield b"{}"

    def slow_if_large(self, prefixes, *more, **options):
        if len(prefixes) > 1:
            next(held_up())
        return validate_many(self, prefixes, *more, **options)

    monkeypatch.setattr(Snapshot, "export_chunks", lambda *_: held_up())
    monkeypatch.setattr(Snapshot, "validate_many", slow_if_large)
    monkeypatch.setattr(api_state, "LARGE_AT_ONCE", 2)
    monkeypatch.setattr(api_state, "LARGE_WAITING", 0)
    api = serve(sup)
    with ThreadPoolExecutor() as pool, ExitStack() as end:
        end.callback(proceed.set)
        large = pool.submit(api.get, "/api/v1/export.json"), pool.submit(api.post, "/api/v1/validate", LARGE)
        assert entered.acquire(timeout=10) and entered.acquire(timeout=10)
        for path in "/validity?asn=1&prefix=::/0", "/api/v1/status", "/api/v1/vrps", "/metrics", "/readyz":
            assert api.get(path).status == 200
        assert api.post("/api/v1/validate", SMALL).json()["codes"] == [0]
        for refused in api.get("/api/v1/export.json"), api.post("/api/v1/validate", LARGE):
            assert (*refusal(refused), refused.headers["retry-after"]) == (429, "resource_limit", "1")
        proceed.set()
        assert [request.result().status for request in large] == [200, 200]
    assert api.post("/api/v1/validate", LARGE).status == 200


@pytest.mark.parametrize("leaves", [True, False])
@pytest.mark.parametrize("request_", [UPLOAD, DOWNLOAD], ids=["upload", "download"])
def test_a_client_that_stalls_or_leaves_gives_up_its_place(sup, serve, monkeypatch, request_, leaves):
    monkeypatch.setattr(api_state, "LARGE_AT_ONCE", 1)
    monkeypatch.setattr(Snapshot, "export_chunks", lambda *_: iter(lambda: b" " * 2**20, None))
    if not leaves:
        monkeypatch.setattr(api_state, "UPLOAD_SECONDS", 0.3)
        monkeypatch.setattr(replies, "STALL_SECONDS", 0.05)
    api = serve(sup)
    with api.raw(request_) as peer:
        assert peer.recv(12) in (b"HTTP/1.1 100", b"HTTP/1.1 200")
        if leaves:
            peer.close()
        assert api.get("/api/v1/snapshot.bin").status == 200


@pytest.mark.parametrize("bound", ["WATCHES", "WATCHED_ROUTES"])
def test_watches_are_bounded_and_one_that_is_left_is_freed(sup, serve, connect, monkeypatch, bound):
    monkeypatch.setattr(api_state, bound, 1)
    remote = connect(serve(sup).url)
    others = set(sup.engine.context.subscribers.feeds())
    with remote.watch_routes([A.prefix], [A.asn]):
        [feed] = set(sup.engine.context.subscribers.feeds()) - others
        with pytest.raises(ResourceLimitError, match=r"over 1 .*watch"):
            remote.watch_routes([A.prefix], [A.asn])
        ended = threading.Event()
        listening = feed.listening(ended.set)
        listening.__enter__()
    assert ended.wait(10) and feed.ended
    assert remote.watch_routes([A.prefix], [A.asn]).get(10).has_data


def test_the_status_is_whole_but_for_the_ledger_records_of_sources(api, sup, connect):
    own = LedgerRecord(("service",), 1, "queued_for_reload", "daemon_reload_required")
    of_source = LedgerRecord(("groups",), 1, "pending", source_id="a", incarnation=1)
    sup.engine.annotations.append(lambda status: replace(status, ledger=Ledger((own, of_source))))
    assert connect(api.url).get_status() == replace(sup.get_status(), ledger=Ledger((own,)))


def test_readiness_can_be_waited_for(start, cache, serve):
    upstream = cache([A])
    with upstream.hold() as hold, ThreadPoolExecutor() as pool:
        api = serve(start(single(upstream.source("a"))))
        hold.wait()
        waiting = pool.submit(api.get, "/readyz?wait=15")
        assert "a (rtr://" in api.get("/readyz").json()["message"]
        hold.release()
        assert waiting.result().status == 200
