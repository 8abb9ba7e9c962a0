"""What the groups of routes have in common: strict query strings, and the parameters that recur."""

import inspect
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.responses import Response

from rpki_supervisor.model.columns import shown
from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.remote.http_wire import BINARY
from rpki_supervisor.service.http.openapi import error_responses

Token = Annotated[
    str | None,
    Query(description="A token: answer from that snapshot, while it is retained. It overrides `source`."),
]
Source = Annotated[str | None, Query(description="Answer from this source's own records, without SLURM.")]


class _StrictRoute(APIRoute):
    """A misspelt `snapshot` or `asn` would otherwise be ignored, and the answer be to another question."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        known = set(inspect.signature(self.endpoint).parameters) - {"request", *self.param_convertors}

        async def checked(request: Request) -> Response:
            query = request.query_params
            for name in query.keys() - known:
                takes = ", ".join(sorted(known)) or "none"
                raise InvalidInputError(f"there is no parameter {shown(name)}; this request takes: {takes}")
            if len(query.multi_items()) > len(query):
                raise InvalidInputError("a parameter is given more than once")
            return await handle(request)

        return checked


def new_router(tag: str) -> APIRouter:
    return APIRouter(
        route_class=_StrictRoute, default_response_class=Response, tags=[tag], responses=error_responses()
    )


def is_binary(request: Request) -> bool:
    """Any other body is read as JSON, since curl calls what it sends a form."""
    return request.headers.get("content-type") == BINARY
