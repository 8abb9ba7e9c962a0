"""What the RTR client is told, and what it keeps of a connection and of the query under way."""

import math
from dataclasses import dataclass, field

from rpki_supervisor.model.session import Session
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.rtr.framing import Framer
from rpki_supervisor.rtr.response import Response

WHOLE_QUERY_TIMEOUTS = 30
"""A response that keeps coming may take this many times `query_timeout`."""


@dataclass(frozen=True, slots=True)
class ClientOptions:
    query_timeout: float = 60
    """Seconds that a query may go without progress."""
    check_order: bool = False
    max_records: int = 20_000_000
    max_response_bytes: int = 512 << 20


@dataclass(frozen=True, slots=True)
class Resume:
    """Records of this cache, the session that names them, and when they expire."""

    records: Dataset
    session: Session
    deadline: float


@dataclass(slots=True)
class Query:
    options: ClientOptions
    base: Resume | None
    """What a Serial Query builds on; None for a Reset Query."""
    opening: bool
    """It is the first of its connection."""
    started: float
    progressed: float
    response: Response | None = None
    notified: int | None = None
    again: bool = False
    decode_at: float = math.inf
    """When the bytes that were left to gather are looked at, since a fault may be among them."""

    @property
    def resuming(self) -> bool:
        return self.opening and self.base is not None

    @property
    def stalls_at(self) -> float:
        return self.progressed + self.options.query_timeout

    @property
    def overdue_at(self) -> float:
        return self.started + self.options.query_timeout * WHOLE_QUERY_TIMEOUTS


@dataclass(slots=True)
class Connection:
    version: int
    doubtful: bool
    """It was opened below the highest version, which the cache has not ruled out."""
    recheck_at: float = math.inf
    settled: bool = False
    query: Query | None = None
    poll_at: float = math.inf
    framer: Framer = field(default_factory=Framer)
