"""MRT dumps (RFC 6396, with ADD-PATH from RFC 8050), decoded into columns a block at a time.

The routes are the unicast entries of a table dump and the unicast announcements of BGP updates, in the
order of the file. Each length is checked against the one around it, so a malformed record is refused whole
and never yields a route. A dump that ends inside a record is an error. Records of other types are counted.
"""

import struct
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.errors import InvalidInputError, ResourceLimitError
from rpki_supervisor.model.tables.vrp_keys import Indices
from rpki_supervisor.model.text.prefixes import BITS, Prefixes
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.readers.routes.mrt_buffer import Buffer, walk, walk_entries
from rpki_supervisor.readers.routes.mrt_paths import MrtPaths, Segments, merged, read_segments, with_as4_paths
from rpki_supervisor.readers.routes.route_rows import ReadOptions, RouteRows, TableDump

MAX_RECORD = 16 << 20
MAX_HOPS = 4_000_000
"""Of one batch. An update names its path once, however many prefixes it has, so few bytes can hold many."""

TABLE_DUMP, TABLE_DUMP_V2, BGP4MP, BGP4MP_ET = 12, 13, 16, 17

_HEADER = 12
_LAST_ASSIGNED_TYPE = 49
_PEER_INDEX_TABLE = 1
# By subtype: the family, and the bytes of a path identifier.
_RIBS = {2: (4, 0), 4: (6, 0), 8: (4, 4), 10: (6, 4)}
# By subtype: the bytes of an AS number and of a path identifier, and whether the dumping router sent it.
_MESSAGES = {
    1: (2, 0, False),
    4: (4, 0, False),
    6: (2, 0, True),
    7: (4, 0, True),
    8: (2, 4, False),
    9: (4, 4, False),
    10: (2, 4, True),
    11: (4, 4, True),
}
_STATE_CHANGES = (0, 5)
_UPDATE = 2
_AS_PATH, _AGGREGATOR, _MP_REACH_NLRI, _AS4_PATH, _AS4_AGGREGATOR = 2, 7, 14, 17, 18
_AS_TRANS = 23456
_FAMILIES = {1: 4, 2: 6}
_UNICAST = 1
_KINDS_NAMED = 10

_length_at = struct.Struct(">8xI").unpack_from


def is_mrt(head: bytes) -> bool:
    """Whether a file that starts with these bytes is a dump. MRT has no magic number, but text has no NUL."""
    is_wide_text = head.startswith((b"\xfe\xff", b"\xff\xfe"))
    return (
        len(head) > 6 and head[4] == head[6] == 0 and 0 < head[5] <= _LAST_ASSIGNED_TYPE and not is_wide_text
    )


def read_mrt(blocks: Iterator[bytes], options: ReadOptions) -> Iterator[RouteRows]:
    """The routes of a dump, in a batch or more for each of `blocks`."""
    dump, rest = _Dump(), b""
    for block in blocks:
        data = rest + block
        starts, end = _whole_records(data)
        if len(starts):
            yield from _RecordBatch(data, starts, end, dump).batches(options)
            dump.records += len(starts)
            dump.offset += end
            dump.table_dumps = dump.table_dumps[-1:]
        rest = data[end:]
        if len(rest) >= _HEADER and _length_at(rest)[0] > MAX_RECORD:
            raise ResourceLimitError(f"{dump.place()}: longer than the limit of {MAX_RECORD:,} bytes")
    if rest:
        raise InvalidInputError(f"{dump.place()}: the MRT dump is truncated inside this record")
    if dump.has_repeated_table:
        options.on_note(
            "one table was dumped into this file more than once; check and iter_routes give the routes of"
            " all dumps, while audit, read_routes and a watch take the newest"
        )
    if dump.passed_over:
        kinds = ", ".join(
            f"{count:,} of {kind}" for kind, count in dump.passed_over.most_common(_KINDS_NAMED)
        )
        options.on_note(f"passed over records that hold no unicast routes that can be read: {kinds}")


