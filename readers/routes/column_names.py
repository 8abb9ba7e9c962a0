"""What the names in a header, the members of a JSON object and the columns of a Parquet file mean."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.text.printable import printable

NAME_THEM = "name the columns in a header such as 'prefix,asn', or with --columns"

# Names without case or punctuation. Where a file has several for one meaning, the earlier one wins.
_NAMES = {
    "prefix": "prefix ipprefix routeprefix prefixes pfx cidr route route6 network nlri subnet net",
    "origin": "originasn originas origin asn asnumber asnum autnum as originasns origins",
    "path": "aspath path",
    "peer": "peerasn peeras neighborasn neighboras neighbourasn neighbouras peer neighbor neighbour",
    "length": "prefixlength prefixlen plen pfxlen masklen masklength length len mask netmask",
    "type": "elemtype type",
    "other": "id index count hits seen peers peercount visibility med metric weight",
}
_AS_NUMBER = re.compile(r"(AS)?\d+(\.\d+)?", re.I)


@dataclass(frozen=True)
class RouteColumns:
    """Where each part of a route stands, counting from 0. At least one of `origin` and `path` is set."""

    prefix: int
    origin: int | None = None
    path: int | None = None
    peer: int | None = None
    length: int | None = None
    type: int | None = None
    """The column that tells announcements from withdrawals."""
    explained: frozenset[int] = frozenset()
    """The columns that are known not to hold the length of the prefix."""


def meanings(names: Sequence[str]) -> dict[str, list[int]]:
    """For each meaning that `names` has, its columns, with the surest name first."""
    plain = [re.sub(r"[\W_]", "", name).lower() for name in names]
    found = {
        meaning: [index for word in words.split() for index, name in enumerate(plain) if name == word]
        for meaning, words in _NAMES.items()
    }
    return {meaning: indexes for meaning, indexes in found.items() if indexes}


def named_columns(
    names: Sequence[str], sample: Callable[[int], str], prefix: int | None = None
) -> RouteColumns:
    """The columns that `names` stand for. Raises `InvalidInputError` unless they name a route.

    `sample` gives a column's first value. `prefix` is the column to use if no name stands for the prefix.
    """
    named = meanings(names)
    first = {meaning: indexes[0] for meaning, indexes in named.items()}
    prefix = first.get("prefix", prefix)
    if prefix is None or not first.keys() & {"origin", "path"}:
        missing = "the prefix" if prefix is None else "the origin AS or the AS path"
        raise InvalidInputError(
            f"none of the names ({printable(', '.join(names), 100)}) stands for {missing}; {NAME_THEM}"
        )
    # In tables of BGP attributes "origin" is IGP, EGP or INCOMPLETE, and "peer" is often an address.
    origins = [index for index in named.get("origin", ()) if not re.fullmatch(r"\D+", sample(index))]
    origin = origins[0] if origins else None if "path" in first else first["origin"]
    peer = next((index for index in named.get("peer", ()) if _AS_NUMBER.fullmatch(sample(index))), None)
    for index in prefix, origin, first.get("path"):
        if index is not None and names.count(names[index]) > 1 and meanings([names[index]]):
            raise InvalidInputError(f"two columns are called {printable(names[index], 40)}; {NAME_THEM}")
    explained = {index for indexes in named.values() for index in indexes}
    if not names[0]:
        explained.add(0)  # This is how pandas heads its row numbers.
    return RouteColumns(
        prefix, origin, first.get("path"), peer, first.get("length"), first.get("type"), frozenset(explained)
    )
