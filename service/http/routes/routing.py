"""Provides what all groups of routes share.

That is the check of query strings, the parameters that several requests take, and the members with which each
page of a list begins.
"""

import inspect
from collections.abc import Callable, Coroutine, Mapping
from typing import Annotated, Any, get_type_hints
from urllib.parse import parse_qsl, urlencode

from fastapi import APIRouter, Query
from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.responses import Response

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.text.columns import shown
from rpki_supervisor.remote.http_wire import BINARY
from rpki_supervisor.service.http.schemas import error_responses

Token = Annotated[
    str | None,
    Query(description="A token: answer from that snapshot, while it is retained. It overrides `source`."),
]
Source = Annotated[str | None, Query(description="Answer from this source's own records, without SLURM.")]
AsOf = Annotated[
    str | None,
    Query(description="Answer from the journal, as of this time: ISO 8601, Unix seconds, or `2h ago`."),
]


class StrictRoute(APIRoute):
    """A route that refuses parameters that it does not know.

    A misspelt `snapshot` or `asn` would otherwise be ignored, and the client would get the answer to
    another question.
    """

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        super().__init__(path, endpoint, **options)
        parameters, hints = dict(inspect.signature(endpoint).parameters), get_type_hints(endpoint)
        del parameters["request"]
        self._in_query = parameters.keys() - self.param_convertors.keys()
        self._required = {n for n in self._in_query if parameters[n].default is inspect.Parameter.empty}
        self._all_text = all(hints[name] in (str, str | None) for name in parameters)

    def call_directly(
        self, request: Request, in_path: dict[str, str]
    ) -> Coroutine[Any, Any, Response] | None:
        """Check the query string, and call the handler unless FastAPI has to convert or refuse a value.

        Text needs no conversion, and FastAPI takes longer to find that out than the handler takes to answer.
        """
        query = _query(request, self._in_query)
        if not (self._all_text and self._required <= query.keys()):
            return None
        call: Coroutine[Any, Any, Response] = self.endpoint(request, **in_path, **query)
        return call

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def checked(request: Request) -> Response:
            # A host's mount point may have parameters of its own.
            in_path = {name: request.path_params[name] for name in self.param_convertors}
            return await (self.call_directly(request, in_path) or handle(request))

        return checked


def _query(request: Request, known: set[str]) -> dict[str, str]:
    query = {}
    for name, value in parse_qsl(request.scope["query_string"].decode("latin-1"), keep_blank_values=True):
        if name not in known:
            takes = ", ".join(sorted(known)) or "none"
            raise InvalidInputError(f"there is no parameter {shown(name)}; this request takes: {takes}")
        if name in query:
            raise InvalidInputError(f"parameter {name} is given more than once")
        query[name] = value
    return query


def new_router(tag: str) -> APIRouter:
    return APIRouter(
        route_class=StrictRoute, default_response_class=Response, tags=[tag], responses=error_responses()
    )


def is_binary(request: Request) -> bool:
    """Whether the body is msgpack. All others are read as JSON, because curl labels JSON as a form."""
    return request.headers.get("content-type") == BINARY


def page_head(
    request: Request, data: Snapshot, total: int, offset: int, limit: int, same_data: Mapping[str, str]
) -> dict[str, Any]:
    """The members that each page has. `same_data` are the parameters that tie the next page to this one."""
    following = {**request.query_params, **same_data, "offset": offset + limit}
    link = f"?{urlencode(following)}" if offset + limit < total else None
    return {"snapshot_id": data.snapshot_id, "total": total, "offset": offset, "next": link}
