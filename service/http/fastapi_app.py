"""Puts the application together from its groups of routes, and turns every error into the same JSON."""

from http import HTTPStatus

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from rpki_supervisor.model.errors import InvalidInputError, RpkiError
from rpki_supervisor.service.http.access import AccessMiddleware
from rpki_supervisor.service.http.api_state import ApiState, without_frames
from rpki_supervisor.service.http.page.page_routes import mount_page
from rpki_supervisor.service.http.replies import error_reply, json_reply
from rpki_supervisor.service.http.routes import (
    daemon_watch_routes,
    history_routes,
    query_routes,
    record_routes,
    routinator_routes,
    state_routes,
    watch_routes,
)
from rpki_supervisor.service.http.schemas import DescribedApp


def build_app(api: ApiState) -> FastAPI:
    app = DescribedApp(
        title="rpki-supervisor",
        version="1",
        summary="Route origin and AS path validation, records and status. Nothing here changes anything.",
        # FastAPI's own pages would load their scripts from another site, so `/docs` is ours.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={
            RpkiError: _our_error,
            RequestValidationError: _bad_parameter,
            HTTPException: _no_such_route,
        },
    )
    app.state.api = api
    for module in (
        query_routes,
        routinator_routes,
        record_routes,
        history_routes,
        watch_routes,
        daemon_watch_routes,
        state_routes,
    ):
        app.include_router(module.router)
    mount_page(app)
    app.add_middleware(AccessMiddleware, policy=api.access)
    return app


async def _our_error(_: Request, error: RpkiError) -> Response:
    return error_reply(without_frames(error))


async def _bad_parameter(_: Request, error: RequestValidationError) -> Response:
    causes = (f"parameter {problem['loc'][-1]}: {problem['msg'].lower()}" for problem in error.errors())
    return error_reply(InvalidInputError("; ".join(causes)))


async def _no_such_route(_: Request, error: HTTPException) -> Response:
    body = {
        "error": HTTPStatus(error.status_code).name.lower(),
        "message": f"{error.detail}; openapi.json lists the requests",
    }
    return json_reply(body, error.status_code, error.headers)
