"""Records as the bytes that a journal stores, and back.

A year holds millions of changed VRPs, so they are never Python objects here. Each is a row of bytes: the
key of its table, the number of its trust anchor, and 1 if it was added or 0 if it was removed. A whole set
is written as the addition of all its records. Rows are cut into chunks, and each chunk notes the range of
addresses that it touches, so that a question about one prefix unpacks almost nothing.

Router keys and ASPAs are few. Those of one entry are one chunk of msgpack.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

import msgpack
import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.records import Aspa, RecordClass, RouterKey
from rpki_supervisor.model.tables import vrp_keys
from rpki_supervisor.model.tables.aspa_table import AspaTable
from rpki_supervisor.model.tables.dataset import Dataset, Delta
from rpki_supervisor.model.tables.key_table import RouterKeyTable
from rpki_supervisor.model.tables.vrp_block import LAYOUTS, Block
from rpki_supervisor.model.text.prefixes import BITS

VrpRows: TypeAlias = NDArray[np.uint8]
Anchors: TypeAlias = tuple[str | None, ...]
"""The names of the trust anchors by their numbers. Number 0 is none."""

OBJECTS: Final = 0
"""Stands in place of an address family for the chunk of router keys and ASPAs."""

_ROWS_IN_A_CHUNK: Final = 8192
_COMPRESSED_FROM: Final = 64
_ANCHOR, _ADDED = -2, -1


class Chunk(NamedTuple):
    family: int
    low: int
    high: int
    """The first 32 bits of the lowest and of the highest address that its prefixes hold."""
    size: int
    """The number of records."""
    data: bytes


class ParsedPrefix(NamedTuple):
    family: int
    address: int
    length: int

    def bounds(self) -> tuple[int, int]:
        """The first 32 bits of its lowest and of its highest address."""
        low = self.address >> BITS[self.family] - 32
        return low, low | 0xFFFFFFFF >> self.length


def encode(delta: Delta, number_of: Callable[[str | None], int]) -> Iterator[Chunk]:
    """The chunks of `delta`. `number_of` gives the number of a trust anchor."""
    for family in BITS:
        sides = [side.table(RecordClass.VRPS).block(family) for side in (delta.added, delta.removed)]
        if not any(sides):
            continue
        rows = np.concatenate([_rows(sides[0], 1, number_of), _rows(sides[1], 0, number_of)])
        for start in range(0, len(rows), _ROWS_IN_A_CHUNK):
            part = rows[start : start + _ROWS_IN_A_CHUNK]
            low, high = _bounds(family, part)
            # Sorted keys are alike column by column, so they shrink far more when written that way.
            data = part.tobytes() if len(part) < _COMPRESSED_FROM else zlib.compress(part.T.tobytes(), 1)
            yield Chunk(family, int(low.min()), int(high.max()), len(part), data)
    objects: list[list[Any]] = [
        *([(k.ski, k.asn, k.key) for k in s.table(RecordClass.ROUTER_KEYS)] for s in _sides(delta)),
        *([(a.customer, a.providers) for a in s.table(RecordClass.ASPAS)] for s in _sides(delta)),
    ]
    if any(objects):
        yield Chunk(OBJECTS, 0, 0, sum(map(len, objects)), msgpack.packb(objects))


def _sides(delta: Delta) -> tuple[Dataset, Dataset]:
    return delta.added, delta.removed


def _rows(block: Block, added: int, number_of: Callable[[str | None], int]) -> VrpRows:
    rows = np.zeros((len(block), block.width + 2), np.uint8)
    rows[:, :_ANCHOR] = np.frombuffer(block.data, np.uint8).reshape(-1, block.width)
    if block.ta is not None:
        rows[:, _ANCHOR] = np.array(list(map(number_of, block.ta_names)), np.uint8)[block.ta]
    rows[:, _ADDED] = added
    return rows


def decode(family: int, sizes: Sequence[int], chunks: Sequence[bytes]) -> VrpRows:
    """The rows of several chunks of one family, back to back."""
    width, pieces = LAYOUTS[family].itemsize + 2, list(chunks)
    for at in np.flatnonzero(np.array(sizes) >= _COMPRESSED_FROM).tolist():
        pieces[at] = np.frombuffer(zlib.decompress(pieces[at]), np.uint8).reshape(width, -1).T.tobytes()
    return np.frombuffer(b"".join(pieces), np.uint8).reshape(-1, width)


def _keys(rows: VrpRows, dtype: Any) -> NDArray[Any]:
    keys: NDArray[Any] = rows[:, :_ANCHOR].view(dtype)[:, 0]
    return keys


def _bounds(family: int, rows: VrpRows) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    low = rows[:, :4].view(">u4")[:, 0].astype(np.uint32)
    return low, low | np.uint32(0xFFFFFFFF) >> _keys(rows, LAYOUTS[family])["length"]


def overlapping(rows: VrpRows, prefix: ParsedPrefix, *, covering_only: bool = False) -> NDArray[np.intp]:
    """The rows whose prefix is `prefix`, lies around it, or, unless `covering_only`, lies inside it."""
    (low, high), (first, last) = _bounds(prefix.family, rows), prefix.bounds()
    found = np.flatnonzero((low <= last) & (high >= first))
    lengths = _keys(rows, LAYOUTS[prefix.family])["length"][found]
    fits = lengths <= prefix.length if covering_only else np.ones(len(found), bool)
    if prefix.length > 32:
        differing = np.unpackbits(rows[found, :16] ^ np.frombuffer(prefix.address.to_bytes(16), np.uint8), 1)
        shared = np.where(differing.any(1), differing.argmax(1), 128)
        fits &= shared >= np.minimum(lengths, prefix.length)
    matches: NDArray[np.intp] = found[fits]
    return matches


def naming(family: int, rows: VrpRows, asn: int) -> NDArray[np.intp]:
    """The rows of the VRPs for `asn`."""
    return np.flatnonzero(_keys(rows, LAYOUTS[family])["asn"] == asn)


def were_added(rows: VrpRows) -> NDArray[np.bool_]:
    return rows[:, _ADDED].astype(bool)


def as_block(family: int, rows: VrpRows, anchors: Anchors) -> Block:
    """The rows in their own order. Only a block of sorted and unique rows may become part of a table."""
    data, numbers = _keys(rows, f"V{LAYOUTS[family].itemsize}").tobytes(), rows[:, _ANCHOR]
    return Block(family, data, numbers.copy(), anchors) if numbers.any() else Block(family, data)


def added_and_removed(family: int, rows: VrpRows, anchors: Anchors) -> tuple[Block, Block]:
    """The two sides of one entry's rows."""
    split = int(np.count_nonzero(rows[:, _ADDED]))
    return as_block(family, rows[:split], anchors), as_block(family, rows[split:], anchors)


