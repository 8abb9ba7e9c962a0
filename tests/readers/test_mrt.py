import bz2
import io
import random

import numpy as np
import pytest

from benchmarks.mrt_writer import attribute, attributes, old_rib, peer_table, record, rib, segments, update
from rpki_supervisor import InvalidInputError, Paths, ResourceLimitError, iter_routes, read_routes
from rpki_supervisor.readers.routes import mrt, route_bytes
from tests.fuzz import mrt as harness
from tests.support.routes import batches, bgpdump_routes, read, read_paths

A, B, C = "192.0.2.0/24", "2001:db8::/32", "198.51.100.128/25"
PATH = "64500 64500 64496"
TABLE = peer_table([64500, 4200000000])
GOOD = rib(A, [(0, attributes(PATH))])


def as4(path, as4_path, more=b""):
    return attributes(path, 2) + attribute(17, segments(as4_path)) + more


def aggregators(asn):
    return attribute(7, asn.to_bytes(2) + bytes(4)) + attribute(18, (70000).to_bytes(4) + bytes(4))


DUMPS = {
    "TABLE_DUMP": b"".join(old_rib(prefix, 64500, attributes(PATH, 2)) for prefix in (A, C, B)),
    **{
        f"TABLE_DUMP_V2, add-path {add_path}": TABLE
        + b"".join(rib(prefix, [(0, attributes(PATH))], add_path) for prefix in (A, C, B))
        for add_path in (False, True)
    },
    **{
        f"BGP4MP, {width} bytes, add-path {add_path}, extended {extended}": update(
            [A, C, B],
            64500,
            attributes(PATH, width),
            withdrawn=[C],
            width=width,
            add_path=add_path,
            extended=extended,
        )
        for width in (2, 4)
        for add_path in (False, True)
        for extended in (False, True)
    },
    "every kind in one file": update([A], 64500, attributes(PATH))
    + record(16, 5, bytes(16).replace(bytes(12), bytes(11) + b"\1") + bytes(8))
    + TABLE
    + rib(C, [(0, attributes(PATH))])
    + old_rib(B, 64500, attributes(PATH, 2)),
}


@pytest.mark.parametrize("kind", DUMPS)
@pytest.mark.parametrize("block_size", [13, 1 << 20])
def test_each_kind_of_record(kind, block_size):
    notes = []
    found = read_paths(DUMPS[kind], block_size=block_size, on_note=notes.append)
    assert (found, notes) == ([(prefix, 64500, PATH) for prefix in (A, C, B)], [])
    assert read(bz2.compress(DUMPS[kind])) == [(A, 64496), (C, 64496), (B, 64496)]


def test_bgpdump_reads_the_made_up_records_as_we_do(tmp_path):
    odd = [as4("64500 23456 23456", "70000 80000"), attributes("(1 2) [3,4] 64500 {5,6}", 2)]
    content = b"".join([*DUMPS.values(), *(update([A], 64500, held, width=2) for held in odd)])
    (tmp_path / "dump").write_bytes(content)
    assert read_paths(content) == bgpdump_routes(tmp_path / "dump")


def test_an_update_that_the_router_sent_has_the_router_as_its_peer():
    assert read_paths(update([A], 64500, attributes("64499"), local=64499)) == [(A, 64499, "64499")]


@pytest.mark.parametrize(
    ("held", "path", "origin"),
    [
        (as4("1 23456 23456", "70000 80000"), "1 70000 80000", 80000),
        (as4("23456 2", "70000 2"), "70000 2", 2),
        (as4("(9) 23456", "(8) 70000"), "(9) 70000", 70000),
        (as4("1 23456 {23456,3}", "70000 {80000,3}"), "1 70000 {80000,3}", "{80000,3}"),
        (as4("1 23456", "5 6 70000"), "1 23456", 23456),
        (as4("1 23456", "70000", aggregators(23456)), "1 70000", 70000),
        (as4("1 2", "70000", aggregators(2)), "1 2", 2),
        (attributes("1 23456", 2) + attribute(17, b"\2\2\0\1\0\0"), "1 23456", 23456),
        (attributes("1 2", 2) + attribute(2, segments("3", 2)), "1 2", 2),
        (attributes("1 {2} 3", 2), "1 {2} 3", 3),
        (attributes("(65001 65002)", 2), "(65001 65002)", 64500),
        (attributes("", 2), "", 64500),
        (attributes("1 " * 300 + "2", 2), "1 " * 300 + "2", 2),
    ],
)
def test_paths_and_their_origins(held, path, origin):
    for content in update([A], 64500, held, width=2), old_rib(A, 64500, held):
        assert (read_paths(content), read(content)) == ([(A, 64500, path)], [(A, origin)])
        harness.check(content)


