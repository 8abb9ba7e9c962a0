"""Keeping the ledger, which says what became of each changed setting since the supervisor started.

There is one record for each path and target, and their number is bounded. A source's record counts as
applied only when that same incarnation has acknowledged the revision.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from rpki_supervisor.config.schema.diff import Change, Effect
from rpki_supervisor.model.ledger import DEFAULT_RECORD_LIMIT, Ledger, LedgerRecord
from rpki_supervisor.model.status import Status
from rpki_supervisor.state.sources.source_state import SourceState

_FOR_THE_SOURCE = (Effect.ADD, Effect.REPLACE, Effect.FRESHNESS, Effect.RETUNE)


class LedgerWriter:
    """Keeps the records of the ledger. Any thread may use it, and no call takes long."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: dict[tuple[tuple[str, ...], int | None], LedgerRecord] = {}
        self._limit = DEFAULT_RECORD_LIMIT
        self._truncated = False

    def set_limit(self, limit: int) -> None:
        self._limit = limit
        self.write()

    def write(
        self, records: Iterable[LedgerRecord] = (), *, ending: Callable[[LedgerRecord], bool] | None = None
    ) -> None:
        """Drop the records that `ending` picks, and add `records`. One that is already queued is kept."""
        with self._lock:
            if ending is not None:
                self._records = {key: record for key, record in self._records.items() if not ending(record)}
            for record in records:
                key = record.path, record.incarnation
                held = self._records.get(key)
                if held is None or not held.state == record.state == "queued_for_reload":
                    self._records.pop(key, None)
                    self._records[key] = record
            if (excess := len(self._records) - self._limit) > 0:
                self._records, self._truncated = dict(list(self._records.items())[excess:]), True

    def committed(self, changes: Iterable[Change], revision: int, sources: Mapping[str, SourceState]) -> None:
        """Record a commit. A change to a source is pending until it acknowledges; any other is applied."""

        def record(change: Change) -> LedgerRecord:
            id = change.source_id
            if id is None or change.effect not in _FOR_THE_SOURCE:
                return LedgerRecord(change.path, revision, "applied_live")
            return LedgerRecord(change.path, revision, "pending", None, id, sources[id].incarnation)

        current = {None, *(state.incarnation for state in sources.values())}
        self.write(map(record, changes), ending=lambda old: old.incarnation not in current)

    def annotate(self, status: Status) -> Status:
        with self._lock:
            records, truncated = list(self._records.values()), self._truncated
        return replace(status, ledger=Ledger(tuple(_as_of(status, records)), self._limit, truncated))


def _as_of(status: Status, records: list[LedgerRecord]) -> Iterator[LedgerRecord]:
    for record in records:
        if record.revision > status.config_revision.revision:
            continue
        if record.source_id is None:
            yield record
        elif (source := status.sources.get(record.source_id)) and source.incarnation == record.incarnation:
            acknowledged = source.acknowledged_revision >= record.revision
            yield replace(record, state="applied_live") if acknowledged else record
