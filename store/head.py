"""Format 1 of the head: the one small value that each write replaces, and that names all other parts.

These classes are the format. They are apart from those in memory so that the latter are free to change.
Times are on the scale of the writer's clock, which `Head.written` ties to UTC.
"""

import math
import zlib
from collections.abc import Mapping
from typing import TypeVar

import msgspec
from msgspec import Struct

from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.revision import ConfigRevision, SnapshotId
from rpki_supervisor.model.session import Session
from rpki_supervisor.model.slurm.rules import Slurm
from rpki_supervisor.model.source_state import DocumentDate, DocumentInfo, SourceData, SourceState
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.store.backend import FORMAT, DamagedStoreError, newer_format
from rpki_supervisor.store.chains import Chain
from rpki_supervisor.store.parts import Read, decoding, read_part
from rpki_supervisor.store.times import Moment, Shift

T = TypeVar("T")

HEAD = "head"
Dated = tuple[str, float, str]
"""The fields of a `DocumentDate`."""


class StoredDocument(Struct, frozen=True):
    """Without the HTTP validators: they hold a quick hash of the URL, which may have a token in it."""

    generation: Dated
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


class StoredSource(Struct, frozen=True):
    id: str
    kind: str
    endpoint: str
    identity: str | None
    """None if the data is for readers only, and no start may use it."""
    freshness: tuple[float | None, float | None, bool] | None
    """`max_age`, `stale_after` and `ignore_expiry`."""
    incarnation: int
    allow_empty: bool
    data: StoredData | None
    inherited: bool
    failed: bool
    last_error: str | None
    last_error_at: float | None
    peaks: tuple[tuple[float, int], ...]
    health: tuple[float, float, float]
    """Troubled since, healthy from, healthy until."""
    counters: tuple[int, int, int]
    """Updates, errors, large withdrawals."""


class StoredGroup(Struct, frozen=True):
    id: str
    priority: int
    failback_delay: float
    sources: tuple[StoredSource, ...]
    healthy_since: float | None
    start_window: float | None


class State(Struct, frozen=True):
    """What a supervisor has published, but for the large values."""

    config_revision: str
    sequence: int
    required: frozenset[RecordClass]
    clock_tolerance: float
    groups: tuple[StoredGroup, ...]
    active_group: str | None
    dropped_messages: int
    failovers: int

    @property
    def revision(self) -> ConfigRevision:
        return ConfigRevision.parse(self.config_revision)

    @property
    def sources(self) -> dict[str, StoredSource]:
        return {source.id: source for group in self.groups for source in group.sources}


class Head(Struct, frozen=True):
    store_id: str
    written: Moment
    state: State
    chains: dict[str, Chain]
    """By source id, for each that has data."""
    slurm: str | None
    sightings: str

    @property
    def part_names(self) -> set[str]:
        names = {name for chain in self.chains.values() for name in chain}
        return names | {self.sightings} | ({self.slurm} if self.slurm else set())


def encode_head(head: Head) -> bytes:
    """A checksum, the format, then the body. Later formats keep the first two where they are."""
    body = FORMAT.to_bytes(4) + msgspec.msgpack.encode(head)
    return zlib.crc32(body).to_bytes(4) + body


def decode_head(value: bytes) -> Head:
    if len(value) < 8 or int.from_bytes(value[:4]) != zlib.crc32(value[4:]):
        raise DamagedStoreError("its head fails its checksum")
    if (version := int.from_bytes(value[4:8])) > FORMAT:
        raise newer_format(version)
    return _decoded(value[8:], Head)


def encode_sightings(sightings: Mapping[str, DocumentDate]) -> bytes:
    return msgspec.msgpack.encode({name: _dated(seen) for name, seen in sightings.items()})


def load_sightings(read: Read, name: str) -> dict[str, DocumentDate]:
    stored = _decoded(read_part(read, name), dict[str, Dated])
    return {name: DocumentDate(*dated) for name, dated in stored.items()}


def encode_slurm(slurm: Slurm) -> bytes:
    return msgspec.msgpack.encode(slurm.to_document())


def load_slurm(read: Read, name: str) -> Slurm:
    with decoding():
        return Slurm.from_document(_decoded(read_part(read, name), dict))


def _decoded(value: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(value, type=kind)
    except msgspec.DecodeError as error:
        raise DamagedStoreError(f"its content is malformed: {error}") from error


def _dated(generation: DocumentDate) -> Dated:
    return generation.digest, generation.time, generation.basis


def stored_data(data: SourceData) -> StoredData:
    session, info = data.session, data.document
    return StoredData(
        data.received_at,
        data.deadline,
        data.stale_at,
        data.prune_at,
        data.size,
        None if session is None else (session.version, session.session_id, session.serial),
        None
        if info is None
        else StoredDocument(
            _dated(info.generation),
            info.served_digest,
            info.dialect,
            info.skipped,
            info.utc_offset,
            info.snapshot_id and str(info.snapshot_id),
        ),
        data.notes,
    )


def state_from(source: StoredSource, records: Dataset | None, shift: Shift) -> SourceState:
    """The source as its writer knew it, with the times on our own clock."""
    troubled_since, healthy_from, healthy_until = (moment + shift.by for moment in source.health)
    data = None if source.data is None or records is None else _data_from(source.data, records, shift)
    updates, errors, large_withdrawals = source.counters
    return SourceState(
        source.incarnation,
        source.allow_empty,
        troubled_since,
        data=data,
        inherited=source.inherited,
        failed=source.failed,
        last_error=source.last_error,
        last_error_at=None if source.last_error_at is None else source.last_error_at + shift.by,
        peaks=tuple((until + shift.by, count) for until, count in source.peaks),
        healthy_from=healthy_from,
        healthy_until=healthy_until if data is None else min(healthy_until, data.deadline),
        activity="stored",
        updates=updates,
        errors=errors,
        large_withdrawals=large_withdrawals,
    )


def _data_from(data: StoredData, records: Dataset, shift: Shift) -> SourceData:
    deadline, info = data.deadline + shift.by, data.document
    if min(data.deadline, data.prune_at) < math.inf:
        deadline = min(deadline, shift.trusted_until)
    return SourceData(
        records,
        data.received_at + shift.by,
        deadline,
        stale_at=data.stale_at + shift.by,
        prune_at=data.prune_at + shift.by,
        size=data.size,
        session=None if data.session is None else Session(*data.session),
        document=None
        if info is None
        else DocumentInfo(
            DocumentDate(*info.generation),
            info.served_digest,
            info.dialect,
            info.skipped,
            info.utc_offset - shift.by,
            snapshot_id=None if info.snapshot_id is None else SnapshotId(info.snapshot_id),
        ),
        notes=data.notes,
    )