def _whole_records(data: bytes) -> tuple[Indices, int]:
    """Where each record that is whole in `data` starts, and where the last of them ends.

    Only a record's length says where the next one starts, and a Python step for each would be a third of
    the work. So the starts are guessed. A guess counts only if the record before it ends there, which means
    that a wrong or missing guess costs a step, and never changes the result.
    """
    guesses = _likely_starts(data)
    ends = guesses + _HEADER + Buffer(data).u32(guesses + 8)
    run_ends = np.flatnonzero(ends != np.append(guesses[1:], -1)).data
    guessed, is_start, unguessed = guesses.data, np.zeros(len(guesses), bool), []
    at, last = 0, len(data) - _HEADER
    while at <= last:
        first = bisect_left(guessed, at)
        if first < len(guessed) and guessed[first] == at:
            final = run_ends[bisect_left(run_ends, first)]
            is_start[first : final + 1], at = True, ends.item(final)
        else:
            unguessed.append(at)
            at += _HEADER + _length_at(data, at)[0]
    starts = guesses[is_start]
    if unguessed:
        starts = np.sort(np.append(starts, unguessed))
    return (starts[:-1], starts.item(-1)) if at > len(data) else (starts, at)


def _likely_starts(data: bytes) -> Indices:
    """The offsets at which a header fits that has the type of the first, and a time near its time."""
    view, count = np.frombuffer(data, np.uint8), len(data) - _HEADER + 1
    if count <= 0:
        return np.empty(0, np.intp)
    found = np.flatnonzero((view[:count] == data[0]) & (view[5 : count + 5] == data[5]))
    return found.compress((view[found + 4] == 0) & (view[found + 6] == 0))


class _Dump:
    """What carries over from one block of a dump to the next."""

    def __init__(self) -> None:
        self.records = self.offset = 0
        self.peer_asns: list[int] = []
        self.passed_over: Counter[str] = Counter()
        self.table_dumps: list[TableDump] = []
        """The dump that was under way when this block began, and those that begin in it."""
        self.first_times: dict[bytes, int] = {}
        self.has_repeated_table = False

    def begin(self, dump: TableDump) -> None:
        self.table_dumps.append(dump)
        self.has_repeated_table |= self.first_times.setdefault(dump.table, dump.time) != dump.time

    def place(self, record: int = 0, offset: int = 0) -> str:
        return f"record {self.records + record + 1} (byte {self.offset + offset})"


class _ByteRanges(NamedTuple):
    starts: Indices
    ends: Indices


class _Found(NamedTuple):
    """The routes in the records of one kind. Every column has one entry a route."""

    records: Indices
    prefixes: Prefixes
    peers: NDArray[np.int64]
    paths: Indices
    """Which of the block's paths each route has."""


