"""Questions about one route get the same reply with and without the ASGI machinery."""

import http.client
import re

import pytest

from rpki_supervisor import ClientConfig
from rpki_supervisor.service.http.shortcut import Shortcut
from tests.support.running import A

ROUTE = f"prefix={A.prefix}&origin={A.asn}"


def get(target, *lines):
    return "\r\n".join([f"GET {target} HTTP/1.1", "host: localhost", *lines, "", ""]).encode()


def shortcut_of(api):
    return Shortcut(api.server.app, api.server.app.state.api.access)


def reply_to(api, request):
    with api.raw(request) as peer, http.client.HTTPResponse(peer) as response:
        response.begin()
        headers = {name: value for name, value in response.getheaders() if name != "date"}
        assert response.getheader("date").endswith(" GMT")
        return response.status, headers, response.read()


@pytest.mark.parametrize(
    "target",
    [
        f"/api/v1/validate?{ROUTE}",
        "/api/v1/validate?origin=none&prefix=2001%3Adb8%3A%3A%2F32",
        f"/api/v1/explain?{ROUTE}",
        "/api/v1/verify-path?path=64497+64496&role=customer",
        "/api/v1/explain-path?path=64497%2064496&role=peer",
        f"/api/v1/validity/AS{A.asn}/{A.prefix.replace('/', '%2F')}",
        f"/validity?asn={A.asn}&prefix={A.prefix}",
    ],
)
def test_the_short_and_the_long_way_agree(api, target):
    short, long = get(target), get(target, "content-length: 0")
    assert shortcut_of(api)(short, b"") and shortcut_of(api)(long, b"") is None
    assert reply_to(api, short) == reply_to(api, long)


def test_anything_unusual_is_left_to_the_application(api, start, serve):
    shortcut, target = shortcut_of(api), f"/api/v1/validate?{ROUTE}"
    for request in (
        get(target, "connection: close"),
        get(target, "Transfer-Encoding: chunked"),
        get(target, "host: example.net"),
        get(target, " folded"),
        get(target, "x: y\nz: w"),
        get(target, "origin: null"),
        get(target) * 2,
        get(target)[:-2],
        get(target).replace(b"1.1", b"1.0"),
        get(target).replace(b"host", b"most"),
        get(target + "&source=a"),
        get(target + "&snapshto=1"),
        get("/api/v1/validate?prefix=x&origin=1"),
        get("/api/v1/validate"),
        get("/api/v1/status"),
    ):
        assert shortcut(get(target), b"") and shortcut(request, b"") is None, request
    assert reply_to(serve(start(ClientConfig())), get(target))[0] == 503


def test_a_body_that_looks_like_a_request_is_not_answered_as_one(api):
    inner = get(f"/api/v1/validate?{ROUTE}")
    head = (
        f"POST /api/v1/validate HTTP/1.1\r\nhost: x\r\nexpect: 100-continue\r\ncontent-length: {len(inner)}"
    )
    with api.raw(head.encode() + b"\r\n\r\n") as peer:
        assert b"100 Continue" in peer.recv(100)
        peer.sendall(inner)
        assert peer.recv(12) == b"HTTP/1.1 400"


def test_replies_keep_the_order_of_their_requests(api):
    with api.raw(get("/readyz?required=vrps&wait=0") + get("/metrics")) as peer, peer.makefile("rb") as file:
        peer.sendall(get(f"/api/v1/validate?{ROUTE}"))
        peer.sendall(get("/healthz", "connection: close"))
        found = re.findall(rb'\{"ready"|TYPE rpki_supervisor_up|\{"verdict"|\{"live"', file.read())
    assert found == [b'{"ready"', b"TYPE rpki_supervisor_up", b'{"verdict"', b'{"live"']
