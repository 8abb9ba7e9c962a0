"""Sorting, comparing and splicing keys: byte strings of one width, whose order is that of `memcmp`.

Sorted keys are held as `bytes`. Comparing and joining those runs at the speed of memory and keeps the
GIL, whereas a numpy call gives it up and, beside a busy thread, waits 5 ms to get it back.
"""

from collections.abc import Iterable
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.memory import written_bytes

Keys: TypeAlias = NDArray[np.bytes_]
Indices: TypeAlias = NDArray[np.intp]

FEW: Final = 2000
"""Up to this many differences, a Python step for each is cheaper than numpy's passes over everything."""


class Run(NamedTuple):
    """Rows `start` to `stop` of the old array or of the new one."""

    new: bool
    start: int
    stop: int


def rough_order(values: NDArray[np.uint64]) -> tuple[Indices, NDArray[np.uint64]]:
    """The stable order of `values` by their upper bits alone, and the sorted values with row numbers below.

    Sorting numbers that carry their row is several times faster than `argsort`.
    """
    row_mask = np.uint64((1 << len(values).bit_length()) - 1)
    packed = values & ~row_mask
    rows = np.arange(len(values), dtype=np.uint64)
    packed |= rows
    packed.sort()
    return np.bitwise_and(packed, row_mask, out=rows).view(np.int64), packed


def sort_order(keys: Keys) -> tuple[Indices, Indices]:
    """The stable order of `keys`, and the places in it whose key repeats the one before."""
    order, packed = rough_order(keys.getfield(np.dtype(">u8")))
    tied = np.zeros(len(keys) + 1, bool)
    packed >>= len(keys).bit_length()
    np.equal(packed[1:], packed[:-1], out=tied[1:-1])
    del packed
    places = np.flatnonzero(tied[1:] | tied[:-1])
    rows = order.take(places)
    close = keys.take(rows)
    fine = close.argsort(kind="stable")
    order[places] = rows.take(fine)
    close = close.take(fine)
    return order, places[1:][close[1:] == close[:-1]]


def take_bytes(keys: Keys, rows: Indices) -> bytes:
    """The keys at `rows`, back to back."""
    return written_bytes(len(rows), keys.dtype, lambda out: keys.take(rows, out=out, mode="clip"))


def find(keys: Keys, wanted: Keys) -> tuple[Indices, NDArray[np.bool_]]:
    """Where each of `wanted` is or would be in the sorted `keys`, and whether it is there."""
    places = keys.searchsorted(wanted)
    if not len(keys):
        return places, np.zeros(len(wanted), bool)
    return places, keys.take(places, mode="clip") == wanted


def few_differences(
    old: bytes, new: bytes, width: int, most: int = FEW
) -> tuple[list[int], list[int]] | None:
    """The rows that only `old` has and that only `new` has, or `None` if there are over `most`."""
    if abs(len(old) - len(new)) > most * width:
        return None
    gone: list[int] = []
    come: list[int] = []
    i = j = 0
    while len(gone) + len(come) <= most:
        same = _equal_bytes(old, i, new, j, width)
        i, j = i + same, j + same
        ours, theirs = old[i : i + width], new[j : j + width]
        if not ours and not theirs:
            return gone, come
        if ours and (not theirs or ours < theirs):
            gone.append(i // width)
            i += width
        else:
            come.append(j // width)
            j += width
    return None


def _equal_bytes(old: bytes, i: int, new: bytes, j: int, width: int) -> int:
    """How far `old[i:]` and `new[j:]` agree, in whole rows: gallop ahead, then halve."""
    rest = memoryview(new)[j:]
    same, step, end = 0, width, len(rest)
    while same + step <= end and old.startswith(rest[same : same + step], i + same):
        same += step
        step *= 2
    while step > width:
        step //= 2
        if same + step <= end and old.startswith(rest[same : same + step], i + same):
            same += step
    return same


def differences(old: Keys, new: Keys) -> tuple[Indices, Indices]:
    """The rows that only `old` has and that only `new` has, however many."""
    if len(new) * 16 < len(old):
        places, found = find(old, new)
        kept = np.zeros(len(old), bool)
        kept[places[found]] = True
        return np.flatnonzero(~kept), np.flatnonzero(~found)
    both = np.concatenate((old, new))
    order = both.argsort(kind="stable")  # one merge of the two sorted runs
    merged = both.take(order)
    paired = np.zeros(len(both) + 1, bool)
    paired[1:-1] = merged[1:] == merged[:-1]
    single = order[~(paired[1:] | paired[:-1])]
    return single[single < len(old)], single[single >= len(old)] - len(old)


def splice_runs(size: int, edits: Iterable[tuple[int, int, int]]) -> list[Run]:
    """Each edit, in order, puts the next `count` new rows in place of the old rows `start` to `stop`."""
    runs = []
    old = new = 0
    for start, stop, count in edits:
        runs += [Run(False, old, start), Run(True, new, new + count)]
        old, new = stop, new + count
    return [run for run in (*runs, Run(False, old, size)) if run.start < run.stop]


def pieces(old: NDArray[Any], new: NDArray[Any], runs: Iterable[Run]) -> list[memoryview]:
    """The memory of each run, to be joined."""
    sources = old.data, new.data
    return [sources[is_new][start:stop] for is_new, start, stop in runs]
