"""What the watches have reported, and what they have yet to deliver, kept in an SQLite file.

With it, a restart repeats no alert, loses none, and reports what changed meanwhile. A watch's report and its
undelivered alerts are saved in one transaction. The routes of a full table take 15 MB and seldom change, so a
watch is saved in parts, and only the parts that changed are written. The file holds nothing that cannot be
done without: a watch whose rows cannot be read starts afresh.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rpki_supervisor.model.errors import InvalidInputError, PersistenceError
from rpki_supervisor.model.packing import checking, expect, pack, unpack
from rpki_supervisor.model.tables.vrp_block import Block
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.text.asns import NO_ORIGIN
from rpki_supervisor.model.text.prefixes import BITS
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.model.validate.verdicts import INVALID_CODE
from rpki_supervisor.service.watches.tracker import Reported, route_keys
from rpki_supervisor.service.watches.vrp_selector import VrpSelector

if TYPE_CHECKING:
    import sqlite3

_KIND = "watch"
_TABLE = (
    "CREATE TABLE IF NOT EXISTS watch_parts (watch TEXT, part TEXT, value BLOB, PRIMARY KEY (watch, part))"
)


class Saved(NamedTuple):
    reported: Reported
    queued: tuple[bytes, ...]


def load(path: Path, watch: str) -> Saved | None:
    """What was saved of a watch, if anything. Blocks. Raises `PersistenceError`."""
    if not path.exists():
        return None
    with _transaction(path) as database:
        rows = database.execute("SELECT part, value FROM watch_parts WHERE watch = ?", [watch]).fetchall()
    try:
        with checking(_KIND):
            return _decoded({part: unpack(_KIND, value) for part, value in rows}) if rows else None
    except (InvalidInputError, zlib.error) as error:
        raise PersistenceError(f"{path} is damaged: {error}") from None


def save(path: Path, watch: str, new: Saved, old: Saved | None) -> None:
    """Write what differs from `old`, which is what the file holds. Blocks. Raises `PersistenceError`."""
    changed = {part: pack(_KIND, encode()) for part, encode in _changed_parts(new, old)}
    if changed:
        with _transaction(path) as database:
            rows = [(watch, part, value) for part, value in changed.items()]
            database.executemany("INSERT OR REPLACE INTO watch_parts VALUES (?, ?, ?)", rows)


def forget(path: Path, watch: str) -> None:
    if path.exists():
        with _transaction(path) as database:
            database.execute("DELETE FROM watch_parts WHERE watch = ?", [watch])


@contextmanager
def _transaction(path: Path) -> Iterator["sqlite3.Connection"]:
    import sqlite3

    try:
        path.touch(0o600)
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(_TABLE)
            yield database
    except (sqlite3.Error, OSError) as error:
        raise PersistenceError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _changed_parts(new: Saved, old: Saved | None) -> Iterator[tuple[str, Callable[[], object]]]:
    now = new.reported
    if old is None or old.reported.routes is not now.routes:
        yield "routes", lambda: [route_keys(now.routes, family).tobytes() for family in BITS]
    if old is None or old.reported.codes is not now.codes:
        yield "codes", lambda: zlib.compress(now.codes.tobytes(), 1)
    if old is None or old.reported.expiring is not now.expiring:
        yield "expiring", lambda: now.expiring.astype("<u4").tobytes()
    if old is None or old.reported.filter is not now.filter or old.reported.vrps != now.vrps:
        yield "vrps", lambda: [now.filter.prefixes, now.filter.asns, now.vrps.to_plain()]
    if old is None or _conditions(old.reported) != _conditions(now):
        yield "conditions", lambda: _conditions(now)
    if old is None or old.queued != new.queued:
        yield "queued", lambda: new.queued


def _conditions(reported: Reported) -> list[Any]:
    return [reported.has_data, reported.group, sorted(reported.incidents), sorted(reported.broken_files)]


def _decoded(parts: Mapping[str, Any]) -> Saved:
    routes = Routes.concat([_routes(Block(*pair)) for pair in zip(BITS, parts["routes"], strict=True)])
    codes = np.frombuffer(zlib.decompress(parts["codes"]), np.uint8)
    if len(codes) != len(routes) or (codes > INVALID_CODE).any():
        raise ValueError("the verdicts do not belong to the routes")
    prefixes, asns, vrps = parts["vrps"]
    has_data, group, incidents, broken_files = parts["conditions"]
    reported = Reported(
        routes=routes,
        codes=codes,
        expiring=np.frombuffer(parts["expiring"], "<u4").astype(np.intp),
        filter=VrpSelector(prefixes, asns),
        vrps=VrpTable.from_plain(vrps),
        has_data=expect(has_data, bool),
        group=group,
        incidents=frozenset((expect(kind, str), expect(id, str)) for kind, id in incidents),
        broken_files=frozenset(broken_files),
    )
    return Saved(reported, tuple(expect(body, bytes) for body in parts["queued"]))


def _routes(keys: Block) -> Routes:
    """The inverse of `route_keys`, whose keys have the layout of VRPs with a flag for the max length."""
    _, _, has_no_origin, origins = keys.rows()
    return Routes(keys.prefixes(), np.where(has_no_origin, NO_ORIGIN, origins.astype(np.int64)))
