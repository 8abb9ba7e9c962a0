"""Adds the status page to an application: its files, the API reference, and the history that it plots.

The page loads nothing from elsewhere and runs no inline script, and its Content-Security-Policy has the
browser hold it to that.
"""

import weakref
from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.service.http.api_state import api_state_of
from rpki_supervisor.service.http.page import view_routes
from rpki_supervisor.service.http.page.api_reference import reference_html
from rpki_supervisor.service.http.page.differences import LastComparison
from rpki_supervisor.service.http.page.history import SPANS, Recorder
from rpki_supervisor.service.http.replies import json_reply, reply

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",  # the tab's icon
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'self'",
    "require-trusted-types-for 'script'",  # the browser refuses to take any string for markup
)
_HEADERS = {"content-security-policy": "; ".join(_POLICY), "referrer-policy": "no-referrer"}


def mount_page(app: FastAPI) -> None:
    """Serve the page at `/`, and start its history, which `app.state.recorder.close()` ends."""
    for file in (files(__package__) / "static").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "page.html" else f"/page/{file.name}"
            _serve_file(app, path, file.read_bytes(), media_type)
    app.add_route("/docs", _reference, include_in_schema=False)
    app.state.last_comparison = LastComparison()
    app.include_router(view_routes.router)
    app.add_api_route("/page/history", _history, include_in_schema=False)
    app.state.recorder = recorder = Recorder(app.state.api.supervisor)
    app.add_middleware(_Following, recorder=recorder)
    weakref.finalize(app, recorder.abandon)
    recorder.follow()


def _serve_file(app: FastAPI, path: str, body: bytes, media_type: str) -> None:
    async def send(_: Request) -> Response:
        return reply(body, media_type, headers=_HEADERS)

    app.add_route(path, send, include_in_schema=False)


async def _reference(request: Request) -> Response:
    html = await api_state_of(request).quick_threads.run(lambda: reference_html(request.app.openapi()))
    return reply(html.encode(), "text/html", headers=_HEADERS)


async def _history(request: Request, span: int | None = None) -> Response:
    if span is not None and span not in SPANS:
        raise InvalidInputError(f"parameter span: use one of {', '.join(map(str, SPANS))}")
    recorder = request.app.state.recorder
    return json_reply(await api_state_of(request).quick_threads.run(lambda: recorder.read(span)))


class _Following:
    """A mounted application has no lifespan, so any request starts the history of a client opened since."""

    def __init__(self, app: ASGIApp, recorder: Recorder) -> None:
        self._app, self._recorder = app, recorder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._recorder.follow()
        await self._app(scope, receive, send)
