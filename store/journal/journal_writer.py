"""The one writer of a journal: it appends what is published, inserts archives, and drops the oldest.

Each call is one transaction, so a kill or a full disk leaves the file as the last call left it. The writer
keeps no set of records between calls: what it needs of the past it replays from the file.
"""

import json
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from io import FileIO
from typing import Final

from rpki_supervisor.model.errors import PersistenceError
from rpki_supervisor.model.records import Vrp
from rpki_supervisor.model.tables.dataset import Dataset, Delta
from rpki_supervisor.store import locks
from rpki_supervisor.store.journal import chunks
from rpki_supervisor.store.journal.database import (
    CLASSES,
    ENTRY_COLUMNS,
    LAST_POSITION,
    Database,
    check_format,
    transaction,
)
from rpki_supervisor.store.journal.entries import Ending, JournalEntry, JournalReason, QueuedEntry
from rpki_supervisor.store.sqlite import SqliteBackend

ARCHIVE_LASTS: Final = 86_400.0
"""Seconds for which the last archive answers."""

LOCK_PATIENCE: Final = 1.0
"""Seconds that a supervisor waits for another process. After that it tries again with its next write."""

LEAST_REPLAY: Final = 20_000
"""A checkpoint is due after changes that amount to half of the set, but never after fewer than this."""

_PREVIOUS_ENDING: Final[Mapping[str, Ending]] = {
    JournalReason.STARTED: Ending.KILLED,
    JournalReason.CLOCK_CHANGED: Ending.CLOCK_CHANGED,
    JournalReason.RESUMED: Ending.WRITES_LOST,
}
"""The entries that begin a new coverage, and what each says of one before it that is still open."""

_CHANGE_COLUMNS: Final = [f"{side}_{name}" for side in ("added", "removed") for name in CLASSES]
# Replaying an entry costs about as much as replaying eight records.
_REPLAY_COST: Final = " + ".join(["8", *_CHANGE_COLUMNS])
_EMPTY: Final = Delta().added
_CLOCK_TRUSTED_AFTER: Final = 3600.0


class JournalInUseError(PersistenceError):
    """Another writer has the file."""


class ChainBrokenError(PersistenceError):
    """The file is not as this writer left it, so its next entry must bring the whole set."""


@dataclass(frozen=True)
class Archive:
    """The exports of one moment."""

    time: float
    records: Dataset
    names: tuple[str, ...]
    not_before: Mapping[Vrp, float] = field(default_factory=dict)
    """The VRPs among `records` that count only from a later time."""

    def united(self, other: "Archive") -> "Archive":
        """Both together. A VRP counts from the earliest time that either of them allows."""
        tables = self.records.tables()
        for name, table in other.records.tables().items():
            tables[name] = type(table).union([self.records.table(name), table])
        not_before = {}
        for vrp in {*self.not_before, *other.not_before}:
            holders = [part for part in (self, other) if part.records.vrps and vrp in part.records.vrps]
            if (time := min(part.not_before.get(vrp, self.time) for part in holders)) > self.time:
                not_before[vrp] = time
        names = tuple(sorted({*self.names, *other.names}))
        return Archive(self.time, Dataset.of_tables(tables), names, not_before)


