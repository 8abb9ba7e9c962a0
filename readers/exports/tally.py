"""The count of a document's records, and the rules that refuse it whole."""

from collections.abc import Callable
from typing import Final

from rpki_supervisor.model.errors import InvalidInputError, ResourceLimitError
from rpki_supervisor.model.text.printable import printable

NAMED_PROBLEMS: Final = 10

_SMALLEST_RECORD: Final = 8


class Tally:
    """Counts the records of one document of `size` bytes, as they are read."""

    def __init__(self, size: int, max_records: int, check: Callable[[], None], as_of: float | None) -> None:
        self.check = check
        self.as_of = as_of
        self.premature = 0
        self.seen = 0
        self.skipped = 0
        self.problems: list[str] = []
        self._max_records = max_records
        # With this many malformed records, no rest of the document could bring them under 1%.
        self._hopeless = max(1000, min(max_records, size // _SMALLEST_RECORD) // 99 + 1)

    def count(self, records: int) -> None:
        """Note that many more records, good or not. This is also where a cancellation is noticed."""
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
        if self.skipped > self._hopeless:
            raise self._refusal(f"more than {self._hopeless:,}")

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
