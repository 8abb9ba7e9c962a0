"""One route's verdict over time.

Only the VRPs that cover a route decide its verdict. So no set is rebuilt: the covering VRPs are taken from
a checkpoint, and then followed through the few entries that touch one of them. A moment that the journal
does not cover has no verdict, and neither has one at which there was no data.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rpki_supervisor.model.events import Reason
from rpki_supervisor.model.records import RecordClass, Vrp, record_to_dict
from rpki_supervisor.model.text.prefixes import format_prefix
from rpki_supervisor.model.validate.verdicts import Validity
from rpki_supervisor.store.journal import chunks
from rpki_supervisor.store.journal.changes import as_datetimes, select
from rpki_supervisor.store.journal.chunks import ParsedPrefix
from rpki_supervisor.store.journal.database import TOLERANCE, Database
from rpki_supervisor.store.journal.entries import Coverage, Ending, JournalEntry, JournalReason


@dataclass(frozen=True, kw_only=True)
class VerdictPeriod:
    """A stretch of time, in Unix seconds, in which a route's verdict stayed the same, and how it began."""

    start: float
    end: float
    verdict: Validity | None
    """`None` if there was no data, or if the journal does not cover this time."""
    vrps: tuple[Vrp, ...] = ()
    """The VRPs that covered the route at `start`."""
    added: tuple[Vrp, ...] = ()
    removed: tuple[Vrp, ...] = ()
    """The covering VRPs whose coming or going began this period."""
    entry: JournalEntry | None = None
    """The entry that began it, without its records. `None` if it was under way at `start`, or is a gap."""
    note: str = ""
    """Why there is no verdict, or else the note of the entry."""

    @property
    def reason(self) -> Reason | JournalReason | None:
        """The reason of the entry that began it."""
        return None if self.entry is None else self.entry.reason

    @property
    def sources(self) -> tuple[str, ...]:
        """The sources that were responsible for that entry."""
        return () if self.entry is None else self.entry.sources

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values."""
        return {
            "start": self.start,
            "end": self.end,
            "verdict": None if self.verdict is None else self.verdict.value,
            "reason": self.reason and self.reason.value,
            "sources": list(self.sources),
            "group": self.entry and self.entry.group,
            "serial": self.entry and self.entry.serial,
            "note": self.note,
            **{name: list(map(record_to_dict, getattr(self, name))) for name in ("vrps", "added", "removed")},
        }


class Timeline(list[VerdictPeriod]):
    """The periods of one route, oldest first."""

    def columns(self) -> dict[str, Any]:
        """A row for each period, as pandas, Polars and Arrow take them.

        The columns are `start` and `end` (UTC, without a zone), `verdict`, `reason`, `sources`, `note`, and
        `vrps`, `added` and `removed` as text.
        """
        plain = [period.to_dict() for period in self]
        return {
            **{name: as_datetimes([row[name] for row in plain]) for name in ("start", "end")},
            **{name: [row[name] for row in plain] for name in ("verdict", "reason")},
            "sources": [" ".join(period.sources) for period in self],
            "note": [period.note for period in self],
            **{
                name: [", ".join(map(str, getattr(period, name))) for period in self]
                for name in ("vrps", "added", "removed")
            },
        }


GAP_CAUSES = {
    None: "the journal begins later",
    Ending.OPEN: "the journal has nothing later yet",
    Ending.STOPPED: "the supervisor was stopped",
    Ending.KILLED: "the supervisor was killed, or could not write the journal before it stopped",
    Ending.CLOCK_CHANGED: "the system's clock was changed",
    Ending.WRITES_LOST: "writes to the journal were lost",
    Ending.ARCHIVE: "an archive answers for 24 hours, and there is no later one",
}
"""Why a moment is not covered, by the ending of the coverage before it."""


class _CoveringSince(NamedTuple):
    """The covering VRPs from a time on; `None` without data."""

    time: float
    vrps: frozenset[Vrp] | None
    entry: JournalEntry


def timeline(db: Database, route: ParsedPrefix, origin: int | None, since: float, until: float) -> Timeline:
    """The periods of one route's verdict. An infinite `since` or `until` takes all that is covered there."""
    coverage = db.coverage()
    parts = [part for part in coverage if part.start <= until + TOLERANCE and since <= part.end + TOLERANCE]
    points = _points(db, route, parts, since) if parts else {}
    periods = Timeline()
    earlier = [part for part in coverage if part.end < since]
    reached, ending = since, max(earlier, key=lambda part: part.end).ending if earlier else None
    last_vrps = None
    for part in parts:
        start, end = max(part.start, since), min(part.end, until)
        if -math.inf < reached < start:
            _extend(periods, VerdictPeriod(start=reached, end=start, verdict=None, note=GAP_CAUSES[ending]))
        listed = [point for point in points[part] if point.time <= end + TOLERANCE]
        for point, ends in zip(listed, [*(point.time for point in listed[1:]), None], strict=True):
            period = _period(point, last_vrps, end if ends is None else ends, route, origin)
            last_vrps = last_vrps if point.vrps is None else point.vrps
            if point.time >= start - TOLERANCE:
                _extend(periods, period)
            elif ends is None or ends > start + TOLERANCE:
                _extend(periods, replace(period, start=start, added=(), removed=(), entry=None))
        reached, ending = end, part.ending
    if -math.inf < reached < until < math.inf:
        _extend(periods, VerdictPeriod(start=reached, end=until, verdict=None, note=GAP_CAUSES[ending]))
    return periods


