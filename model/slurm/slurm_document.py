"""Reads and writes the JSON form of SLURM. Version 1 is RFC 8416, and 2 is draft-ietf-sidrops-aspa-slurm.

A misspelt member could silently widen a filter, so anything unknown is an error. One table, `_ARRAYS`,
describes the six kinds of rule for both reading and writing.
"""

import base64
import json
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from rpki_supervisor.model.errors import InvalidInputError, Problem
from rpki_supervisor.model.records import SKI_BYTES, Aspa, RouterKey, Vrp, vrp_of_roa
from rpki_supervisor.model.tables.key_table import from_base64
from rpki_supervisor.model.text.asns import parse_asn
from rpki_supervisor.model.text.columns import shown
from rpki_supervisor.model.text.prefixes import BITS, format_prefix, parse_prefix
from rpki_supervisor.model.text.printable import printable

FILTERS = "validationOutputFilters"
ASSERTIONS = "locallyAddedAssertions"

MOST_PROBLEMS = 1000
"""Reading stops at this many different ones, since each takes far more memory than its text."""
_MOST_REPEATS = 100_000
_NAMED_REPEATS = 3

_ALIASES = {"customerAsid": "customerAsn"}
"""Spellings from earlier drafts, which Routinator's files still have."""

Place = tuple[str, ...]


class PrefixFilter(NamedTuple):
    prefix: str | None
    asn: int | None


class KeyFilter(NamedTuple):
    ski: bytes | None
    asn: int | None


class AspaFilter(NamedTuple):
    customer: int


SlurmRule = PrefixFilter | KeyFilter | AspaFilter | Vrp | RouterKey | Aspa


class SlurmEntry(NamedTuple):
    """A rule, and where it is written."""

    rule: SlurmRule
    file: str | None
    path: Place
    comment: str | None


def _number(value: object) -> int:
    if type(value) is not int:
        raise InvalidInputError(
            f"must be a whole JSON number, not {printable(json.dumps(value, default=repr), 60)}"
        )
    return value


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise InvalidInputError(f"must be a string, not {printable(json.dumps(value, default=repr), 60)}")
    return value


def _asn(value: object) -> int:
    return parse_asn(_number(value))


def _prefix(value: object) -> str:
    if "/" not in _text(value):
        raise InvalidInputError(f"{shown(value)} is not an IP prefix: it has no length")
    return format_prefix(*parse_prefix(value, strict=True))


def _base64(value: object) -> bytes:
    # The RFC wants the URL-safe alphabet and no padding, but files in use have all four spellings.
    if not (decoded := from_base64(_text(value))):
        raise InvalidInputError(f"{shown(value)} is not base64")
    return decoded


def _ski(value: object) -> bytes:
    if len(ski := _base64(value)) != SKI_BYTES:
        raise InvalidInputError(f"must be {SKI_BYTES} bytes in base64, but {shown(value)} is {len(ski)}")
    return ski


def _providers(value: object) -> list[int]:
    if not isinstance(value, list) or not value:
        raise InvalidInputError("must be an array of AS numbers; [0] says that there is no provider")
    asns = list(map(_asn, value))
    if asns != sorted(set(asns)):
        raise InvalidInputError("must be in ascending order, each AS number once")
    if asns[0] == 0 and len(asns) > 1:
        raise InvalidInputError("AS0 says that there is no provider, so it must stand alone")
    return asns


def _aspa(customer: int, providers: list[int]) -> Aspa:
    if customer in providers:
        raise InvalidInputError(f"AS{customer} is among its own providers")
    return Aspa(customer, providers)


_MEMBERS: dict[str, Callable[[object], Any]] = {
    "prefix": _prefix,
    "asn": _asn,
    "maxPrefixLength": _number,
    "SKI": _ski,
    "routerPublicKey": _base64,
    "customerAsn": _asn,
    "providerAsns": _providers,
    "comment": _text,
}


class _Array(NamedTuple):
    section: str
    name: str
    since: int
    kind: type
    required: tuple[str, ...]
    optional: tuple[str, ...]
    build: Callable[..., SlurmRule]
    """Takes the members in the order above."""
    values: Callable[[Any], tuple[Any, ...]] = tuple
    """The inverse of `build`."""


