"""Sums up a status in a few words, and lists what is wrong with the worst first.

The status page and the `status` command both take their words from here, so they cannot disagree about
whether all is well. The title is "Healthy" only if nothing in the daemon needs attention.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from rpki_supervisor.config.files.tree import format_path
from rpki_supervisor.config.schema.values import join_address
from rpki_supervisor.model.status import SourceStatus, Status

Tone = Literal["good", "warn", "bad", "idle"]

ROUTER_LAG_SECONDS = 3600
"""A router that ignores notifications asks once an hour by default, so a shorter lag may be normal."""
_MOST_NAMES = 4
_INCIDENT_LABELS = {"loss": "Loss", "collapse": "Collapse", "short": "Short group", "frozen": "Frozen source"}


@dataclass(frozen=True, slots=True)
class Concern:
    """One thing that an operator should know about now."""

    subject: str
    text: str
    action: str | None = None
    """What the operator can do. A command stands between backticks."""
    outlook: str | None = None
    """What is being done about it, and what ends it."""
    ends_at: float | None = None
    """When it ends by itself, in Unix seconds."""
    source: str | None = None
    """The source that lacks records, if that is the trouble."""
    watch: str | None = None
    """The watch whose routes are invalid, if that is the trouble. It says nothing of the daemon's health."""


@dataclass(frozen=True, slots=True)
class Headline:
    tone: Tone
    title: str
    sentence: str
    concerns: tuple[Concern, ...]


def headline_of(status: Status) -> Headline:
    concerns = (*_guard_concerns(status), *_service_concerns(status), *_source_concerns(status))
    return Headline(*_verdict(status, bool(concerns)), (*concerns, *_invalid_routes(status)))


def _verdict(status: Status, has_concerns: bool) -> tuple[Tone, str, str]:
    sources = status.sources
    if status.pinned_until is not None:
        return "warn", "Pinned", "Routers and queries get one fixed set, whatever the sources say."
    if not status.ready or status.active_group is None:
        if sources and all(source.state == "not-loaded" for source in sources.values()):
            return "idle", "Loading", "Queries are refused until the first data arrives."
        cause = "No group has usable data" if sources else "No source is configured"
        return "bad", "No data", f"{cause}, so queries are refused."
    active = status.groups[status.active_group]
    answering = f"Answering from group {active.id}"
    if not status.healthy:
        return "warn", "Degraded", f"{answering}, which is not healthy, with the data that it has."
    preferred = [g for g in status.groups.values() if g.priority < active.priority and g.sources]
    if preferred:
        names = _listed([group.id for group in preferred])
        if all(sources[id].state == "not-loaded" for group in preferred for id in group.sources):
            return "warn", "Answering, still loading", f"{answering} until {names} has data."
        return "warn", "Failed over", f"{answering}, in place of {names}."
    if has_concerns:
        return "warn", "Healthy, with warnings", f"{answering}."
    spares = sum(group.healthy for group in status.groups.values()) - 1
    standing_by = f", with {spares} more group{'s' * (spares > 1)} standing by" if spares else ""
    return "good", "Healthy", f"{answering}{standing_by}."


def _guard_concerns(status: Status) -> Iterator[Concern]:
    """The cases in which what is served differs from what the sources say."""
    if status.pinned_until is not None:
        text = f"changes at the sources do not reach the routers. It was made by {status.pinned_by}."
        action = "To serve the sources' data again before it ends, run `rpki-supervisor unpin`."
        yield Concern("Pin", text, action, ends_at=status.pinned_until)
    for incident in status.incidents:
        label = _INCIDENT_LABELS[incident.kind] + (", on hold" if incident.held else "")
        yield Concern(
            label, incident.cause, incident.action, incident.ends, incident.ends_at, incident.source
        )


def _service_concerns(status: Status) -> Iterator[Concern]:
    for group in status.groups.values():
        if group.failback_at is not None:
            text = "it is healthy again, and takes over when its failback delay ends"
            yield Concern(f"Group {group.id}", text, ends_at=group.failback_at)
    for subject, error in ("Store", status.store_error), ("Journal", status.journal_error):
        if error:
            yield Concern(subject, error)
    yield from (Concern("RTR server", server.problem) for server in status.rtr_servers if server.problem)
    if behind := [join_address(r.host, r.port) for r in status.routers if r.lag > ROUTER_LAG_SECONDS]:
        yield Concern("Routers", f"{_listed(behind)} fell behind over an hour ago")
    if status.pending_reload:
        text = "the files have changes that are not in effect"
        yield Concern("Config", text, "To see what a reload would change, run `rpki-supervisor plan`.")
    for part in status.left_off:
        yield Concern(f"{format_path(part.path)} is left off", "; ".join(part.problems))
    for watch in status.watches.values():
        yield from (Concern(f"Watch {watch.id}", problem) for problem in watch.problems())


def _source_concerns(status: Status) -> Iterator[Concern]:
    """Sources that have the same problem share a line, since one outage often hits many."""
    explained = {incident.source for incident in status.incidents}
    by_problem = defaultdict[str, list[str]](list)
    for group in status.groups.values():
        for source in map(status.sources.__getitem__, group.sources):
            # A source with an incident may be unreachable as well, and that is news of its own.
            if not source.healthy and (source.id not in explained or source.problem == source.last_error):
                by_problem[_problem(source)].append(source.id)
    return (Concern(_listed(ids), problem) for problem, ids in by_problem.items())


def _problem(source: SourceStatus) -> str:
    return (
        f"no data yet, {source.activity}" if source.state == "not-loaded" else source.problem or source.state
    )


def _invalid_routes(status: Status) -> Iterator[Concern]:
    for watch in status.watches.values():
        if invalid := watch.counts.get("invalid"):
            text = f"{invalid:,} of its {watch.routes:,} routes {'is' if invalid == 1 else 'are'} invalid"
            yield Concern(f"Watch {watch.id}", text, watch=watch.id)


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return f"{', '.join(names[:_MOST_NAMES])} and {rest} more" if rest > 1 else ", ".join(names)
