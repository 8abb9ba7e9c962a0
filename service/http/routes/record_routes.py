"""The requests for the records themselves: tokens, pages, exports, and where the sources disagree.

A client reads a table in many requests, and an update may come between them. So a page retains its snapshot,
and the link to the next page names it. Without usable data a page or an export is an error, and never an
empty list.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from email.utils import formatdate
from typing import Annotated, Any, Literal

from fastapi import Query
from starlette.requests import Request
from starlette.responses import Response

from rpki_supervisor.model.compare import compare, plain_comparison
from rpki_supervisor.model.errors import DataUnavailableError, InvalidInputError
from rpki_supervisor.model.records import RecordClass, record_to_dict
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.text.asns import parse_asn
from rpki_supervisor.model.text.typed_times import moment_text
from rpki_supervisor.remote.http_wire import BINARY
from rpki_supervisor.service.http import schemas
from rpki_supervisor.service.http.api_state import api_state_of
from rpki_supervisor.service.http.disagreement import records_by_source
from rpki_supervisor.service.http.replies import JSON, Streamed, json_reply, not_modified
from rpki_supervisor.service.http.routes.routing import AsOf, Source, Token, new_router, page_head
from rpki_supervisor.service.http.schemas import documented

router = new_router("records")

MAX_PAGE = 10_000
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
Offset = Annotated[int, Query(ge=0, le=2**32, description="Above 0 it needs `snapshot`: follow `next`.")]
Asn = Annotated[str | None, Query(description="Only the records of this AS; for ASPAs, the customer.")]
_CSV = "text/csv; charset=utf-8"
_TEXT = "text/plain; charset=utf-8"


@router.get("/api/v1/snapshot", **documented(schemas.SnapshotRef))
async def snapshot_ref(request: Request, snapshot: Token = None, source: Source = None) -> Response:
    """Retain the current snapshot, and give its token, so that several requests get the same data."""

    def answer(data: Snapshot) -> schemas.SnapshotRef:
        getattr(data, min(data.capabilities, default=RecordClass.VRPS))  # raises without usable data
        return schemas.SnapshotRef(
            data.snapshot_id,
            data.config_revision,
            sorted(data.capabilities),
            data.view.records.counts(),
            data.group,
            list(data.source_ids),
            data.generated_at,
            data.expires_at,
        )

    return json_reply(await api_state_of(request).ask(snapshot, source, answer, retain=True))


@router.get("/api/v1/snapshot.bin", **documented(media=[BINARY]))
async def snapshot_bytes(
    request: Request, snapshot: Token = None, source: Source = None, as_of: AsOf = None
) -> Response:
    """The whole snapshot, for `Snapshot.from_bytes`. Without usable data it is one whose queries raise."""
    api = api_state_of(request)
    data = await api.snapshot(snapshot, source, as_of=as_of)
    etag = f'"{data.snapshot_id}.bin"'
    chunks = map(Snapshot.to_bytes, [data])
    return not_modified(request, etag) or Streamed(api.stream(chunks), BINARY, {"etag": etag})


@router.get("/api/v1/vrps", **documented(schemas.VrpPage))
async def vrps(
    request: Request,
    asn: Asn = None,
    prefix: Annotated[str | None, Query(description="Only this prefix and its more specifics.")] = None,
    limit: Limit = 1000,
    offset: Offset = 0,
    snapshot: Token = None,
    source: Source = None,
    as_of: AsOf = None,
) -> Response:
    """A page of VRPs, in the order of their prefixes."""

    def select(data: Snapshot) -> VrpTable:
        table = data.vrps if prefix is None else data.vrps.within(prefix)
        return table if asn is None else table.for_asn(asn)

    return await _page(request, snapshot, source, as_of, select, offset, limit)


@router.get("/api/v1/router-keys", **documented(schemas.RouterKeyPage))
async def router_keys(
    request: Request,
    asn: Asn = None,
    limit: Limit = 1000,
    offset: Offset = 0,
    snapshot: Token = None,
    source: Source = None,
    as_of: AsOf = None,
) -> Response:
    """A page of BGPsec router keys."""
    return await _page(
        request, snapshot, source, as_of, _of_asn(RecordClass.ROUTER_KEYS, "asn", asn), offset, limit
    )


@router.get("/api/v1/aspas", **documented(schemas.AspaPage))
async def aspas(
    request: Request,
    asn: Asn = None,
    limit: Limit = 1000,
    offset: Offset = 0,
    snapshot: Token = None,
    source: Source = None,
    as_of: AsOf = None,
) -> Response:
    """A page of ASPAs, in the order of their customers."""
    return await _page(
        request, snapshot, source, as_of, _of_asn(RecordClass.ASPAS, "customer", asn), offset, limit
    )


def _of_asn(name: RecordClass, field: str, asn: str | None) -> Callable[[Snapshot], list[Any]]:
    number = None if asn is None else parse_asn(asn)
    return lambda data: [record for record in getattr(data, name) if number in (None, getattr(record, field))]


async def _page(
    request: Request,
    token: str | None,
    source: str | None,
    as_of: str | None,
    select: Callable[[Snapshot], VrpTable | list[Any]],
    offset: int,
    limit: int,
) -> Response:
    api = api_state_of(request)
    if as_of is not None:
        as_of = moment_text(api.moment(as_of))  # "2h ago" would be another moment on the next page
    elif offset and token is None:
        raise InvalidInputError("an offset needs `snapshot`, or pages could skip records: follow `next`")

    def answer(data: Snapshot) -> Response:
        found, stop, etag = select(data), offset + limit, f'"{data.snapshot_id}"'
        if (unchanged := not_modified(request, etag)) is not None:
            return unchanged
        records = found.page(offset, stop) if isinstance(found, VrpTable) else found[offset:stop]
        same_data = {"snapshot": data.snapshot_id} if as_of is None else {"as_of": as_of}
        head = page_head(request, data, len(found), offset, limit, same_data)
        return json_reply(head | {"records": list(map(record_to_dict, records))}, headers={"etag": etag})

    return await api.ask(token, source, answer, api.quick_threads, retain=True, as_of=as_of)


@router.get("/json", name="export_as_routinator", **documented(media=[JSON]))
@router.get("/rpki.json", name="export_as_stayrtr", **documented(media=[JSON]))
async def json_export(
    request: Request, snapshot: Token = None, source: Source = None, as_of: AsOf = None
) -> Response:
    """The JSON export, at a path where the clients of Routinator, RTRTR or StayRTR look for it."""
    return await export(request, "json", snapshot, source, as_of)


@router.get("/api/v1/export.{format}", **documented(media=[JSON, _CSV, _TEXT]))
async def export(
    request: Request,
    format: Literal["json", "csv", "bird", "openbgpd"],
    snapshot: Token = None,
    source: Source = None,
    as_of: AsOf = None,
) -> Response:
    """The records as rpki-client writes them. JSON has all of them, and the other formats have the VRPs.

    The headers `Snapshot-Id`, `Config-Revision` and `Last-Modified` say which data it is.
    """
    api = api_state_of(request)
    gzipped = _accepts_gzip(request)

    def answer(data: Snapshot) -> Response:
        chunks = data.export_chunks(format)  # first, so that data past its deadline gets 503 and not 304
        headers = {
            "etag": f'"{data.snapshot_id}.{format}{".gz" * gzipped}"',
            "vary": "accept-encoding",
            "snapshot-id": data.snapshot_id,
            "config-revision": str(data.config_revision),
        }
        if (unchanged := not_modified(request, headers["etag"])) is not None:
            unchanged.headers.update(headers)
            return unchanged
        if data.generated_at is not None:  # CSV has no other place for its date
            headers["last-modified"] = formatdate(data.generated_at, usegmt=True)
        if gzipped:
            headers["content-encoding"], chunks = "gzip", _gzip(chunks)
        media_type = {"json": JSON, "csv": _CSV}.get(format, _TEXT)
        return Streamed(api.stream(chunks), media_type, headers)

    return await api.ask(snapshot, source, answer, as_of=as_of)


def _accepts_gzip(request: Request) -> bool:
    codings = request.headers.get("accept-encoding", "").lower().replace(" ", "").split(",")
    return any(re.fullmatch(r"gzip(;q=(1.*|0\.0*[1-9].*))?", coding) for coding in codings)


def _gzip(chunks: Iterator[bytes]) -> Iterator[bytes]:
    packer = zlib.compressobj(1, wbits=31)
    yield from map(packer.compress, chunks)
    yield packer.flush()


@router.get("/api/v1/compare", **documented(schemas.SourceComparison))
async def compare_sources(
    request: Request,
    sources: Annotated[str | None, Query(description="Ids, with commas between. Default: all.")] = None,
    limit: Annotated[int, Query(ge=0, le=MAX_PAGE, description="Records listed per disagreement.")] = 100,
) -> Response:
    """Where the sources that have data disagree, with each one's age. SLURM plays no part."""
    api = api_state_of(request)

    def answer() -> Response:
        engine = api.engine
        state = engine.current()
        held = records_by_source(state, engine.clock.now(), sources.split(",") if sources else None)
        status = engine.status_of(state)
        if len(held) < 2:
            raise DataUnavailableError(f"fewer than two sources have data: {status.describe_sources()}")
        return json_reply(
            {"snapshot_id": status.snapshot_id} | plain_comparison(compare(held), status, limit)
        )

    return await api.run_large(answer)
