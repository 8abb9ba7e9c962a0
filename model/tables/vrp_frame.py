"""VRPs as the columns of a data frame, with no library of data frames."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.tables.vrp_block import NEVER, Block


def frame_columns(blocks: Sequence[Block]) -> dict[str, Any]:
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
