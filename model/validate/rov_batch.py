"""Origin validation of many routes at once. `rov_forest` explains the method.

Beside a busy thread each numpy call waits for the GIL, so the calls are few and large.
"""

from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.tables.vrp_block import Block
from rpki_supervisor.model.tables.vrp_keys import Indices, rough_order
from rpki_supervisor.model.text.columns import slices
from rpki_supervisor.model.text.prefixes import Prefixes
from rpki_supervisor.model.validate.rov_forest import SHORT, Forest, place_long
from rpki_supervisor.model.validate.verdicts import NOT_FOUND_CODE, TOO_LONG_CODE, VALID_CODE, WRONG_AS_CODE

_ROUTES_AT_ONCE: Final = 1 << 21
_CLIMBERS_AT_ONCE: Final = 1 << 18
_LEVELS_AT_ONCE: Final = 5
_ASN: Final = 0xFFFFFFFF


class _Located(NamedTuple):
    rows: Indices
    """The last row at or before each route."""
    shared: NDArray[Any]
    """How many leading bits the route has in common with that row."""
    length: NDArray[np.uint8]
    origins: NDArray[np.int64]


def route_codes(
    forest: Forest, v6: Block, prefixes: Prefixes, origins: NDArray[np.int64]
) -> NDArray[np.uint8]:
    """The detailed code of each route; that of a malformed one means nothing."""
    codes = np.empty(len(origins), np.uint8)
    for part in slices(len(codes), _ROUTES_AT_ONCE):
        order, located = _locate(forest, v6, prefixes.take(part), origins[part])
        codes[part][order] = _match(forest, located)
    return codes


def _locate(
    forest: Forest, v6: Block, prefixes: Prefixes, origins: NDArray[np.int64]
) -> tuple[Indices, _Located]:
    """The routes in an order near the table's, in which searching them misses no cache.

    Arrays are used again where they can be: on a first batch, new memory costs more than the work.
    """
    unsorted = np.left_shift(prefixes.family, 62, dtype=np.uint64)  # of 4 nothing is left, of 6 the top bit
    unsorted |= prefixes.high >> np.uint64(1)
    unsorted |= prefixes.length
    order, keys = rough_order(unsorted)
    unsorted.take(order, mode="clip", out=keys)
    length = prefixes.length.take(order, mode="clip")
    rows = forest.keys[1:].searchsorted(keys, "right")
    keys ^= forest.keys.take(rows, mode="clip", out=unsorted)
    shared = _bit_length(keys, unsorted.view(np.float64))
    np.subtract(63, shared, out=shared)
    long = np.flatnonzero(length > SHORT)
    if len(long):
        rows[long], shared[long] = _locate_long(forest, v6, prefixes.take(order[long])) if v6 else (0, 0)
    return order, _Located(rows, shared, length, origins.take(order, mode="clip", out=keys.view(np.int64)))


def _locate_long(forest: Forest, v6: Block, prefixes: Prefixes) -> tuple[Indices, NDArray[Any]]:
    """`rows` and `shared` of routes that have more bits than a key holds."""
    before = place_long(v6, prefixes.high, prefixes.low, prefixes.length)
    high, low = v6.rows().address[before - 1].T
    high, low = high ^ prefixes.high, low ^ prefixes.low
    differing: NDArray[np.uint64] = high | low * (high == 0)
    shared = np.where(high != 0, 64, 128) - _bit_length(differing & ~(differing >> 1))
    return np.where(before > 0, before + (len(forest.keys) - 1 - len(v6)), 0), shared


def _bit_length(numbers: NDArray[Any], scratch: NDArray[np.float64] | None = None) -> NDArray[Any]:
    """Exact unless a number starts with over 53 ones, which its float would round up."""
    lengths: NDArray[Any] = np.frexp(numbers, scratch)[1]
    return lengths


def _match(forest: Forest, routes: _Located) -> NDArray[np.uint8]:
    """The row that was found settles most routes; only those that it leaves invalid climb."""
    rows, shared, length, origins = routes
    covered = forest.root_length.take(rows) <= shared
    granted = forest.grants.take(rows)
    granted &= _ASN
    missed = granted != origins
    del granted
    missed |= _rules_out(forest, rows, shared, length)
    codes: NDArray[np.uint8] = covered * np.uint8(TOO_LONG_CODE - NOT_FOUND_CODE) + np.uint8(NOT_FOUND_CODE)
    codes *= missed
    doubtful = np.flatnonzero(codes == TOO_LONG_CODE)
    for part in slices(len(doubtful), _CLIMBERS_AT_ONCE):
        _climb(forest, routes, doubtful[part], codes)
    return codes


def _rules_out(
    forest: Forest, rows: Indices, shared: NDArray[Any], length: NDArray[np.uint8]
) -> NDArray[np.bool_]:
    """Whether each row fails to cover its route, or to allow its length."""
    return (forest.keys.take(rows).astype(np.uint8) > shared) | (forest.too_long.take(rows) <= length)


def _climb(forest: Forest, routes: _Located, climbers: Indices, codes: NDArray[np.uint8]) -> None:
    """Look for each route's origin among the VRPs of its row's prefix and of all around it."""
    rows = routes.rows.take(climbers)
    while len(climbers):
        chain = np.empty((_LEVELS_AT_ONCE + 1, len(rows)), np.int32)
        chain[0] = rows
        for level in range(_LEVELS_AT_ONCE):
            forest.parent.take(chain[level], mode="clip", out=chain[level + 1])
        pairs = np.flatnonzero(chain[:-1] > 0)
        at = climbers.take(pairs % len(rows))
        last = chain.take(pairs)
        covers = forest.keys.take(last).astype(np.uint8) <= routes.shared.take(at)
        fitting = np.flatnonzero(covers & (forest.longest.take(last) >= routes.length.take(at)))
        at, last = at[fitting], last[fitting]
        codes[at] = WRONG_AS_CODE
        wanted = forest.grants.take(last) & ~_ASN | routes.origins.take(at)
        found = forest.grants[1:].searchsorted(wanted, "right")
        named = forest.grants.take(found) == wanted
        codes[at[named & (forest.too_long.take(found) > routes.length.take(at))]] = VALID_CODE
        onward = np.flatnonzero((chain[-1] > 0) & (codes[climbers] != VALID_CODE))
        climbers, rows = climbers[onward], chain[-1][onward]