def test_a_speaker_of_four_byte_numbers_has_no_as4_path():
    assert read(update([A], 1, attributes("1 2") + attribute(17, segments("70000")))) == [(A, 2)]


@pytest.mark.parametrize("block_size", [50, 1 << 20])
def test_each_table_of_peers_holds_until_the_next(block_size):
    entry = rib(A, [(1, attributes(PATH))])
    found = read_paths(TABLE + entry + peer_table([1, 2]) + entry, block_size=block_size)
    assert [peer for _, peer, _ in found] == [4200000000, 2]


def test_many_records_and_long_records_give_the_same_routes():
    entries = [(index % 2, attributes(f"1 {index + 2}")) for index in range(300)]
    long, many = rib(A, entries), b"".join(rib(A, [entry]) for entry in entries)
    assert read(TABLE + long) == read(TABLE + many) == [(A, index + 2) for index in range(300)]


def test_the_routers_own_routes_take_the_local_as():
    assert read(peer_table([0]) + rib(A, [(0, b"")]), local_asn=64496) == [(A, 64496)]
    as_gobgp_writes_it = peer_table([0, 64500]) + rib(A, [(2, attribute(1, b"\2"))], add_path=True)
    assert read(as_gobgp_writes_it, local_asn=64496) == [(A, 64496)]


def test_a_dump_that_is_cut_inside_a_record_is_an_error_even_if_bad_rows_are_skipped():
    for size in range(1, len(GOOD)):
        with pytest.raises(InvalidInputError, match=rf"record 3 \(byte {len(TABLE + GOOD)}\): .*truncated"):
            read(TABLE + GOOD + GOOD[:size], on_bad_row=[].append)


@pytest.mark.parametrize(
    ("bad", "why"),
    [
        (rib(A, [(2, attributes(PATH))]), "names a peer"),
        (rib(A, [(0, attributes(PATH)), (0, attributes(PATH)[:-1])]), "an attribute is longer"),
        (rib(A, [(0, attribute(2, b"\2\2\0\0\0\1"))]), "AS_PATH is malformed"),
        (rib(A, [(0, attribute(2, b"\5\1\0\0\0\1"))]), "AS_PATH is malformed"),
        (record(13, 2, GOOD[12:] + b"\0"), "entries do not fill"),
        (record(13, 2, b"\0\0\0\0\x21" + bytes(7)), "longer than 32 bits"),
        (record(12, 1, old_rib(A, 1, b"")[12:-1]), "attributes do not fill"),
        (record(16, 4, update([A], 1, attributes(PATH))[12:-1]), "message does not fill"),
        (update([A], 1, attribute(1, b"\0")), "without an AS_PATH"),
        (update([A], 1, attributes(PATH))[:-4] + b"\x20\1\2\3", "a prefix is cut short"),
        (update([], 1, attributes(PATH) + attribute(14, b"\0\2\1\x10\0")), "MP_REACH_NLRI is cut short"),
    ],
)
def test_a_malformed_record_is_refused_whole(bad, why):
    content, heard = TABLE + GOOD + bad + GOOD, []
    with pytest.raises(InvalidInputError, match=f"record 3 .*{why}"):
        read(content)
    assert read(content, on_bad_row=heard.append) == [(A, 64496)] * 2
    assert len(heard) == 1


def test_other_records_are_counted():
    vpn = update([], 1, attributes(PATH) + attribute(14, b"\0\1\x80\0\0\x58" + bytes(11)))
    notes = []
    assert read(record(48, 0, b"x") * 2 + TABLE + GOOD + vpn, on_note=notes.append) == [(A, 64496)]
    assert notes[0].endswith("2 of type 48 with subtype 0, 1 of updates for other address families")
    with pytest.raises(InvalidInputError, match="no route found"):
        read(TABLE)


def test_a_record_that_claims_too_much_is_refused_at_once():
    with pytest.raises(ResourceLimitError, match="record 2"):
        read(TABLE + GOOD[:8] + b"\xff" * 4)


