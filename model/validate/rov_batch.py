"""Origin validation of many routes at once. `rov_forest` explains the method.

The routes are first sorted roughly, so that searching the index reads it from front to back. The row that
the search finds settles nine routes in ten. The others climb from there through the prefixes around it.

Only sorting and searching work on whole columns. All else goes piece by piece, in steps that can keep the GIL
(see `model/gil.py`) and whose temporary arrays stay in the processor's cache.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.gil import pieces
from rpki_supervisor.model.tables.vrp_block import LAYOUTS, Block
from rpki_supervisor.model.tables.vrp_keys import Indices, RoughOrder
from rpki_supervisor.model.text.columns import slices
from rpki_supervisor.model.text.prefixes import Prefixes
from rpki_supervisor.model.validate.rov_forest import SHORT, Forest, last_keys
from rpki_supervisor.model.validate.verdicts import TOO_LONG_CODE, VALID_CODE, WRONG_AS_CODE

_ROUTES_AT_ONCE: Final = 1 << 21
_CLIMBERS_AT_ONCE: Final = 1 << 18
_LEVELS_AT_ONCE: Final = 8
# An operator takes an array of no dimensions faster than a number.
_ASN: Final = np.array(0xFFFFFFFF)
_ONE: Final = np.array(1, np.uint64)
_KEY_BITS: Final = np.array(63, np.int16)
_FAMILY_SHIFT: Final = np.array(62, np.uint64)
_LONG: Final = 255
"""The length in the key of a long route. No VRP allows it, so that key can make no route valid."""


class Located(NamedTuple):
    """Routes, each with the row of the index from which to look for its VRPs."""

    at: Indices
    """Each route's place in the batch."""
    rows: Indices
    shared: NDArray[np.int16]
    """How many leading bits the route has in common with the last row at or before it."""
    length: NDArray[np.uint8]
    origins: NDArray[np.int64]

    @classmethod
    def by_keys(
        cls, forest: Forest, at: Indices, rows: Indices, keys: NDArray[np.uint64], origins: NDArray[np.int64]
    ) -> "Located":
        """`rows` has the last row at or before each of `keys`."""
        return cls(
            at, rows, _KEY_BITS - _bit_length(keys ^ forest.keys[rows]), keys.astype(np.uint8), origins
        )

    def pick(self, which: Indices | slice) -> "Located":
        at, rows, shared, length, origins = self
        return Located(at[which], rows[which], shared[which], length[which], origins[which])


def route_codes(
    forest: Forest, v6: Block, prefixes: Prefixes, origins: NDArray[np.int64]
) -> NDArray[np.uint8]:
    """The detailed code of each route. That of a malformed one means nothing."""
    codes = np.empty(len(origins), np.uint8)
    for part in slices(len(codes), _ROUTES_AT_ONCE):
        _validate(forest, v6, prefixes.take(part), origins[part], codes[part])
    return codes


def _validate(
    forest: Forest, v6: Block, prefixes: Prefixes, origins: NDArray[np.int64], codes: NDArray[np.uint8]
) -> None:
    keys, order, long = _keys_and_order(prefixes)
    doubtful = [match_own_rows(forest, routes, codes) for routes in _locate(forest, keys, order, origins)]
    if len(long):
        located = _locate_long(forest, v6, prefixes, origins, long)
        doubtful += [match_own_rows(forest, routes, codes) for routes in located]
    climbers = Located._make(map(np.concatenate, zip(*doubtful, strict=True)))
    for part in slices(len(climbers.at), _CLIMBERS_AT_ONCE):
        _climb(forest, climbers.pick(part), codes)


def _keys_and_order(prefixes: Prefixes) -> tuple[NDArray[np.uint64], Indices, Indices]:
    """The key of each route, an order of the routes that is near the table's, and the long routes."""
    keys, rough, long = np.empty(len(prefixes), np.uint64), RoughOrder(len(prefixes)), []
    for part in pieces(len(prefixes)):
        key, length = keys[part], prefixes.length[part]
        # Shifted like this, nothing is left of family 4, and of 6 the top bit.
        np.left_shift(prefixes.family[part].astype(np.uint64), _FAMILY_SHIFT, out=key)
        key |= prefixes.high[part] >> _ONE
        key |= length
        rough.add(part, key)
        if len(rows := (length > SHORT).nonzero()[0]):
            long.append(rows + part.start)
            key[rows] |= _LONG
    return keys, rough.sort(), np.concatenate(long or [np.empty(0, np.intp)])