def _period(
    point: _CoveringSince, before: frozenset[Vrp] | None, end: float, route: ParsedPrefix, origin: int | None
) -> VerdictPeriod:
    time, vrps, entry = point
    if vrps is None:
        return VerdictPeriod(start=time, end=end, verdict=None, entry=entry, note="there was no usable data")
    if any(vrp.asn == origin != 0 and route.length <= vrp.max_length for vrp in vrps):
        verdict = Validity.VALID
    else:
        verdict = Validity.INVALID if vrps else Validity.NOT_FOUND
    before = vrps if before is None else before
    return VerdictPeriod(
        start=time,
        end=end,
        verdict=verdict,
        vrps=tuple(sorted(vrps)),
        added=tuple(sorted(vrps - before)),
        removed=tuple(sorted(before - vrps)),
        entry=entry,
        note=entry.note,
    )


def _extend(periods: Timeline, period: VerdictPeriod) -> None:
    if periods and periods[-1].verdict is None and periods[-1].start == periods[-1].end:
        periods.pop()
    if periods and periods[-1].verdict is period.verdict and periods[-1].end == period.start:
        periods[-1] = replace(periods[-1], end=period.end)
    else:
        periods.append(period)


def _points(
    db: Database, route: ParsedPrefix, parts: list[Coverage], since: float
) -> dict[Coverage, list[_CoveringSince]]:
    """For each coverage, the covering VRPs at its first entry of interest and wherever they may change."""
    first = parts[0].positions.start
    if since - 3 * TOLERANCE > parts[0].start:
        first = db.in_effect(parts[0], since - 3 * TOLERANCE).position
    base, last = db.last_checkpoint(first), parts[-1].positions.stop - 1
    changes = _covering(db, route, base + 1, last, whole=False)
    held = {vrp for vrp, _ in _covering(db, route, base, base, whole=True).get(base, ())}
    prefix = format_prefix(*route)
    starting = {at: late for at, starts in db.not_before(first, last) if (late := starts.covering(prefix))}
    # The entry after an outage, or after an archive with such VRPs, may matter though it changes no VRP.
    query = "SELECT position FROM entries WHERE vrps IS NULL AND position BETWEEN ? AND ?"
    special = [*(position for (position,) in db.sql.execute(query, (first, last))), *starting]
    successors = (entry.position for entry in map(db.after, special) if entry is not None)
    wanted = {first, *changes, *special, *successors, *(part.positions.start for part in parts[1:])}

    points: dict[Coverage, list[_CoveringSince]] = {part: [] for part in parts}
    remaining = parts[::-1]
    for position in sorted(wanted):
        for vrp, added in changes.get(position, ()):
            (held.add if added else held.discard)(vrp)
        while remaining and position >= remaining[-1].positions.stop:
            remaining.pop()
        if position >= first and remaining and position in remaining[-1].positions:
            entry = db.at_or_before(position)
            assert entry is not None
            later = {vrp: time for vrp, time in starting.get(position, {}).items() if vrp in held}
            following = db.after(position) if later else None
            for time in sorted({entry.time, *later.values()}):
                if following is None or time < following.time or time == entry.time:
                    vrps = frozenset(vrp for vrp in held if later.get(vrp, time) <= time)
                    available = RecordClass.VRPS in entry.counts
                    points[remaining[-1]].append(_CoveringSince(time, vrps if available else None, entry))
    return points


def _covering(
    db: Database, route: ParsedPrefix, first: int, last: int, *, whole: bool
) -> dict[int, list[tuple[Vrp, bool]]]:
    """For each entry that touches a VRP which covers the route, those VRPs and whether each was added."""
    found = select(db.chunks(route.family, first, last, whole=whole, near=route), route, covering_only=True)
    vrps = chunks.as_block(route.family, found.rows, db.anchors)
    listed: defaultdict[int, list[tuple[Vrp, bool]]] = defaultdict(list)
    added = chunks.were_added(found.rows).tolist()
    for position, vrp, was_added in zip(found.positions.tolist(), vrps, added, strict=True):
        listed[position].append((vrp, was_added))
    return dict(listed)