_ARRAYS = (
    _Array(FILTERS, "prefixFilters", 1, PrefixFilter, (), ("prefix", "asn"), PrefixFilter),
    _Array(FILTERS, "bgpsecFilters", 1, KeyFilter, (), ("SKI", "asn"), KeyFilter),
    _Array(FILTERS, "aspaFilters", 2, AspaFilter, ("customerAsn",), (), AspaFilter),
    _Array(
        ASSERTIONS, "prefixAssertions", 1, Vrp, ("prefix", "asn"), ("maxPrefixLength",),
        vrp_of_roa, lambda vrp: (vrp.prefix, vrp.asn, vrp.max_length),
    ),
    _Array(
        ASSERTIONS, "bgpsecAssertions", 1, RouterKey, ("SKI", "asn", "routerPublicKey"), (),
        RouterKey, lambda key: (key.ski, key.asn, key.key),
    ),
    _Array(
        ASSERTIONS, "aspaAssertions", 2, Aspa, ("customerAsn", "providerAsns"), (),
        _aspa, lambda aspa: (aspa.customer, list(aspa.providers)),
    ),
)  # fmt: skip


class SlurmParser:
    """Collects the entries of one document, and everything that is wrong with it.

    A problem that many entries of an array share is told once, so that it does not hide the others.
    """

    def __init__(self, document: object, file: str | None) -> None:
        self.entries: list[SlurmEntry] = []
        self._places: dict[tuple[Place, str], list[Place]] = {}
        """For each problem, where it occurs. The key has no index in its path."""
        self._complaints = 0
        self._file = file
        top = self._members(document, (), ("slurmVersion", FILTERS, ASSERTIONS))
        if "slurmVersion" not in top:
            return
        if type(version := top["slurmVersion"]) is not int or version not in (1, 2):
            self._complain(("slurmVersion",), f"must be the number 1 or 2, not {shown(version)}")
            return
        for section in (FILTERS, ASSERTIONS):
            if section in top:
                self._read_section(top[section], section, version)

    def _complain(self, path: Place, message: str) -> None:
        array = tuple(name.partition("[")[0] for name in path[1:2])
        self._places.setdefault(((*path[:1], *array, *path[2:]), message), []).append(path)
        self._complaints += 1

    @property
    def _gave_up(self) -> bool:
        return len(self._places) >= MOST_PROBLEMS or self._complaints >= _MOST_REPEATS

    @property
    def problems(self) -> list[Problem]:
        return [
            Problem(first, message + _repeats(others, self._gave_up), self._file)
            for (_, message), (first, *others) in self._places.items()
        ]

    def _members(self, value: object, path: Place, required: Place, optional: Place = ()) -> dict[str, Any]:
        """The known members of an object."""
        if not isinstance(value, dict):
            self._complain(path, "must be a JSON object")
            return {}
        known = required + optional
        for alias, name in _ALIASES.items():
            if alias in value and name in known and name not in value:
                value = {name if key == alias else key: member for key, member in value.items()}
        for name in islice((name for name in value if name not in known), MOST_PROBLEMS):
            self._complain((*path, printable(str(name), 60)), _unknown(str(name)[:60], known))
        for name in required:
            if name not in value:
                self._complain((*path, name), "is missing")
        return {name: value[name] for name in known if name in value}

    def _read_section(self, value: object, section: str, version: int) -> None:
        arrays = {a.name: a for a in _ARRAYS if a.section == section and a.since <= version}
        # Like Routinator, we take a version 2 file without its ASPA arrays.
        required, optional = (tuple(n for n, a in arrays.items() if a.since == since) for since in (1, 2))
        for name, listed in self._members(value, (section,), required, optional).items():
            if isinstance(listed, list):
                for at, entry in enumerate(listed):
                    if self._gave_up:
                        return
                    self._read_entry(entry, (section, f"{name}[{at}]"), arrays[name])
            else:
                self._complain((section, name), "must be an array")

    def _read_entry(self, value: object, path: Place, array: _Array) -> None:
        before = self._complaints
        members = self._members(value, path, array.required, (*array.optional, "comment"))
        misshapen = self._complaints
        for name in members:
            try:
                members[name] = _MEMBERS[name](members[name])
            except InvalidInputError as error:
                self._complain((*path, name), str(error))
        # An unknown member does not end the checks, or one in every entry would hide the bad entries.
        if self._complaints > misshapen or not members.keys() >= set(array.required):
            return
        names = array.required + array.optional
        if members.keys().isdisjoint(names):
            if misshapen == before:
                self._complain(path, f"needs {' or '.join(names)}")
            return
        try:
            rule = array.build(*map(members.get, names))
            self.entries.append(SlurmEntry(rule, self._file, path, members.get("comment")))
        except InvalidInputError as error:
            # Each member is well-formed alone, and only the last can be at odds with the others.
            self._complain((*path, names[-1]), str(error))


