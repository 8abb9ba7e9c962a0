"""The journal's file: its tables, a transaction on it, and the replay that gives the set at an entry.

These hold between transactions:

- Entries form one chain, ordered by `position`. The chunks of an entry are its difference from the entry
  before it, across stops and gaps too. A class of records that is unavailable keeps its last records in the
  chain, so that a restart or an outage costs no space.
- A checkpoint is an entry that also has the whole set. The set at any entry is the nearest checkpoint at or
  before it, or else the empty set, with the differences since.
- A position is the entry's time in microseconds, or one more than the position before it if that is
  larger. So an archive finds its place by its time, and the order outlasts a clock that is set back.
- Each entry belongs to the last row of `coverage` that begins at or before its position. Within one row,
  times never decrease, and no change between `start` and `end` is missing.

As the store does, it uses SQLite's rollback journal, so that a reader needs no write access, and no
connection outlasts a transaction.
"""

import json
import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Final, NamedTuple

import msgpack
import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.errors import PersistenceError
from rpki_supervisor.model.events import Reason
from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.tables.dataset import Dataset, Delta
from rpki_supervisor.model.tables.vrp_block import Block
from rpki_supervisor.model.tables.vrp_plain import unchecked_block
from rpki_supervisor.model.tables.vrp_starts import VrpStarts
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.text.prefixes import BITS
from rpki_supervisor.store import locks
from rpki_supervisor.store.backend import DamagedStoreError
from rpki_supervisor.store.journal import chunks
from rpki_supervisor.store.journal.chunks import OBJECTS, Anchors, ParsedPrefix, VrpRows
from rpki_supervisor.store.journal.entries import NO_CHANGE, Coverage, Ending, JournalEntry, JournalReason
from rpki_supervisor.store.sqlite import JOURNAL_APPLICATION_ID, check_header, connected

FORMAT: Final = 1
LAST_POSITION: Final = 2**63 - 2
HEARTBEAT: Final = 5.0
"""A supervisor that records confirms this often, in seconds, that nothing else has changed."""
TOLERANCE: Final = 6e-7
"""A `datetime` rounds to microseconds. An entry's time that has been through one still finds that entry."""

CLASSES: Final = tuple(RecordClass)
_REASONS: Final[dict[str, Reason | JournalReason]] = {r.value: r for r in (*Reason, *JournalReason)}

_SCHEMA: Final = (
    f"PRAGMA application_id = {JOURNAL_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
    """CREATE TABLE entries (
        position INTEGER PRIMARY KEY, time REAL NOT NULL, reason TEXT NOT NULL, sources TEXT NOT NULL,
        active_group TEXT, snapshot_id TEXT, serial INTEGER, note TEXT NOT NULL,
        vrps INTEGER, router_keys INTEGER, aspas INTEGER, -- NULL while the class is unavailable
        added_vrps INTEGER, added_router_keys INTEGER, added_aspas INTEGER,
        removed_vrps INTEGER, removed_router_keys INTEGER, removed_aspas INTEGER,
        checkpoint INTEGER NOT NULL DEFAULT 0)""",
    "CREATE INDEX checkpoints ON entries (position) WHERE checkpoint",
    "CREATE INDEX outages ON entries (position) WHERE vrps IS NULL",
    "CREATE INDEX archives ON entries (note) WHERE reason = 'archive'",
    """CREATE TABLE chunks (
        whole INTEGER, family INTEGER, position INTEGER, number INTEGER,
        low INTEGER NOT NULL, high INTEGER NOT NULL, size INTEGER NOT NULL, crc INTEGER NOT NULL,
        data BLOB NOT NULL, PRIMARY KEY (whole, family, position, number)) WITHOUT ROWID""",
    """CREATE TABLE coverage (
        position INTEGER PRIMARY KEY, start REAL NOT NULL, end REAL NOT NULL, ending TEXT NOT NULL)""",
    "CREATE TABLE anchors (number INTEGER PRIMARY KEY, name TEXT NOT NULL)",
    # The VRPs of an archive that count only from a later time than the archive's own, as a table in msgpack.
    "CREATE TABLE not_before (position INTEGER PRIMARY KEY, crc INTEGER NOT NULL, data BLOB NOT NULL)",
)
ENTRY_COLUMNS: Final = (
    "position, time, reason, sources, active_group, snapshot_id, serial, note, vrps, router_keys, aspas"
)


