"""MRT dumps: the routes equal those of a decoder that takes one field at a time, at any block size."""

import ipaddress

import numpy as np

from benchmarks.mrt_writer import attribute, attributes, old_rib, peer_table, rib, segments, update
from rpki_supervisor import InvalidInputError, Paths, ResourceLimitError
from rpki_supervisor.model.text.prefixes import format_prefix, parse_prefix
from rpki_supervisor.readers.routes.mrt import is_mrt
from tests.support.routes import batches

WORDS = [b"\0\x0d\0\x02", b"\0\x10\0\x01", b"\0\x11\0\x09", b"\x40\x02", b"\xc0\x11", b"\x5b\xa0", b"\0\2\1"]
MARKS = {1: "{,}", 2: "   ", 3: "( )", 4: "[,]"}


def seeds():
    table = peer_table([1, 70000])
    yield table + rib("10.0.0.0/8", [(0, attributes("1 1 2")), (1, attributes("(4 5) 3 {6,7}"))])
    yield table + rib("2001:db8::/32", [(1, attributes("")), (0, b"")], add_path=True)
    old = attributes("[9] 1 23456 {23456,3}", 2) + attribute(17, segments("70000 {80000,3}"))
    yield old_rib("10.0.0.0/8", 1, old) + old_rib("::/0", 1, attributes("1", 2))
    aggregated = old + attribute(7, b"\x5b\xa0" + bytes(4)) + attribute(18, bytes(8))
    yield update(["10.0.0.0/8", "2001:db8::/32"], 1, aggregated, width=2, withdrawn=["11.0.0.0/8"])
    yield (
        update(["10.0.0.0/9", "0.0.0.0/0", "::1/128"], 1, attributes("1 2"), add_path=True, extended=True) * 2
    )


class Malformed(Exception):
    pass


class Reader:
    def __init__(self, data):
        self.data = data

    def take(self, size):
        require(0 <= size <= len(self.data))
        taken, self.data = self.data[:size], self.data[size:]
        return taken

    def number(self, size):
        return int.from_bytes(self.take(size))

    def part(self, size):
        return Reader(self.take(self.number(size)))

    def prefix(self, size):
        length = self.number(1)
        return prefix_text(self.take((length + 7) // 8).ljust(size, b"\0"), length, size)


def require(condition):
    if not condition:
        raise Malformed


def prefix_text(address, length, size):
    require(length <= 8 * size)
    return format_prefix(*parse_prefix(ipaddress.ip_network((address, length), strict=False)))


def attributes_of(reader):
    found = {}
    while reader.data:
        flags, code = reader.take(2)
        found.setdefault(code, reader.part(2 if flags & 16 else 1).data)
    return found


def segments_of(data, width):
    reader, found = Reader(data), []
    while reader.data:
        kind, count = reader.take(2)
        require(kind in MARKS)
        found += [(kind, [reader.number(width) for _ in range(count)])] * bool(count)
    return found


def hops(path):
    return sum(len(asns) if kind == 2 else kind == 1 for kind, asns in path)


def path_of(found, width):
    path, as4 = segments_of(found.get(2, b""), width), []
    if width == 2 and not (7 in found and 18 in found and found[7][:2] != b"\x5b\xa0"):
        try:
            as4 = [segment for segment in segments_of(found.get(17, b""), 4) if segment[0] <= 2]
        except Malformed:
            as4 = []
    if as4 and (left := hops(path) - hops(as4)) >= 0:
        kept = []
        for kind, asns in path:
            if left < 0 or (kind <= 2 and not left):
                break
            kept.append((kind, asns[:left] if kind == 2 else asns))
            left -= hops([(kind, asns)])
        path = kept + as4
    return " ".join(
        (MARKS[k][0] + MARKS[k][1].join(map(str, asns)) + MARKS[k][2]).strip() for k, asns in path
    )


def update_routes(body, subtype):
    width = 2 if subtype in (1, 6, 8, 10) else 4
    peer = [body.number(width), body.number(width)][subtype in (6, 7, 10, 11)]
    afi = body.number(4) & 0xFFFF
    require(afi in (1, 2))
    body.take((8 if afi == 1 else 32) + 16)
    require(body.number(2) == len(body.data) + 18)
    if body.number(1) != 2:
        return
    body.part(2)
    found = attributes_of(body.part(2))
    path, lists = path_of(found, width), [(body, 4)]
    if 14 in found:
        reach = Reader(found[14])
        size = {b"\0\1\1": 4, b"\0\2\1": 16}.get(reach.take(3))
        reach.part(1), reach.take(1)
        lists += [(reach, size)] * bool(size)
    for reader, size in lists:
        while reader.data:
            require(2 in found)
            reader.take(4 * (subtype >= 8))
            yield reader.prefix(size), peer, path


def record_routes(kind, subtype, body, peers):
    if (kind, subtype) == (13, 1):
        peers.clear()
        body.take(4), body.part(2)
        found = []
        for _ in range(body.number(2)):
            flags = body.number(1)
            body.take(20 if flags & 1 else 8)
            found.append(body.number(4 if flags & 2 else 2))
        peers += found + [0] * (found[:1] == [0])
    elif kind == 13 and subtype in (2, 4, 8, 10):
        body.take(4)
        prefix = body.prefix(4 if subtype in (2, 8) else 16)
        for _ in range(body.number(2)):
            peer = body.number(2)
            require(peer < len(peers))
            body.take(8 if subtype >= 8 else 4)
            yield prefix, peers[peer], path_of(attributes_of(body.part(2)), 4)
        require(not body.data)
    elif kind == 12 and subtype in (1, 2):
        size = 4 if subtype == 1 else 16
        prefix = prefix_text(body.take(4 + size)[4:], body.number(1), size)
        body.take(5 + size)
        yield prefix, body.number(2), path_of(attributes_of(body.part(2)), 2)
        require(not body.data)
    elif kind in (16, 17) and subtype in (1, 4, 6, 7, 8, 9, 10, 11):
        body.take(4 * (kind == 17))
        yield from update_routes(body, subtype)


def expected(data):
    """The routes and the number of bad records, or `None` if the dump must be refused."""
    file, routes, bad, peers = Reader(data), [], 0, []
    while file.data:
        try:
            _, kind, subtype, body = file.take(4), file.number(2), file.number(2), file.part(4)
        except Malformed:
            return None
        try:
            routes += list(record_routes(kind, subtype, body, peers))
        except Malformed:
            bad += 1
    return (routes, bad) if routes else None


def read(data, block_size):
    routes, bad = [], []
    try:
        found = batches(data, block_size, on_bad_row=bad.append, on_note=[].append)
    except (InvalidInputError, ResourceLimitError):
        return None
    for batch in found:
        texts, peers = batch.path_texts(), batch.peer_asns.tolist()
        routes += zip(batch.routes.prefixes.texts(), peers, texts, strict=True)
        parsed = Paths.parse(texts)
        assert np.array_equal(parsed.asns, batch.paths.asns)
        assert np.array_equal(parsed.offsets, batch.paths.offsets)
        at_home = [not text or text[-1] in ")]" for text in texts]
        assert np.array_equal(np.where(at_home, peers, parsed.origin_codes), batch.routes.origins)
    return routes, len(bad)


def check(data):
    if is_mrt(data) and not data.startswith((b"\x1f\x8b", b"BZh", b"\xfd7z")):
        assert read(data, 1 << 20) == read(data, 16 + len(data) // 3) == expected(data)
