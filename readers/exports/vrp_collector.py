"""Gathers the VRPs of an export as columns, a slice of the document at a time.

A `Vrp` object for each row would cost most of the time, so the rows are checked in large batches by numpy.
Only a row that fails is looked at on its own, to say in words what is wrong with it.
"""

import struct
from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Final, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.records import vrp_of_roa
from rpki_supervisor.model.tables.vrp_starts import VrpStarts
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.text.asns import parse_asns
from rpki_supervisor.model.text.column_text import Texts, as_lines
from rpki_supervisor.model.text.columns import shown
from rpki_supervisor.model.text.prefixes import Prefixes, parse_prefix_texts
from rpki_supervisor.readers.exports.parsed import Tally

BATCH_ROWS = 250_000
MAX_TRUST_ANCHORS: Final = 255
"""Names past these are not kept. There are five in the world; a name is only a label."""

OWN_LENGTH: Final = 255
"""Stands for a max length that was left blank. As in a ROA, that means the length of the prefix itself."""

_COLUMN_TYPES: Final = ("u1", "u8", "u8", "u1", "u1", "u4", "u1", "i8")
"""For the family, both halves of the address, length, max length, AS number, trust anchor and expiry."""

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Memo(dict[K, V]):
    """Converts a column with few distinct values at the speed of a dict: `map(memo.__getitem__, column)`."""

    def __init__(self, convert: Callable[[K], V]) -> None:
        self._convert = convert

    def __missing__(self, key: K) -> V:
        if len(self) > 200_000:
            self.clear()
        value = self[key] = self._convert(key)
        return value


class VrpSlice(NamedTuple):
    """Parallel columns. A max length is from 0 to 128 or `OWN_LENGTH`, and an expiry of 0 is none."""

    prefixes: Sequence[str]
    max_lengths: Sequence[int]
    asns: Sequence[int | str]
    tas: Sequence[str | None]
    expires: Sequence[int]
    starts: Sequence[int] = ()
    """Each row's `Not Before` or 0, if the tally is `dated` and any row may have one."""


class VrpColumns(NamedTuple):
    """Parallel columns that are parsed, but not checked yet. An AS number that was unreadable is negative."""

    texts: Texts
    """The prefixes as they were written."""
    prefixes: Prefixes
    max_lengths: NDArray[Any]
    asns: NDArray[np.int64]
    tas: NDArray[Any]
    """Indices into `ta_names`."""
    expires: NDArray[np.int64]
    ta_names: Sequence[str | None]
    starts: NDArray[np.int64] | None = None


class _Batch:
    """Slices that are checked together, since beside a busy thread each numpy call waits for the GIL."""

    def __init__(self) -> None:
        self.prefixes: list[bytes] = []
        """They are joined at once, so that the next slice reuses memory that is in the cache."""
        self.asns: list[int | str] = []
        self.max_lengths, self.tas, self.expires = bytearray(), bytearray(), bytearray()
        self.starts = bytearray()
        self.places: list[tuple[int, Callable[[int], str]]] = []

    def place(self, row: int) -> str:
        start, place = self.places[bisect_right(self.places, row, key=itemgetter(0)) - 1]
        return place(row - start)


