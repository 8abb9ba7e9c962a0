"""Columns from lists, numpy, pandas, Polars and Arrow, none of which is imported here."""

from collections.abc import Iterable, Mapping, Set
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.text import printable

Column: TypeAlias = Iterable[Any]


def shown(value: object) -> str:
    """A caller's value, short and on one line, for an error message."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a number of {value.bit_length()} bits"
    return printable(repr(value[:100] if isinstance(value, str) else value), 80)


def is_null(value: object) -> bool:
    """Whether `value` is how Python, numpy or pandas spells a missing value."""
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ == "NAType"


def as_list(column: Column, name: str = "the column") -> list[Any]:
    """The values of a column as Python objects; a list is returned as it is.

    Raises `InvalidInputError` for what is no column: one string, a mapping, a set, a whole table.
    """
    if type(column) is list:
        return column
    _require_column(column, name)
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(column, method):
            values: list[Any] = getattr(column, method)()
            return values
    return list(column)


def as_numbers(column: Column, name: str = "the column") -> NDArray[Any] | None:
    """A typed column of integers or floats as a numpy array, with NaN for nulls; `None` for any other."""
    if isinstance(column, list | tuple | np.ma.MaskedArray) or not hasattr(column, "__array__"):
        return None
    _require_column(column, name)
    kind = str(getattr(column, "dtype", None) or getattr(column, "type", "")).lower()
    if not kind.startswith(("int", "uint", "float", "double", ">", "<")):
        return None
    if kind in ("int128", "uint128"):  # Polars has them, numpy does not
        return None
    numbers = np.asarray(column)
    return numbers if numbers.dtype.kind in "iuf" else None


def _require_column(column: object, name: str) -> None:
    if isinstance(column, str | bytes | bytearray | Mapping | Set) or not isinstance(column, Iterable):
        if hasattr(column, "to_pylist") and not hasattr(column, "shape"):
            return
        raise InvalidInputError(
            f"{name} must be a list or another column of values, not one {type(column).__name__}"
        )
    if len(shape := getattr(column, "shape", (0,))) != 1:
        raise InvalidInputError(f"{name} must be one column of values, not of shape {tuple(shape)}")
