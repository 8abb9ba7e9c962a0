"""The ledger says what became of each setting that was changed.

It is part of the status, which many may read. So it names paths and error codes, and holds neither values nor
the text of errors, since those may contain secrets.
"""

from dataclasses import dataclass, replace
from typing import Literal

LedgerState = Literal["pending", "applied_live", "rejected", "queued_for_reload"]

DEFAULT_RECORD_LIMIT = 1024
RELOAD_REQUIRED = "daemon_reload_required"
SCOPE_UNAVAILABLE = "change_scope_unavailable"


@dataclass(frozen=True, slots=True)
class LedgerRecord:
    """What last became of a change to one path, for one target: a source's incarnation, or the daemon."""

    path: tuple[str, ...]
    """Empty if the files have changed and it is not known where."""
    revision: int
    """The revision that made the change, or that was current when it was queued or rejected."""
    state: LedgerState
    reason: str | None = None
    """A code: why it is queued, or that of the error that rejected it."""
    source_id: str | None = None
    incarnation: int | None = None


@dataclass(frozen=True, slots=True)
class Ledger:
    """The records of this epoch, oldest first. A missing record proves nothing."""

    records: tuple[LedgerRecord, ...] = ()
    record_limit: int = DEFAULT_RECORD_LIMIT
    truncated: bool = False
    """Older records were dropped to stay within the limit."""

    def of_daemon(self) -> "Ledger":
        """The same ledger without the records of sources."""
        return replace(self, records=tuple(r for r in self.records if r.incarnation is None))


@dataclass(frozen=True, slots=True)
class LeftOff:
    """A source or listener that a degraded start left off, and what is wrong with it."""

    path: tuple[str, ...]
    problems: tuple[str, ...]