class JournalWriter:
    """Writes a journal, on one thread at a time. Calls block, and raise `PersistenceError` or `OSError`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.realpath(path)
        self._claim: FileIO | None = None
        self._last: int | None = None
        """The position of the last entry that `record` wrote."""

    def open(self) -> None:
        """Become the only writer, unless this one is already."""
        if self._claim is None:
            with locks.alone_in_process():
                check_format(self._path)
            if not os.path.isdir(os.path.dirname(self._path)):
                raise PersistenceError("its folder does not exist")
            try:
                self._claim = locks.claim(self._path + ".lock")
            except PersistenceError:
                raise JournalInUseError("a supervisor or an import is writing to it already") from None

    def close(self) -> None:
        if self._claim is not None:
            locks.release(self._claim)
            self._claim = None

    def set_aside(self) -> str:
        """Rename a damaged file, and return its new name."""
        return SqliteBackend(self._path).set_aside()

    def record(self, updates: Sequence[QueuedEntry], complete_until: float) -> None:
        """Append `updates`, and note that nothing else happened up to `complete_until`.

        The first update of a writer must begin a coverage and bring the whole set.
        """
        with transaction(self._path, write=True, patience=LOCK_PATIENCE) as db:
            last = db.value("SELECT max(position) FROM entries")
            fresh = bool(updates) and updates[0].entry.reason in (
                JournalReason.STARTED,
                JournalReason.RESUMED,
            )
            if not fresh and (last is None or last != self._last):
                raise ChainBrokenError("it was removed or replaced while it was being written")
            before = -1 if last is None else last
            for update in updates:
                last = _append(db, update, last)
            _extend_coverage(db, complete_until)
            if updates:
                _add_checkpoints(db, before)
        self._last = last

    def insert(self, archives: Iterable[Archive]) -> list[Archive]:
        """Put each archive in its place. Returns those left out, because their moment was recorded."""
        left_out = []
        with transaction(self._path, write=True) as db:
            known: dict[int, Dataset] = {}
            for archive in sorted(archives, key=lambda archive: archive.time):
                if not _insert(db, archive, known):
                    left_out.append(archive)
        return left_out

    def trim(self, keep: float, max_bytes: int) -> bool:
        """Drop what is older than `keep` seconds, then the oldest until the file fits in `max_bytes`.

        Returns whether it fits. The newest set always stays.
        """
        with transaction(self._path, write=True, patience=LOCK_PATIENCE) as db:
            _drop_old(db, keep)
            if _used_bytes(db) > max_bytes:
                # Going well below the bound saves writing a new checkpoint for every later entry.
                while _used_bytes(db) > 0.8 * max_bytes:
                    if (count := db.value("SELECT count(*) FROM entries")) < 2:
                        break
                    query = "SELECT position FROM entries ORDER BY 1 LIMIT 1 OFFSET ?"
                    oldest = db.at_or_before(db.value(query, max(count // 5, 1)))
                    assert oldest is not None
                    _drop_before(db, oldest, oldest.time)
            return _used_bytes(db) <= max_bytes


def _position_at(time: float) -> int:
    return max(round(time * 1_000_000), 0)


def _append(db: Database, update: QueuedEntry, last: int | None) -> int:
    entry, complete, previous_end = update
    if previous_end is not None:
        _extend_coverage(db, previous_end)
    entry = replace(entry, position=max(_position_at(entry.time), 0 if last is None else last + 1))
    if complete:
        previous = db.at_or_before(LAST_POSITION)
        held = _EMPTY if previous is None else db.replay(previous).records()
        change = held.only(complete).diff(entry.added.only(complete))
        added, removed = (
            Dataset.of_tables(given.tables() | found.only(complete).tables())
            for given, found in ((entry.added, change.added), (entry.removed, change.removed))
        )
        entry = replace(entry, delta=Delta(added, removed))
    if ending := _PREVIOUS_ENDING.get(entry.reason):
        db.sql.execute("UPDATE coverage SET ending = ? WHERE ending = ?", (ending, Ending.OPEN))
        row = entry.position, entry.time, entry.time, Ending.OPEN
        db.sql.execute("INSERT INTO coverage VALUES (?, ?, ?, ?)", row)
    _write_entry(db, entry)
    _extend_coverage(db, entry.time)
    if entry.reason is JournalReason.STOPPED:
        db.sql.execute("UPDATE coverage SET ending = ? WHERE ending = ?", (Ending.STOPPED, Ending.OPEN))
    return entry.position


def _extend_coverage(db: Database, end: float) -> None:
    db.sql.execute(
        "UPDATE coverage SET end = ?1 WHERE position = (SELECT max(position) FROM coverage) AND end < ?1",
        (end,),
    )


def _write_entry(db: Database, entry: JournalEntry) -> None:
    """Write it with its difference, in place of any entry and checkpoint at its position."""
    values = (
        *(entry.position, entry.time, entry.reason.value, json.dumps(entry.sources), entry.group),
        *(entry.snapshot_id and str(entry.snapshot_id), entry.serial, entry.note),
        *map(entry.counts.get, CLASSES),
        *(len(side.table(name)) for side in (entry.added, entry.removed) for name in CLASSES),
    )
    columns, marks = ", ".join([ENTRY_COLUMNS, *_CHANGE_COLUMNS]), ", ".join("?" * len(values))
    db.sql.execute(f"INSERT OR REPLACE INTO entries ({columns}) VALUES ({marks})", values)
    _delete_chunks(db, entry.position, entry.position)
    _write_chunks(db, entry.position, entry.delta, whole=False)


def _delete_chunks(db: Database, first: int, last: int) -> None:
    query = "DELETE FROM chunks WHERE whole IN (0, 1) AND family IN (0, 4, 6) AND position BETWEEN ? AND ?"
    db.sql.execute(query, (first, last))


def _write_chunks(db: Database, position: int, delta: Delta, *, whole: bool) -> None:
    def number_of(anchor: str | None) -> int:
        # The number is one byte. A trust anchor is no part of a VRP, so any past the 255th go unnamed.
        if anchor not in db.anchors and len(db.anchors) < 256:
            db.sql.execute("INSERT INTO anchors VALUES (?, ?)", (len(db.anchors), anchor))
            db.anchors += (anchor,)
        return db.anchors.index(anchor) if anchor in db.anchors else 0

    rows = [
        (whole, family, position, number, low, high, size, zlib.crc32(data, size), data)
        for number, (family, low, high, size, data) in enumerate(chunks.encode(delta, number_of))
    ]
    db.sql.executemany("INSERT INTO chunks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)


def _write_checkpoint(db: Database, position: int, records: Dataset) -> None:
    _write_chunks(db, position, Delta(records), whole=True)
    db.sql.execute("UPDATE entries SET checkpoint = 1 WHERE position = ?", (position,))


def _add_checkpoints(db: Database, position: int, known: Mapping[int, Dataset] | None = None) -> None:
    """Keep every replay short, between the checkpoint at or before `position` and the next one after it."""
    following = db.value("SELECT min(position) FROM entries WHERE checkpoint AND position > ?", position)
    between = db.last_checkpoint(position), LAST_POSITION if following is None else following
    where = "FROM entries WHERE position > ? AND position < ?"
    query = f"SELECT total({_REPLAY_COST}), min(max(coalesce(vrps, 1e18) / 2, {LEAST_REPLAY})) {where}"
    cost, least_due = db.sql.execute(query, between).fetchone()
    if not cost or cost < least_due:
        return
    cost = 0
    for at, more, vrps in db.sql.execute(
        f"SELECT position, {_REPLAY_COST}, vrps {where}", between
    ).fetchall():
        cost += more
        if vrps is not None and cost >= max(vrps // 2, LEAST_REPLAY):
            _write_checkpoint(db, at, _records_at(db, db.at_or_before(at), known or {}))
            cost = 0


def _records_at(db: Database, entry: JournalEntry | None, known: Mapping[int, Dataset]) -> Dataset:
    if entry is None:
        return _EMPTY
    return known[entry.position] if entry.position in known else db.replay(entry).records()


def _insert(db: Database, archive: Archive, known: dict[int, Dataset]) -> bool:
    """`known` holds the set at the archive that was inserted last, which is usually the one before this."""
    position = _position_at(archive.time)
    before, same, after = db.at_or_before(position - 1), db.at_or_before(position), db.after(position)
    same = same if same and same.position == position else None
    for part in db.coverage():
        among_entries = position in part.positions and (same or (after and after.position in part.positions))
        if part.ending is not Ending.ARCHIVE and (among_entries or part.start <= archive.time <= part.end):
            return False
    if same is not None:
        early = {Vrp(*vrp): time for _, *vrp, time in db.not_before(position, position)}  # type: ignore[arg-type]
        held = _records_at(db, same, known).only(name for name in CLASSES if name in same.counts)
        archive = Archive(same.time, held, same.sources, early).united(archive)
        unchanged = archive.records.counts() == same.counts and not held.diff(archive.records)
        if unchanged and archive.not_before == early:
            query = "UPDATE entries SET sources = ? WHERE position = ?"
            db.sql.execute(query, (json.dumps(archive.names), position))
            return True
    previous, following = _records_at(db, before, known), _records_at(db, after, known)
    records = Dataset.of_tables(previous.tables() | archive.records.tables())
    entry = JournalEntry(
        time=archive.time,
        reason=JournalReason.ARCHIVE,
        counts=archive.records.counts(),
        sources=archive.names,
        delta=previous.diff(records),
        position=position,
    )
    _write_entry(db, entry)
    db.sql.execute("DELETE FROM not_before WHERE position = ?", (position,))
    rows = [(position, v.prefix, v.max_length, v.asn, time) for v, time in archive.not_before.items()]
    db.sql.executemany("INSERT INTO not_before VALUES (?, ?, ?, ?, ?)", rows)
    _cover_archive(db, entry, before, after)
    known.clear()
    known[position] = records
    if after is not None:
        _write_entry(db, replace(after, delta=records.diff(following)))
        known[after.position] = following
    _add_checkpoints(db, position, known)
    return True


def _cover_archive(
    db: Database, entry: JournalEntry, before: JournalEntry | None, after: JournalEntry | None
) -> None:
    """Archives with no recording between them share one coverage."""
    position, start, end = entry.position, entry.time, entry.time + ARCHIVE_LASTS
    near = [position, *(neighbour.position for neighbour in (before, after) if neighbour)]
    for part in db.coverage():
        if part.ending is Ending.ARCHIVE and any(at in part.positions for at in near):
            db.sql.execute("DELETE FROM coverage WHERE position = ?", (part.positions.start,))
            position, start, end = (
                min(position, part.positions.start),
                min(start, part.start),
                max(end, part.end),
            )
    db.sql.execute("INSERT INTO coverage VALUES (?, ?, ?, ?)", (position, start, end, Ending.ARCHIVE))


def _used_bytes(db: Database) -> int:
    pages = db.value("PRAGMA page_count") - db.value("PRAGMA freelist_count")
    return int(pages * db.value("PRAGMA page_size"))


def _drop_old(db: Database, keep: float) -> None:
    coverage = db.coverage()
    if not coverage:
        return
    now = coverage[-1].end
    if len(coverage) > 1 and now - coverage[-1].start < min(keep, _CLOCK_TRUSTED_AFTER):
        # A machine that starts with a date far ahead must not lose its journal before NTP corrects it.
        now = min(now, coverage[-2].end)
    cutoff = now - keep
    # Each cut writes a checkpoint, so a little more than `keep` may gather first.
    start = next(part.start for part in coverage if part.start <= coverage[-1].end)
    if start >= cutoff - min(keep / 20, 86_400):
        return
    # Entries that a wrong clock dated long ago, or far ahead, go when their turn comes in the chain.
    first_kept = db.entry("WHERE time > ? AND time <= ? ORDER BY position", cutoff, coverage[-1].end)
    limit = LAST_POSITION if first_kept is None else first_kept.position
    oldest = db.entry("WHERE position < ? AND time <= ? ORDER BY position DESC", limit, cutoff)
    if oldest is not None:
        if next(part for part in coverage if oldest.position in part.positions).end < cutoff:
            oldest = db.after(oldest.position) or oldest
        _drop_before(db, oldest, max(oldest.time, cutoff))


def _drop_before(db: Database, oldest: JournalEntry, start: float) -> None:
    """Make `oldest` the first entry, and `start` the first moment that it answers for."""
    position, records = oldest.position, db.replay(oldest).records()
    covering = db.value("SELECT max(position) FROM coverage WHERE position <= ?", position)
    _delete_chunks(db, 0, position - 1)
    for table in "entries", "not_before":
        db.sql.execute(f"DELETE FROM {table} WHERE position < ?", (position,))
    db.sql.execute("DELETE FROM coverage WHERE position < ?", (covering,))
    query = "UPDATE coverage SET position = ?, start = min(max(start, ?), end) WHERE position = ?"
    db.sql.execute(query, (position, start, covering))
    if oldest.reason is not JournalReason.ARCHIVE:
        oldest = replace(oldest, time=start, reason=JournalReason.OLDEST, sources=(), note="")
    _write_entry(db, oldest)
    _write_checkpoint(db, position, records)
