"""A block of VRPs as plain values, for storing and sending, and back.

The form is part of the store and of a serialised snapshot, so it is the same on every machine. Every search
relies on the order of a block, so what comes from outside is checked row by row before it is used.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.tables.vrp_block import LAYOUTS, Block, code_type
from rpki_supervisor.model.text.prefixes import BITS


def block_to_plain(block: Block) -> dict[str, Any]:
    return {
        "keys": block.data,
        "ta": None if block.ta is None else block.ta.tobytes(),
        "ta_names": list(block.ta_names[1:]),
        "expires": None if block.expires is None else block.expires.astype("<u4", copy=False).tobytes(),
    }


def block_from_plain(family: int, columns: object) -> Block:
    """Raises `InvalidInputError` unless `columns` is what `block_to_plain` could have made."""
    try:
        return _checked(unchecked_block(family, columns))
    except ValueError as error:
        raise InvalidInputError(f"the table of IPv{family} VRPs is damaged: {error}") from None


def unchecked_block(family: int, columns: object) -> Block:
    """Checks the shape and no row, so only for our own columns behind a checksum. Raises `ValueError`."""
    if not isinstance(columns, Mapping) or not isinstance(data := columns.get("keys"), bytes):
        raise ValueError("it has no keys")
    size, rest = divmod(len(data), LAYOUTS[family].itemsize)
    if rest:
        raise ValueError("its last key is cut short")
    listed = columns.get("ta_names")
    if not isinstance(listed, list | tuple) or not all(isinstance(name, str) for name in listed):
        raise ValueError("its trust anchors are not a list of names")
    names = (None, *listed)
    ta = _column(columns.get("ta"), code_type(names), size)
    expires = _column(columns.get("expires"), np.dtype("<u4"), size)
    return Block(family, data, ta, names, None if expires is None else expires.astype(np.uint32, copy=False))


def _column(data: object, dtype: np.dtype[Any], size: int) -> NDArray[Any] | None:
    if data is None:
        return None
    if not isinstance(data, bytes) or len(data) != size * dtype.itemsize:
        raise ValueError("its columns differ in length")
    return np.frombuffer(data, dtype)


def _checked(block: Block) -> Block:
    keys, rows, names = block.keys, block.rows(), block.ta_names
    if (keys[1:] <= keys[:-1]).any():
        raise ValueError("its VRPs are out of order")
    if (rows.length > rows.max_length).any() or (rows.max_length > BITS[block.family]).any():
        raise ValueError("a length or max length is out of range")
    if block.prefixes().host_bits.any():
        raise ValueError("a prefix has bits set past its length")
    if len(set(names)) < len(names) or (block.ta is not None and block.ta.max(initial=0) >= len(names)):
        raise ValueError("its trust anchors do not match their names")
    return block
