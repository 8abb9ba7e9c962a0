"""The JSON bodies of requests and replies, and the OpenAPI document that describes them.

FastAPI would read bodies with pydantic, which is too slow for a whole routing table. So these msgspec classes
read them, and the same classes supply the schemas of the OpenAPI document. FastAPI only finds the parameters.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from fastapi import FastAPI
from msgspec import Meta, Struct

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.records import Aspa, RecordClass, Vrp
from rpki_supervisor.model.revision import ConfigRevision, SnapshotId
from rpki_supervisor.model.slurm.slurm_rules import PrefixRule
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.validate.verdicts import PathValidity, Validity
from rpki_supervisor.remote.error_codec import BodyTooLarge
from rpki_supervisor.service.http.replies import JSON
from rpki_supervisor.service.what_if import TypedRoa

T = TypeVar("T")
_REF = "#/components/schemas/{name}"
_documented: list[type] = []

MAX_VALUES = 5_000_000
"""A short JSON value takes many times its size as a Python object, so bytes alone are too weak a bound."""

# A cell of the wrong type is its own row's error, which `errors` may mark, so these are wide.
Cell = str | int | float | bool | None


def decode(body: bytes, schema: type[T]) -> T:
    """Read a JSON body as `schema`. Raises `InvalidInputError`, which says where the body is wrong."""
    if body.count(b",") > MAX_VALUES:
        raise BodyTooLarge(f"the body has over {MAX_VALUES:,} values; send it in parts")
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=schema)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else printable(str(error))
        raise InvalidInputError(f"the body is not the JSON of a {schema.__name__}: {cause}") from None


class RouteList(Struct, forbid_unknown_fields=True):
    """Routes as two columns of equal length. An origin of `null` is an AS_SET."""

    prefixes: list[Cell]
    origins: list[Cell]


class RouteBatch(RouteList):
    """Routes as two columns. With `errors` set to `mark`, a bad row does not fail the rest."""

    errors: Literal["raise", "mark"] = "raise"


class PathList(Struct, forbid_unknown_fields=True):
    """AS paths as text or lists, neighbor first. `role` and `neighbor` are each one value, or a column."""

    paths: list[Cell | list[int | str | list[int]]]
    role: str | list[Cell]
    neighbor: Cell | list[Cell] = None
    errors: Literal["raise", "mark"] = "raise"


class Roa(Struct, forbid_unknown_fields=True):
    """A VRP to add or remove. `max_length` defaults to the length of the prefix.

    If no such VRP is there to remove, those for the same prefix and AS are removed.
    """

    prefix: str
    asn: int | str
    max_length: int | None = None


Roas = Annotated[list[Roa], Meta(max_length=10_000)]


def typed(roas: list[Roa]) -> list[TypedRoa]:
    return [TypedRoa(roa.prefix, roa.asn, roa.max_length) for roa in roas]


class WhatIf(RouteList):
    """Routes, and the VRPs to take out and to put in before they are validated again."""

    add: Roas = []
    remove: Roas = []


class Error(Struct):
    """`error` is stable, for programs. `row` is the place of the bad row in a batch."""

    error: str
    message: str
    row: int | None = None


class RouteVerdict(Struct):
    verdict: Validity
    snapshot_id: SnapshotId


class PathVerdict(Struct):
    verdict: PathValidity
    snapshot_id: SnapshotId


class BatchVerdicts(Struct):
    """A code a row: 0 valid, 1 not found (for a path: unknown), 2 invalid, 255 a row named in `errors`."""

    snapshot_id: SnapshotId
    counts: dict[str, int]
    errors: dict[int, str]
    codes: list[int]


class Covering(Struct):
    """A VRP that covers a route. `local` says that SLURM asserts it, and `rules` are the rules for it."""

    prefix: str
    max_length: int
    asn: int
    ta: str | None
    expires: float | None
    matches: bool
    asn_matches: bool
    length_fits: bool
    sources: list[str]
    local: bool
    rules: list[PrefixRule]


class RouteExplanation(RouteVerdict):
    prefix: str
    origin: int | None
    reason: str
    covering: list[Covering]
    filtered: list[Covering]


class VerdictChange(Struct):
    """One route's verdict before and after (`null` is no data), and the VRPs responsible."""

    row: int
    prefix: str
    origin: int | None
    before: Validity | None
    after: Validity | None
    added: list[Vrp]
    removed: list[Vrp]