class UnfinishedWriteError(PersistenceError):
    """A writer was killed half way, and this user may not write to the file to undo its work."""


@contextmanager
def transaction(path: str, *, write: bool, patience: float = 10.0) -> Iterator["Database"]:
    """One consistent view of the file. A write creates it, and is committed if the block does not raise.

    It waits `patience` seconds for another process's lock. Raises `PersistenceError` or `OSError`.
    """
    with locks.alone_in_process():
        check_header(path, JOURNAL_APPLICATION_ID, FORMAT)
        # A reader asks for write access too, to undo what a killed writer began. SQLite does without.
        with connected(os.path.abspath(path), "mode=rwc" if write else "mode=rw") as sql:
            sql.execute(f"PRAGMA busy_timeout = {int(patience * 1000)}")
            if write:
                sql.execute("PRAGMA secure_delete = OFF")
                if not sql.execute("PRAGMA page_count").fetchone()[0]:
                    sql.execute("PRAGMA auto_vacuum = FULL")
            sql.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            if _is_blank(sql, path):
                if not write:
                    with connected(os.path.abspath(path), "mode=memory") as blank:
                        yield _created(blank)
                    return
                _created(sql)
            yield Database(sql)
            sql.execute("COMMIT")


def _is_blank(sql: sqlite3.Connection, path: str) -> bool:
    try:
        return sql.execute("SELECT 1 FROM sqlite_master").fetchone() is None
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY and os.path.exists(f"{path}-journal"):
            raise UnfinishedWriteError(str(error)) from error
        raise


def _created(sql: sqlite3.Connection) -> "Database":
    for statement in _SCHEMA:
        sql.execute(statement)
    return Database(sql)


def entry_of(row: tuple[Any, ...], delta: Delta = NO_CHANGE) -> JournalEntry:
    """The entry for a row that starts with `ENTRY_COLUMNS`."""
    position, time, reason, sources, group, snapshot_id, serial, note, *counts = row
    try:
        return JournalEntry(
            time=time,
            reason=_REASONS[reason],
            counts={name.value: n for name, n in zip(CLASSES, counts, strict=False) if n is not None},
            sources=tuple(json.loads(sources)),
            group=group,
            snapshot_id=snapshot_id and SnapshotId(snapshot_id),
            serial=serial,
            note=note,
            delta=delta,
            position=position,
        )
    except (KeyError, TypeError, ValueError):
        raise DamagedStoreError("one of its entries is malformed") from None


