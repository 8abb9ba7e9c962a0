"""What is known of one source, and how its health follows from that and from the time.

A state only changes when the source reports. Between reports its health is a function of the time,
so it does not matter whether a timer fires late.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rpki_supervisor.model.clock import Clock
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.session import Session
from rpki_supervisor.model.tables.dataset import Dataset

LARGE_SET = 1000
"""From this many VRPs on, a sudden loss is a fault and not an edit."""
SHRUNK_BELOW = 0.75
PEAK_MEMORY = 24 * 3600.0
SIGHTINGS_KEPT = 4096
"""How many sources and locations have the `DocumentDate` of their last document remembered."""


@dataclass(frozen=True, slots=True)
class DocumentDate:
    """When the bytes with this digest were generated (UTC), and how we know."""

    digest: str
    time: float
    basis: str
    """`stated`, `modified` or `first-fetched`."""


@dataclass(frozen=True, slots=True)
class DocumentInfo:
    """The document that a JSON source's records came from."""

    generation: DocumentDate
    served_digest: str
    """Of the bytes as they were served, so that a poll can skip decompressing them."""
    dialect: str
    skipped: int
    utc_offset: float
    """UTC minus the clock's `now()` on arrival. Setting the date back later renews no record."""
    validators: object = None
    """What a conditional GET sends."""
    snapshot_id: SnapshotId | None = None
    """Of the supervisor that exported it."""


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class SourceData:
    """One complete update. Times are values of the clock's `now()`."""

    records: Dataset
    received_at: float
    deadline: float
    stale_at: float = math.inf
    prune_at: float = math.inf
    """When records next have to be withdrawn for their own `expires`."""
    size: int = 0
    """Bytes of the response or the document."""
    session: Session | None = None
    document: DocumentInfo | None = None
    notes: tuple[str, ...] = ()

    @property
    def vrp_count(self) -> int:
        return 0 if self.records.vrps is None else len(self.records.vrps)


def date_of(parts: Sequence[SourceData], clock: Clock) -> float | None:
    """When the oldest of `parts` was generated, or confirmed by End of Data (UTC).

    A file that was told never to expire, such as a hand-kept one, does not age the data beside it.
    """
    ageing = [data for data in parts if data.deadline < math.inf] or parts
    dates = (d.document.generation.time if d.document else clock.to_wall(d.received_at) for d in ageing)
    return min(dates, default=None)


@dataclass(frozen=True, slots=True, eq=False)
class SourceState:
    """One source, as the supervisor actor knows it."""

    incarnation: int
    allow_empty: bool
    troubled_since: float
    """Start of the unhealthy spell that the last report fell into, or the time of that report."""
    data: SourceData | None = None
    inherited: bool = False
    """The data is a predecessor's, answering during a handover."""
    failed: bool = False
    """The last attempt failed."""
    last_error: str | None = None
    last_error_at: float | None = None
    peaks: tuple[tuple[float, int], ...] = ()
    """Earlier, larger VRP counts, falling, each with the time at which it is forgotten."""
    healthy_from: float = math.inf
    healthy_until: float = -math.inf
    activity: str = "starting"
    next_try: float | None = None
    acknowledged: int = 0
    """The newest config revision that the source's own actor has taken in."""
    updates: int = 0
    errors: int = 0
    large_withdrawals: int = 0

    def usable_data(self, now: float) -> SourceData | None:
        return self.data if self.data is not None and now < self.data.deadline else None

    def healthy(self, now: float) -> bool:
        return self.healthy_from <= now < self.healthy_until

    def unhealthy_since(self, now: float) -> float:
        """When the present or the next unhealthy spell begins."""
        in_or_after_health = self.healthy_from < self.healthy_until and self.healthy_from <= now
        return self.healthy_until if in_or_after_health else self.troubled_since

    def problem(self, now: float) -> str | None:
        """Why the source is not healthy."""
        if self.healthy(now):
            return None
        if self.failed:
            return self.last_error
        if self.data is None:
            return "it has not loaded yet"
        if now >= self.data.deadline:
            return "its data has expired"
        if now >= self.data.stale_at:
            return "its document is older than stale_after"
        if _is_empty(self.data) and not self.allow_empty:
            return "its set is empty"
        peak = next(count for until, count in self.peaks if until > now)
        return f"it has {self.data.vrp_count:,} VRPs, under 75% of the {peak:,} that it had within 24 hours"


