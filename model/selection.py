"""Which sources make up each group's view, and which group answers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.source_state import SourceData, SourceState

UNION_GRACE = 600.0
"""How long an unhealthy source still adds to what a healthy sibling supplies."""


class _Named(Protocol):
    @property
    def id(self) -> str: ...


class GroupConfig(_Named, Protocol):
    @property
    def priority(self) -> int: ...
    @property
    def failback_delay(self) -> float: ...
    @property
    def sources(self) -> Sequence[_Named]: ...


class Member(NamedTuple):
    """A source's part in its group's view."""

    source_id: str
    incarnation: int
    data: SourceData
    classes: frozenset[RecordClass]


@dataclass(frozen=True, slots=True)
class GroupState:
    """One group at one moment."""

    members: tuple[Member, ...]
    usable: bool
    healthy: bool
    healthy_since: float | None
    start_window: float | None
    """Until when its first sync takes over with no delay. None once it has been healthy."""

    @property
    def deadline(self) -> float:
        return min((member.data.deadline for member in self.members), default=math.inf)


@dataclass(frozen=True, slots=True)
class Selection:
    """All groups at one moment, most preferred first."""

    groups: Mapping[str, GroupState]
    active: str | None = None
    failback_at: float = math.inf


def members_of(
    group: GroupConfig, states: Mapping[str, SourceState], now: float
) -> tuple[tuple[Member, ...], frozenset[RecordClass]]:
    """The members of a group's view, by id, and the classes that its healthy sources supply."""
    loaded = [
        (id, states[id], data)
        for id in sorted(source.id for source in group.sources)
        if (data := states[id].usable_data(now)) is not None
    ]
    sound = _united(data.records.capabilities for _, state, data in loaded if state.healthy(now))
    members = []
    for id, state, data in loaded:
        classes = data.records.capabilities
        if now >= state.unhealthy_since(now) + UNION_GRACE:
            classes -= sound
        if classes:
            members.append(Member(id, state.incarnation, data, classes))
    return tuple(members), sound


def select(
    groups: Iterable[GroupConfig],
    states: Mapping[str, SourceState],
    before: Selection,
    now: float,
    *,
    required: frozenset[RecordClass],
    startup_timeout: float,
    reprioritised: bool = False,
) -> Selection:
    """The selection that follows `before`. `reprioritised` waives the failback delays, this once."""
    standings: dict[str, GroupState] = {}
    takes_over_at: dict[str, float] = {}
    for group in sorted(groups, key=lambda group: group.priority):
        members, sound = members_of(group, states, now)
        usable = bool(members) and required <= _united(member.classes for member in members)
        healthy = bool(sound) and required <= sound
        old = before.groups.get(group.id)
        window = now + startup_timeout if old is None else old.start_window
        since = None
        if healthy:
            since = now if old is None or old.healthy_since is None else old.healthy_since
            at_once = reprioritised or (window is not None and now <= window)
            takes_over_at[group.id] = now if at_once else since + group.failback_delay
        standings[group.id] = GroupState(members, usable, healthy, since, None if healthy else window)

    if before.active in takes_over_at:
        failback_at = math.inf
        for id, at in takes_over_at.items():
            if id == before.active or at <= now:
                return Selection(standings, id, failback_at)
            failback_at = min(failback_at, at)
    usable_ids = [id for id, standing in standings.items() if standing.usable]
    candidates = list(takes_over_at) or ([before.active] if before.active in usable_ids else usable_ids)
    return Selection(standings, next(iter(candidates), None))


def next_change(states: Iterable[SourceState], now: float) -> float:
    """The next time at which a source's health or membership changes with no report from it."""
    soonest = math.inf
    for state in states:
        if (data := state.usable_data(now)) is not None:
            leaves = state.unhealthy_since(now) + UNION_GRACE
            for moment in (data.deadline, state.healthy_from, state.healthy_until, leaves):
                if now < moment < soonest:
                    soonest = moment
    return soonest


def _united(sets: Iterable[frozenset[RecordClass]]) -> frozenset[RecordClass]:
    return frozenset[RecordClass]().union(*sets)