class StoredChunks(NamedTuple):
    """Chunks of one family as columns, in order. Unpacking them needs no transaction."""

    family: int
    positions: tuple[int, ...]
    sizes: tuple[int, ...]
    data: tuple[bytes, ...]

    def rows(self) -> VrpRows:
        return chunks.decode(self.family, self.sizes, self.data)

    def positions_of(self, rows: NDArray[np.intp]) -> NDArray[np.int64]:
        """The entries that these rows belong to."""
        return np.array(self.positions, np.int64)[np.cumsum(self.sizes).searchsorted(rows, "right")]

    def split(self, rows: int) -> Iterator["StoredChunks"]:
        """Cut the chunks into parts of about `rows` rows, so that not all are unpacked at once."""
        cuts = np.flatnonzero(np.diff(np.cumsum(self.sizes) // rows)).tolist()
        for part in map(slice, [0, *cuts], [*cuts, None]):
            yield StoredChunks(self.family, self.positions[part], self.sizes[part], self.data[part])


class Replay(NamedTuple):
    """All that is needed to rebuild the set at one entry, outside the transaction."""

    entry: JournalEntry
    anchors: Anchors
    checkpoint: dict[int, StoredChunks]
    changes: dict[int, StoredChunks]

    def records(self) -> Dataset:
        """The three tables of the chain, whether or not each class was available at the entry."""
        objects = chunks.object_changes(self.checkpoint[OBJECTS].data + self.changes[OBJECTS].data).added
        records = Dataset(VrpTable(self._block(4), self._block(6)), objects.router_keys, objects.aspas)
        if records.counts() | dict(self.entry.counts) != records.counts():
            raise DamagedStoreError("some of its records are missing")
        return records

    def _block(self, family: int) -> Block:
        whole = chunks.as_block(family, self.checkpoint[family].rows(), self.anchors)
        return whole.apply(*chunks.net_change(family, self.changes[family].rows(), self.anchors))


class Database:
    """The queries that readers and the writer share, within one transaction."""

    def __init__(self, sql: sqlite3.Connection) -> None:
        self.sql = sql

    def value(self, query: str, *arguments: object) -> Any:
        """The first column of the first row, or `None`."""
        return next(iter(self.sql.execute(query, arguments).fetchone() or ()), None)

    @cached_property
    def anchors(self) -> Anchors:
        return None, *(name for (name,) in self.sql.execute("SELECT name FROM anchors ORDER BY number"))

    def entry(self, clause: str, *arguments: object) -> JournalEntry | None:
        """The first entry that an SQL clause selects, without its records."""
        row = self.sql.execute(f"SELECT {ENTRY_COLUMNS} FROM entries {clause} LIMIT 1", arguments).fetchone()
        return None if row is None else entry_of(row)

    def at_or_before(self, position: int) -> JournalEntry | None:
        return self.entry("WHERE position <= ? ORDER BY position DESC", position)

    def after(self, position: int) -> JournalEntry | None:
        return self.entry("WHERE position > ? ORDER BY position", position)

    def in_effect(self, coverage: Coverage, moment: float) -> JournalEntry:
        """The last entry of `coverage` that is not later than `moment`, which must not be before it."""
        entry = self.entry(
            "WHERE position >= ? AND position < ? AND time <= ? ORDER BY position DESC",
            coverage.positions.start,
            coverage.positions.stop,
            moment + TOLERANCE,
        )
        if entry is None:
            raise DamagedStoreError("one of its entries is missing")
        return entry

    def coverage(self) -> list[Coverage]:
        """The stretches of time that are covered, in order. An archive's ends where a recording begins."""
        rows = self.sql.execute("SELECT position, start, end, ending FROM coverage ORDER BY 1").fetchall()
        listed = []
        for (first, start, end, ending), after in zip(rows, [*rows[1:], None], strict=False):
            if ending == Ending.ARCHIVE and after and after[1] >= start:
                end = min(end, after[1])
            positions = range(first, after[0] if after else LAST_POSITION + 1)
            listed.append(Coverage(start, end, Ending(ending), positions))
        return listed

    def last_checkpoint(self, position: int) -> int:
        """The position of the checkpoint at or before `position`, or -1."""
        query = "SELECT position FROM entries WHERE checkpoint AND position <= ? ORDER BY 1 DESC LIMIT 1"
        found: int | None = self.value(query, position)
        return -1 if found is None else found

    def chunks(
        self, family: int, first: int, last: int, *, whole: bool = False, near: ParsedPrefix | None = None
    ) -> StoredChunks:
        """The chunks of the entries from `first` to `last`; with `near`, those that may overlap it."""
        low, high = (0, 2**32) if near is None else near.bounds()
        rows = self.sql.execute(
            "SELECT position, size, data, crc FROM chunks WHERE whole = ? AND family = ?"
            " AND position BETWEEN ? AND ? AND high >= ? AND low <= ? ORDER BY position, number",
            (whole, family, first, last, low, high),
        ).fetchall()
        positions, sizes, data, checksums = zip(*rows, strict=True) if rows else ((), (), (), ())
        if set(map(type, data)) - {bytes} or tuple(map(zlib.crc32, data, sizes)) != checksums:
            raise DamagedStoreError("some of its records do not match their checksum")
        return StoredChunks(family, positions, sizes, data)

    def replay(self, entry: JournalEntry) -> Replay:
        base, families = self.last_checkpoint(entry.position), (*BITS, OBJECTS)
        return Replay(
            entry,
            self.anchors,
            {family: self.chunks(family, base, base, whole=True) for family in families},
            {family: self.chunks(family, base + 1, entry.position) for family in families},
        )

    def not_before(self, first: int, last: int) -> Iterator[tuple[int, VrpStarts]]:
        """The archives from `first` to `last` that have VRPs which count only later, by their positions."""
        query = "SELECT position, crc, data FROM not_before WHERE position BETWEEN ? AND ?"
        for position, checksum, data in self.sql.execute(query, (first, last)):
            if not isinstance(data, bytes) or zlib.crc32(data) != checksum:
                raise DamagedStoreError("some of its records do not match their checksum")
            plain = msgpack.unpackb(data)
            yield position, VrpStarts(VrpTable(*(unchecked_block(n, plain[f"ipv{n}"]) for n in BITS)))

    def starts_at(self, position: int) -> VrpStarts:
        return dict(self.not_before(position, position)).get(position, VrpStarts())
