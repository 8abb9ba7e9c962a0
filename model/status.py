"""The status: what a supervisor reports about itself, its groups, its sources and its routers.

A status is plain, immutable data, so that it reads the same in the process, over HTTP and over the admin
channel. It holds no records and no credentials. Times are UTC in Unix seconds, and ages and spans are
seconds.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from rpki_supervisor.model.incidents import Incident
from rpki_supervisor.model.ledger import Ledger, LeftOff
from rpki_supervisor.model.revision import ConfigRevision, SnapshotId
from rpki_supervisor.model.validate.watch_results import WatchStatus

SourceCondition = Literal["not-loaded", "failed", "healthy", "degraded", "expired"]
_NO_RECORDS = Ledger()


@dataclass(frozen=True, slots=True, kw_only=True)
class SourceStatus:
    """One source: its data, its health and what it is doing."""

    id: str
    group: str
    kind: str
    endpoint: str
    incarnation: int
    state: SourceCondition
    """A `failed` source has no data after a failed attempt. A `degraded` one has data but is not healthy."""
    activity: str
    """`starting`, `connecting`, `syncing`, `fetching`, `idle`, `waiting` to retry, `blocked` or `ended`."""
    problem: str | None
    """Why it is not healthy."""
    in_view: bool
    """Whether its data is among the records that its group answers from."""
    handover: bool
    """Whether it still answers with the data of the source that it replaced."""
    counts: Mapping[str, int]
    """Records by class. A class that the source does not supply is absent, and held records count."""
    held: int = 0
    """How many of those records the source has withdrawn, and the guard is holding."""
    trust_anchors: Mapping[str, int] = field(default_factory=dict)
    """Its own VRPs by trust anchor, if it names them. RTR does not."""
    supplement: bool = False
    """It adds records to its group, but cannot make the group usable."""
    version: int | None = None
    session: int | None = None
    serial: int | None = None
    age: float | None = None
    """The seconds since the last End of Data, or since the document was generated."""
    deadline: float | None = None
    time_left: float | None = None
    generated_at: float | None = None
    time_basis: str | None = None
    """Where `generated_at` comes from: `stated`, `modified` or `first-fetched`."""
    dialect: str | None = None
    skipped: int = 0
    """Malformed records in the document; `notes` names the first few."""
    notes: tuple[str, ...] = ()
    last_error: str | None = None
    """Why the latest failed attempt failed. It stays after the source has recovered."""
    last_error_at: float | None = None
    next_try: float | None = None
    updates: int = 0
    errors: int = 0
    large_withdrawals: int = 0
    """Updates that cost it at least 1,000 VRPs and 1% of them."""
    acknowledged_revision: int = 0
    transport: str | None = None
    """What is in use: `tcp`, `tls`, `ssh`, `custom` (a transport of yours), `file`, `http` or `https`.
    It is `None` for a `SharedSnapshotClient`, which connects to no source."""

    @property
    def healthy(self) -> bool:
        """Whether `state` is `healthy`."""
        return self.state == "healthy"

    @property
    def usable(self) -> bool:
        """Whether it has unexpired data, healthy or not."""
        return self.state in ("healthy", "degraded")

    def describe(self) -> str:
        """One line on what the source is doing."""
        doing = f"{self.id} ({self.endpoint}): {self.state}, {self.activity}"
        return doing if self.problem is None or self.state == "not-loaded" else f"{doing}: {self.problem}"


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupStatus:
    """One group: whether it could answer, and whether it should."""

    id: str
    priority: int
    sources: tuple[str, ...]
    usable: bool
    healthy: bool
    problem: str | None = None
    """Why it is not healthy."""
    count: int = 0
    """The VRPs by which it is compared with other groups: before SLURM, and without AS0 and supplements."""
    quorum: int = 1
    failback_at: float | None
    """When it takes over, if it is preferred to the active group and stays healthy."""


@dataclass(frozen=True, slots=True)
class Worker:
    """A thread that was told to end and has not."""

    source_id: str
    incarnation: int
    task: str

    def __str__(self) -> str:
        return f"{self.task} of source {self.source_id}" if self.source_id else self.task


@dataclass(frozen=True, slots=True)
class RouterInfo:
    """A router that is connected to one of the supervisor's RTR servers."""

    host: str
    port: int
    tls: bool
    connected_at: float
    """UTC, in Unix seconds."""
    version: int | None
    serial: int | None
    """The last serial that it was sent, or is being sent."""
    queries: int
    bytes_sent: int
    sending: bool
    ssh: bool = False
    lag: float = 0.0
    """Seconds for which it has lacked our newest data while connected. It is 0 for a current router."""
    changes_behind: int | None = 0
    """The records that it has yet to add or remove. None if it needs a full load."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RtrServerStatus:
    """One of our own RTR servers."""

    addresses: tuple[str, ...]
    session: int
    """The session id of its highest version."""
    serial: int | None
    """The serial of the data that it serves. None while it has no data."""
    problem: str | None
    """Why it is not listening, or not serving the newest data. It keeps trying."""
    accepted: int
    refused: int
    """Connections that were turned away by `allow` or for lack of room."""


@dataclass(frozen=True, slots=True)
class Notice:
    """Something that an operator would want to have seen. It is logged too."""

    time: float
    level: Literal["info", "warning"]
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Status:
    """What a supervisor is doing. Its revision, groups, sources and counts all describe the same moment."""

    time: float
    config_revision: ConfigRevision
    snapshot_id: SnapshotId
    active_group: str | None
    active_reason: str | None = None
    """Why the most preferred group does not answer. It is `None` if it does."""
    ready: bool
    """Whether there is usable data, so that queries are answered."""
    healthy: bool
    """Whether the active group is healthy and there is no pin."""
    pinned_until: float | None = None
    """When the pin ends, if one decides what is served. The groups and sources show what it hides."""
    pinned_by: str | None = None
    counts: Mapping[str, int]
    deadline: float | None
    groups: Mapping[str, GroupStatus]
    """The groups by id, with the most preferred one first."""
    sources: Mapping[str, SourceStatus]
    incidents: tuple[Incident, ...] = ()
    """The sources and groups whose data the guard does not believe."""
    dropped_messages: int
    """How many messages were dropped because their source had been removed or replaced."""
    failovers: int
    """Changes of the active group that neither a config change nor a first sync caused. Failbacks count."""
    retiring_workers: tuple[Worker, ...] = ()
    notices: tuple[Notice, ...] = ()
    """The latest notices, with the oldest of them first."""
    routers: tuple[RouterInfo, ...] = ()
    """The routers that are connected to the supervisor's RTR servers."""
    rtr_servers: tuple[RtrServerStatus, ...] = ()
    persisted_revision: ConfigRevision | None = None
    """The newest revision that this start has written to the store."""
    store_error: str | None = None
    """Why the store cannot be opened, written or read. None again once it can."""
    journal_error: str | None = None
    """Why the journal cannot be written. None again once it can."""
    pending_reload: bool = False
    """The attached files are known to say something that is not in effect."""
    differs_from_files: bool | None = None
    """The config in memory is not that of the files. `None` if no files are attached."""
    ledger: Ledger = _NO_RECORDS
    left_off: tuple[LeftOff, ...] = ()
    certificate_expiry: Mapping[str, float] = field(default_factory=dict)
    """When the certificate that each listener of the daemon has loaded expires, by `http` or `rtr`."""
    watches: Mapping[str, WatchStatus] = field(default_factory=dict)
    """The daemon's watches, by id."""

    def describe_sources(self) -> str:
        """One line on what each source is doing."""
        return "; ".join(source.describe() for source in self.sources.values()) or "there are no sources"

    def to_dict(self) -> dict[str, Any]:
        """The whole status as plain JSON values."""
        from rpki_supervisor.model.packing import to_plain

        plain: dict[str, Any] = to_plain(self)
        return plain

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> "Status":
        """The inverse of `to_dict`. Raises `InvalidInputError`."""
        from rpki_supervisor.model.packing import from_plain

        return from_plain(plain, cls)
