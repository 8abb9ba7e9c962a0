"""Routinator's validity interface, for the programs that are written against it."""

from typing import Annotated, Any

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.text.asns import parse_asn
from rpki_supervisor.model.text.times import utc_text
from rpki_supervisor.model.validate.verdicts import Validity
from rpki_supervisor.service.http.api_state import api_state_of
from rpki_supervisor.service.http.replies import json_reply
from rpki_supervisor.service.http.routes.routing import new_router
from rpki_supervisor.service.http.schemas import decode, documented

router = new_router("Routinator's interface")


class RoutinatorRoute(Struct):
    asn: int | str
    prefix: str


class RoutinatorRequest(Struct):
    # More than fit in the 100,000 bytes that Routinator takes.
    routes: Annotated[list[RoutinatorRoute], Meta(max_length=5000)]


@router.get("/api/v1/validity/{asn}/{prefix:path}", **documented())
async def validity_by_path(request: Request, asn: str, prefix: str) -> Response:
    """One route, as `validated_route`."""
    return await api_state_of(request).ask(
        None, None, lambda data: _reply(data, validated_route=_validated(data, prefix, asn))
    )


@router.get("/validity", **documented())
async def validity_by_query(request: Request, asn: str, prefix: str) -> Response:
    """One route, as `validated_route`."""
    return await validity_by_path(request, asn, prefix)


@router.post("/validity", **documented(body=RoutinatorRequest))
async def validity_of_many(request: Request) -> Response:
    """Up to 5,000 routes, as `validated_routes`."""

    def answer(data: Snapshot) -> Response:
        _ = data.vrps  # raises if there are none, also for an empty list
        validated = []
        for row, route in enumerate(decode(body, RoutinatorRequest).routes):
            try:
                validated.append(_validated(data, route.prefix, route.asn))
            except InvalidInputError as error:
                raise InvalidInputError(f"row {row}: {error}", row=row) from None
        return _reply(data, validated_routes=validated)

    api = api_state_of(request)
    async with api.body(request, costly=True) as (body, threads):
        return await api.ask(None, None, answer, threads)


def _reply(data: Snapshot, **members: Any) -> Response:
    # The body stays just what Routinator's clients expect, so the snapshot is named in a header.
    body = members | {"generatedTime": utc_text(data.generated_at or 0)}
    return json_reply(body, headers={"snapshot-id": data.snapshot_id})


def _validated(data: Snapshot, prefix: str, asn: int | str) -> dict[str, Any]:
    found = data.explain(prefix, parse_asn(asn))
    lists: dict[str, list[dict[str, str]]] = {"matched": [], "unmatched_as": [], "unmatched_length": []}
    for item in found.covering:
        name = "matched" if item.matches else "unmatched_as" if item.length_fits else "unmatched_length"
        vrp = item.vrp
        lists[name].append({"asn": f"AS{vrp.asn}", "prefix": vrp.prefix, "max_length": str(vrp.max_length)})
    validity: dict[str, Any] = {"state": found.verdict.value}
    if found.verdict is Validity.INVALID:
        validity["reason"] = "as" if lists["unmatched_as"] else "length"
    validity |= {"description": found.reason[0].upper() + found.reason[1:], "VRPs": lists}
    return {"route": {"origin_asn": f"AS{found.origin}", "prefix": found.prefix}, "validity": validity}
