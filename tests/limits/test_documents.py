"""An export past a limit is refused soon and in bounded memory, and the last good one keeps answering."""

import bz2
import gzip
import lzma
import os
import random
from contextlib import contextmanager
from operator import methodcaller

import pytest

from rpki_supervisor import JsonSource, Limits, Supervisor, load_snapshot
from rpki_supervisor.testing import wait_for_status
from tests.limits.capped import capped
from tests.support.running import A, all_healthy, json_source, single, verdict, write_export
from tests.support.web import WebServer

MIB = 1 << 20
HEADER = b"ASN,IP Prefix,Max Length\n"


@contextmanager
def refusing(source, cause, **fields):
    """Within the block, a source that has synced turns bad."""
    with Supervisor.start(single(source, **fields)) as sup:
        all_healthy(sup)
        yield
        sup.refresh(source.id)
        status = wait_for_status(sup, lambda status: status.sources[source.id].errors, timeout=90)
        assert cause in (error := status.sources[source.id].last_error), error
        assert verdict(sup, A) == "valid"


def refuse_file(folder, content, cause):
    with refusing(json_source("a", folder / "export", [A]), cause):
        (folder / "export").write_bytes(content)


@capped(megabytes=512, seconds=30)
def test_a_bomb_of_four_megabytes_as_a_file_or_as_content_encoding(tmp_path):
    filler = random.Random(1).randbytes(20_000).hex().encode()
    good = write_export(tmp_path / "export", [A]).read_bytes()
    # The second shrinks only about 300 times.
    for unit in gzip.compress(b" " * 8 * MIB), gzip.compress(filler + b" " * 8 * MIB):
        bomb = unit * (4 * MIB // len(unit))
        refuse_file(tmp_path, bomb, "times its size")
        with (
            WebServer(lambda request: request.answer(good)) as server,
            refusing(JsonSource(id="a", location=server.url), "times its size"),
        ):
            server.script = methodcaller("answer", bomb, Content_Encoding="gzip")


@capped(megabytes=512, seconds=30)
def test_a_compression_bomb_of_each_kind(tmp_path):
    def bomb(compress, gibibytes):
        return compress(b" " * 8 * MIB) * 128 * gibibytes

    for packed in (
        bomb(gzip.compress, 1),
        bomb(bz2.compress, 64),
        bomb(lambda data: lzma.compress(data, preset=1), 3),
        gzip.compress(bomb(gzip.compress, 16)),
    ):
        refuse_file(tmp_path, packed, "times its size")
    refuse_file(tmp_path, gzip.compress(gzip.compress(gzip.compress(b"[]"))), "more than 2 times over")


@capped(megabytes=500, seconds=20)
def test_deep_nesting_and_values_without_end(tmp_path):
    for member in (b"", b'{"roas":', b'{"roas":[{"ta":', b'{"metadata":', b'{"aspa":', b'{"other":'):
        refuse_file(tmp_path, member + b'{"a":[' * 3 * MIB, "nested more than")
    refuse_file(tmp_path, b"[" * 20 * MIB, "nested more than")
    refuse_file(tmp_path, b'{"roas":[{"prefix":"' + b"1" * 20 * MIB, "is longer than")
    refuse_file(tmp_path, HEADER + b"1" * 20 * MIB, "is longer than")
    refuse_file(tmp_path, HEADER + b"\n" * 20 * MIB, "empty rows")


@capped(megabytes=500, seconds=20)
def test_millions_of_malformed_records(tmp_path):
    refuse_file(tmp_path, b'{"roas":[' + b"{}," * 10 * MIB + b"{}]}", "malformed")
    refuse_file(tmp_path, HEADER + b"x\n" * 10 * MIB, "malformed")


@capped(megabytes=600, seconds=30)
def test_more_aspas_or_providers_than_there_can_be(tmp_path):
    providers = str(list(range(1000, 11_000))).encode()
    aspas = b",".join(b'{"customer":%d,"providers":%b}' % (n, providers) for n in range(1, 300))
    refuse_file(tmp_path, b'{"aspas":[%b]}' % aspas, "providers")


@capped(megabytes=400, seconds=20)
def test_many_entries_of_one_customer_are_merged_soon(tmp_path):
    aspas = b",".join(b'{"customer":1,"providers":[%d]}' % n for n in range(2, 40_002))
    (tmp_path / "export").write_bytes(b'{"aspas":[%b]}' % aspas)
    assert len(load_snapshot(tmp_path / "export").aspas.get(1).providers) == 40_000


@capped(megabytes=400, seconds=10)
def test_a_file_past_the_size_limit_is_not_read(tmp_path):
    with refusing(json_source("a", tmp_path / "export", [A]), "max_document_bytes"):
        os.truncate(tmp_path / "export", Limits().max_document_bytes + 1)


def announce_too_much(request):
    request.answer(Content_Length=Limits().max_document_bytes + 1)
    request.server.closing.wait()


def repeat(start, piece, pause=0):
    def script(request):
        request.wfile.write(b"HTTP/1.1 " + start)
        while not request.server.closing.wait(pause):
            request.wfile.write(piece)

    return script


SERVERS = {
    "too much announced": (announce_too_much, "max_document_bytes"),
    "endless body": (repeat(b"200 OK\r\n\r\n", b" " * MIB), "max_document_bytes"),
    "endless header": (repeat(b"200 OK\r\nA: ", b"a" * MIB), "not well-formed"),
    "endless headers": (repeat(b"200 OK\r\n", b"A: a\r\n" * 1000), "not well-formed"),
    "endless chunk size": (repeat(b"200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", b"1" * MIB), "HTTP"),
    "endless redirects": (lambda request: request.answer(status=302, Location="/again"), "redirects"),
    "dripping header": (repeat(b"200 OK\r\nA: ", b"a", 0.02), "request_timeout"),
    "dripping body": (repeat(b"200 OK\r\n\r\n", b" ", 0.02), "request_timeout"),
}


@pytest.mark.parametrize("name", SERVERS)
@capped(megabytes=400, seconds=10)
def test_a_web_server_that_never_finishes(tmp_path, name):
    script, cause = SERVERS[name]
    good = write_export(tmp_path / "export", [A]).read_bytes()
    # The defaults would cost two minutes of waiting, or 2 GiB.
    fields = {"request_timeout": 1} if "dripping" in name else {}
    limits = Limits(max_document_bytes=64 * MIB) if name == "endless body" else Limits()
    with (
        WebServer(lambda request: request.answer(good)) as server,
        refusing(JsonSource(id="a", location=server.url, **fields), cause, limits=limits),
    ):
        server.script = script
