"""Origin validation of some dozens to some hundreds of routes that are given as text.

`rov_batch` spends 0.2 ms on numpy's calls however few the routes are, and gives up the GIL about ten times.
Here the routes are not sorted, and numpy does only the steps that every route needs. The few routes that
those steps leave open are handed back, because Python settles them faster one by one.

No call gives up the GIL, as long as there are at most `gil.SMALL_PIECE` routes.
"""

import struct
from itertools import repeat
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.gil import SMALL_PIECE
from rpki_supervisor.model.text.asns import parse_asns
from rpki_supervisor.model.text.columns import Cells
from rpki_supervisor.model.text.prefixes import AF_INET, AF_INET6, LENGTHS, pack_address
from rpki_supervisor.model.validate.rov_batch import Located, match_own_rows
from rpki_supervisor.model.validate.rov_forest import SHORT, V4_LENGTHS, V6_LENGTHS, Forest

SearchSteps: TypeAlias = list[tuple[NDArray[np.uint64], NDArray[np.intp]]]

# A route is packed as four words: two for the address, the bits that its key keeps, and those that it sets.
# These are the bytes that follow the address, by the text of the length.
_AFTER_V4: Final = {text: struct.pack("=12xQQ", *bits) for text, (_, *bits) in V4_LENGTHS.items()}
_AFTER_V6: Final = {
    text: struct.pack("=QQ", *V6_LENGTHS.get(text, (length, 0, length))[1:])
    for text, length in LENGTHS[6].items()
}
_PLACES: Final = np.arange(SMALL_PIECE)
_ONE: Final = np.array(1, np.uint64)


def search_steps(forest: Forest) -> SearchSteps:
    """For each step of a binary search, the keys from that many rows further on, and that number."""
    steps, size = [], len(forest.keys)
    while size > 1:
        half = size // 2
        steps.append((forest.keys[half:], np.array(half)))
        size -= half
    return steps


def match_texts(
    forest: Forest, steps: SearchSteps, prefixes: list[Any], origins: Cells
) -> tuple[bytearray, Located, list[int]] | None:
    """Compare each route with its own row of the index. Gives `None` unless all are `address/length`.

    It returns the detailed codes, and two kinds of route whose codes mean nothing yet. The first have to
    climb from their rows. The second, given by their places, have to be validated from the start: they are
    longer than a key, or their origin is no AS number.
    """
    if (keys := _keys(prefixes)) is None:
        return None
    at, asns = _PLACES[: len(keys)], parse_asns(origins)
    # `searchsorted` would give up the GIL. From 150 routes on this is also faster, as its reads overlap.
    rows = at - at
    for ahead, step in steps:
        rows += (ahead[rows] <= keys) * step
    routes, codes = Located.by_keys(forest, at, rows, keys, asns), bytearray(len(keys))
    climbers = match_own_rows(forest, routes, np.frombuffer(codes, np.uint8))
    return codes, climbers, ((routes.length > SHORT) | (asns < 0)).nonzero()[0].tolist()


def _keys(prefixes: list[Any]) -> NDArray[np.uint64] | None:
    """The key of each prefix. That of a long one holds nothing but its length."""
    try:
        packed = b"".join(
            [
                pack_address(AF_INET6, text) + _AFTER_V6[digits]
                if ":" in text
                else pack_address(AF_INET, text) + _AFTER_V4[digits]
                for text, _, digits in map(str.partition, prefixes, repeat("/"))
            ]
        )
    except (KeyError, OSError, TypeError, ValueError):
        return None
    words = np.frombuffer(packed, np.uint64)
    return np.frombuffer(packed, ">u8")[::4].astype(np.uint64) >> _ONE & words[2::4] | words[3::4]