def test_a_long_path_with_many_prefixes_comes_in_several_batches(monkeypatch):
    monkeypatch.setattr(mrt, "MAX_HOPS", 1000)
    found = batches(update([A] * 100, 1, attributes("1 " * 99 + "2")))
    assert (sum(map(len, found)), max(map(len, found))) == (100, 11)


def test_damaged_dumps_agree_with_a_plain_decoder():
    rng = random.Random(1)
    for seed in list(harness.seeds()) * 60:
        damaged = bytearray(seed)
        for _ in range(rng.randint(1, 2)):
            damaged[rng.randrange(len(seed))] = rng.choice([0, 1, 2, 3, 4, 8, 16, 17, 33, 255])
        harness.check(bytes(damaged))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("bird-mrtdump_bgp", 12),
        ("bird-mrtdump_rib", 18),
        ("bview.ipv4_unicast_add_path.gz", 62),
        ("quagga_rib", 9),
        ("dn42_master4_2021-05-30.mrt.bz2", 435_394),
        ("rib.jinx.20140530.bz2", 503_590),
        ("updates.20160811.1600.gz", 39_256),
        ("updates.20260222.1530.bz2", 111_057),
    ],
)
def test_every_route_of_a_real_dump_equals_bgpdumps(real_data, name, count):
    path = real_data / "mrt" / name
    expected = bgpdump_routes(path)
    assert len(expected) == count
    done = 0
    for batch in iter_routes(path):
        some, done = expected[done : done + len(batch)], done + len(batch)
        texts = batch.path_texts()
        assert list(zip(batch.routes.prefixes.texts(), batch.peer_asns.tolist(), texts, strict=True)) == some
        origins = [batch.as_sets.get(row, str(asn)) for row, asn in enumerate(batch.routes.origins.tolist())]
        assert origins == [text.rpartition(" ")[2] or str(peer) for _, peer, text in some]
        assert np.array_equal(batch.paths.asns, Paths.parse(texts).asns)
    assert done == count


def test_a_real_dump_that_was_cut_short_is_refused(real_data):
    with pytest.raises(InvalidInputError, match="truncated"):
        read_routes(real_data / "mrt/rib.20140523.0600_firstMB.bz2")


def table_dump(later, *prefixes, name=b"main"):
    return peer_table([64500], name, later) + b"".join(rib(p, [(0, attributes(PATH))]) for p in prefixes)


@pytest.mark.parametrize("block_size", [7, 100, 1 << 20])
@pytest.mark.parametrize(
    ("dumps", "current", "is_noted"),
    [
        ([table_dump(0, A, B), table_dump(60, A, C), table_dump(120, C)], [C], True),
        ([table_dump(60, C), table_dump(0, A)], [C], True),
        ([table_dump(0, A), table_dump(1, B), table_dump(60, C)], [C, B], True),
        ([table_dump(0, A), table_dump(60)], [A], True),
        ([table_dump(0, A, name=b"other"), table_dump(60, C)], [A, C], False),
        ([table_dump(0, A), table_dump(0, C)], [A, C], False),
        ([update([A], 1, attributes(PATH)), table_dump(0, B), table_dump(60, B, C)], [A, C, B], True),
    ],
    ids=["appended", "reversed", "families", "empty", "two tables", "in parts", "after updates"],
)
def test_only_the_newest_dump_of_a_table_is_current(dumps, current, is_noted, block_size, monkeypatch):
    monkeypatch.setattr(route_bytes, "BLOCK_BYTES", block_size)
    notes = []
    routes = read_routes(io.BytesIO(b"".join(dumps)), on_note=notes.append)
    assert routes.prefixes.texts() == current
    assert any("more than once" in note for note in notes) == is_noted


@pytest.mark.parametrize("block_size", [30, 200, 1 << 20])
def test_a_record_inside_an_attribute_is_no_record_and_an_unlike_one_is(block_size):
    disguised = rib(A, [(0, attributes(PATH) + attribute(99, rib(C, [(0, attributes("1"))]) * 2))])
    years_later = b"\x7f" + rib(B, [(0, attributes(PATH))])[1:]
    dump = TABLE + disguised + years_later + GOOD + update([B], 1, attributes(PATH)) + disguised
    assert read(dump, block_size=block_size) == [(prefix, 64496) for prefix in (A, B, A, B, A)]
