"""AS paths as callers write them, one at a time and as a column.

A path runs neighbor first and origin last. `parse_path` alone decides what is a path and what its origin is.
`Paths.parse` reads rows of plain numbers together, and hands it every other row.
"""

import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.text.asns import BAD_ASN, MAX_ASN, NO_ORIGIN, AsnLike, parse_asn
from rpki_supervisor.model.text.columns import Column, as_list, shown
from rpki_supervisor.model.validate.routes import OnError, check_on_error, refuse_marked

AsPathLike: TypeAlias = str | Iterable[Any]

_SEGMENT = re.compile(r"[{(\[][^{}()\[\]]*[})\]]|(?:[Aa][Ss] )?[^\s,{}()\[\]]+|[^\s,]")
_AS_SET = "{}"
_BRACKETS = (_AS_SET, "()", "[]")
_LISTS = (list, tuple, np.ndarray)

# Numbers from 1 to 4,289,999,999, a space apart: the text that needs no further check.
_NUMBER = r"(?:[1-9][0-9]{0,8}|(?:[1-3][0-9]{2}|4[01][0-9]|42[0-8])[0-9]{7})"
_is_plain = re.compile(f"{_NUMBER}(?: {_NUMBER})*").fullmatch


class AsPath(NamedTuple):
    """What the two kinds of validation need to know of a path."""

    asns: tuple[int, ...]
    """The AS_SEQUENCE members, without prepends."""
    origin: int | None
    """The origin as RFC 6811 defines it, which is `None` for a path that ends in an AS_SET."""
    flaw: str | None
    """Why the path is invalid whatever the ASPAs say."""


def parse_path(path: object, local_asn: int | None = None) -> AsPath:
    """Read "64497 64496 {1,2}" or `[64497, 64496, {1, 2}]`. Raises `InvalidInputError`.

    In text, "(...)" and "[...]" are confederation segments. A path that is empty or ends in one
    originates in `local_asn`.
    """
    if plain := _plain_numbers(path):
        return AsPath(_without_prepends(plain), plain[-1], None)
    asns: list[int] = []
    origin, flaw = local_asn, None
    try:
        for segment in _segments(path):
            if isinstance(segment, int):
                asns.append(origin := segment)
            elif segment == _AS_SET:
                origin, flaw = None, "the path has an AS_SET"
            else:
                origin = local_asn
                if asns and not flaw:
                    flaw = "the path has a confederation segment that is not at its start"
    except InvalidInputError as error:
        raise InvalidInputError(f"{shown(path)} is not an AS path: {error}") from None
    if not flaw and (not asns or 0 in asns):
        flaw = "the path has AS0" if asns else "the path is empty"
    return AsPath(_without_prepends(asns), origin, flaw)


def _without_prepends(asns: Sequence[int]) -> tuple[int, ...]:
    return tuple(asns if len(set(asns)) == len(asns) else [asn for asn, _ in groupby(asns)])


def _plain_numbers(path: Any) -> Sequence[int] | None:
    """The members of a path that is nothing but good AS numbers. For any other there is more to check."""
    if type(path) is str:
        return list(map(int, path.split())) if _is_plain(path) else None
    return _plain_list(path)


def _plain_list(path: Any) -> Sequence[int] | None:
    if type(path) not in _LISTS:
        return None
    try:
        asns = array("I", path)
    except (TypeError, OverflowError):
        return None
    # 0 is a flaw, and 1 may have been True.
    return None if 0 in asns or 1 in asns else asns


def path_text(path: object) -> str:
    """Text that reads as `path` does. Raises `InvalidInputError`."""
    if isinstance(path, Iterator):
        path = list(path)
    parse_path(path)
    # The members of a set or a confederation segment play no part in any verdict.
    return " ".join(str(s) if isinstance(s, int) else f"{s[0]}0{s[1]}" for s in _segments(path))


