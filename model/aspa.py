"""ASPA verification of one AS path (draft-ietf-sidrops-aspa-verification).

A path is valid if it can be an up-ramp from the origin, each hop from a customer to its provider,
and, only where it came from a provider, a down-ramp to the neighbor with at most one hop between them.
"""

from dataclasses import asdict, dataclass
from enum import StrEnum
from itertools import pairwise
from typing import Any

from rpki_supervisor.model.asns import AsnLike, parse_asn
from rpki_supervisor.model.aspa_table import AspaTable
from rpki_supervisor.model.columns import is_null, shown
from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.packing import checking
from rpki_supervisor.model.paths import AsPathLike, parse_path
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.verdicts import PathValidity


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
        try:
            return cls(str(value).strip().lower().replace("_", "-"))
        except ValueError:
            raise InvalidInputError(f"{shown(value)} is not a role; use one of {', '.join(cls)}") from None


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
        return {
            "path": list(self.path),
            "role": self.role.value,
            "neighbor": self.neighbor,
            "verdict": self.verdict.value,
            "reason": self.reason,
            "hops": [asdict(hop) | {"providers": hop.providers and list(hop.providers)} for hop in self.hops],
            "snapshot_id": str(self.snapshot_id),
        }

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> "PathExplanation":
        """The inverse of `to_dict`. Raises `InvalidInputError`."""
        with checking("path explanation"):
            hops = tuple(
                Hop(h["customer"], h["provider"], h["direction"], h["providers"] and tuple(h["providers"]))
                for h in plain["hops"]
            )
            return cls(
                tuple(plain["path"]),
                Role(plain["role"]),
                plain["neighbor"],
                PathValidity(plain["verdict"]),
                plain["reason"],
                hops,
                SnapshotId.parse(plain["snapshot_id"]),
            )


def parse_neighbor(value: object) -> int | None:
    """A neighbor's AS number, or `None` if it is not known. Raises `InvalidInputError`."""
    try:
        return None if is_null(value) else parse_asn(value)
    except InvalidInputError as error:
        raise InvalidInputError(f"neighbor: {error}") from None


def explain_path(
    aspas: AspaTable, path: AsPathLike, role: Role | str, neighbor: AsnLike | None, snapshot_id: SnapshotId
) -> PathExplanation:
    asns, _, flaw = parse_path(path)
    role, sender = Role.parse(role), parse_neighbor(neighbor)
    # A transparent route server does not put itself in the path.
    if not flaw and sender not in (None, asns[0]) and role is not Role.ROUTE_SERVER:
        flaw = f"the path starts with AS{asns[0]}, not with the neighbor AS{sender}"
    if flaw:
        return PathExplanation(asns, role, sender, PathValidity.INVALID, flaw, (), snapshot_id)
    verdict, hops = _check_ramps(aspas, asns, downstream=role is Role.PROVIDER)
    reason = "; ".join(dict.fromkeys(map(str, hops))) or "every hop that needs an ASPA's word has it"
    return PathExplanation(asns, role, sender, verdict, reason, hops, snapshot_id)


def _check_ramps(
    aspas: AspaTable, asns: tuple[int, ...], *, downstream: bool
) -> tuple[PathValidity, tuple[Hop, ...]]:
    ramps = [_unattested(aspas, asns[::-1], "up")]
    if downstream:
        ramps.append(_unattested(aspas, asns, "down"))
    denied = [{at: hop for at, hop in ramp.items() if hop.providers is not None} for ramp in ramps]
    for verdict, obstacles in ((PathValidity.INVALID, denied), (PathValidity.UNKNOWN, ramps)):
        lengths = [min(ramp, default=len(asns)) for ramp in obstacles]
        if (gap := len(asns) - sum(lengths)) > 0:
            # Only obstacles short of the other ramp's end stand in the way.
            ends = zip(obstacles, lengths, strict=True)
            return verdict, tuple(hop for ramp, end in ends for at, hop in ramp.items() if at < end + gap)
    return PathValidity.VALID, ()


def _unattested(aspas: AspaTable, walk: tuple[int, ...], direction: str) -> dict[int, Hop]:
    """The hops of `walk` that do not lead to a listed provider, by how many ASes come before."""
    hops = {}
    for at, (customer, provider) in enumerate(pairwise(walk), 1):
        aspa = aspas.get(customer)
        if aspa is None or provider not in aspa.providers:
            hops[at] = Hop(customer, provider, direction, None if aspa is None else aspa.providers)
    return hops
