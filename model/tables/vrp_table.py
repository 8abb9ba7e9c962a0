"""An immutable set of VRPs, held as columns.

The global set has about a million VRPs, which as Python objects would take seconds to make and hundreds of
megabytes to hold. So a table is two sorted blocks of bytes, one for each address family, and a `Vrp` exists
only while a caller asks for one. A table never changes, so any thread may read it and tables may share
blocks.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.records import Vrp, is_record
from rpki_supervisor.model.tables.vrp_block import NEVER, Block, Rows, code_type, pack_key
from rpki_supervisor.model.tables.vrp_plain import block_from_plain, block_to_plain
from rpki_supervisor.model.text.asns import AsnLike, parse_asn
from rpki_supervisor.model.text.columns import shown
from rpki_supervisor.model.text.prefixes import Prefixes, PrefixLike, parse_prefix, parse_prefixes

__all__ = ["Rows", "VrpTable"]


class VrpTable:
    """VRPs, unique and in their own order, IPv4 first. A `Vrp` exists only while one is asked for.

    `ta` and `expires` (whole seconds) are carried along and play no part in any comparison.
    An operation that changes nothing returns the table itself.
    """

    __slots__ = ("__weakref__", "blocks")

    EMPTY: ClassVar["VrpTable"]

    def __init__(self, v4: Block, v6: Block) -> None:
        self.blocks = v4, v6

    @classmethod
    def of(cls, vrps: Iterable[Vrp]) -> "VrpTable":
        """Make a table of `vrps`. Raises `InvalidInputError` for anything that is not a `Vrp`."""
        if isinstance(vrps, VrpTable):
            return vrps
        listed = list(vrps)
        for vrp in listed:
            if not isinstance(vrp, Vrp):
                raise InvalidInputError(f"{shown(vrp)} is not a Vrp")
        if not listed:
            return cls.EMPTY
        names: dict[str | None, int] = {}
        return cls.from_prefixes(
            parse_prefixes([vrp.prefix for vrp in listed]),
            [vrp.max_length for vrp in listed],
            [vrp.asn for vrp in listed],
            ta=[names.setdefault(vrp.ta, len(names)) for vrp in listed],
            ta_names=tuple(names),
            expires=[0 if vrp.expires is None else max(vrp.expires, 1) for vrp in listed],
        )

    @classmethod
    def from_rows(cls, v4: Rows, v6: Rows) -> "VrpTable":
        """Make a table from well-formed rows in any order, byte order and stride. Duplicates are dropped."""
        return cls(Block.sorted(4, v4), Block.sorted(6, v6))

    @classmethod
    def from_prefixes(
        cls,
        prefixes: Prefixes,
        max_length: ArrayLike,
        asn: ArrayLike,
        *,
        ta: ArrayLike | None = None,
        ta_names: Sequence[str | None] = (),
        expires: ArrayLike | None = None,
    ) -> "VrpTable":
        """Make a table from well-formed columns.

        `ta` indexes `ta_names`, and `expires` is in Unix seconds, with 0 for none. Of duplicates, the one
        that expires last is kept.
        """
        codes, names = _trust_anchors(ta, ta_names)
        ends = _expiries(expires)
        max_lengths, asns = np.asarray(max_length), np.asarray(asn)

        def block(family: int) -> Block:
            at = prefixes.family == family
            rows = Rows(prefixes.addresses(family, at), prefixes.length[at], max_lengths[at], asns[at])
            return Block.sorted(
                family, rows, None if codes is None else codes[at], names, None if ends is None else ends[at]
            )

        return cls(block(4), block(6))

    @classmethod
    def from_plain(cls, columns: Mapping[str, Any]) -> "VrpTable":
        """The inverse of `to_plain`. Checks everything, and raises `InvalidInputError`."""
        if not isinstance(columns, Mapping):
            raise InvalidInputError("the VRP table is damaged: it is not a mapping")
        return cls(block_from_plain(4, columns.get("ipv4")), block_from_plain(6, columns.get("ipv6")))

    def to_plain(self) -> dict[str, Any]:
        """The serialised form, the same on every machine. For a data frame, see `columns`."""
        return {f"ipv{block.family}": block_to_plain(block) for block in self.blocks}

    def columns(self) -> dict[str, Any]:
        """The VRPs as `pandas.DataFrame`, `polars.DataFrame` and `pyarrow.table` take them.

        The columns are `prefix`, `family` (4 or 6), `length`, `max_length`, `asn`, `ta` and `expires`
        (UTC, without a zone). The last two are null where the source states none. All are copies.
        """
        return _frame_columns(self.blocks)

    def __len__(self) -> int:
        return len(self.blocks[0]) + len(self.blocks[1])

    def __iter__(self) -> Iterator[Vrp]:
        return chain(*self.blocks)

    def __contains__(self, vrp: Any) -> bool:
        """Raises `InvalidInputError` for anything but a record."""
        if not is_record(vrp, Vrp, "`covering`, `within` or `for_asn`"):
            return False
        family, *fields = vrp.sort_key()
        block, key = self.block(family), pack_key(family, *fields)
        return block.data.startswith(key, block.place(key) * block.width)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, VrpTable):
            return NotImplemented
        return all(ours.data == theirs.data for ours, theirs in self._block_pairs(other))

    def __hash__(self) -> int:
        return hash(tuple(block.data for block in self.blocks))

    def __repr__(self) -> str:
        return f"<VrpTable of {len(self.blocks[0])} IPv4 and {len(self.blocks[1])} IPv6 VRPs>"

    def __reduce__(self) -> tuple[Any, ...]:
        return VrpTable, self.blocks

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self.blocks)

    def block(self, family: int) -> Block:
        return self.blocks[(4, 6).index(family)]

    def rows(self, family: int) -> Rows:
        """Read-only, big-endian views of one family's columns, in the table's order."""
        return self.block(family).rows()

    def page(self, start: int, stop: int) -> "VrpTable":
        """The VRPs that `list(table)[start:stop]` would give."""
        start, stop, _ = slice(start, stop).indices(len(self))
        v4, v6 = self.blocks
        rest = slice(max(start - len(v4), 0), max(stop - len(v4), 0))
        return self._with((v4.take(slice(start, stop)), v6.take(rest)))

    def for_asn(self, asn: AsnLike) -> "VrpTable":
        """The VRPs that name `asn`. Raises `InvalidInputError`."""
        number = parse_asn(asn)
        return self._with(block.take(np.flatnonzero(block.rows().asn == number)) for block in self.blocks)

    def within(self, prefix: PrefixLike) -> "VrpTable":
        """The VRPs for `prefix` and its more specifics. Raises `InvalidInputError`."""
        family, address, length = parse_prefix(prefix)
        return self._with(
            block.take(slice(*block.span(address, length)) if block.family == family else slice(0))
            for block in self.blocks
        )

    def covering(self, prefix: PrefixLike) -> "VrpTable":
        """The VRPs for `prefix` and its less specifics, widest first. Raises `InvalidInputError`.

        These are the VRPs that decide the verdict of a route with that prefix.
        """
        family, address, length = parse_prefix(prefix)
        return self._with(
            block.take(np.array(block.covering(address, length) if block.family == family else [], np.intp))
            for block in self.blocks
        )

    @staticmethod
    def union(tables: Iterable["VrpTable"]) -> "VrpTable":
        """All VRPs of `tables`. One that is in several keeps the `ta` and `expires` of the first."""
        merged, *others = list(tables) or [VrpTable.EMPTY]
        for table in others:
            merged = merged.apply(table, VrpTable.EMPTY) if merged else table or merged
        return merged

    def difference(self, other: "VrpTable") -> "VrpTable":
        return self.apply(VrpTable.EMPTY, other)

    def intersection(self, other: "VrpTable") -> "VrpTable":
        return self._with(ours.take(ours.rows_in(theirs)) for ours, theirs in self._block_pairs(other))

    def apply(self, added: "VrpTable", removed: "VrpTable") -> "VrpTable":
        """This table without `removed`, then with `added`. Either may name VRPs that change nothing."""
        return self._with(map(Block.apply, self.blocks, added.blocks, removed.blocks))

    def diff(self, newer: "VrpTable") -> tuple["VrpTable", "VrpTable"]:
        """What `newer` has added, and what it has removed."""
        added, removed = [], []
        for ours, theirs in self._block_pairs(newer):
            gone, come = ours.differences(theirs)
            added.append(theirs.take(come))
            removed.append(ours.take(gone))
        return newer._with(added), self._with(removed)

    def expiry_times(self) -> NDArray[np.int64]:
        """The stated expiries in order, one for each VRP that has one."""
        columns = [block.expires for block in self.blocks if block.expires is not None]
        times = np.sort(np.concatenate(columns or [np.empty(0, np.uint32)]))
        return times[: times.searchsorted(np.uint32(NEVER))].astype(np.int64)

    def without_expired(self, utc: float) -> "VrpTable":
        """The table without the VRPs whose `expires` is `utc` or earlier."""
        now = math.floor(min(max(utc, 0), NEVER - 1))
        return self._with(
            block if block.expires is None else block.take(np.flatnonzero(block.expires > now))
            for block in self.blocks
        )

    def _block_pairs(self, other: "VrpTable") -> Iterator[tuple[Block, Block]]:
        return zip(self.blocks, other.blocks, strict=True)

    def _with(self, blocks: Iterable[Block]) -> "VrpTable":
        v4, v6 = blocks
        return self if (v4, v6) == self.blocks else VrpTable(v4, v6)


VrpTable.EMPTY = VrpTable(Block(4), Block(6))


def _trust_anchors(
    ta: ArrayLike | None, given: Sequence[str | None]
) -> tuple[NDArray[Any] | None, tuple[str | None, ...]]:
    codes = {name: code for code, name in enumerate(dict.fromkeys((None, *filter(None, given))))}
    if ta is None or len(codes) == 1:
        return None, (None,)
    names = tuple(codes)
    return np.array([codes[name or None] for name in given], code_type(names))[np.asarray(ta)], names


def _expiries(expires: ArrayLike | None) -> NDArray[np.uint32] | None:
    if expires is None or not np.any(expires):
        return None
    stated = np.asarray(expires)
    ends = np.empty(len(stated), np.uint32)
    stated.clip(np.int64(1), np.int64(NEVER - 1), out=ends, casting="unsafe")
    ends[stated == 0] = NEVER
    return ends


def _frame_columns(blocks: Sequence[Block]) -> dict[str, Any]:
    """Text is in lists and time in milliseconds, because Polars takes no object arrays and no seconds."""

    def numbers(name: str) -> NDArray[np.int64]:
        return np.concatenate([getattr(block.rows(), name) for block in blocks]).astype(np.int64)

    seconds = np.concatenate([block.expiries() for block in blocks])
    expires = seconds.astype("datetime64[s]").astype("datetime64[ms]")
    expires[seconds == NEVER] = np.datetime64("NaT", "ms")
    return {
        "prefix": list(chain.from_iterable(block.prefixes().texts() for block in blocks)),
        "family": np.repeat(np.array([block.family for block in blocks], np.int64), list(map(len, blocks))),
        "length": numbers("length"),
        "max_length": numbers("max_length"),
        "asn": numbers("asn"),
        "ta": list(chain.from_iterable(block.anchors() for block in blocks)),
        "expires": expires,
    }
