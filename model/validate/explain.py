"""Why a route has its verdict, as values that survive a trip through JSON.

The verdict comes from the same index that `validate` asks, so an explanation cannot disagree with it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rpki_supervisor.model.packing import checking, from_plain, to_dict
from rpki_supervisor.model.records import RecordClass, Vrp
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.slurm.rules import Slurm
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.text.asns import OriginLike, parse_origin
from rpki_supervisor.model.text.prefixes import PrefixLike, format_prefix, parse_prefix
from rpki_supervisor.model.validate.rov import VrpIndex
from rpki_supervisor.model.validate.verdicts import Validity


@dataclass(frozen=True, slots=True)
class CoveringVrp:
    """A VRP whose prefix covers the route, how it compares, and where it comes from."""

    vrp: Vrp
    asn_matches: bool
    """Whether the VRP names the route's origin. It is never true for AS0."""
    length_fits: bool
    sources: tuple[str, ...]
    """The ids of the sources that hold it."""
    local: bool
    """Whether a SLURM file asserts it."""

    @property
    def matches(self) -> bool:
        return self.asn_matches and self.length_fits


@dataclass(frozen=True, slots=True)
class Explanation:
    """A route's verdict, a sentence that gives the `reason`, and every VRP that covers the route."""

    prefix: str
    origin: int | None
    verdict: Validity
    reason: str
    covering: tuple[CoveringVrp, ...]
    snapshot_id: SnapshotId

    @property
    def vrps(self) -> tuple[Vrp, ...]:
        """The covering VRPs alone."""
        return tuple(item.vrp for item in self.covering)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values. The fields of each covering VRP stand beside those that say how it compares."""
        plain = to_dict(self)
        pairs = zip(self.covering, plain["covering"], strict=True)
        return plain | {"covering": [item.pop("vrp") | {"matches": c.matches} | item for c, item in pairs]}

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> "Explanation":
        """The inverse of `to_dict`. Raises `InvalidInputError`."""
        with checking("explanation"):
            covering = [{**item, "vrp": _vrp_in(item)} for item in plain["covering"]]
            return from_plain({**plain, "covering": covering}, cls)


def _vrp_in(plain: Mapping[str, Any]) -> Vrp:
    return Vrp(plain["prefix"], plain["max_length"], plain["asn"], plain.get("ta"), plain.get("expires"))


def explain(
    index: VrpIndex,
    sources: Mapping[str, Dataset],
    slurm: Slurm | None,
    prefix: PrefixLike,
    origin: OriginLike,
    snapshot_id: SnapshotId,
) -> Explanation:
    family, address, length = parse_prefix(prefix)
    asn = parse_origin(origin)
    tables = {name: records.table(RecordClass.VRPS) for name, records in sorted(sources.items())}
    covering = tuple(
        CoveringVrp(
            vrp,
            asn_matches=vrp.asn == asn != 0,
            length_fits=length <= vrp.max_length,
            sources=tuple(name for name, table in tables.items() if vrp in table),
            local=slurm is not None and vrp in slurm.assertions.table(RecordClass.VRPS),
        )
        for vrp in index.covering(prefix)
    )
    text = format_prefix(family, address, length)
    verdict: Validity = index.validate(prefix, asn)
    return Explanation(text, asn, verdict, _reason(covering, asn, length), covering, snapshot_id)


def _reason(covering: tuple[CoveringVrp, ...], origin: int | None, length: int) -> str:
    if not covering:
        return "no VRP covers the prefix"
    for item in covering:
        if item.matches:
            return f"matched by {item.vrp}" + (", a local assertion" if item.local else "")
    if allowed := [item.vrp.max_length for item in covering if item.asn_matches]:
        return f"/{length} is longer than the max length of /{max(allowed)} that AS{origin} is allowed"
    if not any(item.vrp.asn for item in covering):
        return "only AS0 VRPs cover the prefix, so nobody may originate it"
    if origin is None:
        return "the prefix is covered, and a route without an origin AS (an AS_SET) matches no VRP"
    return f"no covering VRP authorises AS{origin}"
