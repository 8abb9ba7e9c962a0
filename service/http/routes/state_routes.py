"""The requests by which operators and their tools ask how the supervisor is doing.

They give the status, liveness, readiness and the metrics. All but readiness succeed while there is no usable
data, since that is when they are needed most.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Annotated

from fastapi import Query
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from rpki_supervisor.model.concurrency.waiting import await_for
from rpki_supervisor.model.errors import ClosedError, DataUnavailableError
from rpki_supervisor.model.status import Status
from rpki_supervisor.service.http.api_state import api_state_of
from rpki_supervisor.service.http.replies import json_reply, reply
from rpki_supervisor.service.http.routes.routing import new_router
from rpki_supervisor.service.http.schemas import documented

router = new_router("state")


@router.get("/api/v1/status", **documented(Status))
async def status(request: Request) -> Response:
    """What is running, and how each source is doing. It answers without data too."""
    api = api_state_of(request)
    await api.look_at_files()
    found = api.supervisor().get_status()
    return json_reply(replace(found, ledger=found.ledger.of_daemon()).to_dict())


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz", **documented())
async def liveness(request: Request) -> Response:
    """200 while the supervisor runs, with or without data. 503 while its RTR server has failed."""
    if any(server.problem for server in api_state_of(request).engine.status().rtr_servers):
        return json_reply({"live": False, "problem": "the RTR server has failed; the status says why"}, 503)
    return json_reply({"live": True})


@router.head("/readyz", include_in_schema=False)
@router.get("/readyz", **documented())
async def readiness(
    request: Request,
    required: Annotated[
        str | None, Query(description="Classes of records, such as `vrps,aspas`. Default: the config's.")
    ] = None,
    source: Annotated[str | None, Query(description="Ask whether this source has synced.")] = None,
    wait: Annotated[float, Query(ge=0, le=60, description="Seconds to wait for it.")] = 0,
) -> Response:
    """200 if queries are answered; else 503, saying what each source is doing."""
    access, headers = api_state_of(request).access, dict(request.scope["headers"])
    if source is not None:
        access.check_token(headers)
    engine = api_state_of(request).engine
    classes = None if required is None else list(filter(None, required.split(",")))
    state = await await_for(engine.readiness(classes, source), engine.publisher.listening, wait)
    if state is None and not access.has_token(headers):
        raise DataUnavailableError("not ready; a request with the token is told why")
    if state is None:
        raise DataUnavailableError(engine.why_not_ready(source))
    return json_reply({"ready": True, "snapshot_id": state.snapshot.snapshot_id})


@router.get("/metrics", **documented(media=["text/plain"]))
async def metrics(request: Request) -> Response:
    """For Prometheus. It answers without data too."""
    api = api_state_of(request)
    with suppress(ClosedError):  # which the metrics report as `up 0`
        await api.look_at_files()
    return reply(await api.quick_threads.run(lambda: generate_latest(api.registry)), CONTENT_TYPE_LATEST)
