"""Answers questions from a journal, also while another process writes it.

It never guesses. A moment is answered only if a coverage holds it, and if the clock showed that time more
than once, only if the records were the same each time.
"""

import math
import os
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from rpki_supervisor.model.clock import SYSTEM_CLOCK, monotonic
from rpki_supervisor.model.errors import DataUnavailableError, InvalidInputError, PersistenceError
from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.revision import ConfigRevision, SnapshotId
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.tables.dataset import Dataset, Delta
from rpki_supervisor.model.tables.vrp_starts import VrpStarts
from rpki_supervisor.model.text.asns import AsnLike, OriginLike, parse_asn, parse_origin
from rpki_supervisor.model.text.prefixes import PrefixLike, parse_prefix
from rpki_supervisor.model.text.printable import describe_disk_failure, printable
from rpki_supervisor.model.text.typed_times import MomentLike, moment_text, parse_moment
from rpki_supervisor.model.text.urls import refuse_url
from rpki_supervisor.model.view import NO_VIEW
from rpki_supervisor.store.backend import DamagedStoreError
from rpki_supervisor.store.journal.changes import JournalChanges, StoredChanges
from rpki_supervisor.store.journal.chunks import ParsedPrefix
from rpki_supervisor.store.journal.database import (
    CLASSES,
    ENTRY_COLUMNS,
    HEARTBEAT,
    TOLERANCE,
    Database,
    Replay,
    UnfinishedWriteError,
    entry_of,
    transaction,
)
from rpki_supervisor.store.journal.entries import Coverage, Ending, JournalEntry, JournalReason
from rpki_supervisor.store.journal.timeline import GAP_CAUSES, Timeline, timeline
from rpki_supervisor.store.sqlite import private_copy

T = TypeVar("T")


class PastSet(NamedTuple):
    """The records of one moment, and the entry that made them so."""

    moment: float
    entry: JournalEntry
    records: Dataset

    def snapshot(self) -> Snapshot:
        entry = self.entry
        imported = entry.reason is JournalReason.ARCHIVE
        # VRPs of an archive may begin to count later, so their number is part of its name.
        name = SnapshotId.of(ConfigRevision("archive", str(entry.position), 1), self.records.size)
        return Snapshot(
            NO_VIEW.with_records(self.records),
            entry.snapshot_id or name,
            source_ids=entry.sources if imported else (),
            group=entry.group,
            why_empty="" if entry.counts else f"the supervisor had none at {moment_text(self.moment)}",
            generated_at=entry.time,
        )


class EntrySizes(NamedTuple):
    """An entry without its records, and how many of each class it added and removed."""

    entry: JournalEntry
    added: dict[str, int]
    removed: dict[str, int]


def failure(path: str, verb: str, error: BaseException) -> str:
    """One line on why the journal cannot be read, opened or written."""
    cause = describe_disk_failure(error)
    damaged = "it is damaged: " if isinstance(error, DamagedStoreError) else ""
    return printable(f"the journal {path} cannot be {verb}: {damaged}{cause}", 600)


