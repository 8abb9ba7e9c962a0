"""Counts and changes over time, for the page's plot.

A supervisor with a journal has recorded all of this already, so the history is read from there and outlasts
a restart. Only for one without a journal is it recorded here, in memory of a bounded size.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

from rpki_supervisor._subscription import Subscription
from rpki_supervisor._supervisor_base import SupervisorBase
from rpki_supervisor.model.concurrency.threads import start_thread
from rpki_supervisor.model.errors import ClosedError, DataUnavailableError, PersistenceError, ResyncRequired
from rpki_supervisor.model.events import SnapshotEvent
from rpki_supervisor.model.packing import to_plain
from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.tables.dataset import Dataset

if TYPE_CHECKING:
    from rpki_supervisor.store.journal.reader import JournalReader

SPANS = (120, 600, 3600, 6 * 3600, 24 * 3600, 7 * 24 * 3600)
INTERVALS = 120
"""To a span."""
CHANGES_KEPT = 50
_SAMPLE = 3
_SAMPLE_CHARACTERS = 120


@dataclass(slots=True)
class Point:
    """An interval in which something happened. `counts` and `group` are those at its end."""

    time: int
    counts: Mapping[str, int] = field(default_factory=dict)
    group: str | None = None
    lowest: dict[str, int] = field(default_factory=dict)
    """So that a dip shorter than the interval shows."""
    added: Counter[str] = field(default_factory=Counter)
    removed: Counter[str] = field(default_factory=Counter)
    switched: bool = False
    outage: bool = False
    incomplete: bool = False
    """Events were lost, so `added` and `removed` are too low."""


@dataclass(frozen=True, slots=True)
class ListedChange:
    """One change of the records, with the first few of them."""

    snapshot_id: str
    time: float
    reason: str
    added: Mapping[str, int]
    removed: Mapping[str, int]
    sample: tuple[str, ...]


class History:
    """One series of points per span. Any thread may use it."""

    def __init__(self, spans: Iterable[int] = SPANS) -> None:
        self._lock = threading.Lock()
        # The one point more says what held when the span began.
        self._series = {span: deque[Point](maxlen=INTERVALS + 1) for span in spans}
        self._changes = deque[ListedChange](maxlen=CHANGES_KEPT)
        self._since: float | None = None
        self._counts: Mapping[str, int] = {}
        self._group: str | None = None
        self._had_data = False

    def begin(self, time: float, counts: Mapping[str, int], group: str | None) -> None:
        """Take the state that a subscription starts from."""
        with self._lock:
            for point in self._move(time, counts, group):
                point.incomplete |= self._since is not None
            if self._since is None:
                self._since = time

    def record(self, event: SnapshotEvent) -> None:
        # A class that comes or goes whole shows in the counts; as a bar it would dwarf all others.
        steady = event.capabilities - event.revalidate
        added, removed = event.added.only(steady), event.removed.only(steady)
        with self._lock:
            counts = {
                name.value: self._counts.get(name, 0)
                + len(event.added.table(name))
                - len(event.removed.table(name))
                for name in RecordClass
                if name in event.capabilities
            }
            for point in self._move(event.time, counts, event.active_group):
                point.added.update(added.counts())
                point.removed.update(removed.counts())
            if added.size or removed.size:
                self._changes.append(_change(event.snapshot_id, event.time, event.reason, added, removed))

    @classmethod
    def of_journal(
        cls, journal: "JournalReader", now: float, span: int | None, known: dict[int, ListedChange]
    ) -> "History":
        """The history of one span. `known` keeps the listed changes, to spare unpacking them again."""
        from rpki_supervisor.store.journal.entries import Ending, JournalReason

        coverage = journal.coverage()
        since = min([now, *(part.start for part in coverage)])
        span = span or _shortest_span(now - since)
        history, listed = cls([span]), {}
        history._since = since
        gaps = {part.positions.stop: part for part in coverage if part.ending is not Ending.CLOCK_CHANGED}
        for entry, added, removed in journal.sizes(now - span):
            if gap := gaps.get(entry.position):
                history._move(gap.end, {}, None)
            steady = [RecordClass(name) for name in entry.counts if name in history._counts]
            for point in history._move(entry.time, entry.counts, entry.group):
                point.added.update({name.value: added[name] for name in steady})
                point.removed.update({name.value: removed[name] for name in steady})
                point.incomplete |= entry.reason is JournalReason.RESUMED
            if any(added[name] or removed[name] for name in steady):
                listed[entry.position] = entry.time, steady
        listed = dict(list(listed.items())[-CHANGES_KEPT:])
        if missing := [time for position, (time, _) in listed.items() if position not in known]:
            for entry in journal.changes(min(missing), max(missing)):
                if entry.position in listed:
                    sides = (side.only(listed[entry.position][1]) for side in (entry.added, entry.removed))
                    name = entry.snapshot_id or str(entry.position)
                    known[entry.position] = _change(name, entry.time, entry.reason, *sides)
        history._changes.extend(filter(None, map(known.get, listed)))
        for position in sorted(known)[:-CHANGES_KEPT]:
            known.pop(position, None)
        return history

    def _move(self, time: float, counts: Mapping[str, int], group: str | None) -> list[Point]:
        points = [_point_at(series, time, span // INTERVALS) for span, series in self._series.items()]
        for point in points:
            point.counts, point.group = counts, group
            point.lowest |= {name: min(n, point.lowest.get(name, n)) for name, n in counts.items()}
            point.switched |= self._had_data and group not in (None, self._group)
            point.outage |= self._had_data and None in (group, self._group)
        self._counts, self._group = counts, group
        self._had_data |= group is not None
        return points

    def read(self, now: float, span: int | None = None) -> dict[str, Any]:
        """One of `SPANS` up to `now`, as JSON values; by default the shortest that holds all there is."""
        with self._lock:
            since = now if self._since is None else min(self._since, now)
            whole = span or _shortest_span(now - since)
            plain: dict[str, Any] = to_plain(
                {"points": list(self._series[whole]), "changes": list(self._changes)}
            )
        step = whole // INTERVALS
        end = (int(now // step) + 1) * step
        start = end - whole
        if span is None:  # leave out the time before it began, up to half
            start = max(start, min(int(since // step) * step, end - whole // 2))
        return plain | {"since": since, "start": start, "end": end, "step": step}


def _point_at(series: deque[Point], time: float, step: int) -> Point:
    start = int(time // step) * step
    while series and series[-1].time > start:  # the clock was set back
        series.pop()
    if not series or series[-1].time < start:
        series.append(Point(start))
    return series[-1]


def _shortest_span(seconds: float) -> int:
    return next((span for span in SPANS if seconds < span), SPANS[-1])


def _change(name: str, time: float, reason: str, added: Dataset, removed: Dataset) -> ListedChange:
    sample = (*_sample("+", added), *_sample("\N{MINUS SIGN}", removed))
    return ListedChange(name, time, reason, added.counts(), removed.counts(), sample)


def _sample(sign: str, records: Dataset) -> list[str]:
    return [f"{sign} {record}"[:_SAMPLE_CHARACTERS] for record in islice(records, _SAMPLE)]


class Recorder:
    """Feeds a `History` from one subscription, on a thread that ends with the supervisor or at `close`.

    If `supervisor` returns another one by then, it goes on with that one. It does not follow a supervisor
    that has a journal.
    """

    def __init__(self, supervisor: Callable[[], SupervisorBase]) -> None:
        self.history = History()
        self._supervisor = supervisor
        self._lock = threading.Lock()
        self._subscription: Subscription | None = None
        self._thread: threading.Thread | None = None
        self._wanted = True
        self._known_changes: dict[int, ListedChange] = {}

    def read(self, span: int | None) -> dict[str, Any]:
        """As `History.read`, up to now. With a journal it blocks on the disk."""
        engine = self._supervisor().engine
        now, history = engine.clock.wall(), self.history
        # A journal that cannot be read, or has not been written yet, gives an empty plot.
        with suppress(DataUnavailableError, PersistenceError):
            history = History.of_journal(engine.journal_reader(), now, span, self._known_changes)
        return history.read(now, span)

    def follow(self) -> None:
        """Start, unless it is running or there is nothing to subscribe to yet. Does not block."""
        with self._lock:
            running = self._thread is not None and self._thread.is_alive()
            if not running and (subscription := self._subscribe()) is not None:
                self._thread = start_thread("history", self._run, subscription)

    def abandon(self) -> None:
        """Have the thread end within a second. It takes no lock, so a finalizer may call it."""
        self._wanted = False

    def close(self) -> None:
        """Blocks until the thread has ended."""
        with self._lock:
            self.abandon()
            if self._subscription is not None:
                self._subscription.close()
        if self._thread is not None:
            self._thread.join()

    def _subscribe(self) -> Subscription | None:
        subscription = None
        if self._wanted:
            # Closed, at the limit of subscriptions, or not there yet, which a host may say in any way.
            with suppress(Exception):
                supervisor = self._supervisor()
                if supervisor.get_config().config.journal is None:
                    now = supervisor.engine.clock.wall()
                    subscription = supervisor.subscribe()
                    first = subscription.snapshot
                    del subscription.snapshot  # it would keep its tables in memory for as long as we run
                    self.history.begin(now, first.view.records.counts(), first.group)
        self._subscription = subscription
        return subscription

    def _run(self, subscription: Subscription | None) -> None:
        while subscription is not None:
            with subscription, suppress(ResyncRequired, ClosedError):
                while self._wanted:
                    with suppress(TimeoutError):
                        self.history.record(subscription.get(timeout=1))
            with self._lock:
                subscription = self._subscribe()
