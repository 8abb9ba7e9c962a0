"""Sums up what a change does to the records and to the verdicts of watched routes.

Plans and alerts carry this summary to other processes and to people, and one change can touch a whole routing
table. So everything is counted, but only a bounded number of routes is listed, with the worst first.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from rpki_supervisor.model.records import Vrp
from rpki_supervisor.model.validate.watch import RouteChange, RouteChanges, WatchedRoutes
from rpki_supervisor.model.view import View

MOST_LISTED = 100
_MOST_VRPS_A_ROUTE = 20
_MOST_VRPS_A_LINE = 3


@dataclass(frozen=True, slots=True)
class ChangedRoutes:
    """The routes of one watch whose verdict changes. All are counted, and the worst are listed."""

    total: int = 0
    counts: Mapping[str, int] = field(default_factory=dict)
    """The routes by step, such as `valid to invalid`. A route without a verdict is `unknown`."""
    listed: tuple[RouteChange, ...] = ()
    """At most 100, with those that become invalid first. Each names at most 20 added and 20 removed VRPs."""

    @classmethod
    def of(cls, changes: RouteChanges | None) -> "ChangedRoutes":
        if not changes:
            return cls()
        return cls(
            len(changes), changes.counts(), listed_briefly(changes.worst_first().take(slice(MOST_LISTED)))
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class PlanEffect:
    """What a planned change would do at the moment of its commit, with the data that is loaded now."""

    added: Mapping[str, int]
    """The records that would start to answer, by class. A class with none is left out."""
    removed: Mapping[str, int]
    """The records that would stop answering, by class."""
    counts: Mapping[str, int]
    """The records that would answer afterwards, by class."""
    active_group: str | None
    unknown_source_ids: tuple[str, ...]
    """The sources that would not have loaded. What they bring is unknown, and is in none of these figures."""
    watches: Mapping[str, ChangedRoutes]
    """The verdicts that would change, for each watch of the daemon or each open `watch_routes`."""

    @classmethod
    def between(
        cls,
        before: View,
        after: View,
        watched: Mapping[str, WatchedRoutes],
        active_group: str | None,
        unknown_source_ids: tuple[str, ...],
    ) -> "PlanEffect":
        delta = before.records.diff(after.records)
        added, removed = (
            {k: n for k, n in side.counts().items() if n} for side in (delta.added, delta.removed)
        )
        return cls(
            added=added,
            removed=removed,
            counts=after.records.counts(),
            active_group=active_group,
            unknown_source_ids=unknown_source_ids,
            watches={
                id: ChangedRoutes.of(each.between(before, after, delta)) for id, each in watched.items()
            },
        )


def listed_briefly(changes: RouteChanges) -> tuple[RouteChange, ...]:
    """Each change, with at most 20 of the added and 20 of the removed VRPs that cover its route."""
    return tuple(replace(c, added=_first(c.added, c), removed=_first(c.removed, c)) for c in changes)


def describe_route(change: RouteChange) -> str:
    return f"{change.prefix} {'AS_SET' if change.origin is None else f'AS{change.origin}'}"


def describe_change(change: RouteChange) -> str:
    """One line with the route, both verdicts and the first few VRPs responsible."""
    before, after = ("unknown" if each is None else each.value for each in (change.before, change.after))
    step = after if change.before is None else f"{before} to {after}"
    causes = [*(f"added {vrp}" for vrp in change.added), *(f"removed {vrp}" for vrp in change.removed)]
    if len(causes) > _MOST_VRPS_A_LINE:
        causes[_MOST_VRPS_A_LINE:] = ["and more"]
    return f"{describe_route(change)}: {step}" + (f" ({', '.join(causes)})" if causes else "")


def _first(vrps: tuple[Vrp, ...], change: RouteChange) -> tuple[Vrp, ...]:
    """The VRPs to name for a route. Those for its own origin matter most."""
    return tuple(islice(sorted(vrps, key=lambda vrp: vrp.asn != change.origin), _MOST_VRPS_A_ROUTE))
