"""The daemon's watched routes on the page: which are invalid, and what a change of ROAs would do to them.

Verdicts are worked out from the snapshot that is asked about, and not taken from a watch's last report. So
they hold for a past moment too, and a what-if changes nothing in the daemon.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.text.columns import shown
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.model.validate.verdicts import INVALID_CODE
from rpki_supervisor.model.validate.watch import WatchedRoutes
from rpki_supervisor.service.http.page.listing import paged
from rpki_supervisor.service.http.page.search import verdict_of
from rpki_supervisor.service.http.page.search_text import SearchText, read_search
from rpki_supervisor.service.what_if import Supposition, TypedRoa

MOST_LINES = 100

Route = tuple[str, int | None]


def invalid_routes(data: Snapshot, routes: Routes, page: int) -> dict[str, Any]:
    """The counts by verdict, and one page of the invalid routes with their reasons."""
    verdicts = data.validate_many(routes)
    invalid = routes.take(np.flatnonzero(verdicts.codes == INVALID_CODE))

    def rows(start: int, stop: int) -> Iterator[dict[str, Any]]:
        return (verdict_of(data.explain(*route)) for route in invalid.take(slice(start, stop)).pairs())

    return {"counts": verdicts.counts()} | paged(len(invalid), page, rows)


def what_if(
    data: Snapshot,
    add: str,
    remove: str,
    routes: str,
    watches: Mapping[str, WatchedRoutes],
    turned: str | None,
    page: int,
) -> dict[str, Any]:
    """The effect on the typed routes and on each watch. The texts have a ROA or a route on each line.

    If no route is typed, those that the ROAs themselves describe stand in. The changes of the watch named
    `turned` are at `page`.
    """
    supposed = Supposition(data, list(map(_roa, _lines(add))), list(map(_roa, _lines(remove))))
    added, removed = supposed.added, supposed.removed
    own: list[Route] = [(vrp.prefix, vrp.asn) for vrp in (*added, *removed) if vrp.asn]
    typed = [_route(text) for text in _lines(routes)]
    notes = [note for lines in (add, remove, routes) for text in _lines(lines) for note in text.notes]
    notes += [f"{vrp} is there already." for vrp in added if vrp in data.vrps and vrp not in removed]

    def step(route: Route) -> dict[str, Any]:
        return verdict_of(supposed.after.explain(*route)) | {"before": data.validate(*route)}

    def effect(id: str, watched: WatchedRoutes) -> dict[str, Any]:
        changes = supposed.effect_on(watched).worst_first()

        def rows(start: int, stop: int) -> Iterator[dict[str, Any]]:
            return map(step, watched.routes.take(changes.rows[start:stop]).pairs())

        head = {"id": id, "routes": len(watched.routes), "counts": changes.counts()}
        return head | paged(len(changes), page if id == turned else 1, rows)

    return {
        "added": list(map(str, added)),
        "removed": list(map(str, removed)),
        "notes": notes,
        "routes": list(map(step, dict.fromkeys(typed or own))),
        "watches": [effect(id, watched) for id, watched in watches.items()],
    }


def _lines(text: str) -> list[SearchText]:
    lines = [line for line in text.splitlines() if line.strip()]
    if len(lines) > MOST_LINES:
        raise InvalidInputError(f"a box takes at most {MOST_LINES} lines; the API's what-if takes more")
    return list(map(read_search, lines))


def _roa(text: SearchText) -> TypedRoa:
    if text.prefix is None or text.is_address or text.is_path or (asn := text.origin) is None:
        raise InvalidInputError(
            f"{_quoted(text)} is not a ROA: give a prefix and one AS, as in 192.0.2.0/23-24 AS64496"
        )
    return TypedRoa(text.prefix, asn, text.max_length)


def _route(text: SearchText) -> Route:
    if text.prefix is None or not text.hops:
        raise InvalidInputError(
            f"{_quoted(text)} is not a route: give a prefix and its origin, as in 192.0.2.0/24 AS64496"
        )
    return text.prefix, text.origin


def _quoted(text: SearchText) -> str:
    prefix = text.prefix.partition("/")[0] if text.prefix and text.is_address else text.prefix
    return shown(" ".join(filter(None, [prefix, text.path])))
