import gzip
import io
import json
import os
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rpki_supervisor import InvalidInputError, ResourceLimitError, iter_routes, read_routes
from rpki_supervisor.readers.routes import route_rows
from tests.support.routes import batches, read, read_paths

A, B = "192.0.2.0/24", "2001:db8::/32"
CLEAN = [(A, 64496), (B, 65546)]
OBJECTS = [{"asn": "AS64496", "prefix": A}, {"prefix": B, "asn": 65546}]
FRR = {
    "localAS": 64496,
    "routes": {A: [{"path": "", "origin": "IGP"}], B: [{"path": "1 65546", "metric": 5}]},
}


def lines(*objects):
    return "".join(json.dumps(each) + "\n" for each in objects)


def ris(path, *prefixes):
    announcements = [{"next_hop": "192.0.2.1", "prefixes": prefixes}]
    data = {
        "peer": "192.0.2.1",
        "peer_asn": "1",
        "path": path,
        "origin": "igp",
        "announcements": announcements,
    }
    return {"type": "ris_message", "data": data | {"type": "UPDATE", "withdrawals": ["10.0.0.0/8"]}}


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


FORMS = {
    "Routinator's list": json.dumps({"routes": OBJECTS}),
    "indented": json.dumps({"note": {"a": [1]}, "routes": OBJECTS}, indent=2),
    "Routinator's answer": json.dumps({"validated_routes": [{"route": o, "validity": {}} for o in OBJECTS]}),
    "array": json.dumps(OBJECTS, indent=1),
    "UTF-16": json.dumps(OBJECTS, indent=1).replace("\n", "\r\n").encode("utf-16"),
    "lines": "\n" + lines(*OBJECTS).replace("\n", "\n\n"),
    "bgp.tools": lines(*({"CIDR": prefix, "ASN": asn, "Hits": 7} for prefix, asn in CLEAN)),
    "asdot": lines({"prefix": A, "origin": "64496"}, {"prefix": B, "origin": "1.10"}),
    "length": lines(*({"network": p.split("/")[0], "len": int(p[-2:]), "asn": asn} for p, asn in CLEAN)),
    "paths": lines(
        {"type": "WITHDRAW", "prefix": A, "as_path": None, "origin": None},
        *({"type": "ANNOUNCE", "prefix": p, "as_path": [1, asn], "origin": "IGP"} for p, asn in CLEAN),
    ),
    "RIS Live": lines({"type": "ris_subscribe_ok", "data": {}}, *(ris([1, asn], p) for p, asn in CLEAN)),
    "FRR": json.dumps(FRR, indent=1),
    "FRR on one line": json.dumps(FRR) + "\n",
    "FRR with every VRF and family": json.dumps({"default": {"ipv4Unicast": FRR}}) + "\n",
    "Parquet": parquet(prefix=[A, B], origin_asn=[64496, 65546]),
    "packed Parquet": gzip.compress(parquet(prefix=[A, B], asn=["AS64496", "AS65546"]), mtime=0),
    "Parquet with lists": parquet(prefix=[A, B], as_path=[[1, 64496], [65546]], origin_asns=[[64496], None]),
    "Parquet with categories": parquet(prefix=pa.array([A, B]).dictionary_encode(), asn=[64496.0, 65546.0]),
    "Parquet with lengths": parquet(prefix=[b"192.0.2.0", b"2001:db8::"], plen=[24, 32], asn=[64496, 65546]),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("block_size", [31, 1 << 20])
def test_each_form_gives_the_same_routes(form, block_size):
    assert read(FORMS[form], block_size=block_size) == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"routes": []}', "no route found"),
        (json.dumps({"roas": OBJECTS}), r"none of the names \(roas\)"),
        (json.dumps({"routes": OBJECTS})[:-2], "truncated"),
        ("// ours\n" + json.dumps(OBJECTS), "line 2 .*nothing may stand before it"),
        (json.dumps(OBJECTS) + "]", "more after the end"),
        (lines(*OBJECTS)[:-3], "line 2: this is not a whole JSON value"),
        (lines(*OBJECTS, [1]), "line 3: this is not an object"),
        (lines({"prefix": A, "hits": 212}), "line 1: none of the names .*origin AS"),
        (json.dumps([*OBJECTS, {"prefix": A, "asn": None}]), "row 3: the origin is missing"),
        (json.dumps([{"prefix": A, "asn": 1.5}]), "row 1: .*not an AS number"),
        (json.dumps([{"prefix": A, "asn": True}]), "row 1: .*not an AS number"),
        (json.dumps([{"prefix": A, "origins": [1, 2]}]), "row 1: .*not an AS number"),
        (json.dumps([{"prefix": "192.0.2.0", "bits": 24, "asn": 1}]), "row 1: the address has no length"),
        (json.dumps({"routes": FRR["routes"]}), "row 1: the origin is missing.*--local-as"),
        (parquet(prefix=[A], peers=[212]), "none of the names"),
        (parquet(prefix=[A, B], asn=[1, None]), "row 2: the origin is missing"),
        (parquet(prefix=[A, None], asn=[1, 2]), "row 2: the prefix is missing"),
        (parquet(prefix=[1], asn=[1]), "row 1: .*not an IP prefix"),
        (FORMS["Parquet"][:-9], "Parquet file is truncated"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "Parquet",
)
def test_what_cannot_be_read_is_refused_with_place_and_cause(content, message):
    with pytest.raises(InvalidInputError, match=message):
        read(content)