def _repeats(others: list[Place], incomplete: bool) -> str:
    if not others:
        return ""
    named = ", ".join(path[1] for path in others[:_NAMED_REPEATS])
    more = len(others) - _NAMED_REPEATS
    rest = f" and {'at least ' * incomplete}{more:,} more" if more > 0 else ""
    return f" (the same in {named}{rest})"


@lru_cache(maxsize=64)
def _unknown(name: str, known: Place) -> str:
    if _ALIASES.get(name) in known:
        return f"is another spelling of {_ALIASES[name]}; give only one of them"
    if name in ("aspaFilters", "aspaAssertions") and not any(k.startswith("aspa") for k in known):
        return "needs slurmVersion 2"
    by_lower = {member.lower(): member for member in known}
    from difflib import get_close_matches

    near = get_close_matches(name.lower(), by_lower, 1, 0.7)
    hint = f"did you mean {by_lower[near[0]]}?" if near else f"allowed here: {', '.join(known)}"
    return f"unknown member, which RFC 8416 makes an error; {hint}"


def write_document(rules: list[SlurmRule], comments: Mapping[SlurmRule, str]) -> dict[str, Any]:
    """A document of the lowest version that can hold `rules`."""
    version = 2 if any(isinstance(rule, Aspa | AspaFilter) for rule in rules) else 1
    document: dict[str, Any] = {"slurmVersion": version, FILTERS: {}, ASSERTIONS: {}}
    for array in _ARRAYS:
        if array.since <= version:
            entries = [_write_entry(array, rule, comments) for rule in rules if isinstance(rule, array.kind)]
            document[array.section][array.name] = entries
    return document


def _write_entry(array: _Array, rule: SlurmRule, comments: Mapping[SlurmRule, str]) -> dict[str, Any]:
    comment = comments.get(rule) if isinstance(rule, PrefixFilter | Vrp) else None
    return {
        name: base64.urlsafe_b64encode(value).decode().rstrip("=") if isinstance(value, bytes) else value
        for name, value in zip(array.required + array.optional, array.values(rule), strict=True)
        if value is not None
    } | ({"comment": comment} if comment else {})


def overlaps(entries: list[SlurmEntry]) -> Iterator[Problem]:
    """Where two files speak of the same addresses, router AS or ASPA customer (RFC 8416, section 4.2)."""
    claims = [(claim, entry) for entry in entries if (claim := _claim(entry.rule))]
    # Ranges nest or lie apart, so in this order each one need only be held against those still open.
    claims.sort(key=lambda pair: (pair[0].space, pair[0].first, -pair[0].last))
    widest: dict[str | None, tuple[_Claim, SlurmEntry]] = {}
    for claim, entry in claims:
        widest = {
            f: (c, e) for f, (c, e) in widest.items() if c.space == claim.space and c.last >= claim.first
        }
        for file, (held, other) in widest.items():
            if file != entry.file:
                message = f"{claim.text} overlaps {held.text} in {file} ({'.'.join(other.path)})"
                yield Problem(entry.path, f"{message}; RFC 8416 forbids files that overlap", entry.file)
        widest.setdefault(entry.file, (claim, entry))


class _Claim(NamedTuple):
    space: str
    first: int
    last: int
    text: str


def _claim(rule: SlurmRule) -> _Claim | None:
    if isinstance(rule, PrefixFilter | Vrp):
        if rule.prefix is None:
            return None
        family, address, length = parse_prefix(rule.prefix)
        return _Claim(f"IPv{family}", address, address + 2 ** (BITS[family] - length) - 1, rule.prefix)
    space, asn = (
        ("router", rule.asn) if isinstance(rule, KeyFilter | RouterKey) else ("customer", rule.customer)
    )
    return None if asn is None else _Claim(space, asn, asn, f"{space} AS{asn}")
