"""The values that a journal holds: its entries, and the stretches of time that it covers.

An entry says what changed and why. That there is no entry for some time proves nothing, since the supervisor
may have been stopped. So a journal answers only for a moment inside a `Coverage`, in which no entry is
missing. Entries are ordered by their position and not by their time, because the clock can be set back.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import islice
from typing import Any, NamedTuple

from rpki_supervisor.model.events import Reason
from rpki_supervisor.model.records import RecordClass, record_to_dict
from rpki_supervisor.model.revision import ConfigRevision, SnapshotId
from rpki_supervisor.model.tables.dataset import Dataset, Delta

NO_CHANGE = Delta()


class JournalReason(StrEnum):
    """Why a journal has an entry, where the cause is not a `Reason` for a new snapshot."""

    STARTED = "started"
    STOPPED = "stopped"
    CLOCK_CHANGED = "clock_changed"
    """The system's date was set back, or far ahead. Later entries are dated by the new one."""
    RESUMED = "resumed"
    """Recording went on after writes were lost. The entry has the net change of the missing time."""
    ARCHIVE = "archive"
    """The entry was imported from exports, which `sources` names."""
    OLDEST = "oldest"
    """All that came before this entry has been dropped, to stay within `keep` or `max_bytes`."""


CAUSES: Mapping[str, str] = {
    Reason.DATA_CHANGED: "data",
    Reason.EXPIRED: "expiry",
    Reason.FAILOVER: "failover",
    Reason.CONFIGURATION_CHANGED: "config",
    Reason.HOLD_ENDED: "end of a hold",
    Reason.PINNED: "pin",
    Reason.UNPINNED: "end of a pin",
    JournalReason.STARTED: "start",
    JournalReason.STOPPED: "stop",
    JournalReason.CLOCK_CHANGED: "clock changed",
    JournalReason.RESUMED: "recording resumed",
    JournalReason.ARCHIVE: "archive",
    JournalReason.OLDEST: "oldest kept",
}
"""The reason of an entry, for people."""


@dataclass(frozen=True, kw_only=True)
class JournalEntry:
    """One step in a journal: when it happened, why, and which records came and went.

    Unlike a `SnapshotEvent`, a loss of data removes no records, since routers keep theirs. It shows as a
    class that is missing from `counts`. When the class returns, the entry has the difference from the
    records that were last there.
    """

    time: float
    """Unix seconds."""
    reason: Reason | JournalReason
    counts: Mapping[str, int] = field(default_factory=dict)
    """The size of the whole set after this step, for each class of records that was available."""
    sources: tuple[str, ...] = ()
    """The sources that were responsible, or the files of an archive."""
    group: str | None = None
    """The group that was active after this step."""
    snapshot_id: SnapshotId | None = None
    serial: int | None = None
    """The serial under which the RTR server offered this set to routers, if it did."""
    note: str = ""
    """More about the cause, such as who made a pin."""
    delta: Delta = field(default_factory=lambda: NO_CHANGE, repr=False)
    position: int = field(default=0, repr=False)
    """Grows from each entry to the next, even where the clock was set back."""

    @property
    def added(self) -> Dataset:
        """The records that came. They have no `expires`, which a journal does not record."""
        return self.delta.added

    @property
    def removed(self) -> Dataset:
        """The records that went."""
        return self.delta.removed

    @property
    def config_revision(self) -> ConfigRevision | None:
        """The revision of the config that was in effect; `None` for an archive."""
        return None if self.snapshot_id is None else self.snapshot_id.config_revision

    def to_dict(self, most_records: int | None = None) -> dict[str, Any]:
        """Plain JSON values. `most_records` cuts the lists of records short, but not their counts."""
        plain: dict[str, Any] = {
            "time": self.time,
            "reason": self.reason.value,
            "sources": list(self.sources),
            "group": self.group,
            "config_revision": self.config_revision and str(self.config_revision),
            "snapshot_id": self.snapshot_id and str(self.snapshot_id),
            "serial": self.serial,
            "note": self.note,
            "counts": dict(self.counts),
        }
        for side, records in ("added", self.added), ("removed", self.removed):
            plain[f"{side}_counts"] = records.counts()
            plain[side] = {
                name.value: list(map(record_to_dict, islice(table, most_records)))
                for name, table in records.tables().items()
            }
        return plain


class QueuedEntry(NamedTuple):
    """An entry on its way to the file."""

    entry: JournalEntry
    complete: frozenset[RecordClass] = frozenset()
    """The classes for which `entry.added` is the whole table. The writer works out their difference."""
    previous_end: float | None = None
    """For an entry that begins a coverage, until when the one before it is complete."""


class Ending(StrEnum):
    """Why a journal covers nothing after the end of a `Coverage`."""

    OPEN = "open"
    """The supervisor is still recording, or it was killed and has not been started since."""
    STOPPED = "stopped"
    KILLED = "killed"
    CLOCK_CHANGED = "clock_changed"
    WRITES_LOST = "writes_lost"
    ARCHIVE = "archive"


@dataclass(frozen=True, slots=True)
class Coverage:
    """A stretch of time, in Unix seconds, for each moment of which a journal can answer."""

    start: float
    end: float
    ending: Ending
    """Why it ends: `open`, `stopped`, `killed`, `clock_changed`, `writes_lost` or `archive`."""
    positions: range = field(repr=False)
    """The positions in the journal that the entries of this stretch may have."""

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values."""
        return {"start": self.start, "end": self.end, "ending": self.ending.value}
