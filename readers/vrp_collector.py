"""VRPs gathered as columns, a slice of the document at a time."""

import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Final, NamedTuple, TypeVar

import numpy as np

from rpki_supervisor.model.asns import parse_asns
from rpki_supervisor.model.columns import shown
from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.prefixes import Prefixes, parse_prefixes
from rpki_supervisor.model.records import Vrp
from rpki_supervisor.model.vrp_table import VrpTable
from rpki_supervisor.readers.tally import Tally

MAX_TRUST_ANCHORS: Final = 255
"""Names past these are not kept. There are five in the world; a name is only a label."""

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
    """Parallel columns. Max lengths are from 0 to 255, and an expiry of 0 is none."""

    prefixes: Sequence[str]
    max_lengths: Sequence[int]
    asns: Sequence[int | str]
    tas: Sequence[str | None]
    expires: Sequence[int]


class VrpCollector:
    """Checks slices, tells the tally of their malformed rows, and makes a table of the rest."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._prefixes: list[Prefixes] = []
        self._columns: list[list[Any]] = [[], [], [], []]
        self._ta_names: list[str | None] = [None]
        self._ta_codes = Memo(self._ta_code)

    def add(self, rows: VrpSlice, place: Callable[[int], str]) -> None:
        """Take a slice that was counted already. `place` names one of its rows in the document."""
        prefixes, asns = parse_prefixes(rows.prefixes), parse_asns(rows.asns)
        max_lengths = np.frombuffer(bytes(rows.max_lengths), np.uint8)
        tas = np.frombuffer(bytes(map(self._ta_codes.__getitem__, rows.tas)), np.uint8)
        expires = np.frombuffer(struct.pack(f"{len(rows.expires)}q", *rows.expires), np.int64)
        bits = np.where(prefixes.family == 4, np.uint8(32), np.uint8(128))
        bad = (prefixes.family == 0) | prefixes.host_bits | (asns < 0)
        bad |= (max_lengths < prefixes.length) | (max_lengths > bits)
        for row in np.flatnonzero(prefixes.length == bits).tolist():
            if "/" not in rows.prefixes[row]:
                bad[row] = True
        columns = [max_lengths, asns.astype(np.uint32), tas, expires]
        if bad.any():
            for row in np.flatnonzero(bad).tolist():
                self._tally.skip(
                    place(row), _fault(rows.prefixes[row], rows.max_lengths[row], rows.asns[row])
                )
            prefixes, columns = prefixes.take(~bad), [column[~bad] for column in columns]
        self._prefixes.append(prefixes)
        for parts, column in zip(self._columns, columns, strict=True):
            parts.append(column)

    def table(self) -> VrpTable:
        """The table of all good rows. The collector is spent after this."""
        if not self._prefixes:
            return VrpTable.EMPTY
        prefixes = Prefixes.concat(self._prefixes)
        max_lengths, asns, tas, expires = map(np.concatenate, self._columns)
        self._prefixes, self._columns = [], []
        self._tally.check()
        return VrpTable.from_prefixes(
            prefixes, max_lengths, asns, ta=tas, ta_names=tuple(self._ta_names), expires=expires
        )

    def _ta_code(self, written: str | None) -> int:
        name = (written or "").strip() or None
        if name not in self._ta_names:
            if name == "N/A" or len(self._ta_names) >= MAX_TRUST_ANCHORS:
                return 0
            self._ta_names.append(name)
        return self._ta_names.index(name)


def _fault(prefix: str, max_length: int, asn: int | str) -> str:
    try:
        Vrp(prefix, max_length, asn)
    except InvalidInputError as error:
        return str(error)
    return f"the prefix {shown(prefix)} has no length"