def net_change(family: int, rows: VrpRows, anchors: Anchors) -> tuple[Block, Block]:
    """What the rows of successive entries add and remove in all.

    The changes of one VRP alternate, so they cancel unless the first and the last are of the same kind.
    """
    if not len(rows):
        return Block(family), Block(family)
    order, repeats = vrp_keys.sort_order(np.ascontiguousarray(_keys(rows, f"S{LAYOUTS[family].itemsize}")))
    starts = np.ones(len(rows) + 1, bool)
    starts[repeats] = False
    first, last, added = order[starts[:-1]], order[starts[1:]], were_added(rows)
    sides = last[added[first] & added[last]], last[~(added[first] | added[last])]
    return as_block(family, rows.take(sides[0], 0), anchors), as_block(
        family, rows.take(sides[1], 0), anchors
    )


def object_changes(chunks: Iterable[bytes]) -> Delta:
    """What the chunks of successive entries add to the router keys and ASPAs, and remove from them."""
    sides: list[set[Any]] = [set(), set(), set(), set()]
    for data in chunks:
        listed = list(map(set, msgpack.unpackb(data, use_list=False)))
        for at in 0, 2:
            come, gone = listed[at] - sides[at + 1], listed[at + 1] - sides[at]
            sides[at] -= listed[at + 1]
            sides[at + 1] -= listed[at]
            sides[at] |= come
            sides[at + 1] |= gone
    keys = [RouterKeyTable.of(RouterKey(*key) for key in side) for side in sides[:2]]
    aspas = [AspaTable.of(Aspa(*aspa) for aspa in side) for side in sides[2:]]
    return Delta(Dataset(None, keys[0], aspas[0]), Dataset(None, keys[1], aspas[1]))
