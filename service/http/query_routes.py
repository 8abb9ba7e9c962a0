"""Origin validation."""

from typing import Annotated

from fastapi import Query
from starlette.requests import Request
from starlette.responses import Response

from rpki_supervisor.service.http.backend import backend_of
from rpki_supervisor.service.http.replies import json_reply
from rpki_supervisor.service.http.routing import Source, Token, new_router

router = new_router("queries")

Prefix = Annotated[str, Query(examples=["192.0.2.0/24"])]
Origin = Annotated[str, Query(description="An AS number, or `none` for an AS_SET.", examples=["AS64496"])]


@router.get("/api/v1/explain")
async def explain(
    request: Request, prefix: Prefix, origin: Origin, snapshot: Token = None, source: Source = None
) -> Response:
    """One route's verdict, the reason, and the covering VRPs with their sources."""
    asn = None if origin.lower() == "none" else origin
    return json_reply(
        await backend_of(request).ask(snapshot, source, lambda s: s.explain(prefix, asn).to_dict())
    )
