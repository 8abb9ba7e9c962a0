"""What a watch has found, written as one alert: JSON for programs, with a `text` for people.

Chat servers give meaning to much of what an alert contains. `:100:` in an IPv6 prefix is an emoji, and
`<!channel>` in a validator's error message would page everybody. So only the headline, which has no outside
text, is left to be formatted. The details go into a code block, and the few characters that can act even
there are replaced by look-alikes. An alert stays small however many routes it is about: it counts all of
them, and lists the worst.
"""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rpki_supervisor.model.packing import to_dict
from rpki_supervisor.model.records import Vrp
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.text.times import utc_text
from rpki_supervisor.model.validate.effect import MOST_LISTED, ChangedRoutes, describe_change, describe_route
from rpki_supervisor.model.validate.verdicts import Validity
from rpki_supervisor.model.validate.watch import RouteChange
from rpki_supervisor.service.watches.tracker import EXPIRY_WARNING_SECONDS, Findings

MOST_LINES = 10
"""The text names this many routes or VRPs of each kind."""
MOST_CHARACTERS = 3500
"""Slack splits a text of 4,000 characters into two messages, which would break the code block."""

_INERT = str.maketrans({"`": "'", "<": "\u2039", ">": "\u203a", "&": "\uff06", "@": "\uff20"})
_INCIDENTS = {
    "loss": "The loss at source {}",
    "collapse": "The collapse of source {}",
    "short": "The shortfall of group {}",
    "frozen": "The freeze of source {}",
}


@dataclass(frozen=True)
class Alert:
    """One message of one watch."""

    watch: str
    headline: str
    lines: tuple[str, ...]
    is_warning: bool
    """It is false if everything in the alert is good."""
    facts: Mapping[str, Any]

    def text(self) -> str:
        """The alert as Slack and Mattermost are to show it."""
        head = f"RPKI watch `{self.watch}`: {self.headline}."
        details, room = [], MOST_CHARACTERS - len(head)
        for line in self.lines:
            details.append(printable(line, 1000).translate(_INERT))
            if (room := room - len(details[-1]) - 1) < 0:
                details[-1] = "The rest is left out."
                break
        return "\n".join([head, "```", *details, "```"] if details else [head])

    def log_line(self) -> str:
        return printable("; ".join([f"watch {self.watch}: {self.headline}", *self.lines]), MOST_CHARACTERS)

    def to_json(self) -> bytes:
        """The body for a webhook. Each call gives it a new `id`, by which a receiver can tell a repeat."""
        import msgspec

        level = "warning" if self.is_warning else "info"
        head = {"text": self.text(), "id": secrets.token_hex(16), "watch": self.watch, "level": level}
        return msgspec.json.encode(head | to_dict(self.facts))


def trial_alert(watch: str, utc: float) -> Alert:
    """The message that `test-webhook` sends. It has every member of a real one."""
    facts = _facts(Findings(), None, "test", utc, {}, {})
    return Alert(watch, "this is a test, and nothing has changed", (), False, facts)


def alert_of(
    watch: str,
    found: Findings,
    snapshot: Snapshot,
    cause: str,
    utc: float,
    counts: Mapping[str, int],
    protected: Mapping[str, int],
) -> Alert:
    """Put `found` into words. `protected` has the routes that the hold of each source keeps valid."""
    facts = _facts(found, snapshot, cause, utc, counts, protected)
    routes: ChangedRoutes = facts["routes"]
    expiring: ChangedRoutes = facts["expiring"]
    lines = [
        *_about_the_data(found, snapshot, protected),
        *_listed([_with_reason(change, snapshot) for change in routes.listed[:MOST_LINES]], routes.total),
        *_listed([_expiry(change) for change in expiring.listed[:MOST_LINES]], expiring.total),
        *_listed([f"VRP added: {vrp}" for vrp in found.added.page(0, MOST_LINES)], len(found.added)),
        *_listed([f"VRP removed: {vrp}" for vrp in found.removed.page(0, MOST_LINES)], len(found.removed)),
    ]
    is_worse = any(step.startswith("valid ") or step.endswith(" invalid") for step in routes.counts)
    others = found.expiring, found.added, found.removed, found.previous_group, found.began, found.broken
    is_warning = is_worse or found.data == "lost" or any(others)
    headline = ", ".join(_headline(found, routes, expiring))
    return Alert(
        watch, headline + " since the last run" * (cause == "restart"), tuple(lines), is_warning, facts
    )


def protects(count: int, watch: str) -> str:
    return f"The hold keeps {_counted(count, 'route')} of watch {watch} valid."


