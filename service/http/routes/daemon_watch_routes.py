"""The daemon's watches: their state, their routes, and what a change of VRPs would do to those routes.

A list runs over one watch or over all of them, a page at a time. Its pages belong to one snapshot and to one
version of the route files, so that following `next` neither skips nor repeats a route.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Query
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from rpki_supervisor.model.errors import DataUnavailableError, InvalidInputError, SnapshotGone
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.text.columns import shown
from rpki_supervisor.model.validate.effect import listed_briefly
from rpki_supervisor.model.validate.verdicts import Validity
from rpki_supervisor.model.validate.watch import WatchedRoutes
from rpki_supervisor.model.validate.watch_results import WatchStatus
from rpki_supervisor.service.http import schemas
from rpki_supervisor.service.http.api_state import api_state_of
from rpki_supervisor.service.http.replies import json_reply
from rpki_supervisor.service.http.routes.record_routes import Offset
from rpki_supervisor.service.http.routes.routing import Token, new_router, page_head
from rpki_supervisor.service.http.schemas import documented
from rpki_supervisor.service.what_if import Supposition

router = new_router("watches")


Limit = Annotated[int, Query(ge=1, le=1000)]
WatchId = Annotated[str | None, Query(description="Only the routes of this watch. Default: all watches.")]
Verdict = Annotated[Literal["valid", "not-found", "invalid"] | None, Query(description="Only these routes.")]
Version = Annotated[str | None, Query(description="The version of the route files. `next` sets it.")]


class WatchList(Struct):
    watches: list[WatchStatus]


class WatchedRoute(Struct):
    """`reason` is `as` or `length` for an invalid route. An origin of `null` is an AS_SET."""

    watch: str
    prefix: str
    origin: int | None
    verdict: Validity
    reason: str | None


class WatchedChange(schemas.VerdictChange):
    watch: str


class WatchedPage(Struct):
    """`next` is the query string of the next page, or `null` on the last."""

    snapshot_id: SnapshotId
    total: int
    offset: int
    next: str | None


class WatchedRoutePage(WatchedPage):
    routes: list[WatchedRoute]


class WatchedChangePage(WatchedPage):
    """`counts` has, for each watch, the routes by step, such as `valid to invalid`."""

    counts: dict[str, dict[str, int]]
    changes: list[WatchedChange]


class VrpChanges(Struct, forbid_unknown_fields=True):
    """The VRPs to take out and to put in."""

    add: schemas.Roas = []
    remove: schemas.Roas = []


@router.get("/api/v1/watches", **documented(WatchList))
async def watches(request: Request) -> Response:
    """The daemon's watches, as in the status. It answers without data too."""
    return json_reply(WatchList(list(api_state_of(request).supervisor().get_status().watches.values())))


@router.get("/api/v1/watches/routes", **documented(WatchedRoutePage))
async def watched_routes(
    request: Request,
    watch: WatchId = None,
    verdict: Verdict = None,
    limit: Limit = 100,
    offset: Offset = 0,
    snapshot: Token = None,
    version: Version = None,
) -> Response:
    """A page of the watched routes with their verdicts, by watch and then in the order of their prefixes."""
    chosen, page = _paged(request, watch, offset, limit, snapshot, version)

    def answer(data: Snapshot) -> Response:
        _ = data.vrps  # raises if there are none
        rows = {
            id: np.arange(len(each.routes))
            if verdict is None
            else np.flatnonzero(data.validate_many(each.routes).codes == Validity(verdict).code)
            for id, each in chosen.items()
        }
        routes = []
        for id, part in _window({id: len(each) for id, each in rows.items()}, offset, limit):
            some = chosen[id].routes.take(rows[id][part])
            found = data.validate_many(some)
            for pair, label, reason in zip(some.pairs(), found.labels(), found.reasons(), strict=True):
                routes.append(WatchedRoute(id, *pair, Validity(label), reason))
        return json_reply(page(data, sum(map(len, rows.values()))) | {"routes": routes})

    api = api_state_of(request)
    async with api.large.place():
        return await api.ask(snapshot, None, answer, api.threads, retain=True)


@router.post("/api/v1/watches/what-if", **documented(WatchedChangePage, body=VrpChanges))
async def watched_what_if(
    request: Request,
    watch: WatchId = None,
    limit: Limit = 100,
    offset: Offset = 0,
    snapshot: Token = None,
    version: Version = None,
) -> Response:
    """The watched routes whose verdict would change, by watch and then worst first. Nothing is kept.

    For the next page, post the same body to `next`.
    """
    chosen, page = _paged(request, watch, offset, limit, snapshot, version)

    def answer(data: Snapshot, body: bytes) -> Response:
        asked = schemas.decode(body, VrpChanges)
        supposed = Supposition(data, schemas.typed(asked.add), schemas.typed(asked.remove))
        found = {id: supposed.effect_on(each) for id, each in chosen.items()}
        changes = [
            change.to_dict() | {"watch": id}
            for id, part in _window({id: len(each) for id, each in found.items()}, offset, limit)
            for change in listed_briefly(found[id].worst_first().take(part))
        ]
        counts = {id: each.counts() for id, each in found.items()}
        return json_reply(page(data, sum(map(len, found.values()))) | {"counts": counts, "changes": changes})

    api = api_state_of(request)
    async with api.body(request, costly=True) as (body, threads):
        return await api.ask(snapshot, None, lambda data: answer(data, body), threads, retain=True)


def _paged(
    request: Request, watch: str | None, offset: int, limit: int, token: str | None, version: str | None
) -> tuple[dict[str, WatchedRoutes], Callable[[Snapshot, int], dict[str, Any]]]:
    """The routes of the watches that are asked for, and a function that gives the head of their page."""
    routes_of = api_state_of(request).engine.daemon_watches
    known = {} if routes_of is None else routes_of()
    if watch is not None and watch not in known:
        raise InvalidInputError(
            f"there is no watch {shown(watch)}; the watches are: {', '.join(known) or 'none'}"
        )
    chosen = {}
    for id in sorted(known) if watch is None else [watch]:
        if (routes := known[id]) is None:
            raise DataUnavailableError(f"the route files of watch {id} are still being read")
        chosen[id] = routes
    current = f"{zlib.crc32(repr([(id, each.serial) for id, each in chosen.items()]).encode()):08x}"
    if offset and token is None:
        raise InvalidInputError("an offset needs `snapshot`, or pages could skip routes: follow `next`")
    if version not in (None, current):
        raise SnapshotGone("the watched routes have changed since the first page; start again")

    def page(data: Snapshot, total: int) -> dict[str, Any]:
        same_data = {"snapshot": data.snapshot_id, "version": current}
        return page_head(request, data, total, offset, limit, same_data)

    return chosen, page


def _window(sizes: Mapping[str, int], offset: int, limit: int) -> Iterator[tuple[str, slice]]:
    """The part of each watch's list that lies on a page of all the lists, one after another."""
    for id, size in sizes.items():
        if offset < size and offset + limit > 0:
            yield id, slice(max(offset, 0), offset + limit)
        offset -= size
