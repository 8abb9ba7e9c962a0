"""Origin validation of many routes at once. `rov_forest` explains the method.

Beside a busy thread each numpy call waits for the GIL, so the calls are few and large.
"""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.prefixes import Prefixes
from rpki_supervisor.model.rov_forest import SHORT, Forest, place_long
from rpki_supervisor.model.verdicts import INVALID_CODE, VALID_CODE
from rpki_supervisor.model.vrp_block import Block
from rpki_supervisor.model.vrp_keys import Indices, rough_order

_SORT_FROM: Final = 2000
_ROUTES_AT_ONCE: Final = 1 << 21
_LEVELS_AT_ONCE: Final = 6
_FIRST_ROW: Final = -1 << 32


def route_codes(
    forest: Forest, v6: Block, prefixes: Prefixes, origins: NDArray[np.int64]
) -> NDArray[np.uint8]:
    """The verdict code of each route; that of a malformed one means nothing."""
    codes = np.empty(len(origins), np.uint8)
    for start in range(0, len(codes), _ROUTES_AT_ONCE):
        part = slice(start, start + _ROUTES_AT_ONCE)
        _fill(codes[part], forest, v6, prefixes.take(part), origins[part])
    return codes


def _fill(
    codes: NDArray[np.uint8], forest: Forest, v6: Block, prefixes: Prefixes, origins: NDArray[np.int64]
) -> None:
    keys = prefixes.high >> 1
    keys |= np.left_shift(prefixes.family, 62, dtype=np.uint64)  # of 4 nothing is left, of 6 the top bit
    keys |= prefixes.length
    long = np.flatnonzero(prefixes.length > SHORT)
    keys[long] = 0
    order: Indices | slice = slice(None)
    if len(keys) >= _SORT_FROM:
        order = rough_order(keys)[0]
        keys, origins_in_order = keys.take(order), origins.take(order)
    else:
        origins_in_order = origins
    rows = forest.keys[1:].searchsorted(keys, "right")
    shared = 63 - _bit_length(forest.keys.take(rows) ^ keys)
    codes[order] = _judge(forest, rows, shared, keys.astype(np.uint8), origins_in_order)
    if len(long):
        codes[long] = _judge_long(forest, v6, prefixes.take(long), origins.take(long))


def _bit_length(numbers: NDArray[np.uint64]) -> NDArray[Any]:
    """Exact unless a number starts with over 53 ones, which its float would round up."""
    lengths: NDArray[Any] = np.frexp(numbers)[1]
    return lengths


def _judge_long(
    forest: Forest, v6: Block, prefixes: Prefixes, origins: NDArray[np.int64]
) -> NDArray[np.uint8]:
    if not v6:
        return np.ones(len(origins), np.uint8)
    before = place_long(v6, prefixes.high, prefixes.low, prefixes.length)
    high, low = v6.rows().address[before - 1].T
    high, low = high ^ prefixes.high, low ^ prefixes.low
    differing = np.where(high, high, low)
    shared = np.where(high, 64, 128) - _bit_length(differing & ~(differing >> 1))
    rows = np.where(before, before + (len(forest.keys) - 1 - len(v6)), 0)
    return _judge(forest, rows, shared, prefixes.length, origins)


def _judge(
    forest: Forest, rows: Indices, shared: NDArray[Any], length: NDArray[np.uint8], origins: NDArray[np.int64]
) -> NDArray[np.uint8]:
    """The codes of routes that share `shared` bits with `rows`, the last rows at or before them."""
    covered = forest.root_length.take(rows) <= shared
    valid = forest.grants.take(rows) & 0xFFFFFFFF == origins
    valid &= length < forest.too_long.take(rows)
    valid &= forest.keys.take(rows).astype(np.uint8) <= shared
    codes: NDArray[np.uint8] = covered.view(np.uint8) + np.uint8(1)
    codes *= ~valid
    doubtful = np.flatnonzero(codes == INVALID_CODE)
    rows = rows.take(doubtful)
    while len(doubtful):
        chain = np.empty((_LEVELS_AT_ONCE + 1, len(rows)), np.int32)
        chain[0] = rows
        for level in range(_LEVELS_AT_ONCE):
            forest.parent.take(chain[level], mode="clip", out=chain[level + 1])
        pairs = np.flatnonzero(chain[:-1] > 0)
        routes, candidates = doubtful.take(pairs % len(rows)), chain.take(pairs)
        wanted = forest.grants.take(candidates) & _FIRST_ROW | origins.take(routes)
        found = forest.grants.searchsorted(wanted, "right") - 1
        match = forest.grants.take(found) == wanted
        match &= length.take(routes) < forest.too_long.take(found)
        match &= forest.keys.take(found).astype(np.uint8) <= shared.take(routes)
        codes[routes[match]] = VALID_CODE
        deeper = np.flatnonzero(chain[-1] > 0)
        doubtful, rows = doubtful.take(deeper), chain[-1].take(deeper)
    return codes
