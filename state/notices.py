"""Works out what to tell an operator about the step from one published state to the next.

A notice comes only from a difference between the two states, so a problem that lasts is reported when it
begins or changes, and not at every update. What the guard finds is reported as an incident, and not a second
time as an unhealthy source. This module only makes the text, and logs nothing.
"""

from collections.abc import Iterator, Sequence
from typing import Literal

from rpki_supervisor.model.incidents import Incident
from rpki_supervisor.state.derivation import DataState
from rpki_supervisor.state.sources.source_state import SourceState, Trouble

Line = tuple[Literal["info", "warning"], str]

_TOLD_ELSEWHERE = (None, Trouble.NOT_LOADED, Trouble.COLLAPSED, Trouble.LOSS, Trouble.FROZEN)


def notices_between(
    before: DataState, old_incidents: Sequence[Incident], after: DataState, incidents: Sequence[Incident]
) -> Iterator[Line]:
    if after.revision != before.revision:
        yield "info", f"config revision {after.revision.revision} is in effect"
    yield from _of_incidents(old_incidents, incidents, after)
    for id, source in after.sources.items():
        if (old := before.sources.get(id)) is not None:
            for level, text in _of_source(old, source):
                yield level, f"source {id} {text}"
    old_group, group = before.selection.active, after.selection.active
    if group is None and old_group is not None:
        yield "warning", "no group has usable data"
    elif group != old_group:
        left = None if old_group is None else after.selection.groups.get(old_group)
        forced = left is not None and not left.healthy
        yield (
            "warning" if forced else "info",
            f"group {group} is active" + (f", in place of {old_group}" if old_group else ""),
        )


def _of_incidents(before: Sequence[Incident], after: Sequence[Incident], state: DataState) -> Iterator[Line]:
    ended = {incident.key: incident for incident in before}
    for incident in after:
        old = ended.pop(incident.key, None)
        if old is None:
            yield "warning", incident.describe()
        elif old.held and not incident.held:
            yield "warning", f"the hold of source {incident.source} is over. {incident.describe()}"
    for (kind, id), incident in ended.items():
        if kind == "short" and id in state.selection.groups:
            yield "info", f"group {id} is no longer short"
        elif kind == "frozen" and id in state.sources:
            yield "info", f"source {id} is no longer frozen"
        elif kind != "short" and id in state.sources:
            why = state.sources[id].history.ending or "the source was replaced"
            released = f"; {incident.held:,} records are no longer held" if incident.held else ""
            yield "info", f"the {kind} of source {id} has ended: {why}{released}"


def _of_source(old: SourceState, new: SourceState) -> Iterator[Line]:
    if new.data is not None and new.updates > old.updates:
        if new.large_withdrawals > old.large_withdrawals and new.history.loss is None:
            had = old.history.count
            yield "warning", f"lost {had - new.history.count:,} of its {had:,} VRPs in one update"
        if new.data.notes and (old.data is None or old.data.notes != new.data.notes):
            skipped = 0 if new.data.document is None else new.data.document.skipped
            what = f"skipped {skipped:,} malformed records" if skipped else "notes"
            yield "warning", f"{what}: {'; '.join(new.data.notes)}"
    if new.healthy and not old.healthy:
        yield "info", "is healthy"
    elif new.trouble not in _TOLD_ELSEWHERE and new.problem != old.problem:
        yield "warning", f"is not healthy: {new.problem}"
