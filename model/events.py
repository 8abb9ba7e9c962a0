"""The event that tells a subscriber how one snapshot differs from the one before.

A subscriber that starts from a snapshot and applies every event has exactly the records of the newest
snapshot. Each event names the snapshot before it, so a gap can be noticed.
"""

from dataclasses import dataclass
from enum import StrEnum

from rpki_supervisor.model.incidents import Incident
from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.revision import ConfigRevision, SnapshotId
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.tables.dataset import Delta, DeltaSide


class Reason(StrEnum):
    """Why there is a new snapshot."""

    CONFIGURATION_CHANGED = "configuration_changed"
    DATA_CHANGED = "data_changed"
    RENEWED = "renewed"
    """The records are the same, but have a later deadline or come from other sources."""
    EXPIRED = "expired"
    FAILOVER = "failover"
    """Another group is active. A failback has this reason too."""
    HOLD_ENDED = "hold_ended"
    """Records that the guard was holding have been withdrawn."""
    PINNED = "pinned"
    """A pin has begun, or has replaced another."""
    UNPINNED = "unpinned"
    """A pin was lifted, or its time was up."""
    INCIDENT = "incident"
    """The records are the same, but an incident has begun or ended."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SnapshotEvent:
    """The step from one snapshot to the next. Apply `removed` first, then `added`.

    A class that is not available counts as holding no records, so replaying the events gives the
    records of the newest snapshot. Check `capabilities` before treating that as "not found".
    """

    reason: Reason
    time: float
    snapshot_id: SnapshotId
    previous_snapshot_id: SnapshotId
    active_group: str | None
    previous_group: str | None
    capabilities: frozenset[RecordClass]
    revalidate: frozenset[RecordClass]
    """Classes that came or went whole: every verdict that rests on one has to be made again."""
    expires_at: float | None
    delta: Delta
    incidents: tuple[Incident, ...] = ()
    """The losses, collapses, short groups and frozen sources at the time of the new snapshot."""

    @property
    def added(self) -> DeltaSide:
        """The records that came."""
        return self.delta.added

    @property
    def removed(self) -> DeltaSide:
        """The records that went."""
        return self.delta.removed

    @property
    def config_revision(self) -> ConfigRevision:
        """The config revision of the new snapshot."""
        return self.snapshot_id.config_revision

    @property
    def epoch(self) -> str:
        """Names one start of the supervisor. Sequences of different epochs do not compare."""
        return self.config_revision.epoch

    @property
    def sequence(self) -> int:
        """The number of the new snapshot.

        Numbers may be skipped, so look for gaps with `previous_snapshot_id`.
        """
        return self.snapshot_id.sequence

    @property
    def previous_revision(self) -> ConfigRevision:
        """The config revision of the snapshot before this event."""
        return self.previous_snapshot_id.config_revision


def event_between(
    before: Snapshot,
    after: Snapshot,
    reason: Reason,
    time: float,
    incidents: tuple[Incident, ...] = (),
    incidents_changed: bool = False,
) -> SnapshotEvent:
    """The event that leads from `before` to `after`. It compares whole tables, unless the two share them."""
    delta = before.view.records.diff(after.view.records)
    revalidate = before.capabilities ^ after.capabilities
    if reason is Reason.DATA_CHANGED and not delta and not revalidate:
        reason = Reason.INCIDENT if incidents_changed else Reason.RENEWED
    return SnapshotEvent(
        reason=reason,
        time=time,
        snapshot_id=after.snapshot_id,
        previous_snapshot_id=before.snapshot_id,
        active_group=after.group,
        previous_group=before.group,
        capabilities=after.capabilities,
        revalidate=revalidate,
        expires_at=after.expires_at,
        delta=delta,
        incidents=incidents,
    )
