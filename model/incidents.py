"""Describes a source or a group whose data the guard does not believe.

The status, events, the log, alerts and the status page all show the same `Incident`, which carries its own
sentences so that they all say the same. It holds counts and a few names but no records, so it stays small
however large the loss is.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from rpki_supervisor.model.tables.vrp_counts import count_by_family, count_by_trust_anchor, largest_origins
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.text.printable import printable

IncidentKind = Literal["loss", "collapse", "short", "frozen"]

_MOST_NAMES = 8
_MOST_ORIGINS = 5


@dataclass(frozen=True, slots=True)
class Breakdown:
    """Which VRPs are missing. Each mapping gives the number of VRPs by name, with the largest first."""

    trust_anchors: Mapping[str, int] = field(default_factory=dict)
    """The missing VRPs by trust anchor. It is empty unless some source names their trust anchors."""
    families: Mapping[str, int] = field(default_factory=dict)
    origins: Mapping[str, int] = field(default_factory=dict)
    """The missing VRPs of the five origins that miss the most."""

    @classmethod
    def of(cls, vrps: VrpTable, namers: Iterable[VrpTable] = ()) -> "Breakdown":
        """Count `vrps`. The tables in `namers` are asked for the trust anchors that `vrps` do not name."""
        anchors = list(count_by_trust_anchor(vrps, namers).items())[:_MOST_NAMES]
        names = {printable(name, 80): size for name, size in anchors}
        return cls(names, count_by_family(vrps), largest_origins(vrps, _MOST_ORIGINS))

    def describe(self) -> str:
        """One sentence, or nothing if no VRP was counted."""
        if self.trust_anchors:
            rest = sum(self.families.values()) - sum(self.trust_anchors.values())
            others = f", and {rest:,} more" if rest > 0 else ""
            return f"By trust anchor, the missing VRPs are: {_listed(self.trust_anchors)}{others}."
        if self.families:
            families, origins = _listed(self.families), _listed(self.origins)
            return f"By family, the missing VRPs are: {families}. The largest origins are: {origins}."
        return ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Incident:
    """A source or a group that answers, but whose data the guard does not believe."""

    kind: IncidentKind
    """A source has a `loss` or a `collapse`, or is `frozen`. A group is `short`."""
    group: str
    source: str | None
    """The id of the source, or `None` for a short group."""
    since: float
    """When it began, in Unix seconds."""
    count: int
    """The VRPs that the source or the group has now, without AS0 records."""
    expected: int
    """The count that it is compared with: its own highest, or that of the other source or group."""
    held: int = 0
    """The withdrawn records that are still served."""
    ends_at: float | None = None
    """When the hold ends, or when the old data of a collapsed source expires, in Unix seconds."""
    breakdown: Breakdown = field(default_factory=Breakdown)
    cause: str
    """What was seen, in whole sentences."""
    ends: str
    """What is being done about it, and what ends it."""
    action: str
    """What the operator can do."""
    command: str
    """The command that accepts the data as it is."""

    @property
    def size(self) -> int:
        """How many VRPs are missing. Those that a source has added since its loss do not make up for it."""
        lost = sum(self.breakdown.families.values()) if self.kind == "loss" else 0
        return max(self.expected - self.count, lost)

    @property
    def key(self) -> tuple[str, str]:
        """The kind, and the id of the source or group. It stays the same while the incident lasts."""
        return self.kind, self.source or self.group

    def describe(self) -> str:
        """The cause, the end and the action, as one paragraph."""
        return f"{self.cause} {self.ends} {self.action}"


def _listed(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {size:,}" for name, size in sizes.items())
