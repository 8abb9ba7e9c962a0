"""VRPs as the columns of a data frame, with no library of data frames."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.vrp_block import NEVER, Block


def frame_columns(blocks: Sequence[Block]) -> dict[str, Any]:
    """Text is in lists and time in milliseconds, because Polars takes no object arrays and no seconds."""

    def numbers(name: str) -> NDArray[np.int64]:
        return np.concatenate([getattr(block.rows(), name) for block in blocks]).astype(np.int64)

    seconds = np.concatenate([block.expiries() for block in blocks])
    expires = seconds.astype("datetime64[s]").astype("datetime64[ms]")
    expires[seconds == NEVER] = np.datetime64("NaT", "ms")
    return {
        "prefix": np.concatenate(list(map(_prefixes, blocks))).tolist(),
        "family": np.repeat(np.array([block.family for block in blocks], np.int64), list(map(len, blocks))),
        "length": numbers("length"),
        "max_length": numbers("max_length"),
        "asn": numbers("asn"),
        "ta": np.concatenate(list(map(_anchors, blocks))).tolist(),
        "expires": expires,
    }


def _prefixes(block: Block) -> NDArray[np.object_]:
    return np.array(block.prefixes().texts(), object)


def _anchors(block: Block) -> NDArray[np.object_]:
    codes = np.zeros(len(block), np.uint8) if block.ta is None else block.ta
    return np.array(block.ta_names, object).take(codes)