def _locate(
    forest: Forest, keys: NDArray[np.uint64], order: Indices, origins: NDArray[np.int64]
) -> Iterator[Located]:
    """Find each route's row. What this gives for a long route is to be replaced by `_locate_long`."""
    unsorted_bits = (1 << len(order).bit_length()) - 1 | 255
    for stretch in pieces(len(order), _ROUTES_AT_ONCE):
        at = order[stretch]
        sought, their_origins = keys.take(at, mode="clip"), origins.take(at, mode="clip")
        bounds = sought.item(0) & ~unsorted_bits, (sought.item(-1) | unsorted_bits) + 1
        first, stop = (bisect_left(forest.keys.data, bound, 1) for bound in bounds)
        places = forest.keys[first:stop].searchsorted(sought, "right")
        for part in pieces(len(at)):
            rows = places[part] + (first - 1)
            yield Located.by_keys(forest, at[part], rows, sought[part], their_origins[part])


def _locate_long(
    forest: Forest, v6: Block, prefixes: Prefixes, origins: NDArray[np.int64], long: Indices
) -> Iterator[Located]:
    """Find the routes that have more bits than a key holds among the table's own keys."""
    columns: tuple[NDArray[Any], ...] = prefixes.high, prefixes.low, prefixes.length
    wanted = [last_keys(*(column[long[part]] for column in columns)) for part in pieces(len(long))]
    places = v6.keys.searchsorted(np.concatenate(wanted), "right")
    for part in pieces(len(long)):
        at, before = long[part], places[part]
        high, low, length = (column[at] for column in columns)
        if v6:
            address = v6.keys[before - 1].view(LAYOUTS[6])["address"]
            high, low = high ^ address[:, 0], low ^ address[:, 1]
        differing = high | low * (high == 0)
        shared = np.where(high != 0, np.int16(64), np.int16(128)) - _bit_length(differing & ~(differing >> 1))
        rows = np.where(before > 0, before + (len(forest.keys) - 1 - len(v6)), 0)
        yield Located(at, rows, shared, length, origins[at])


def _bit_length(numbers: NDArray[Any]) -> NDArray[np.int16]:
    """Exact unless a number starts with over 53 ones, which its float would round up."""
    lengths: NDArray[np.int16] = np.frexp(numbers.astype(np.float64))[1].astype(np.int16)
    return lengths


def match_own_rows(forest: Forest, routes: Located, codes: NDArray[np.uint8]) -> Located:
    """Write the codes that each route's own row gives, and return the routes that it leaves invalid."""
    at, rows, shared, length, origins = routes
    missed = forest.grants[rows] & _ASN != origins
    missed |= forest.keys[rows].astype(np.uint8) > shared
    missed |= forest.too_long[rows] <= length
    doubtful = (missed & (forest.root_length[rows] <= shared)).nonzero()[0]
    verdicts = missed.view(np.uint8)  # VALID_CODE is 0, and NOT_FOUND_CODE is 1
    verdicts[doubtful] = TOO_LONG_CODE
    codes[at] = verdicts
    return routes.pick(doubtful)


def _climb(forest: Forest, routes: Located, codes: NDArray[np.uint8]) -> None:
    """Look for each route's origin among the VRPs of its row's prefix, and of all prefixes around that."""
    while len(routes.at):
        fitting, onward = [], []
        for part in pieces(len(routes.at)):
            found, rest = _fitting_prefixes(forest, routes.pick(part))
            fitting += found
            onward.append(rest)
        at, length, wanted = map(np.concatenate, zip(*fitting, strict=True))
        for part in pieces(len(at)):
            codes[at[part]] = WRONG_AS_CODE
        rows = forest.grants[1:].searchsorted(wanted, "right")
        for part in pieces(len(at)):
            valid = (forest.grants[rows[part]] == wanted[part]) & (forest.too_long[rows[part]] > length[part])
            codes[at[part][valid]] = VALID_CODE
        routes = Located._make(map(np.concatenate, zip(*onward, strict=True)))
        routes = routes.pick((codes[routes.at] != VALID_CODE).nonzero()[0])


def _fitting_prefixes(forest: Forest, routes: Located) -> tuple[list[tuple[NDArray[Any], ...]], Located]:
    """Climb a few levels, and note each prefix that covers a route and allows its length to some AS.

    A note is the route's place, its length, and the grant that would name its origin. Also returns the
    routes that have further to climb, each with the row that it has reached.
    """
    notes: list[tuple[NDArray[Any], ...]] = []
    while len(routes.at) and len(notes) < _LEVELS_AT_ONCE:
        at, rows, shared, length, origins = routes
        covers = forest.keys[rows].astype(np.uint8) <= shared
        fits = (covers & (forest.longest[rows] >= length)).nonzero()[0]
        notes.append((at[fits], length[fits], forest.grants[rows[fits]] & ~_ASN | origins[fits]))
        parents = forest.parent[rows].astype(np.intp)
        routes = Located(at, parents, shared, length, origins).pick((parents > 0).nonzero()[0])
    return notes, routes