class Changes(Struct):
    snapshot_id: SnapshotId
    changes: list[VerdictChange]


class WatchEvent(Changes):
    """One line of the stream."""

    cause: Literal["initial", "data", "expiry", "failover", "config", "pin"]
    has_data: bool


class SnapshotRef(Struct):
    """A retained snapshot, whose `snapshot_id` is a token. Times are Unix seconds."""

    snapshot_id: SnapshotId
    config_revision: ConfigRevision
    capabilities: list[RecordClass]
    counts: dict[str, int]
    group: str | None
    source_ids: list[str]
    generated_at: float | None
    expires_at: float | None


class Page(Struct):
    """`next` is the link to the following page, relative to this one; `null` on the last."""

    snapshot_id: SnapshotId
    total: int
    offset: int
    next: str | None


class VrpPage(Page):
    records: list[Vrp]


class AspaPage(Page):
    records: list[Aspa]


class HexRouterKey(Struct):
    ski: str
    asn: int
    key: str
    expires: float | None


class RouterKeyPage(Page):
    records: list[HexRouterKey]


class SourceComparison(Struct):
    """Each source's counts and age; records that all hold, and that some lack; and who holds the latter."""

    snapshot_id: SnapshotId
    sources: dict[str, dict[str, Any]]
    agreed: dict[str, int]
    disputed: dict[str, int]
    disagreements: list[dict[str, Any]]


class HistoryEntry(Struct):
    """`added` and `removed` list records by class. A long list is cut short, but its count is not."""

    time: float
    reason: str
    sources: list[str]
    group: str | None
    config_revision: str | None
    snapshot_id: SnapshotId | None
    serial: int | None
    note: str
    counts: dict[str, int]
    added_counts: dict[str, int]
    added: dict[str, list[dict[str, Any]]]
    removed_counts: dict[str, int]
    removed: dict[str, list[dict[str, Any]]]


class HistoryPeriod(Struct):
    """`vrps` covered the route at `start`. `added` and `removed` are those whose change began the period."""

    start: float
    end: float
    verdict: Validity | None
    reason: str | None
    sources: list[str]
    group: str | None
    serial: int | None
    note: str
    vrps: list[Vrp]
    added: list[Vrp]
    removed: list[Vrp]


class HistoryCoverage(Struct):
    """A stretch of time that the journal covers, and why it ends."""

    start: float
    end: float
    ending: str


class HistoryReply(Struct):
    """`since` and `until` are the moments that were taken from the request. Times are Unix seconds."""

    since: float | None
    until: float | None
    coverage: list[HistoryCoverage]


class HistoryChanges(HistoryReply):
    truncated: bool
    changes: list[HistoryEntry]


class HistoryTimeline(HistoryReply):
    periods: list[HistoryPeriod]


def documented(
    reply: type | None = None, *, body: type | None = None, media: Iterable[str] = (JSON,)
) -> dict[str, Any]:
    """The arguments of a route's decorator that describe its reply and its request."""
    answer = _content(media, reply)
    extra: dict[str, Any] = {"responses": {"200": {"description": "The answer.", "content": answer}}}
    if body is not None:
        extra["requestBody"] = {"required": True, "content": _content([JSON], body)}
    return {"openapi_extra": extra}


def error_responses() -> dict[int | str, dict[str, Any]]:
    """Describe the errors. Naming 4XX also keeps FastAPI from listing a 422 that is never sent."""
    meanings = {
        "4XX": "400 bad input, 401 the bearer token is missing or wrong, 403 the host or origin is not"
        " admitted, 410 the snapshot is gone, 413 the body is too large, 429 too much is under way.",
        "503": "There is no usable data. This is never the same as `not-found`.",
    }
    return {
        code: {"description": text, "content": _content([JSON], Error)} for code, text in meanings.items()
    }


def _content(media: Iterable[str], schema: type | None) -> dict[str, Any]:
    if schema is None:
        return {kind: {} for kind in media}
    _documented.append(schema)
    return {kind: {"schema": {"$ref": _REF.format(name=schema.__name__)}} for kind in media}


class DescribedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        if "components" not in document:
            _, schemas = msgspec.json.schema_components(
                _documented, ref_template=_REF, schema_hook=lambda _: {"type": "string"}
            )
            document["components"] = {"schemas": schemas}
        return document
