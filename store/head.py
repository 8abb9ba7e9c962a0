"""Format 2 of the head: the one small value that each write replaces, and that names all other parts.

These classes are the format. They are apart from the classes in memory, so that those are free to change.
Times are on the scale of the writer's clock, which `Head.written` ties to UTC. A reader ignores fields that
it does not know, so a field that changes what is served needs a new format number.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.revision import ConfigRevision
from rpki_supervisor.model.slurm.slurm_rules import Slurm
from rpki_supervisor.store.backend import FORMAT, DamagedStoreError, newer_format
from rpki_supervisor.store.chains import Chain
from rpki_supervisor.store.migrate import dates_from_format_1, head_from_format_1
from rpki_supervisor.store.moments import Moment
from rpki_supervisor.store.parts import Read, decoding, read_part

HEAD = "head"

StoredDate = tuple[str, float, str]
"""The digest of a document, its date, and where that date comes from."""
StoredDates = Mapping[str, tuple[StoredDate, ...]]
"""The dates of the last few undated documents, by source id and by location."""
StoredBreakdown = tuple[dict[str, int], dict[str, int], dict[str, int]]
"""The missing VRPs by trust anchor, by family and by origin."""


class StoredDocument(Struct, frozen=True):
    """The HTTP validators are left out. They hold a quick hash of the URL, which may have a token in it."""

    generation: StoredDate
    served_digest: str
    dialect: str
    skipped: int
    utc_offset: float
    snapshot_id: str | None = None


class StoredData(Struct, frozen=True):
    received_at: float
    deadline: float
    stale_at: float
    prune_at: float
    size: int
    session: tuple[int, int, int] | None
    document: StoredDocument | None
    notes: tuple[str, ...]
    upstream_deadline: float


class StoredLoss(Struct, frozen=True):
    since: float
    highest: int
    breakdown: StoredBreakdown
    held_count: int
    confirmed_until: float


class StoredCollapse(Struct, frozen=True):
    since: float
    highest: int
    count: int
    breakdown: StoredBreakdown


class StoredHistory(Struct, frozen=True):
    """What the guard remembers of a source. Its sets of records are chains, named `SOURCE/SET`."""

    hour: tuple[tuple[float, int], ...]
    week: tuple[tuple[float, int], ...]
    count: int | None = None
    """It is `None` in a migrated store, whose records have not been counted yet."""
    trust_anchors: dict[str, int] = {}
    changed_at: float | None = None
    accepted_count: int | None = None
    origins: dict[str, float] = {}
    """The origin of the times in each set of timed records."""
    additions: tuple[tuple[float, tuple[tuple[str, int, int], ...]], ...] = ()
    loss: StoredLoss | None = None
    collapse: StoredCollapse | None = None


class StoredSource(Struct, frozen=True):
    id: str
    kind: str
    endpoint: str
    identity: str | None
    """It is `None` if the data is for readers only, and no start may use it."""
    freshness: tuple[float | None, float | None, bool] | None
    """The settings `max_age`, `stale_after` and `ignore_expiry`."""
    incarnation: int
    allow_empty: bool
    supplement: bool
    ageless: bool
    data: StoredData | None
    inherited: bool
    failed: bool
    last_error: str | None
    last_error_at: float | None
    troubled_since: float | None
    history: StoredHistory
    counters: tuple[int, int, int]
    """The numbers of updates, of errors and of large withdrawals."""
    level_with: tuple[str, ...] = ()
    frozen: tuple[float, str] | None = None


class StoredGroup(Struct, frozen=True):
    id: str
    priority: int
    failback_delay: float
    sources: tuple[StoredSource, ...]
    healthy_since: float | None
    start_window: float | None
    quorum: int = 1
    partial: bool = False
    left_out: tuple[str, ...] = ()
    level_at: dict[str, int] = {}
    shortfall: tuple[float, str, int] | None = None


PIN_CHAIN = "/pin"
"""The name of the chain that has the pinned records. No source id is empty, so it is no source's."""


class StoredPin(Struct, frozen=True):
    until: float
    by: str
    made_at: float
    as_of: float | None
    """This and `made_at` are UTC."""
    group: str | None


class StoredState(Struct, frozen=True):
    """What a supervisor has published, but for the large values."""

    config_revision: str
    sequence: int
    required: frozenset[RecordClass]
    clock_tolerance: float
    guard: tuple[float, int, float]
    """The settings `hold`, `max_loss` and `max_shortfall`."""
    groups: tuple[StoredGroup, ...]
    active_group: str | None
    dropped_messages: int
    failovers: int
    pin: StoredPin | None = None

    @property
    def revision(self) -> ConfigRevision:
        return ConfigRevision.parse(self.config_revision)

    @property
    def sources(self) -> dict[str, StoredSource]:
        return {source.id: source for group in self.groups for source in group.sources}


class StoredSerials(Struct, frozen=True):
    """The session of the RTR server."""

    session_id: int
    version_0_ids: tuple[int, ...]
    serials: tuple[int, ...]
    """The serials that routers may hold, oldest first. The last one is the serial of `records`."""
    changes: tuple[str, ...]
    """The parts that hold the change from each serial to the next."""
    records: Chain
    useful_until: float
    """Unlike the other times, this one is UTC."""

    @property
    def part_names(self) -> set[str]:
        return {*self.changes, *self.records}


class Head(Struct, frozen=True):
    store_id: str
    written: Moment
    state: StoredState
    chains: dict[str, Chain]
    """A source's records are under its id. What the guard remembers of it is under `ID/SET`."""
    slurm: str | None
    document_dates: str
    rtr: StoredSerials | None = None

    @property
    def part_names(self) -> set[str]:
        names = {name for chain in self.chains.values() for name in chain}
        names |= self.rtr.part_names if self.rtr else set()
        return names | {self.document_dates} | ({self.slurm} if self.slurm else set())


def encode_head(head: Head) -> bytes:
    """A checksum, the format, and then the body. Later formats keep the first two where they are."""
    body = FORMAT.to_bytes(4) + msgspec.msgpack.encode(head)
    return zlib.crc32(body).to_bytes(4) + body


def decode_head(value: bytes) -> Head:
    """The head in the present format, whichever released format it was written in."""
    if len(value) < 8 or int.from_bytes(value[:4]) != zlib.crc32(value[4:]):
        raise DamagedStoreError("its head fails its checksum")
    if (version := int.from_bytes(value[4:8])) > FORMAT:
        raise newer_format(version)
    with decoding():
        plain = msgspec.msgpack.decode(value[8:], type=dict[str, Any])
        return msgspec.convert(head_from_format_1(plain) if version == 1 else plain, Head)


def encode_dates(dates: StoredDates) -> bytes:
    return msgspec.msgpack.encode(dates)


def load_dates(read: Read, name: str) -> dict[str, tuple[StoredDate, ...]]:
    with decoding():
        plain = msgspec.msgpack.decode(read_part(read, name), type=dict[str, list[Any]])
        return msgspec.convert(dates_from_format_1(plain), dict[str, tuple[StoredDate, ...]])


def encode_slurm(slurm: Slurm) -> bytes:
    return msgspec.msgpack.encode(slurm.to_document())


def load_slurm(read: Read, name: str) -> Slurm:
    with decoding():
        return Slurm.from_document(msgspec.msgpack.decode(read_part(read, name), type=dict))