def test_ris_live_has_peers_sets_and_errors():
    notes = []
    content = lines(ris([1, [2, 3]], A, B), {"type": "ris_error", "data": {"message": "too slow"}})
    assert read_paths(content, on_note=notes.append) == [(A, 1, "1 {2,3}"), (B, 1, "1 {2,3}")]
    assert notes == ["line 2: RIS Live reports an error: 'too slow'"]
    assert batches(content)[0].as_sets == {0: "{2,3}", 1: "{2,3}"}


def test_columns_can_be_named():
    for content in lines({"a": A, "b": 5, "c": 64496}), parquet(a=[A], b=[5], c=[64496]):
        assert read(content, columns=["prefix", "-", "asn"]) == [(A, 64496)]


def test_files_of_several_batches(tmp_path):
    asns = list(range(1, 70_001))
    (tmp_path / "a").write_bytes(parquet(prefix=[A] * len(asns), asn=asns))
    (tmp_path / "b").write_text(json.dumps({"routes": [{"prefix": A, "asn": asn} for asn in asns]}))
    for name in "ab":
        assert read_routes(tmp_path / name).origins.tolist() == asns
        assert list(iter_routes(tmp_path / name))[-1].positions[-1] == len(asns)


def test_json_lines_from_a_slow_pipe_are_answered_as_they_come():
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb", 0) as sender:
        found = iter_routes(pipe)
        for origin in 1, 2:
            sender.write(lines(ris([origin], A)).encode())
            assert next(found).routes.pairs() == [(A, origin)]


def test_limits(monkeypatch):
    with pytest.raises(ResourceLimitError, match="nested"):
        read("[" * 100_000)
    with pytest.raises(ResourceLimitError, match=r"line 1: .*too long a path"):
        read(lines(ris([64500] * 2000, *[A] * 2000)))
    monkeypatch.setattr(route_rows, "MAX_DOCUMENT", 50)
    with pytest.raises(ResourceLimitError, match="use JSON lines or MRT"):
        read(FORMS["array"])


def test_parquet_without_pyarrow_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InvalidInputError, match=r"rpki-supervisor\[parquet\]"):
        read(FORMS["Parquet"])


def test_real_json(real_data):
    text = (real_data / "routes/frr_show_bgp.json").read_text()
    assert read(text) == [
        (prefix, int(entry["path"].rpartition(" ")[2] or 65000))
        for prefix, entries in json.loads(text)["routes"].items()
        for entry in entries
    ]
    text, bad = (real_data / "routes/ris-live.jsonl").read_text(), []
    assert read(text, on_bad_row=bad.append) == [("45.161.192.0/23", 268481)]
    assert [message[:7] for message in bad] == ["line 7:"]  # The sample ends in half a message.