def _segments(path: object) -> Iterator[int | str]:
    """Each AS number of a sequence, and the brackets of each other segment."""
    if not isinstance(path, Iterable) or isinstance(path, bytes | bytearray | Set | Mapping):
        raise InvalidInputError("give text, or a list of AS numbers")
    for item in _SEGMENT.findall(path) if isinstance(path, str) else as_list(path, "a path"):
        if type(item) is int and 0 <= item <= MAX_ASN:
            yield item
        elif isinstance(item, str) and (brackets := item[:1] + item[-1:]) in _BRACKETS:
            yield _checked_segment(brackets, item[1:-1].replace(",", " ").split())
        elif isinstance(item, Set | list | tuple):
            yield _checked_segment(_AS_SET, item)
        else:
            yield parse_asn(item)


def _checked_segment(brackets: str, members: Iterable[object]) -> str:
    if not [parse_asn(member) for member in members]:
        raise InvalidInputError("a segment is empty")
    return brackets


@dataclass(frozen=True, eq=False, repr=False)
class Paths:
    """AS paths as columns, which `verify_paths` takes with no parsing. Build it with `parse`.

    Row `i` is `asns[offsets[i]:offsets[i + 1]]`, without prepends. A row that is malformed, or
    invalid whatever the ASPAs say, is the single number 0, so no row is empty.
    """

    asns: NDArray[np.uint32]
    offsets: NDArray[np.int64]
    origin_codes: NDArray[np.int64]
    """Each row's origin, or `NO_ORIGIN`, or `BAD_ASN` for a malformed row."""
    errors: Mapping[int, str]
    """Why, for each row that `errors="mark"` marked."""

    @classmethod
    def parse(cls, paths: Column, *, errors: OnError = "raise", local_asn: AsnLike | None = None) -> "Paths":
        """Read a column of paths, each as text or as a list of AS numbers.

        A malformed row raises `InvalidInputError`, or with `errors="mark"` is noted in `errors`.
        `local_asn` is the origin of paths that are empty or end in a confederation segment; without
        it they have none.
        """
        check_on_error(errors)
        local = None if local_asn is None else parse_asn(local_asn)
        rows = list(as_list(paths, "paths"))
        as_text = str in map(type, rows[:: len(rows) // 16 + 1])
        if as_text:
            unusual = [row for row, text in enumerate(rows) if type(text) is not str or not _is_plain(text)]
        else:
            unusual = [row for row, plain in enumerate(map(_plain_list, rows)) if not plain]
        origins: dict[int, int] = {}
        problems: dict[int, str] = {}
        for row in unusual:
            try:
                path = parse_path(rows[row], local)
            except InvalidInputError as error:
                path, problems[row] = AsPath((), BAD_ASN, "malformed"), str(error)
                refuse_marked(problems, errors)
            members = (0,) if path.flaw else path.asns
            rows[row] = " ".join(map(str, members)) if as_text else members
            origins[row] = NO_ORIGIN if path.origin is None else path.origin
        asns, offsets = _columns(_numbers_of_texts(rows) if as_text else _numbers_of_lists(rows))
        origin_codes = asns[offsets[1:] - 1].astype(np.int64)
        origin_codes[list(origins)] = list(origins.values())
        return cls(asns, offsets, origin_codes, problems)

    @property
    def origins(self) -> NDArray[np.float64]:
        """Each path's origin (RFC 6811), as a column for `validate_many`.

        NaN is no origin, as for an AS_SET. A malformed row is negative, so it is an error there too.
        """
        return np.where(self.origin_codes == NO_ORIGIN, np.nan, self.origin_codes)

    def __len__(self) -> int:
        return len(self.origin_codes)

    def __repr__(self) -> str:
        return f"<Paths of {len(self):,}>"


def _numbers_of_texts(rows: list[str]) -> NDArray[np.int64]:
    return np.fromstring(" -1 ".join(["", *rows, ""]), np.int64, sep=" ")


def _numbers_of_lists(rows: list[Sequence[int]]) -> NDArray[np.int64]:
    numbers = array("q")
    for row in rows:
        numbers.append(-1)
        numbers.extend(row)
    numbers.append(-1)
    return np.frombuffer(numbers, np.int64)


def _columns(numbers: NDArray[np.int64]) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
    """The `asns` and `offsets` of well-formed rows of numbers, each of which stands between two -1."""
    numbers = numbers[np.append(True, numbers[1:] != numbers[:-1])]
    breaks = np.flatnonzero(numbers < 0)
    return numbers[numbers >= 0].astype(np.uint32), (breaks - np.arange(len(breaks))).astype(np.int64)