class VrpCollector:
    """Checks VRPs, tells the tally of the malformed ones, and makes a table of the rest."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._batch = _Batch()
        # These grow in place: joining arrays at the end would hold every row twice.
        self._columns = [bytearray() for _ in _COLUMN_TYPES]
        self._starts = bytearray()
        """A further column, which ends with the last slice that had any starts."""
        self._ta_names: list[str | None] = [None]
        # Not a bound method: that cycle would keep the columns until the next full garbage collection.
        self._ta_codes: Memo[str | None, int] = Memo(partial(_ta_code, self._ta_names))

    def add(self, rows: VrpSlice, place: Callable[[int], str]) -> None:
        """Take a slice that was counted already. `place` names one of its rows in the document."""
        if not rows.prefixes:
            return
        batch = self._batch
        batch.places.append((len(batch.asns), place))
        if rows.starts:
            batch.starts += bytes(8 * len(batch.asns) - len(batch.starts))
            batch.starts += struct.Struct(f"{len(rows.starts)}q").pack(*rows.starts)
        batch.prefixes.append(as_lines(rows.prefixes))
        batch.asns += rows.asns
        batch.max_lengths += bytearray(rows.max_lengths)
        batch.tas += bytearray(map(self._ta_codes.__getitem__, rows.tas))
        batch.expires += struct.Struct(f"{len(rows.expires)}q").pack(*rows.expires)
        if len(batch.asns) >= BATCH_ROWS:
            self._check_batch()

    def add_columns(self, rows: VrpColumns, place: Callable[[int], str]) -> None:
        """As `add`, for many rows that are parsed already."""
        self._check_batch()
        self._check(rows, place, rows.asns.item)

    def table(self) -> VrpTable:
        """Make the table of all good rows. The tally knows of every bad row only after this call."""
        self._check_batch()
        self._tally.check()
        columns: list[NDArray[Any]] = list(map(np.frombuffer, self._columns, _COLUMN_TYPES))
        family, high, low, length, max_lengths, asns, tas, expires = columns
        prefixes = Prefixes(family, high, low, length, np.zeros(len(family), np.bool_))
        return VrpTable.from_prefixes(
            prefixes, max_lengths, asns, ta=tas, ta_names=tuple(self._ta_names), expires=expires
        )

    def starts_after(self, time: float) -> VrpStarts:
        """The VRPs of `table` that only count from later than `time`. Rows that have expired play no part."""
        if not (np.frombuffer(self._starts, np.int64) > time).any():
            return VrpStarts()
        columns: list[NDArray[Any]] = list(map(np.frombuffer, self._columns, _COLUMN_TYPES))
        live = (columns[-1] == 0) | (columns[-1] > time)
        family, high, low, length, max_lengths, asns = (column[live] for column in columns[:6])
        prefixes = Prefixes(family, high, low, length, np.zeros(len(family), np.bool_))
        starts = _padded(self._starts, len(live))[live]
        return VrpStarts.of_rows(prefixes, max_lengths, asns, starts).after(time)

    def _check_batch(self) -> None:
        batch, self._batch = self._batch, _Batch()
        if batch.asns:
            texts = Texts.of_lines(batch.prefixes)
            rows = VrpColumns(
                texts,
                parse_prefix_texts(texts),
                np.frombuffer(batch.max_lengths, np.uint8),
                parse_asns(batch.asns),
                np.frombuffer(batch.tas, np.uint8),
                np.frombuffer(batch.expires, np.int64),
                self._ta_names,
                _padded(batch.starts, len(batch.asns)) if batch.starts else None,
            )
            self._check(rows, batch.place, batch.asns.__getitem__)

    def _check(
        self, rows: VrpColumns, place: Callable[[int], str], written_asn: Callable[[int], Any]
    ) -> None:
        texts, prefixes, asns, expires = rows.texts, rows.prefixes, rows.asns, rows.expires
        max_lengths = rows.max_lengths.astype(np.uint8, copy=False)
        if OWN_LENGTH in max_lengths.tobytes():
            max_lengths = np.where(max_lengths == OWN_LENGTH, prefixes.length, max_lengths)
        bits = np.where(prefixes.family == 4, np.uint8(32), np.uint8(128))
        bad = (prefixes.family == 0) | prefixes.host_bits | (asns < 0)
        bad |= (max_lengths < prefixes.length) | (max_lengths > bits)
        hosts = np.flatnonzero(prefixes.length == bits)
        for row, start, end in zip(
            *(c.tolist() for c in (hosts, texts.starts[hosts], texts.ends[hosts])), strict=True
        ):
            if texts.buffer.find(b"/", start, end) < 0:
                bad[row] = True
        faulty = np.flatnonzero(bad).tolist()
        for row in faulty:
            self._tally.skip(
                place(row), vrp_fault(texts.row(row), rows.max_lengths.item(row), written_asn(row))
            )
        tas = np.array([self._ta_codes[name] for name in rows.ta_names], np.uint8).take(rows.tas)
        good = ~bad if faulty else slice(None)
        columns: tuple[NDArray[Any], ...] = (
            prefixes.family,
            prefixes.high,
            prefixes.low,
            prefixes.length,
            max_lengths,
            asns,
            tas,
            expires,
        )
        if rows.starts is not None:
            self._starts += bytes(8 * len(self._columns[0]) - len(self._starts)) + rows.starts[good].tobytes()
        for kept, column, kind in zip(self._columns, columns, _COLUMN_TYPES, strict=True):
            kept += np.ascontiguousarray(column[good], kind).data


def _padded(starts: bytearray, rows: int) -> NDArray[np.int64]:
    return np.frombuffer(starts.ljust(8 * rows, b"\0"), np.int64)


def _ta_code(names: list[str | None], written: str | None) -> int:
    name = (written or "").strip() or None
    if name not in names:
        if name == "N/A" or len(names) >= MAX_TRUST_ANCHORS:
            return 0
        names.append(name)
    return names.index(name)


def vrp_fault(prefix: str, max_length: int, asn: int | str) -> str | None:
    """Why one row is malformed, in words. The collector makes the same checks on whole columns."""
    try:
        vrp_of_roa(prefix, asn, None if max_length == OWN_LENGTH else max_length)
    except InvalidInputError as error:
        return str(error)
    return None if "/" in prefix else f"the prefix {shown(prefix)} has no length"
