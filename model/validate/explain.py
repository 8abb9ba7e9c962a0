"""Why a route has its verdict, as values that survive a trip through JSON.

The verdict comes from the same index that `validate` asks, so an explanation cannot disagree with it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rpki_supervisor.model.packing import checking, from_plain, to_dict
from rpki_supervisor.model.records import RecordClass, Vrp
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.slurm.slurm_rules import PrefixRule, Slurm
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.text.asns import OriginLike, parse_origin
from rpki_supervisor.model.text.prefixes import PrefixLike, format_prefix, parse_prefix
from rpki_supervisor.model.validate.rov import VrpIndex
from rpki_supervisor.model.validate.verdicts import Validity

_VRP_LISTS = ("covering", "filtered")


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
    rules: tuple[PrefixRule, ...] = ()
    """The SLURM assertion that adds it or, if it is among the `filtered`, the filters that remove it."""
    held: tuple[str, ...] = ()
    """Those of `sources` that have withdrawn it, and for which the guard is holding it."""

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
    filtered: tuple[CoveringVrp, ...] = ()
    """The VRPs of the sources that would cover the route, had SLURM filters not removed them."""

    @property
    def vrps(self) -> tuple[Vrp, ...]:
        """The covering VRPs alone."""
        return tuple(item.vrp for item in self.covering)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values. The fields of each covering VRP stand beside those that say how it compares."""
        plain = to_dict(self)
        for name in _VRP_LISTS:
            pairs = zip(getattr(self, name), plain[name], strict=True)
            plain[name] = [item.pop("vrp") | {"matches": c.matches} | item for c, item in pairs]
        return plain

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> "Explanation":
        """The inverse of `to_dict`. Raises `InvalidInputError`."""
        with checking("explanation"):
            lists = {
                name: [{**item, "vrp": _vrp_in(item)} for item in plain[name]]
                for name in _VRP_LISTS
                if name in plain
            }
            return from_plain({**plain, **lists}, cls)


def _vrp_in(plain: Mapping[str, Any]) -> Vrp:
    return Vrp(plain["prefix"], plain["max_length"], plain["asn"], plain.get("ta"), plain.get("expires"))


def explain(
    index: VrpIndex,
    sources: Mapping[str, Dataset],
    slurm: Slurm | None,
    prefix: PrefixLike,
    origin: OriginLike,
    snapshot_id: SnapshotId,
    held: Mapping[str, VrpTable],
) -> Explanation:
    family, address, length = parse_prefix(prefix)
    asn = parse_origin(origin)
    tables = {name: records.table(RecordClass.VRPS) for name, records in sorted(sources.items())}

    def compared(vrp: Vrp, rules: tuple[PrefixRule, ...]) -> CoveringVrp:
        return CoveringVrp(
            vrp,
            asn_matches=vrp.asn == asn != 0,
            length_fits=length <= vrp.max_length,
            sources=tuple(name for name, table in tables.items() if vrp in table),
            local=any(rule.kind == "assertion" for rule in rules),
            rules=rules,
            held=tuple(name for name, table in sorted(held.items()) if vrp in table),
        )

    in_effect = list(index.covering(prefix))
    asserted = VrpTable.EMPTY if slurm is None else slurm.assertions.table(RecordClass.VRPS)
    covering = tuple(
        compared(vrp, slurm.rules_for(vrp) if slurm and vrp in asserted else ()) for vrp in in_effect
    )
    filtered: tuple[CoveringVrp, ...] = ()
    if slurm is not None:
        supplied = {vrp for table in tables.values() for vrp in table.covering(prefix)}
        absent = sorted(vrp for vrp in supplied.difference(in_effect) if vrp not in asserted)
        filtered = tuple(compared(vrp, rules) for vrp in absent if (rules := slurm.rules_for(vrp)))
    verdict: Validity = index.validate(prefix, asn)
    reason = _reason(covering, asn, length) + _slurm_remark(covering, filtered) + _note_on_holds(covering)
    return Explanation(
        format_prefix(family, address, length), asn, verdict, reason, covering, snapshot_id, filtered
    )


def _slurm_remark(covering: tuple[CoveringVrp, ...], filtered: tuple[CoveringVrp, ...]) -> str:
    """Name a rule without which a route that is not valid would have another verdict."""
    if any(item.matches for item in covering):
        return ""
    if decisive := [item for item in filtered if item.matches or not covering]:
        item = max(decisive, key=lambda item: item.matches)
        return f"; {item.vrp} was removed by {item.rules[0]}"
    if covering and all(item.local and not item.sources for item in covering):
        return f"; {covering[0].vrp} was added by {covering[0].rules[0]}"
    return ""


def _reason(covering: tuple[CoveringVrp, ...], origin: int | None, length: int) -> str:
    if not covering:
        return "no VRP covers the prefix"
    for item in covering:
        if item.matches:
            return (
                f"matched by {item.vrp}"
                + (", a local assertion" if item.local else "")
                + "".join(f' ("{rule.comment}")' for rule in item.rules if rule.comment)
            )
    if allowed := [item.vrp.max_length for item in covering if item.asn_matches]:
        return f"/{length} is longer than the max length of /{max(allowed)} that AS{origin} is allowed"
    if not any(item.vrp.asn for item in covering):
        return "only AS0 VRPs cover the prefix, so nobody may originate it"
    if origin is None:
        return "the prefix is covered, and a route without an origin AS (an AS_SET) matches no VRP"
    return f"no covering VRP authorises AS{origin}"


def _note_on_holds(covering: tuple[CoveringVrp, ...]) -> str:
    """Say so if the verdict rests on VRPs that no source has any more."""
    deciding = [item for item in covering if item.matches] or covering
    if not deciding or not all(
        item.held and item.held == item.sources and not item.local for item in deciding
    ):
        return ""
    sources = ", ".join(sorted({source for item in deciding for source in item.held}))
    which = "that VRP" if len(deciding) == 1 else "those VRPs"
    return f"; source {sources} has withdrawn {which}, and the withdrawal is held"