class JournalReader:
    """Any thread may use it. Each call blocks on the disk, and sees what has been written until then.

    A time is a datetime, Unix seconds, or text such as `2026-01-31T12:00:00Z`, `03:12` or `2h ago`. Every
    call raises `PersistenceError` if the file cannot be read, and `InvalidInputError` for malformed input.
    """

    def __init__(self, path: str | os.PathLike[str], wall: Callable[[], float] = SYSTEM_CLOCK.wall) -> None:
        refuse_url(path, "the journal", InvalidInputError)
        self.path = os.path.abspath(path)
        self._wall = wall

    def coverage(self) -> list[Coverage]:
        """The stretches of time for which it can answer, in the order in which they happened."""
        return self._read(Database.coverage)

    def snapshot(self, as_of: MomentLike | JournalEntry | None = None) -> Snapshot:
        """The set that was published at a time, right after an entry, or by default most recently.

        The snapshot never expires. Its `generated_at` is when that set took effect, which for an archive
        is the archive's date. If there was no data at the time, its queries raise `DataUnavailableError`.
        For a moment that the journal does not cover, this call raises that error and names the nearest
        moments that it has. For the last few seconds it waits until the supervisor has confirmed them.
        """
        return self.past_set(as_of).snapshot()

    def past_set(self, as_of: MomentLike | JournalEntry | None) -> PastSet:
        if isinstance(as_of, JournalEntry):
            moment, found = as_of.time, self._read(lambda db: [_replay_entry(db, as_of)])
        elif as_of is None:
            moment, found = self._read(_replay_latest)
        else:
            moment = parse_moment(as_of, self._wall())
            self._await_confirmation(moment)
            found = self._read(lambda db: _replays(db, moment))
        *others, past = (self._guarded(_rebuilt, moment, *parts) for parts in found)
        for other in others:
            if other.records.capabilities != past.records.capabilities or other.records.diff(past.records):
                raise DataUnavailableError(
                    f"the clock was set back, so it showed {moment_text(moment)} more than once, and the"
                    " records were not the same each time; the list of changes has them all in order"
                )
        return past

    def changes(
        self,
        since: MomentLike | None = None,
        until: MomentLike | None = None,
        prefix: PrefixLike | None = None,
        asn: AsnLike | None = None,
        *,
        last: int | None = None,
    ) -> JournalChanges:
        """The entries from `since` to `until`, both included; with `last`, only that many of the newest.

        `prefix` keeps only the VRPs for that prefix, around it or inside it. `asn` keeps only the VRPs,
        router keys and ASPAs that name that AS. With either, entries without such a record are left out.
        """
        times = self._range(since, until)
        near = None if prefix is None else ParsedPrefix(*parse_prefix(prefix))
        number = None if asn is None else parse_asn(asn)
        if last is not None and last < 0:
            raise InvalidInputError("the number of entries cannot be negative")
        found = self._read(lambda db: StoredChanges.read(db, *times, near, number, last)).unpack()
        return found if last is None else found[max(len(found) - last, 0) :]

    def timeline(
        self,
        prefix: PrefixLike,
        origin: OriginLike,
        since: MomentLike | None = None,
        until: MomentLike | None = None,
    ) -> Timeline:
        """A route's verdict from `since` to `until`, or by default over all that the journal covers."""
        question = ParsedPrefix(*parse_prefix(prefix)), parse_origin(origin), *self._range(since, until)
        return self._read(lambda db: timeline(db, *question))

    def sizes(self, since: float) -> list[EntrySizes]:
        """The entries after `since`, and the one before them, without reading any record."""
        columns = ", ".join(f"{side}_{name}" for side in ("added", "removed") for name in CLASSES)
        query = (
            f"SELECT {ENTRY_COLUMNS}, {columns} FROM entries WHERE position >= coalesce("
            "(SELECT position FROM entries WHERE time <= ? ORDER BY 1 DESC LIMIT 1), 0) ORDER BY 1"
        )
        names = [name.value for name in CLASSES]
        return [
            EntrySizes(
                entry_of(row), *(dict(zip(names, part, strict=True)) for part in (row[-6:-3], row[-3:]))
            )
            for row in self._read(lambda db: db.sql.execute(query, (since,)).fetchall())
        ]

    def _range(self, since: MomentLike | None, until: MomentLike | None) -> tuple[float, float]:
        now = self._wall()
        first = -math.inf if since is None else parse_moment(since, now)
        last = math.inf if until is None else parse_moment(until, now)
        if first > last:
            raise InvalidInputError(f"since ({moment_text(first)}) is after until ({moment_text(last)})")
        return first, last

    def _await_confirmation(self, moment: float) -> None:
        """A supervisor that is recording covers the present only with its next heartbeat."""
        patience = HEARTBEAT + 2
        deadline = monotonic() + patience
        while moment <= self._wall() and monotonic() < deadline:
            newest = self.coverage()[-1:]
            if not any(
                p.ending is Ending.OPEN and p.end < moment and self._wall() < p.end + patience for p in newest
            ):
                return
            time.sleep(0.1)

    def _read(self, query: Callable[[Database], T]) -> T:
        return self._guarded(lambda: self._in_transaction(query))

    def _in_transaction(self, query: Callable[[Database], T]) -> T:
        os.stat(self.path)  # SQLite would not say why it cannot open the file
        try:
            with transaction(os.path.realpath(self.path), write=False) as db:
                return query(db)
        except UnfinishedWriteError:
            pass
        with private_copy(self.path) as copy, transaction(copy, write=False) as db:
            return query(db)

    def _guarded(self, work: Callable[..., T], *arguments: object) -> T:
        try:
            return work(*arguments)
        except (PersistenceError, OSError) as error:
            raise PersistenceError(failure(self.path, "read", error)) from error


_Found = tuple[Replay, VrpStarts]


def _replay(db: Database, entry: JournalEntry) -> _Found:
    return db.replay(entry), db.starts_at(entry.position)


def _replay_entry(db: Database, given: JournalEntry) -> _Found:
    entry = db.at_or_before(given.position)
    if entry is None or entry.position != given.position:
        raise DataUnavailableError(f"the journal no longer has the entry of {moment_text(given.time)}")
    return _replay(db, entry)


def _replay_latest(db: Database) -> tuple[float, list[_Found]]:
    coverage = db.coverage()
    if not coverage:
        raise DataUnavailableError("the journal is empty")
    return coverage[-1].end, [_replay(db, db.in_effect(coverage[-1], coverage[-1].end))]


def _replays(db: Database, moment: float) -> list[_Found]:
    """What is needed to rebuild the set of `moment`, once for each time that the clock showed it."""
    coverage = db.coverage()
    parts = [part for part in coverage if part.start - TOLERANCE <= moment <= part.end + TOLERANCE]
    if not parts:
        raise DataUnavailableError(_not_covered(coverage, moment))
    # What was recorded comes before an archive, and a coverage that begins comes before one that ends.
    parts = [part for part in parts if part.ending is not Ending.ARCHIVE] or parts
    parts = [part for part in parts[:-1] if moment < part.end - TOLERANCE] + parts[-1:]
    return [_replay(db, db.in_effect(part, moment)) for part in parts]


def _not_covered(coverage: list[Coverage], moment: float) -> str:
    if not coverage:
        return "the journal is empty"
    before = max((part for part in coverage if part.end < moment), key=lambda part: part.end, default=None)
    after = min((part.start for part in coverage if part.start > moment), default=None)
    nearest = []
    if before is not None:
        # Rounded down, since a moment that is named here should be one that can be asked for.
        nearest.append(moment_text(max(math.floor(before.end * 1000) / 1000, before.start)))
    if after is not None:
        nearest.append(moment_text(after))
    return (
        f"the journal does not cover {moment_text(moment)}: {GAP_CAUSES[before.ending if before else None]};"
        f" the nearest {'moments that it has are' if len(nearest) > 1 else 'moment that it has is'}"
        f" {' and '.join(nearest)}"
    )


def _rebuilt(moment: float, replay: Replay, starts: VrpStarts) -> PastSet:
    records = replay.records().only(map(RecordClass, replay.entry.counts))
    if too_early := starts.after(moment):
        records = records.apply(Delta(removed=Dataset(too_early.table)))
    return PastSet(moment, replay.entry, records)