def _is_empty(data: SourceData) -> bool:
    return data.records.size == 0 or (data.records.vrps is not None and data.vrp_count == 0)


def _judged(before: SourceState, state: SourceState, now: float) -> SourceState:
    """`state`, with the span of time in which it is healthy."""
    start, end, data = math.inf, -math.inf, state.data
    if data is not None and not state.failed and (state.allow_empty or not _is_empty(data)):
        shrunk = [until for until, count in state.peaks if data.vrp_count < SHRUNK_BELOW * count]
        start, end = max([now, *shrunk]), min(data.stale_at, data.deadline)
    since = min(now, before.unhealthy_since(now))
    return replace(state, healthy_from=start, healthy_until=end, troubled_since=since)


def _peaks(state: SourceState, count: int, now: float) -> tuple[tuple[float, int], ...]:
    peaks = [peak for peak in state.peaks if peak[0] > now and peak[1] > count]
    if state.data is not None and (held := state.data.vrp_count) >= LARGE_SET and held > count:
        # Counts within a thousandth share an entry, which bounds the list under a steady trickle of expiry.
        if peaks and held > 0.999 * peaks[-1][1]:
            held = peaks.pop()[1]
        until = min(now, state.data.deadline) + PEAK_MEMORY
        peaks += [(until, held)] if until > now else []
    return tuple(peaks)


def is_wipe(state: SourceState, records: Dataset) -> bool:
    """Whether an update takes a large set to no VRPs at all, which counts as a failed attempt."""
    large = state.data is not None and not state.inherited and state.data.vrp_count >= LARGE_SET
    return large and not state.allow_empty and not records.vrps


def with_data(state: SourceState, data: SourceData, now: float) -> SourceState:
    """After a complete update."""
    held = 0 if state.data is None or state.inherited else state.data.vrp_count
    after = replace(
        state,
        data=data,
        inherited=False,
        failed=False,
        peaks=() if state.inherited else _peaks(state, data.vrp_count, now),
        updates=state.updates + 1,
        large_withdrawals=state.large_withdrawals + (held - data.vrp_count >= max(LARGE_SET, held / 100)),
    )
    return _judged(state, after, now)


def with_pruned(state: SourceState, data: SourceData, now: float) -> SourceState:
    """After records have reached their own expiry. This is no news from the source."""
    return _judged(state, replace(state, data=data, peaks=_peaks(state, data.vrp_count, now)), now)


def with_failure(state: SourceState, reason: str, now: float, *, flush: bool = False) -> SourceState:
    """After a failed attempt. The data stays, unless the protocol demands a flush."""
    data = state.data
    if flush and data is not None and not state.inherited:
        data = replace(data, deadline=min(data.deadline, now), session=None)
    after = replace(
        state, data=data, failed=True, last_error=reason, last_error_at=now, errors=state.errors + 1
    )
    return _judged(state, after, now)


def with_success(state: SourceState, now: float) -> SourceState:
    """After a poll that found the held document again."""
    return _judged(state, replace(state, failed=False), now) if state.failed else state


def with_stored(state: SourceState, stored: SourceState, data: SourceData, now: float) -> SourceState:
    """A starting source with `data` from before the restart, in no better health than it was then."""
    after = replace(
        state,
        data=data,
        failed=stored.failed,
        last_error=stored.last_error,
        last_error_at=stored.last_error_at,
        peaks=stored.peaks,
    )
    return _judged(stored, after, now)


def handed_over(old: SourceState, new: SourceState, until: float, now: float) -> SourceState:
    """`new`, answering from the data of `old` until `until`, and in no better health than `old`."""
    data = old.usable_data(now)
    if data is None:
        return new
    data = replace(data, deadline=min(data.deadline, until), session=None)
    after = replace(
        new, data=data, inherited=True, failed=old.failed, last_error=old.last_error, peaks=old.peaks
    )
    return _judged(old, after, now)
