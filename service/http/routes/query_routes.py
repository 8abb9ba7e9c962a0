"""The requests that validate origins and AS paths: one at a time, in batches, and under other VRPs.

Each request is answered from one snapshot, and its reply names that snapshot. A what-if works on a changed
copy, so no request alters what the supervisor serves.
"""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Query
from starlette.requests import Request
from starlette.responses import Response

from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.validate.aspa import PathExplanation
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.model.validate.verdicts import PathValidity, Verdicts
from rpki_supervisor.model.validate.watch import WatchedRoutes
from rpki_supervisor.remote import http_wire as wire
from rpki_supervisor.service.http import schemas
from rpki_supervisor.service.http.api_state import api_state_of
from rpki_supervisor.service.http.replies import JSON, Streamed, changes_json, json_reply, reply
from rpki_supervisor.service.http.routes.routing import AsOf, Source, Token, is_binary, new_router
from rpki_supervisor.service.http.schemas import documented
from rpki_supervisor.service.what_if import Supposition

router = new_router("queries")

Prefix = Annotated[str, Query(examples=["192.0.2.0/24"])]
Origin = Annotated[str, Query(description="An AS number, or `none` for an AS_SET.", examples=["AS64496"])]
Path = Annotated[str, Query(description="Neighbor first, origin last.", examples=["64497 64496"])]
Role = Annotated[
    str, Query(description="What the neighbor is to us: customer, peer, provider, route-server or rs-client.")
]
Neighbor = Annotated[str | None, Query(description="The AS that the path must start with.")]


def _origin(text: str) -> str | None:
    return None if text.lower() == "none" else text


@router.get("/api/v1/validate", **documented(schemas.RouteVerdict))
async def validate(
    request: Request,
    prefix: Prefix,
    origin: Origin,
    snapshot: Token = None,
    source: Source = None,
    as_of: AsOf = None,
) -> Response:
    """One route's origin validation state."""

    def answer(data: Snapshot) -> Response:
        return json_reply(schemas.RouteVerdict(data.validate(prefix, _origin(origin)), data.snapshot_id))

    return await api_state_of(request).ask(snapshot, source, answer, as_of=as_of)


@router.get("/api/v1/explain", **documented(schemas.RouteExplanation))
async def explain(
    request: Request,
    prefix: Prefix,
    origin: Origin,
    snapshot: Token = None,
    source: Source = None,
    as_of: AsOf = None,
) -> Response:
    """One route's verdict, the reason, and the covering VRPs with their sources."""
    found = await api_state_of(request).ask(
        snapshot, source, lambda s: s.explain(prefix, _origin(origin)), as_of=as_of
    )
    return json_reply(found.to_dict())


@router.post("/api/v1/validate", **documented(schemas.BatchVerdicts, body=schemas.RouteBatch))
async def validate_many(
    request: Request, snapshot: Token = None, source: Source = None, as_of: AsOf = None
) -> Response:
    """The verdicts of many routes, all from one snapshot."""

    def of_json(data: Snapshot, body: bytes) -> Response:
        batch = schemas.decode(body, schemas.RouteBatch)
        return _verdicts(data.validate_many(batch.prefixes, batch.origins, errors=batch.errors))

    def of_binary(data: Snapshot, body: bytes) -> Response:
        return _codes(data.validate_many(wire.routes_from_bytes(body)))

    return await _batch(request, snapshot, source, as_of, of_binary if is_binary(request) else of_json)


@router.get("/api/v1/verify-path", **documented(schemas.PathVerdict))
async def verify_path(
    request: Request,
    path: Path,
    role: Role,
    neighbor: Neighbor = None,
    snapshot: Token = None,
    source: Source = None,
    as_of: AsOf = None,
) -> Response:
    """One AS path's ASPA verification state."""
    found = await api_state_of(request).ask(
        snapshot, source, lambda s: s.explain_path(path, role, neighbor), as_of=as_of
    )
    return json_reply(schemas.PathVerdict(found.verdict, found.snapshot_id))


@router.get("/api/v1/explain-path", **documented(PathExplanation))
async def explain_path(
    request: Request,
    path: Path,
    role: Role,
    neighbor: Neighbor = None,
    snapshot: Token = None,
    source: Source = None,
    as_of: AsOf = None,
) -> Response:
    """One AS path's verdict, the reason, and the offending hops."""
    found = await api_state_of(request).ask(
        snapshot, source, lambda s: s.explain_path(path, role, neighbor), as_of=as_of
    )
    return json_reply(found.to_dict())


@router.post("/api/v1/verify-paths", **documented(schemas.BatchVerdicts, body=schemas.PathList))
async def verify_paths(
    request: Request, snapshot: Token = None, source: Source = None, as_of: AsOf = None
) -> Response:
    """The verdicts of many AS paths, all from one snapshot."""

    def of_json(data: Snapshot, body: bytes) -> Response:
        batch: Any = schemas.decode(body, schemas.PathList)
        return _verdicts(data.verify_paths(batch.paths, batch.role, batch.neighbor, errors=batch.errors))

    def of_binary(data: Snapshot, body: bytes) -> Response:
        _ = data.aspas  # raises if there are none
        codes = data.view.aspa_index.codes(wire.paths_from_bytes(body))
        return _codes(Verdicts(PathValidity, codes, data.snapshot_id))

    return await _batch(request, snapshot, source, as_of, of_binary if is_binary(request) else of_json)


@router.post("/api/v1/what-if", **documented(schemas.Changes, body=schemas.WhatIf))
async def what_if(
    request: Request, snapshot: Token = None, source: Source = None, as_of: AsOf = None
) -> Response:
    """The routes whose verdict would change if some VRPs were removed and others added. Nothing is kept."""
    api = api_state_of(request)

    def answer(data: Snapshot, body: bytes) -> Response:
        asked = schemas.decode(body, schemas.WhatIf)
        supposed = Supposition(data, schemas.typed(asked.add), schemas.typed(asked.remove))
        changes = supposed.effect_on(WatchedRoutes(Routes.parse(asked.prefixes, asked.origins)))
        chunks = changes_json({"snapshot_id": data.snapshot_id}, changes)
        # A change may be megabytes long when thousands of the added VRPs cover its route.
        if len(changes) * (1 + len(asked.add) + len(asked.remove)) <= 10_000:
            return reply(b"".join(chunks), JSON)
        return Streamed(api.stream(chunks), JSON)

    return await _batch(request, snapshot, source, as_of, answer, costly=True)


async def _batch(
    request: Request,
    token: str | None,
    source: str | None,
    as_of: str | None,
    answer: Callable[[Snapshot, bytes], Response],
    *,
    costly: bool = False,
) -> Response:
    api = api_state_of(request)
    async with api.body(request, costly=costly) as (body, threads):
        return await api.ask(token, source, lambda data: answer(data, body), threads, as_of=as_of)


def _verdicts(found: Verdicts[Any]) -> Response:
    codes = found.codes.tolist()
    return json_reply(schemas.BatchVerdicts(found.snapshot_id, found.counts(), dict(found.errors), codes))


def _codes(found: Verdicts[Any]) -> Response:
    return reply(wire.codes_to_bytes(found.snapshot_id, found.detailed_codes), wire.BINARY)
