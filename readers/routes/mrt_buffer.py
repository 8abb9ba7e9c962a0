"""Reading many places of a binary buffer at once.

MRT nests lists of items whose sizes vary: entries in a record, attributes in an entry, segments in a path.
Where an item starts is only known once the one before it has been read. So `walk` takes one step in all the
lists together, and the number of Python steps is that of the longest list, not that of the items.

No read can leave the buffer. An offset past the end reads zeros, and the caller finds out that it was
wrong by comparing it with the end of its list.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.tables.vrp_keys import Indices

_PADDING = 32
_FEW_LISTS = 100
"""With fewer lists than this, one step in all of them costs numpy more than it costs Python."""


class Buffer:
    """Bytes, read as big-endian numbers at any offsets."""

    def __init__(self, data: bytes) -> None:
        self._size = len(data)
        self.padded = data + bytes(_PADDING)
        self._bytes = np.frombuffer(self.padded, np.uint8)

    def u8(self, at: Indices) -> Indices:
        return self._bytes.take(at, mode="clip").astype(np.intp)

    def u16(self, at: Indices) -> Indices:
        return self._numbers(">u2", at).astype(np.intp)

    def u32(self, at: Indices) -> NDArray[np.int64]:
        return self._numbers(">u4", at).astype(np.int64)

    def u64(self, at: Indices) -> NDArray[np.uint64]:
        return self._numbers(">u8", at).astype(np.uint64)

    def asns(self, at: Indices, width: int | Indices) -> NDArray[np.int64]:
        """AS numbers of `width` bytes, which is 2 or 4."""
        return np.asarray(self.u32(at) >> 8 * (4 - width))

    def _numbers(self, dtype: str, at: Indices) -> NDArray[Any]:
        overlapping = np.ndarray(self._size + 1, dtype, self._bytes, strides=(1,))
        numbers: NDArray[Any] = overlapping[np.minimum(at, self._size)]
        return numbers


class Items(NamedTuple):
    """The items of many lists."""

    owners: Indices
    """The list that each item is in."""
    starts: Indices
    broken: Indices
    """The lists whose last item reaches past their end."""


def walk(
    starts: Indices, ends: Indices, size_of: Callable[[Indices], Indices], *, in_order: bool = True
) -> Items:
    """The items of the lists that lie from `starts` to `ends`. `size_of` must be positive for every offset.

    If `in_order`, the items come list by list. Otherwise the first items of all lists come first.
    """
    lists = len(starts)
    owners = np.flatnonzero(starts < ends)
    at, ends = starts.take(owners), ends.take(owners)
    found_owners, found_starts, broken = [owners], [at], [owners[:0]]
    while len(owners):
        at = at + size_of(at)
        going = at < ends
        if not going.all():
            broken.append(owners[at > ends])
            rest = np.flatnonzero(going)
            owners, at, ends = owners.take(rest), at.take(rest), ends.take(rest)
        found_owners.append(owners)
        found_starts.append(at)
    owners, at = np.concatenate(found_owners), np.concatenate(found_starts)
    if in_order and len(found_owners) > 2:
        counts = np.bincount(owners, minlength=lists)
        steps = np.arange(len(found_owners)).repeat(list(map(len, found_owners)))
        ordered = np.empty_like(at)
        ordered[(counts.cumsum() - counts).take(owners) + steps] = at
        owners, at = np.arange(lists).repeat(counts), ordered
    return Items(owners, at, np.concatenate(broken))


def walk_entries(buffer: Buffer, starts: Indices, ends: Indices, head: int) -> Items:
    """As `walk`, for items that have `head` bytes, whose last two say how many more follow.

    A route server's table has a few long records in a block, and those are walked one after another.
    """
    if len(starts) >= _FEW_LISTS:
        return walk(starts, ends, lambda at: buffer.u16(at + (head - 2)) + head)
    found: list[int] = []
    data, counts, broken = buffer.padded, [], []
    for owner, (at, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        before = len(found)
        while at < end:
            found.append(at)
            at += head
            at += data[at - 2] * 256 + data[at - 1]
        counts.append(len(found) - before)
        if at > end:
            broken.append(owner)
    owners = np.arange(len(starts)).repeat(counts)
    return Items(owners, np.fromiter(found, np.intp, len(found)), np.array(broken, np.intp))


def ranges(counts: Indices) -> tuple[Indices, Indices]:
    """For `counts` of [2, 1]: the owners [0, 0, 1] and the steps [0, 1, 0]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts).take(owners)
