"""The requests behind the page's views. They serve the page alone, and are not part of the API.

Each reply comes from one snapshot: the current one or, with `at`, the one that the journal has for that
moment. The status names the version of the snapshot and that of the sources' own records, and no other
process repeats either name. By them the page knows when an answer that it shows has gone out of date.
"""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Query
from starlette.requests import Request
from starlette.responses import Response

from rpki_supervisor.model.compare import Comparison
from rpki_supervisor.model.errors import DataUnavailableError, InvalidInputError
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.status import Status
from rpki_supervisor.model.text.columns import shown
from rpki_supervisor.model.text.typed_times import moment_text
from rpki_supervisor.model.validate.watch import WatchedRoutes
from rpki_supervisor.service.headline import headline_of
from rpki_supervisor.service.http.api_state import api_state_of
from rpki_supervisor.service.http.disagreement import records_by_source
from rpki_supervisor.service.http.page import watched
from rpki_supervisor.service.http.page.differences import LastComparison, Part, differences_page, matching
from rpki_supervisor.service.http.page.listing import csv_chunks
from rpki_supervisor.service.http.page.search import lists_for, search
from rpki_supervisor.service.http.page.search_text import read_search
from rpki_supervisor.service.http.replies import Streamed, json_reply
from rpki_supervisor.service.http.routes.routing import StrictRoute

T = TypeVar("T")
PageNumber = Annotated[int, Query(ge=1)]

router = APIRouter(prefix="/page", route_class=StrictRoute, include_in_schema=False)

_CHANGES_BEFORE, _RECORDS_A_CHANGE = 20, 5


def sources_version(status: Status) -> str:
    """A name that changes whenever any source's records may have, and that no other process repeats."""
    sources = [(s.id, s.incarnation, s.updates, s.counts, s.held, s.usable) for s in status.sources.values()]
    return hashlib.sha256(repr((status.config_revision, sources)).encode()).hexdigest()[:16]


@router.get("/status")
async def _status(request: Request) -> Response:
    api = api_state_of(request)
    await api.look_at_files()
    supervisor = api.supervisor()
    status = supervisor.get_status()
    extras = {
        "headline": headline_of(status),
        "sources_version": sources_version(status),
        "has_journal": supervisor.get_config().config.journal is not None,
    }
    return json_reply(replace(status, ledger=status.ledger.of_daemon()).to_dict() | extras)


@router.get("/search")
async def _search(
    request: Request,
    q: str,
    role: str = "customer",
    list: str | None = None,
    page: PageNumber = 1,
    at: str | None = None,
) -> Response:
    text = read_search(q)
    return await _answer(request, at, lambda data: search(data, text, role, list, page))


@router.get("/search.csv")
async def _search_csv(request: Request, q: str, list: str, at: str | None = None) -> Response:
    text = read_search(q)
    lists = await _ask(request, at, lambda data: lists_for(data, text, []))
    if list not in lists:
        raise InvalidInputError(f"this search has no list {shown(list)}")
    return _download(request, csv_chunks([(lists[list], ())]))


@router.get("/what-if")
async def _what_if(
    request: Request,
    add: str = "",
    remove: str = "",
    routes: str = "",
    list: str | None = None,
    page: PageNumber = 1,
    at: str | None = None,
) -> Response:
    def answer(data: Snapshot) -> dict[str, Any]:
        return watched.what_if(data, add, remove, routes, _watches(request), list, page)

    return await _answer(request, at, answer)


@router.get("/watch")
async def _watch(request: Request, id: str, page: PageNumber = 1, at: str | None = None) -> Response:
    routes = _watches(request).get(id)
    if routes is None:
        raise InvalidInputError(f"there is no watch {shown(id)} with routes")
    return await _answer(request, at, lambda data: watched.invalid_routes(data, routes.routes, page))


@router.get("/differences")
async def _differences(
    request: Request, q: str | None = None, lacking: str | None = None, page: PageNumber = 1
) -> Response:
    def answer() -> Response:
        began = time.thread_time()
        comparison, parts = _compared(request, q, lacking)
        found = differences_page(comparison, parts, page)
        # The page spaces its requests by this. Unlike the time on a clock, a stall does not lengthen it.
        return json_reply(found | {"cpu_seconds": time.thread_time() - began})

    return await api_state_of(request).run_large(answer)


@router.get("/differences.csv")
async def _differences_csv(request: Request, q: str | None = None, lacking: str | None = None) -> Response:
    _, parts = await api_state_of(request).run_large(lambda: _compared(request, q, lacking))
    rows = ((records, (" ".join(part.holders), " ".join(part.missing))) for part, records in parts)
    return _download(request, csv_chunks(rows, ("held_by", "missing_from")))


@router.get("/moment")
async def _moment(request: Request, at: str) -> Response:
    """The moment that `at` names, what was served then, and the changes that led up to it."""
    api = api_state_of(request)
    journal, moment = api.engine.journal_reader(), api.moment(at)
    data = await api.past(moment)

    def answer() -> Response:
        changes = journal.changes(None, moment, last=_CHANGES_BEFORE)
        return json_reply(
            {
                "at": moment_text(moment),
                "time": moment,
                "counts": data.view.records.counts(),
                "group": data.group,
                "since": data.generated_at,
                "changes": [entry.to_dict(_RECORDS_A_CHANGE) for entry in changes],
            }
        )

    return await api.run_large(answer)


def _watches(request: Request) -> Mapping[str, WatchedRoutes]:
    """The daemon's watches that have routes. A watch whose files are still being read has none yet."""
    of_daemon = api_state_of(request).engine.daemon_watches
    return {id: each for id, each in (of_daemon() if of_daemon else {}).items() if each and len(each.routes)}


def _compared(request: Request, q: str | None, lacking: str | None) -> tuple[Comparison, list[Part]]:
    text, engine = read_search(q) if q else None, api_state_of(request).engine
    sources = records_by_source(engine.current(), engine.clock.now(), None)
    if len(sources) < 2:
        raise DataUnavailableError("fewer than two sources have data, so there is nothing to compare")
    if lacking is not None and lacking not in sources:
        raise DataUnavailableError(f"source {shown(lacking)} has no usable data to compare")
    last: LastComparison = request.app.state.last_comparison
    comparison = last.of(sources)
    return comparison, matching(comparison, text, lacking)


async def _answer(request: Request, at: str | None, query: Callable[[Snapshot], dict[str, Any]]) -> Response:
    return await _ask(request, at, lambda data: json_reply(query(data)))


async def _ask(request: Request, at: str | None, query: Callable[[Snapshot], T]) -> T:
    api = api_state_of(request)
    return await api.ask(None, None, query, api.quick_threads if at is None else api.threads, as_of=at)


def _download(request: Request, chunks: Iterator[bytes]) -> Response:
    return Streamed(api_state_of(request).stream(chunks), "text/csv; charset=utf-8")
