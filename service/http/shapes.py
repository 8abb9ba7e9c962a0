"""The JSON of requests and replies. These classes read requests, and describe both in OpenAPI."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.records import Aspa, RecordClass, Vrp
from rpki_supervisor.model.revision import ConfigRevision, SnapshotId
from rpki_supervisor.model.slurm.rules import PrefixRule
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.validate.verdicts import PathValidity, Validity
from rpki_supervisor.remote.error_codec import BodyTooLarge

T = TypeVar("T")

MAX_VALUES = 5_000_000
"""A short JSON value takes many times its size as a Python object, so bytes alone are too weak a bound."""

# A cell of the wrong type is its own row's error, which `errors` may mark, so these are wide.
Cell = str | int | float | bool | None


def decode(body: bytes, shape: type[T]) -> T:
    """Raises `InvalidInputError`, which says where the body is wrong."""
    if body.count(b",") > MAX_VALUES:
        raise BodyTooLarge(f"the body has over {MAX_VALUES:,} values; send it in parts")
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else printable(str(error))
        raise InvalidInputError(f"the body is not the JSON of a {shape.__name__}: {cause}") from None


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
    """A VRP to add or remove. `max_length` defaults to the length of the prefix."""

    prefix: str
    asn: int | str
    max_length: int | None = None


Roas = Annotated[list[Roa], Meta(max_length=10_000)]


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

    cause: Literal["initial", "data", "expiry", "failover", "config"]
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
