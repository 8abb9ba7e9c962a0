"""Answering a question about one route or path without the ASGI machinery.

The verdict takes two microseconds. Parsing with h11, starting a task and passing through FastAPI take a
hundred times as long. So when a whole, plain GET arrives in one read, its handler is called directly.

The shortcut only ever gives the reply that the application would give, from the same handler and behind the
same access policy. It declines everything else, errors included, and the request then takes the long way.
"""

import hmac
import re
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from rpki_supervisor.model.errors import RpkiError
from rpki_supervisor.service.http.access import AccessPolicy
from rpki_supervisor.service.http.routes import query_routes, routinator_routes
from rpki_supervisor.service.http.routes.routing import StrictRoute

_MAX_REQUEST_BYTES = 8192
_PLAIN_GET = re.compile(rb"GET (/[!->@-~]*+)\??([!-~]*+) HTTP/1\.1\r\n(.+)\r\n\r\n", re.DOTALL)
_HEADER = re.compile(rb"([\w-]+):([\t -~]*)")
_NOT_PLAIN = {b"content-length", b"transfer-encoding", b"expect", b"upgrade"}

# Unless they are asked about one source or the past, these handlers never wait, and they read no header.
_ROUTES = [
    route
    for route in (*query_routes.router.routes, *routinator_routes.router.routes)
    if isinstance(route, StrictRoute) and route.methods == {"GET"}
]


class Shortcut:
    """Answers plain requests in place of `app`. Only the thread that serves `app` may use it."""

    def __init__(self, app: Starlette, policy: AccessPolicy) -> None:
        self._app, self._policy = app, policy
        self._last_admitted = b""

    def __call__(self, data: bytes, date: bytes) -> bytes | None:
        """The bytes of the reply to `data`, or `None` if the application has to answer it."""
        request = _PLAIN_GET.fullmatch(data) if len(data) <= _MAX_REQUEST_BYTES else None
        if request is None:
            return None
        path, query, headers = request.groups()
        with suppress(RpkiError):
            waits = b"source" in query or b"as_of" in query
            if not waits and self._admits(headers) and (response := self._answer(path, query)):
                lines = b"\r\n".join([b"%b: %b" % header for header in response.raw_headers])
                return b"HTTP/1.1 200 OK\r\ndate: %b\r\n%b\r\n\r\n%b" % (date, lines, bytes(response.body))
        return None

    def _admits(self, lines: bytes) -> bool:
        if hmac.compare_digest(lines, self._last_admitted):  # they may hold the token
            return True
        headers: dict[bytes, bytes] = {}
        for line in lines.split(b"\r\n"):
            if not (header := _HEADER.fullmatch(line)) or (name := header[1].lower()) in headers:
                return False
            headers[name] = header[2].strip()
        kept_open = headers.get(b"connection", b"keep-alive").lower() == b"keep-alive"
        if not (kept_open and b"host" in headers and _NOT_PLAIN.isdisjoint(headers)):
            return False
        self._policy.check_site(headers)
        self._policy.check_token(headers)
        self._last_admitted = lines
        return True

    def _answer(self, raw_path: bytes, query: bytes) -> Response | None:
        path = unquote(raw_path.decode())
        for route in _ROUTES:
            if found := route.path_regex.match(path):
                scope = {"type": "http", "app": self._app, "query_string": query}
                call = route.call_directly(Request(scope), found.groupdict())
                return None if call is None else _result_now(call)
        return None


def _result_now(call: Coroutine[Any, Any, Response]) -> Response | None:
    """Run a handler to its end. If it would have to wait after all, give it up."""
    try:
        call.send(None)
    except StopIteration as end:
        response: Response = end.value
        return response
    call.close()
    return None
