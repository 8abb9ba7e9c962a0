"""Prefix PDUs in bulk: finding them in a stream, checking them, and writing them.

A family's PDUs are held as one structured array of their bodies. The work is done piece by piece, so
that it does not wait for the GIL at every step beside a busy thread (see `model/gil.py`).
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.gil import pieces
from rpki_supervisor.model.memory import written_bytes
from rpki_supervisor.model.tables.vrp_table import Rows, VrpTable
from rpki_supervisor.model.text.prefixes import format_prefix
from rpki_supervisor.rtr.pdu import ANNOUNCE, HEADER, ErrorCode, ProtocolError

Bodies = NDArray[np.void]

FAMILIES = (4, 6)
"""These are also the PDU types."""
PDU_SIZE = {4: 20, 6: 32}
_START = [("flags", "u1"), ("length", "u1"), ("max_length", "u1"), ("zero", "u1")]
BODY: dict[int, np.dtype[np.void]] = {
    4: np.dtype([*_START, ("address", ">u4"), ("asn", ">u4")]),
    6: np.dtype([*_START, ("address", ">u8", (2,)), ("asn", ">u4")]),
}
_ANNOUNCES = bytes(flags & ANNOUNCE for flags in range(256))
_WORDS = {family: size // 4 for family, size in PDU_SIZE.items()}
_WITHOUT_ZERO_FIELD = np.array(0xFFFFFFFF0000FFFF, np.uint64)
"""The zero field of a header is ignored on receipt."""
_BAD_LENGTHS = "{} has impossible lengths"
_HOST_BITS = "{} has bits set past its prefix length"


class PrefixRun(NamedTuple):
    """Prefix PDUs that followed one another, parted by family: their bodies, back to back."""

    v4: bytes | memoryview
    v6: bytes | memoryview
    grouped: bool
    """No IPv4 PDU came after an IPv6 one."""

    @property
    def records(self) -> int:
        return len(self.v4) // BODY[4].itemsize + len(self.v6) // BODY[6].itemsize

    @property
    def size(self) -> int:
        """Bytes on the wire."""
        return len(self.v4) + len(self.v6) + HEADER.size * self.records


def joined_bodies(runs: list[PrefixRun], family: int) -> bytes:
    """The bodies of one family, from one or more runs."""
    parts = [np.frombuffer(run.v4 if family == 4 else run.v6, np.uint8) for run in runs]
    return written_bytes(sum(map(len, parts)), np.dtype(np.uint8), lambda out: np.concatenate(parts, out=out))


def header_of(version: int, family: int) -> bytes:
    return HEADER.pack(version, family, 0, PDU_SIZE[family])


def scan_run(data: memoryview, version: int) -> PrefixRun:
    """All the whole prefix PDUs at the start of `data`, which begins with one.

    Both sizes are multiples of four, so a PDU can only start a word before one that reads 20 or 32.
    """
    words = np.frombuffer(data, "<u4", len(data) // 4)
    marks = words[1:] == 20 << 24
    marks |= words[1:] == 32 << 24
    starts = np.flatnonzero(marks)
    del marks
    sizes, breaks = _sizes_and_breaks(data, starts, version)
    for first, stop in _off_the_chain(starts, sizes, breaks):
        sizes[first:stop] = 0
    order = sizes.tobytes()
    v4, v6 = (_bodies(data, starts, sizes, family, order.count(_WORDS[family])) for family in FAMILIES)
    return PrefixRun(v4, v6, grouped=not 0 <= order.find(_WORDS[6]) < order.rfind(_WORDS[4]))


def _sizes_and_breaks(
    data: memoryview, starts: NDArray[np.intp], version: int
) -> tuple[NDArray[np.uint8], NDArray[np.intp]]:
    """Measure each place where a prefix PDU may start.

    Returns its size in words, or 0 if it is no whole prefix PDU, and those that do not end where the next
    starts.
    """
    sizes, breaks = np.empty(len(starts), np.uint8), []
    every_header = _overlapping(data, "V8")
    header4, header6 = (np.frombuffer(header_of(version, family), "<u8").reshape(()) for family in FAMILIES)
    for part in pieces(len(starts)):
        at, following = starts[part], starts[part.start + 1 : part.stop + 1]
        headers = every_header[at].view("<u8") & _WITHOUT_ZERO_FIELD
        sizes[part] = (headers == header4).view(np.uint8) * _WORDS[4] + (headers == header6).view(
            np.uint8
        ) * _WORDS[6]
        if len(rows := ((at + sizes[part])[: len(following)] != following).nonzero()[0]):
            breaks.append(rows + part.start)
    for last in range(max(0, len(starts) - 8), len(starts)):
        if starts[last] + sizes[last] > len(data) // 4:  # cut short by the end of the data
            sizes[last] = 0
    return sizes, np.concatenate([*breaks, [len(starts) - 1]])


def _bodies(
    data: memoryview, starts: NDArray[np.intp], sizes: NDArray[np.uint8], family: int, count: int
) -> memoryview:
    """The bodies of the `count` PDUs of one family, back to back."""
    every_body = _overlapping(data[HEADER.size :], f"V{BODY[family].itemsize}")
    bodies, done = np.empty(count, every_body.dtype), 0
    for part in pieces(len(starts)):
        if len(at := starts[part][(sizes[part] == _WORDS[family]).nonzero()[0]]):
            bodies[done : done + len(at)] = every_body[at]
            done += len(at)
    return bodies.view(np.uint8).data


def _overlapping(data: memoryview, dtype: str) -> NDArray[Any]:
    """A view with one item starting at each word."""
    count = max(0, (len(data) - np.dtype(dtype).itemsize) // 4 + 1)
    return np.ndarray((count,), dtype, data, strides=(4,))


def _off_the_chain(
    starts: NDArray[np.intp], sizes: NDArray[np.uint8], breaks: NDArray[np.intp]
) -> list[tuple[int, int]]:
    """The ranges of candidates that are not reached by going from PDU to PDU, beginning with the first.

    An address or an AS number can look like a header. The walk visits only the places where one does.
    """
    ends = starts[breaks] + sizes[breaks]
    successors = starts.searchsorted(ends)
    goes_on = (successors > breaks) & (starts.take(successors, mode="clip") == ends)
    steps = list(
        zip(
            breaks.tolist(),
            successors.tolist(),
            goes_on.tolist(),
            breaks.searchsorted(successors).tolist(),
            strict=True,
        )
    )
    skipped = []
    last, successor, more, following = steps[0]
    while more:
        skipped.append((last + 1, successor))
        last, successor, more, following = steps[following]
    return [*skipped, (last + 1, len(starts))]


def fault_at(bodies: Bodies, row: int, version: int, code: ErrorCode, problem: str) -> ProtocolError:
    """The error for one PDU. `problem` has a `{}` for its record."""
    family, body = _family(bodies), bodies[row]
    raw = bodies[row : row + 1].tobytes()
    # Formatting at full length keeps any host bits in sight.
    address = format_prefix(family, int.from_bytes(raw[4:-4]), _bits(bodies)).partition("/")[0]
    record = f"{address}/{body['length']}-{body['max_length']} AS{body['asn']}"
    return ProtocolError(code, problem.format(record), header_of(version, family) + raw)


def _family(bodies: Bodies) -> int:
    return 4 if bodies.dtype == BODY[4] else 6


def _bits(bodies: Bodies) -> int:
    return 32 if _family(bodies) == 4 else 128


def read_bodies(raw: bytes, family: int, version: int) -> tuple[Bodies, Rows, NDArray[np.bool_]]:
    """The PDUs, their records, and which announce. Raises `ProtocolError` for bad lengths or host bits."""
    bodies = np.frombuffer(raw, BODY[family])
    rows, bits = Rows(*(bodies[name] for name in Rows._fields)), _bits(bodies)
    for part in pieces(len(bodies)):
        length, max_length, address = (
            rows.length[part].copy(),
            rows.max_length[part].copy(),
            rows.address[part],
        )
        # A shift by the whole width or more gives zero in numpy.
        if family == 4:
            host_bits = address.astype(np.uint32) << length
        else:
            high, low = address[:, 0].astype(np.uint64), address[:, 1].astype(np.uint64)
            host_bits = high << length | low << np.maximum(length, 64) - 64
        for marks, problem in (
            ((length > max_length) | (max_length > bits), _BAD_LENGTHS),
            (host_bits, _HOST_BITS),
        ):
            if np.count_nonzero(marks):
                row = part.start + int(marks.nonzero()[0][0])
                raise fault_at(bodies, row, version, ErrorCode.CORRUPT_DATA, problem)
    return bodies, rows, np.frombuffer(raw[:: bodies.itemsize].translate(_ANNOUNCES), np.bool_)


def sort_keys(rows: Rows) -> NDArray[np.bytes_]:
    """A byte string per record that compares as the protocol orders them."""
    address = (">u4",) if rows.address.ndim == 1 else (">u8", (2,))
    fields = [("address", *address), ("max_length", "u1"), ("length", "u1"), ("asn", ">u4")]
    keys = np.empty(len(rows.asn), np.dtype(fields))
    for name in Rows._fields:
        keys[name] = getattr(rows, name)
    return keys.view(f"S{keys.itemsize}")


def check_order(bodies: Bodies, rows: Rows, announces: NDArray[np.bool_], version: int) -> None:
    """Raise `ProtocolError` unless announcements descend and are followed by withdrawals that ascend."""
    keys = sort_keys(rows)
    in_order = np.where(
        announces[1:], announces[:-1] & (keys[1:] < keys[:-1]), announces[:-1] | (keys[1:] > keys[:-1])
    )
    if not in_order.all():
        row = int(in_order.argmin()) + 1
        raise fault_at(bodies, row, version, ErrorCode.ORDERING_ERROR, "{} is out of order")


def encode_prefixes(added: VrpTable, removed: VrpTable, versions: range) -> list[memoryview]:
    """The PDUs of a change in the protocol's order, for each of `versions`."""
    parts = [
        (family, _sorted_bodies(table.rows(family), family, announce))
        for family in FAMILIES
        for table, announce in ((added, True), (removed, False))
        if len(table)
    ]
    encodings = []
    for version in versions:
        out = np.empty(sum(len(bodies) * PDU_SIZE[family] for family, bodies in parts), np.uint8)
        rest = out
        for family, bodies in parts:
            size = len(bodies) * PDU_SIZE[family]
            pdus = rest[:size].view([("header", ">u8"), ("body", bodies.dtype)])
            pdus["header"] = int.from_bytes(header_of(version, family))
            pdus["body"] = bodies
            rest = rest[size:]
        encodings.append(out.data.toreadonly())
    return encodings


def _sorted_bodies(rows: Rows, family: int, announce: bool) -> Bodies:
    bodies = np.zeros(len(rows.asn), BODY[family])
    bodies["flags"] = announce
    for name in Rows._fields:
        bodies[name] = getattr(rows, name)
    # A table is nearly in this order already, which the stable sort makes use of.
    order = sort_keys(rows).argsort(kind="stable")
    return bodies.view(f"V{bodies.itemsize}").take(order[::-1] if announce else order)
