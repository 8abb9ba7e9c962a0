"""How long a document, and each of its records, may be believed."""

import math
from dataclasses import dataclass, replace
from typing import Protocol

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.source_state import LARGE_SET, DocumentDate, DocumentInfo, SourceData
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.text.times import utc_text

PRUNE_INTERVAL = 2.0
"""Records that expire within this many seconds are withdrawn in one batch."""


class Policy(Protocol):
    """The freshness settings of a JSON source."""

    @property
    def max_age(self) -> float | None: ...
    @property
    def stale_after(self) -> float | None: ...
    @property
    def ignore_expiry(self) -> bool: ...


@dataclass(frozen=True, slots=True)
class Arrival:
    """A parsed document that has not been judged yet. Times are UTC."""

    records: Dataset
    info: DocumentInfo
    size: int
    problems: tuple[str, ...]
    valid_until: float = math.inf
    """The end that the document states for itself."""
    collapses_at: float = math.inf
    """When so many of its records have expired that the rest would mislead."""
    first_expiry: float = math.inf


def generation_of(digest: str, stated: float | None, modified: float | None, fetched: float) -> DocumentDate:
    if stated is not None:
        return DocumentDate(digest, stated, "stated")
    if modified is not None:
        return DocumentDate(digest, modified, "modified")
    return DocumentDate(digest, fetched, "first-fetched")


def with_record_expiry(arrival: Arrival, utc: float) -> Arrival:
    """Drop the records that have expired, and note when the others do. Its work grows with the table."""
    times = arrival.records.expiry_times()
    tolerated = _tolerated(arrival.records)
    expired = int(times.searchsorted(_whole(utc), side="right"))
    return replace(
        arrival,
        records=arrival.records.without_expired(utc) if expired else arrival.records,
        collapses_at=float(times[tolerated]) if len(times) > tolerated else math.inf,
        first_expiry=float(times[expired]) if expired < len(times) else math.inf,
    )


def outlived(whole: Dataset, left: Dataset) -> str | None:
    """A warning, if so little of an archive is `left` at the time asked for that verdicts would mislead."""
    lost = whole.size - left.size
    if lost <= _tolerated(whole) and (left.vrps or not whole.vrps):
        return None
    return (
        f"{lost:,} of its {whole.size:,} records had expired by that time, and their routes lose their cover:"
        " use an export from nearer the time"
    )


def _tolerated(records: Dataset) -> int:
    return max(records.size // 10, LARGE_SET)


def pruned(data: SourceData, now: float) -> SourceData:
    """`data` without the records that have expired by `now`. Its work grows with the table."""
    assert data.document is not None
    offset = data.document.utc_offset
    records = data.records.without_expired(now + offset)
    times = records.expiry_times()
    prune_at = max(float(times[0]) - offset, now + PRUNE_INTERVAL) if len(times) else math.inf
    return replace(data, records=records, prune_at=prune_at)


def judge(
    arrival: Arrival,
    policy: Policy,
    *,
    held: SourceData | None,
    seen: DocumentDate | None,
    tolerance: float,
    now: float,
) -> SourceData:
    """The document with its deadlines, or `InvalidInputError` with the reason to refuse it.

    `held` is the data that it would replace, and `seen` what these very bytes
    were dated when they were read before.
    """
    info = arrival.info
    if seen is not None and info.generation.basis != "stated":
        info = replace(info, generation=seen)
    data = SourceData(
        arrival.records, now, math.inf, size=arrival.size, document=info, notes=arrival.problems
    )
    if policy.ignore_expiry:
        return data

    generated, offset = info.generation.time, info.utc_offset
    dated = f"the document is dated {utc_text(generated)} ({info.generation.basis})"
    if generated > now + offset + tolerance:
        raise InvalidInputError(f"{dated}, which is ahead of our clock by more than clock_tolerance")
    if generated < (least := _least_date(info, held, now)):
        raise InvalidInputError(f"{dated}, before the one that we hold ({utc_text(least)})")
    end, why = min(
        (_after(generated, policy.max_age), "it is older than max_age"),
        (arrival.valid_until, "the time until which it declares itself valid has passed"),
        (arrival.collapses_at, "over a tenth of its records have expired"),
    )
    if end - offset <= now:
        raise InvalidInputError(f"{dated} and has expired: {why}; ignore_expiry reads an archive")
    return replace(
        data,
        deadline=end - offset,
        stale_at=_after(generated, policy.stale_after) - offset,
        prune_at=arrival.first_expiry - offset,
    )


def _least_date(new: DocumentInfo, held: SourceData | None, now: float) -> float:
    """A supervisor's export is dated by its data, so after a failover a later one may look older."""
    if held is None or held.document is None:
        return -math.inf
    name, before = new.snapshot_id, held.document.snapshot_id
    if name and (held.deadline <= now or (before and name.follows(before))):
        return -math.inf
    return held.document.generation.time


def _after(start: float, seconds: float | None) -> float:
    return math.inf if seconds is None else start + seconds


def _whole(utc: float) -> int:
    return max(math.floor(utc), 0)
