"""What an operator is told of the step from one published state to the next."""

from collections.abc import Iterator
from typing import Literal

from rpki_supervisor.actors.supervisor.world import SupervisorState
from rpki_supervisor.model.source_state import SourceState

Line = tuple[Literal["info", "warning"], str]


def notices_between(before: SupervisorState, after: SupervisorState) -> Iterator[Line]:
    if after.revision != before.revision:
        yield "info", f"config revision {after.revision.revision} is in effect"
    for id, state in after.sources.items():
        if (old := before.sources.get(id)) is not None:
            for level, text in _of_source(old, before.time, state, after.time):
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


def _of_source(old: SourceState, then: float, new: SourceState, now: float) -> Iterator[Line]:
    was_healthy, healthy = old.healthy(then), new.healthy(now)
    if old is new and was_healthy == healthy:
        return
    if new.data is not None and new.updates > old.updates:
        if old.data is not None and new.large_withdrawals > old.large_withdrawals:
            lost = old.data.vrp_count - new.data.vrp_count
            yield "warning", f"lost {lost:,} of its {old.data.vrp_count:,} VRPs in one update"
        if new.data.notes and (old.data is None or old.data.notes != new.data.notes):
            skipped = 0 if new.data.document is None else new.data.document.skipped
            what = f"skipped {skipped:,} malformed records" if skipped else "notes"
            yield "warning", f"{what}: {'; '.join(new.data.notes)}"
    if healthy and not was_healthy:
        yield "info", "is healthy"
    elif not healthy and (new.failed or new.data is not None) and new.problem(now) != old.problem(then):
        yield "warning", f"is not healthy: {new.problem(now)}"