def _facts(
    found: Findings,
    snapshot: Snapshot | None,
    cause: str,
    utc: float,
    counts: Mapping[str, int],
    protected: Mapping[str, int],
) -> dict[str, Any]:
    began = [
        to_dict(incident) | {"protected_routes": protected.get(incident.source or "", 0)}
        for incident in found.began
    ]
    return {
        "time": utc_text(utc),
        "cause": cause,
        "snapshot_id": None if snapshot is None else snapshot.snapshot_id,
        "data": found.data,
        "group": None if snapshot is None else snapshot.group,
        "previous_group": found.previous_group,
        "counts": dict(counts),
        "routes": ChangedRoutes.of(found.routes),
        "expiring": ChangedRoutes.of(found.expiring),
        "added": _some(found.added),
        "removed": _some(found.removed),
        "incidents": began,
        "ended_incidents": [{"kind": kind, "id": id} for kind, id in found.ended],
        "broken_files": dict(found.broken),
        "repaired_files": found.repaired,
    }


def _some(vrps: VrpTable) -> dict[str, Any]:
    return {"total": len(vrps), "listed": list(vrps.page(0, MOST_LISTED))}


def _headline(found: Findings, routes: ChangedRoutes, expiring: ChangedRoutes) -> Iterator[str]:
    if found.data is not None:
        yield "there is no usable data" if found.data == "lost" else "there is data again"
    steps = dict(routes.counts)
    if count := steps.pop("unknown to invalid", 0):
        yield f"{_counted(count, 'newly watched route')} {'is' if count == 1 else 'are'} invalid"
    for verdict in reversed(Validity):
        if count := sum(n for step, n in steps.items() if step.endswith(f" {verdict.value}")):
            yield f"{_counted(count, 'route')} became {verdict.value}"
    if expiring.total:
        minutes = EXPIRY_WARNING_SECONDS // 60
        yield f"{_counted(expiring.total, 'route')} will stop being valid within {minutes} minutes"
    for count, noun, what in (
        (len(found.added), "VRP", "came"),
        (len(found.removed), "VRP", "went"),
        (len(found.began), "incident", "began"),
        (len(found.ended), "incident", "ended"),
        (len(found.broken), "route file", "cannot be used"),
        (len(found.repaired), "route file", "can be used again"),
    ):
        if count:
            yield f"{_counted(count, noun)} {what}"
    if found.previous_group is not None:
        yield "another group answers"


def _about_the_data(found: Findings, snapshot: Snapshot, protected: Mapping[str, int]) -> Iterator[str]:
    if found.data == "lost":
        yield "No source has usable VRPs, so the routes are not being checked."
    if found.previous_group is not None:
        yield f"Group {snapshot.group} answers in place of group {found.previous_group}."
    for incident in found.began:
        yield incident.describe()
        if incident.held and incident.source and incident.source in protected:
            yield f"The hold keeps {_counted(protected[incident.source], 'watched route')} valid."
    for kind, id in found.ended:
        yield f"{_INCIDENTS.get(kind, 'The incident of {}').format(id)} is over."
    for path, error in found.broken.items():
        yield f"{path} cannot be used, so its last good routes, if any, stay watched: {error}"
    for path in found.repaired:
        yield f"{path} has been read."


def _with_reason(change: RouteChange, snapshot: Snapshot) -> str:
    """If the VRPs that changed are not known, as after a restart, name those that decide the verdict now."""
    if change.added or change.removed:
        return describe_change(change)
    covering = snapshot.view.vrp_index.covering(change.prefix)
    if change.after is Validity.VALID:
        covering = _matching(change, covering)
    more = f" and {len(covering) - 3:,} more" if len(covering) > 3 else ""
    return f"{describe_change(change)} (covered by {', '.join(map(str, covering[:3])) or 'no VRP'}{more})"


def _expiry(change: RouteChange) -> str:
    last = max(_matching(change, change.removed) or change.removed, key=lambda vrp: vrp.expires or 0)
    assert change.after is not None
    when = utc_text(last.expires or 0)
    return f"{describe_route(change)} becomes {change.after.value} when {last} expires at {when}"


def _matching(change: RouteChange, vrps: tuple[Vrp, ...]) -> tuple[Vrp, ...]:
    length = int(change.prefix.rpartition("/")[2])
    return tuple(vrp for vrp in vrps if vrp.asn == change.origin and vrp.max_length >= length)


def _listed(lines: list[str], total: int) -> list[str]:
    return [*lines, f"and {total - len(lines):,} more"] if total > len(lines) else lines


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
