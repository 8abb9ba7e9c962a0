"""What reading an export gives."""

from dataclasses import dataclass

from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.tables.dataset import Dataset


@dataclass(frozen=True, slots=True, kw_only=True)
class Document:
    """One whole export. Times are Unix seconds, or `None` where the export states none."""

    records: Dataset
    """With trust anchors and expiry times. Records that have expired are still here."""
    dialect: str
    """The layout that was recognised, for people. Producers that share a layout share its name."""
    generated_at: float | None = None
    valid_until: float | None = None
    snapshot_id: SnapshotId | None = None
    """Of the supervisor that exported it."""
    premature: int = 0
    """How many records were left out because they were not valid yet at the time asked for."""
    skipped: int = 0
    """How many records were malformed."""
    problems: tuple[str, ...] = ()
    """The place and the fault of the first few of them."""
