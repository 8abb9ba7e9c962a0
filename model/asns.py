"""AS numbers and route origins, as callers write them."""

import re
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.columns import Column, as_list, as_numbers, is_null, shown
from rpki_supervisor.model.errors import InvalidInputError

AsnLike: TypeAlias = int | str | float | np.integer[Any] | np.floating[Any]
OriginLike: TypeAlias = AsnLike | None

MAX_ASN: Final = 2**32 - 1
NO_ORIGIN: Final = -1
BAD_ASN: Final = -2

_ASN_TEXT: Final = re.compile(r"(?:[Aa][Ss])?([0-9]{1,10})")


def parse_asn(value: object) -> int:
    """An AS number from 64496, "64496", "AS64496" or 64496.0. Raises `InvalidInputError`."""
    number = -1
    if isinstance(value, str):
        if found := _ASN_TEXT.fullmatch(value.strip()):
            number = int(found[1])
    elif isinstance(value, int | np.integer):
        if not isinstance(value, bool | np.timedelta64):
            number = int(value)
    elif isinstance(value, float | np.floating) and float(value).is_integer():
        number = int(value)
        if number >= _exact_below(np.asarray(value).dtype):
            raise InvalidInputError(f"{shown(value)} is not an AS number: its type has rounded it")
    if not 0 <= number <= MAX_ASN:
        raise InvalidInputError(f"{shown(value)} is not an AS number (a whole number from 0 to {MAX_ASN})")
    return number


def parse_origin(value: object) -> int | None:
    """A route's origin, or `None` for an AS_SET: `None`, NaN or "{1,2}". Raises `InvalidInputError`."""
    if type(value) is int and 0 <= value <= MAX_ASN:
        return value
    if isinstance(value, str):
        text = value.strip()
        if text[:1] == "{" and text[-1] == "}":
            for member in text[1:-1].replace(",", " ").split() or [text]:
                parse_asn(member)
            return None
    elif is_null(value):
        return None
    return parse_asn(value)


def parse_asns(column: Column) -> NDArray[np.int64]:
    """`parse_origin` of every row, with `NO_ORIGIN` for `None` and `BAD_ASN` in place of an error."""
    numbers = as_numbers(column, "origins")
    if numbers is not None:
        return _from_numbers(numbers)
    values = as_list(column, "origins")
    return np.fromiter(map(_origin_code, values), np.int64, len(values))


def _exact_below(dtype: np.dtype[Any]) -> int:
    """From here on a float of this type stands for several whole numbers."""
    return 2 << int(np.finfo(dtype).nmant)


def _from_numbers(numbers: NDArray[Any]) -> NDArray[np.int64]:
    if numbers.dtype.kind != "f":
        whole = numbers.astype(np.int64)
        np.putmask(whole, whole.view(np.uint64) > MAX_ASN, BAD_ASN)
        return whole
    good = (numbers >= 0) & (numbers < min(_exact_below(numbers.dtype), MAX_ASN + 1))
    whole = np.where(good & (np.floor(numbers) == numbers), numbers, BAD_ASN).astype(np.int64)
    whole[np.isnan(numbers)] = NO_ORIGIN
    return whole


def _origin_code(value: object) -> int:
    try:
        origin = parse_origin(value)
    except InvalidInputError:
        return BAD_ASN
    return NO_ORIGIN if origin is None else origin
