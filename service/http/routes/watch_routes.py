"""The request with which a client follows the verdicts of some routes.

The reply is a stream that stays open. It begins with every verdict, and then has one message for each update
that changes any. The number of such streams, and of the routes in them, is bounded.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from functools import partial

import msgpack
from starlette.requests import Request
from starlette.responses import Response

from rpki_supervisor._route_watch import RouteWatch
from rpki_supervisor.model.errors import ClosedError, ResyncRequired
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.model.validate.watch import RouteEvent
from rpki_supervisor.remote import http_wire as wire
from rpki_supervisor.remote.error_codec import error_to_dict
from rpki_supervisor.service.http import schemas
from rpki_supervisor.service.http.api_state import ApiState, api_state_of
from rpki_supervisor.service.http.replies import Streamed, changes_json, encode_json
from rpki_supervisor.service.http.routes.routing import is_binary, new_router
from rpki_supervisor.service.http.schemas import documented

router = new_router("queries")

_LINES = "application/x-ndjson"
_Message = RouteEvent | ClosedError | ResyncRequired | None
"""An event, the reason for the end, or a sign of life."""


@router.post("/api/v1/watch", **documented(schemas.WatchEvent, body=schemas.RouteList, media=[_LINES]))
async def watch(request: Request) -> Response:
    """A line with every route's verdict, then one for each update that changes any.

    An empty line every 15 s keeps the connection open. If the watch is ended, the last line is an error.
    """
    api, binary = api_state_of(request), is_binary(request)
    async with api.body(request, costly=True) as (body, threads):
        assert threads is not None
        routes = await threads.run(partial(wire.routes_from_bytes if binary else _routes, body))
    # nginx would hold events back until its buffer is full.
    headers = {"x-accel-buffering": "no"}
    return Streamed(_follow(api, routes, binary), wire.BINARY if binary else _LINES, headers)


def _routes(body: bytes) -> Routes:
    listed = schemas.decode(body, schemas.RouteList)
    return Routes.parse(listed.prefixes, listed.origins)


async def _follow(api: ApiState, routes: Routes, binary: bool) -> AsyncGenerator[bytes, None]:
    threads = api.quick_threads
    with (
        api.watches.share(),
        api.watched_routes.share(len(routes)),
        await threads.run(lambda: api.supervisor().watch_routes(routes)) as events,
    ):
        message: _Message = None
        while not isinstance(message, Exception):
            message = await _next_message(events)
            async for chunk in threads.iterate(_encoded(message, binary)):
                yield chunk


async def _next_message(events: RouteWatch) -> _Message:
    try:
        async with asyncio.timeout(wire.HEARTBEAT_SECONDS):
            return await anext(events, None) or ClosedError("the supervisor is closed")
    except TimeoutError:
        return None
    except (ClosedError, ResyncRequired) as error:
        return error


def _encoded(message: _Message, binary: bool) -> Iterator[bytes]:
    if not isinstance(message, RouteEvent):
        plain = message and error_to_dict(message)
        yield msgpack.packb(plain) if binary else (encode_json(plain) if plain else b"") + b"\n"
    elif binary:
        yield msgpack.packb(wire.event_to_plain(message))
    else:
        head = {"cause": message.cause, "snapshot_id": message.snapshot_id, "has_data": message.has_data}
        yield from changes_json(head, message.changes)
