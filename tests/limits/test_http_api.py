"""Request bodies past the default limits are refused, and the API keeps answering."""

import http.client
from contextlib import closing

from rpki_supervisor import RemoteClient
from rpki_supervisor.config.schema.service import HttpService
from rpki_supervisor.remote.http_wire import BINARY
from tests.fuzz.http_api import serving
from tests.limits.capped import capped
from tests.support.running import A, verdict

MIB = 1 << 20


def post(url, path, body, headers):
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("POST", path, body, headers)
        return connection.getresponse().status


@capped(megabytes=600, seconds=30)
def test_bodies_that_are_too_large_too_deep_or_mostly_empty_containers():
    too_much = {"content-length": str(HttpService(listen=("127.0.0.1:0",)).max_body_bytes + 1)}
    binary, empty_lists = {"content-type": BINARY}, b"\xdd" + (30 * MIB).to_bytes(4) + b"\x90" * 30 * MIB
    tree = b"\x90"
    for _ in range(10):
        tree = b"\x95" + tree * 5
    with serving() as url, RemoteClient(url) as remote:
        for path in "/api/v1/validate", "/api/v1/verify-paths", "/api/v1/what-if", "/validity":
            for body, headers in (
                (b"", too_much),
                (b'{"other":' + b"[" * MIB, {}),
                (b'{"paths":[' + b"[]," * 10 * MIB + b"[]]}", {}),
                (b"\x91" * MIB, binary),
                (empty_lists, binary),
                (tree, binary),
            ):
                assert (status := post(url, path, body, headers)) in (400, 413), (path, body[:20], status)
                assert verdict(remote, A) == "valid"
