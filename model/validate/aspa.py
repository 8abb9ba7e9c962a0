"""ASPA verification of one AS path (draft-ietf-sidrops-aspa-verification).

A path is valid if it can be an up-ramp from the origin, each hop from a customer to its provider,
and, only where it came from a provider, a down-ramp to the neighbor with at most one hop between them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from typing import Any

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.packing import from_plain, to_dict
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.tables.aspa_table import AspaTable
from rpki_supervisor.model.text.asns import AsnLike, parse_asn
from rpki_supervisor.model.text.columns import is_null, shown
from rpki_supervisor.model.validate.paths import AsPath, AsPathLike, parse_path
from rpki_supervisor.model.validate.verdicts import PathValidity


class Role(StrEnum):
    """What the neighbor that sent a route is to us."""

    CUSTOMER = "customer"
    PEER = "peer"
    PROVIDER = "provider"
    ROUTE_SERVER = "route-server"
    RS_CLIENT = "rs-client"

    @classmethod
    def parse(cls, value: object) -> "Role":
        """Raises `InvalidInputError`."""
        if isinstance(value, str) and value in _ROLES:
            return _ROLES[value]
        try:
            return cls(str(value).strip().lower().replace("_", "-"))
        except ValueError:
            raise InvalidInputError(f"{shown(value)} is not a role; use one of {', '.join(cls)}") from None


_ROLES = {role.value: role for role in Role}
_FAILURES = PathValidity.INVALID, PathValidity.UNKNOWN


@dataclass(frozen=True, slots=True)
class Hop:
    """A step of a path that would have to lead from `customer` to its `provider`, and is not attested to."""

    customer: int
    provider: int
    direction: str
    """"up" from the origin, or "down" to the neighbor."""
    providers: tuple[int, ...] | None
    """What the customer's ASPA lists instead; `None` if it has no ASPA."""

    def __str__(self) -> str:
        if self.providers is None:
            return f"AS{self.customer} has no ASPA"
        return f"AS{self.customer} does not list AS{self.provider} as a provider"


@dataclass(frozen=True, slots=True)
class PathExplanation:
    """A path's verdict, a sentence that gives the `reason`, and the offending `hops`.

    For an invalid path these are the hops that an ASPA denies; for an unknown one, those that no
    ASPA confirms. `path` is the AS numbers that were checked, without prepends.
    """

    path: tuple[int, ...]
    role: Role
    neighbor: int | None
    verdict: PathValidity
    reason: str
    hops: tuple[Hop, ...]
    snapshot_id: SnapshotId

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values."""
        return to_dict(self)

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> "PathExplanation":
        """The inverse of `to_dict`. Raises `InvalidInputError`."""
        return from_plain(plain, cls)


def parse_neighbor(value: object) -> int | None:
    """A neighbor's AS number, or `None` if it is not known. Raises `InvalidInputError`."""
    try:
        return None if is_null(value) else parse_asn(value)
    except InvalidInputError as error:
        raise InvalidInputError(f"neighbor: {error}") from None


def verify_path(
    aspas: AspaTable, path: AsPathLike, role: Role | str, neighbor: AsnLike | None
) -> PathValidity:
    return _verify(aspas, parse_path(path), Role.parse(role), parse_neighbor(neighbor))[0]


def explain_path(
    aspas: AspaTable, path: AsPathLike, role: Role | str, neighbor: AsnLike | None, snapshot_id: SnapshotId
) -> PathExplanation:
    parsed, role, neighbor_asn = parse_path(path), Role.parse(role), parse_neighbor(neighbor)
    verdict, flaw, offending = _verify(aspas, parsed, role, neighbor_asn)
    hops = tuple(offending)
    if verdict is PathValidity.VALID:
        reason = _why_valid(aspas, parsed.asns, role)
    elif flaw or len(aspas):
        reason = flaw or "; ".join(dict.fromkeys(map(str, hops)))
    else:
        # To say that an AS has no ASPA would mislead: it may have one that the sources do not pass on.
        reason = "the data has no ASPAs at all, so no hop can be checked"
    return PathExplanation(parsed.asns, role, neighbor_asn, verdict, reason, hops, snapshot_id)


def _why_valid(aspas: AspaTable, asns: tuple[int, ...], role: Role) -> str:
    """Name the ASPAs that a valid path rests on, or say why it needs none."""
    if len(asns) == 1:
        return "the path has only one AS, so no ASPA is needed"
    if len(asns) == 2 and role is Role.PROVIDER:
        return "a provider may pass on a route from any of its neighbors, so no ASPA is needed"
    climbed = next(iter(_obstacles(aspas, asns[::-1])[1]), len(asns))
    up, down = asns[::-1][:climbed], asns[: len(asns) - climbed]
    facts = [f"AS{a} lists AS{b} as a provider" for ramp in (up, down) for a, b in pairwise(ramp)]
    if down:
        facts.append(f"the hop from AS{up[-1]} to AS{down[-1]} is the top of the path, and needs no ASPA")
    return "; ".join(facts)


def _verify(
    aspas: AspaTable, path: AsPath, role: Role, neighbor_asn: int | None
) -> tuple[PathValidity, str | None, Iterable[Hop]]:
    """The verdict, and a flaw or the offending hops. These are made only if someone iterates them."""
    asns, _, flaw = path
    # A transparent route server does not put itself in the path.
    if not flaw and neighbor_asn not in (None, asns[0]) and role is not Role.ROUTE_SERVER:
        flaw = f"the path starts with AS{asns[0]}, not with the neighbor AS{neighbor_asn}"
    if flaw:
        return PathValidity.INVALID, flaw, ()
    up = _obstacles(aspas, asns[::-1])
    # Upstream the down-ramp has no length.
    down = _obstacles(aspas, asns) if role is Role.PROVIDER else ([0], [0])
    for kind, verdict in enumerate(_FAILURES):
        ups, downs = up[kind], down[kind]
        if ups and downs and ups[0] + downs[0] < len(asns):
            return verdict, None, _offending(aspas, asns, ups, downs)
    return PathValidity.VALID, None, ()


def _obstacles(aspas: AspaTable, walk: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """The hops of `walk` that an ASPA denies, and those that none confirms, by how many ASes come before."""
    denied, unattested = [], []
    for at in range(1, len(walk)):
        aspa = aspas.get(walk[at - 1])
        if aspa is None or walk[at] not in aspa.providers:
            unattested.append(at)
            if aspa is not None:
                denied.append(at)
    return denied, unattested


def _offending(aspas: AspaTable, asns: tuple[int, ...], ups: list[int], downs: list[int]) -> Iterator[Hop]:
    """Only obstacles short of the other ramp's end stand in the way."""
    for direction, walk, places, other in ("up", asns[::-1], ups, downs), ("down", asns, downs, ups):
        for at in places:
            if 0 < at < len(asns) - other[0]:
                aspa = aspas.get(walk[at - 1])
                yield Hop(walk[at - 1], walk[at], direction, None if aspa is None else aspa.providers)