class _RecordBatch:
    """Some whole records. Those of one type and subtype are decoded together."""

    def __init__(self, data: bytes, starts: Indices, end: int, dump: _Dump) -> None:
        self._data, self._dump = data, dump
        self._buffer = Buffer(data)
        self._starts, self._ends = starts, np.append(starts[1:], end)
        self._faults: dict[int, str] = {}
        self._segments: list[Segments] = []
        self._paths = 0

    def batches(self, options: ReadOptions) -> Iterator[RouteRows]:
        parts = list(self._decode())
        for record, why in sorted(self._faults.items()):
            options.refuse(self._dump.place(record, self._starts[record]), why)
        if not parts:
            return
        found = parts[0]
        if len(parts) > 1 or self._faults or (found.records[1:] < found.records[:-1]).any():
            records = np.concatenate([part.records for part in parts])
            order = records.argsort(kind="stable")
            order = order[~np.isin(records[order], list(self._faults))]
            found = _Found(
                records[order],
                Prefixes.concat([part.prefixes for part in parts]).take(order),
                np.concatenate([part.peers for part in parts])[order],
                np.concatenate([part.paths for part in parts])[order],
            )
        segments = self._segments[0] if len(self._segments) == 1 else merged(*self._segments)
        hops = np.bincount(segments.owners, segments.counts, self._paths).take(found.paths).cumsum()
        cuts = hops.searchsorted(np.arange(MAX_HOPS, hops.max(initial=0), MAX_HOPS)).tolist()
        for rows in map(slice, [0, *cuts], [*cuts, None]):
            peers = found.peers[rows]
            homes = np.where(peers == 0, options.local_asn or 0, peers)
            source = MrtPaths(self._buffer, segments, found.paths[rows], homes)
            routes = Routes(found.prefixes.take(rows), source.origins)
            positions = found.records[rows] + (self._dump.records + 1)
            dumps = self._dump.table_dumps
            yield RouteRows(routes, peers, positions, "record", source.as_sets(), source, table_dumps=dumps)

    def _decode(self) -> Iterator[_Found]:
        kinds = self._buffer.u32(self._starts + 4)
        peer_tables = self._peer_tables(np.flatnonzero(kinds == TABLE_DUMP_V2 << 16 | _PEER_INDEX_TABLE))
        order = kinds.argsort(kind="stable")
        for records in np.split(order, np.flatnonzero(np.diff(kinds.take(order))) + 1):
            type, subtype = divmod(int(kinds[records[0]]), 1 << 16)
            if type == TABLE_DUMP and subtype in _FAMILIES:
                yield self._old_table(records, _FAMILIES[subtype])
            elif type == TABLE_DUMP_V2 and subtype in _RIBS:
                yield self._table(records, *_RIBS[subtype], *peer_tables)
            elif type in (BGP4MP, BGP4MP_ET) and subtype in _MESSAGES:
                yield from self._updates(records, 4 * (type == BGP4MP_ET), *_MESSAGES[subtype])
            elif type in (BGP4MP, BGP4MP_ET) and subtype in _STATE_CHANGES:
                pass
            elif (type, subtype) != (TABLE_DUMP_V2, _PEER_INDEX_TABLE):
                self._pass_over(f"type {type} with subtype {subtype}", len(records))

    def _pass_over(self, kind: str, count: int) -> None:
        known = self._dump.passed_over
        known[kind if kind in known or len(known) < _KINDS_NAMED - 1 else "other types"] += count

    def _refuse(self, records: Indices, why: str) -> None:
        for record in records.tolist():
            self._faults.setdefault(record, why)

    def _peer_tables(self, records: Indices) -> tuple[Indices, Indices, NDArray[np.int64]]:
        """The records that are peer tables, where each table starts, and the AS numbers of all their peers.

        The table that was in force before this block comes first.
        """
        tables = [self._dump.peer_asns]
        for record in records.tolist():
            whole = self._data[self._starts[record] : self._ends[record]]
            try:
                name, peers = _peer_table(whole[_HEADER:])
                self._dump.begin(TableDump(name, int.from_bytes(whole[:4]), self._dump.records + record + 1))
            except struct.error:
                self._faults[record], peers = "the table of peers is cut short", []
            tables.append(peers)
        self._dump.peer_asns = tables[-1]
        asns = np.array([asn for table in tables for asn in table] + [0], np.int64)
        return records, np.cumsum([0, *map(len, tables)]), asns

    def _table(
        self,
        records: Indices,
        family: int,
        id_size: int,
        tables: Indices,
        firsts: Indices,
        asns: NDArray[np.int64],
    ) -> _Found:
        buffer, ends = self._buffer, self._ends.take(records)
        prefix_at = self._starts.take(records) + _HEADER + 4
        lengths = buffer.u8(prefix_at)
        entries_at = prefix_at + (lengths + 7 >> 3) + 3
        head = 8 + id_size
        owners, at, broken = walk_entries(buffer, entries_at, ends, head)
        prefixes = self._prefixes(records, family, prefix_at + 1, lengths)
        miscounted = np.bincount(owners, minlength=len(records)) != buffer.u16(entries_at - 2)
        miscounted |= entries_at > ends
        miscounted[broken] = True
        self._refuse(records[miscounted], "the entries do not fill the record")

        table = tables.searchsorted(records).take(owners)
        peers = firsts.take(table) + buffer.u16(at)
        records = records.take(owners)
        self._refuse(
            records[peers >= firsts.take(table + 1)], "an entry names a peer that no table of peers has"
        )
        spans = _ByteRanges(at + head, np.minimum(at + head + buffer.u16(at + (head - 2)), ends.take(owners)))
        paths = self._read_paths(records, self._attributes(records, spans, _AS_PATH), 4)
        return _Found(records, prefixes.take(owners), asns.take(peers, mode="clip"), paths)

    def _old_table(self, records: Indices, family: int) -> _Found:
        buffer, ends, size = self._buffer, self._ends.take(records), BITS[family] // 8
        address_at = self._starts.take(records) + _HEADER + 4
        peer_at = address_at + 2 * size + 6
        self._refuse(
            records[peer_at + 4 + buffer.u16(peer_at + 2) != ends], "the attributes do not fill the record"
        )
        prefixes = self._prefixes(records, family, address_at, buffer.u8(address_at + size))
        spans = _ByteRanges(peer_at + 4, np.minimum(peer_at + 4 + buffer.u16(peer_at + 2), ends))
        attributes = self._attributes(records, spans, _AS_PATH, _AS4_PATH, _AGGREGATOR, _AS4_AGGREGATOR)
        return _Found(records, prefixes, buffer.u16(peer_at), self._read_paths(records, attributes, 2))

    def _updates(self, records: Indices, skip: int, width: int, id_size: int, sent: bool) -> Iterator[_Found]:
        buffer, ends = self._buffer, self._ends.take(records)
        at = self._starts.take(records) + _HEADER + skip
        afi = buffer.u16(at + 2 * width + 2)
        message = at + 2 * width + 4 + np.where(afi == 1, 8, 32)
        whole = (
            ((afi == 1) | (afi == 2)) & (message + 19 <= ends) & (message + buffer.u16(message + 16) == ends)
        )
        self._refuse(records[~whole], "the BGP message does not fill the record")
        kept = np.flatnonzero(whole & (buffer.u8(message + 18) == _UPDATE))
        records, message, ends = records.take(kept), message.take(kept), ends.take(kept)
        peers = buffer.asns(at.take(kept) + width * sent, width)

        attributes_at = message + 23 + buffer.u16(message + 19)
        nlri_at = attributes_at + buffer.u16(attributes_at - 2)
        self._refuse(records[nlri_at > ends], "the parts of the update are longer than the update")
        codes = (_AS_PATH, _MP_REACH_NLRI, *((_AS4_PATH, _AGGREGATOR, _AS4_AGGREGATOR) if width == 2 else ()))
        attributes = self._attributes(records, _ByteRanges(attributes_at, np.minimum(nlri_at, ends)), *codes)
        paths = self._read_paths(records, attributes, width)

        reach, reach_end = attributes[_MP_REACH_NLRI]
        # AFI, SAFI, the length of the next hop, the next hop, and a reserved byte come before the prefixes.
        reach_nlri_at = reach + 5 + buffer.u8(reach + 3)
        self._refuse(records[(reach > 0) & (reach_nlri_at > reach_end)], "MP_REACH_NLRI is cut short")
        afi = buffer.u16(reach) * (buffer.u8(reach + 2) == _UNICAST)
        if others := int(np.count_nonzero((reach > 0) & (afi != 1) & (afi != 2))):
            self._pass_over("updates for other address families", others)
        lists = [
            (4, nlri_at, ends),
            *((_FAMILIES[n], reach_nlri_at, reach_end * (afi == n)) for n in _FAMILIES),
        ]
        for family, starts, stops in lists:
            owners, at, broken = walk(
                starts, stops, lambda at: (buffer.u8(at + id_size) + 7 >> 3) + (id_size + 1)
            )
            if len(owners):
                self._refuse(records[broken], "a prefix is cut short")
                held = records.take(owners)
                pathless = attributes[_AS_PATH].starts.take(owners) == 0
                self._refuse(held[pathless], "the update announces prefixes without an AS_PATH")
                prefixes = self._prefixes(held, family, at + (id_size + 1), buffer.u8(at + id_size))
                yield _Found(held, prefixes, peers.take(owners), paths.take(owners))

    def _prefixes(self, records: Indices, family: int, at: Indices, lengths: Indices) -> Prefixes:
        """The bytes after a short prefix belong to something else, and are cleared with its host bits."""
        self._refuse(records[lengths > BITS[family]], f"a prefix is longer than {BITS[family]} bits")
        high = self._buffer.u64(at)
        low = self._buffer.u64(at + 8) if family == 6 else np.zeros(len(at), np.uint64)
        return Prefixes.masked(np.full(len(at), family, np.uint8), high, low, lengths.astype(np.uint8))

    def _attributes(self, records: Indices, spans: _ByteRanges, *codes: int) -> dict[int, _ByteRanges]:
        """Where the value of each wanted attribute lies in each list of attributes; 0 where it is absent."""

        def size_of(at: Indices) -> Indices:
            head = self._buffer.u32(at)
            return np.where(head & 0x1000_0000, (head & 0xFFFF) + 4, (head >> 8 & 0xFF) + 3)

        owners, at, broken = walk(*spans, size_of, in_order=False)
        self._refuse(records[broken], "an attribute is longer than the space for it")
        types, found = self._buffer.u8(at + 1), {}
        for code in codes:
            # Of an attribute that comes twice, the first counts (RFC 7606), so it is written last.
            rows = np.flatnonzero(types == code)[::-1]
            held, heads = owners.take(rows), at.take(rows)
            starts, ends = found[code] = _ByteRanges(
                np.zeros(len(records), np.intp), np.zeros(len(records), np.intp)
            )
            starts[held] = heads + 3 + (self._buffer.u8(heads) >> 4 & 1)
            ends[held] = np.minimum(heads + size_of(heads), spans.ends.take(held))
        return found

    def _read_paths(self, records: Indices, attributes: dict[int, _ByteRanges], width: int) -> Indices:
        """Add the path in each list of attributes to the block's paths, and return their numbers."""
        segments, broken = read_segments(self._buffer, *attributes[_AS_PATH], width)
        self._refuse(records[broken], "the AS_PATH is malformed")
        if width == 2 and attributes[_AS4_PATH].starts.any():
            as4, broken = read_segments(self._buffer, *attributes[_AS4_PATH], 4)
            # RFC 6793 drops an AS4_PATH that is malformed, or older than an aggregation by a 2-byte speaker.
            aggregator = attributes[_AGGREGATOR].starts
            ignored = (aggregator > 0) & (attributes[_AS4_AGGREGATOR].starts > 0)
            ignored &= self._buffer.u16(aggregator) != _AS_TRANS
            ignored[broken] = True
            segments = with_as4_paths(segments, as4.take(~ignored[as4.owners]), len(records))
        self._segments.append(segments._replace(owners=segments.owners + self._paths))
        self._paths += len(records)
        return np.arange(self._paths - len(records), self._paths)


def _peer_table(table: bytes) -> tuple[bytes, list[int]]:
    """What a PEER_INDEX_TABLE names, and the AS of each peer. Raises `struct.error` if it is cut short."""
    at = 6 + struct.unpack_from(">4xH", table)[0]
    name = table[:at]
    (count,), at = struct.unpack_from(">H", table, at), at + 2
    asns: list[int] = []
    for _ in range(count):
        (flags,) = struct.unpack_from("B", table, at)
        at += 5 + (16 if flags & 1 else 4)
        asns += struct.unpack_from(">I" if flags & 2 else ">H", table, at)
        at += 4 if flags & 2 else 2
    # GoBGP 3 lists a first peer with AS0 for its own routes, and then gives them the index after the last.
    return name, [*asns, 0] if asns[:1] == [0] else asns
