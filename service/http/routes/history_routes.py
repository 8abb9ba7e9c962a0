"""The requests about the past: which records changed, and a route's verdict over time.

They are answered from the supervisor's journal. Each reply also lists the stretches of time that the journal
covers, so that a client can tell a quiet time from a gap.
"""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Query
from starlette.requests import Request
from starlette.responses import Response

from rpki_supervisor.model.text.typed_times import parse_moment
from rpki_supervisor.service.http import schemas
from rpki_supervisor.service.http.api_state import api_state_of
from rpki_supervisor.service.http.replies import json_reply
from rpki_supervisor.service.http.routes.routing import new_router
from rpki_supervisor.service.http.schemas import documented
from rpki_supervisor.store.journal.reader import JournalReader

router = new_router("history")

MAX_RECORDS = 100_000
"""In one reply. Each list of an entry gets an equal share."""

TimeQuery = Annotated[str | None, Query(description="ISO 8601, Unix seconds, or text such as `2h ago`.")]


@router.get("/api/v1/history/changes", **documented(schemas.HistoryChanges))
async def history_changes(
    request: Request,
    since: TimeQuery = None,
    until: TimeQuery = None,
    prefix: Annotated[str | None, Query(description="Only VRPs for, around or inside this prefix.")] = None,
    asn: Annotated[str | None, Query(description="Only the records that name this AS.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000, description="How many of the newest entries.")] = 100,
) -> Response:
    """The entries of the journal, oldest first. If `truncated`, ask again with an earlier `until`."""

    def answer(journal: JournalReader, first: float | None, last: float | None) -> dict[str, Any]:
        found = journal.changes(first, last, prefix, asn, last=limit + 1)
        share = MAX_RECORDS // (2 * max(len(found), 1))
        return {
            "truncated": len(found) > limit,
            "changes": [entry.to_dict(share) for entry in found[-limit:]],
        }

    return await _ask(request, since, until, answer)


@router.get("/api/v1/history/timeline", **documented(schemas.HistoryTimeline))
async def history_timeline(
    request: Request,
    prefix: str,
    origin: Annotated[str, Query(description="Such as `64496` or `AS64496`.")],
    since: TimeQuery = None,
    until: TimeQuery = None,
) -> Response:
    """One route's verdict over time, with the cause of each change. It is `null` where there was no data."""

    def answer(journal: JournalReader, first: float | None, last: float | None) -> dict[str, Any]:
        return {"periods": [period.to_dict() for period in journal.timeline(prefix, origin, first, last)]}

    return await _ask(request, since, until, answer)


async def _ask(
    request: Request,
    since: str | None,
    until: str | None,
    answer: Callable[[JournalReader, float | None, float | None], dict[str, Any]],
) -> Response:
    api = api_state_of(request)
    journal, now = api.engine.journal_reader(), api.engine.clock.wall()
    first, last = (None if text is None else parse_moment(text, now) for text in (since, until))

    def reply() -> Response:
        found = answer(journal, first, last)
        coverage = [part.to_dict() for part in journal.coverage()]
        return json_reply({"since": first, "until": last, **found, "coverage": coverage})

    return await api.run_large(reply)
