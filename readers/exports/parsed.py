"""What every format's parser produces: a `Document`, and on the way a `Tally` of its records.

One malformed record should not cost the whole export, but many of them mean that we misread it. So a parser
skips what is malformed and tells the tally, and the tally refuses the document past 1%.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from rpki_supervisor.model.errors import InvalidInputError, ResourceLimitError
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.tables.vrp_starts import VrpStarts
from rpki_supervisor.model.text.printable import printable

NAMED_PROBLEMS: Final = 10

_SMALLEST_RECORD: Final = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class Document:
    """One whole export. Times are Unix seconds, or `None` where the export states none."""

    records: Dataset
    """The records, with their trust anchors and expiry times. Those that have expired are still here."""
    dialect: str
    """The layout that was recognised, for people. Producers that share a layout share its name."""
    generated_at: float | None = None
    valid_until: float | None = None
    snapshot_id: SnapshotId | None = None
    """The snapshot that it was written from, if another supervisor exported it."""
    premature: int = 0
    """How many records were left out because they were not valid yet at the time asked for."""
    not_before: VrpStarts = field(default_factory=VrpStarts)
    """For an export that was read with `dated`, the VRPs among `records` that start after its time."""
    skipped: int = 0
    """How many records were malformed."""
    problems: tuple[str, ...] = ()
    """The place and the fault of the first few malformed records."""


class Tally:
    """Counts the records of one document of `size` bytes, as they are read.

    `check` raises if the reading was cancelled. `as_of` is the time for which the document is read, if any.
    `dated` is given by an import, which wants to know the VRPs that start after the document's time. It is
    the time to take if the document states none.
    """

    def __init__(
        self,
        size: int,
        max_records: int,
        check: Callable[[], None],
        as_of: float | None,
        dated: float | None = None,
    ) -> None:
        self.check = check
        self.as_of, self.dated = as_of, dated
        self.premature = 0
        self.seen = 0
        self.skipped = 0
        self.problems: list[str] = []
        self._max_records = max_records
        # With this many malformed records, no rest of the document could bring them under 1%.
        self._most_skipped = max(1000, min(max_records, size // _SMALLEST_RECORD) // 99 + 1)

    def count(self, records: int) -> None:
        """Count so many more records, good or not. Raises past `max_records`, or if cancelled."""
        self.check()
        self.seen += records
        self.check_limit(self.seen)

    def check_limit(self, records: int) -> None:
        check_record_limit(records, self._max_records)

    def skip(self, place: str, reason: object) -> None:
        """Note that one of the counted records is malformed."""
        self.skipped += 1
        if len(self.problems) < NAMED_PROBLEMS:
            self.problems.append(printable(f"{place}: {reason}"))
        if self.skipped > self._most_skipped:
            raise self._refusal(f"more than {self._most_skipped:,}")

    def is_premature(self, not_before: float) -> bool:
        """Whether a record that starts then was not valid yet at `as_of`. If so, it is counted as such."""
        premature = self.as_of is not None and not_before > self.as_of
        self.premature += premature
        return premature

    def finish(self) -> None:
        """Raise `InvalidInputError` if over 1% of the records were malformed."""
        if self.skipped * 100 > self.seen:
            raise self._refusal(f"{self.skipped:,} of {self.seen:,}")

    def _refusal(self, amount: str) -> InvalidInputError:
        return InvalidInputError(f"over 1% of the records are malformed ({amount}), as {self.problems[0]}")


def check_record_limit(records: int, max_records: int) -> None:
    if records > max_records:
        raise ResourceLimitError(f"the document has more records than max_records ({max_records:,})")
