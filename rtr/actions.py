"""What the RTR client asks its caller to do, in order."""

from dataclasses import dataclass

from rpki_supervisor.model.session import Session, Timers
from rpki_supervisor.model.tables.dataset import Dataset


@dataclass(frozen=True, slots=True)
class Send:
    """Write these bytes, in one piece."""

    data: bytes


@dataclass(frozen=True, slots=True)
class Synced:
    """An End of Data arrived. `records` is the whole new set, with the same tables where nothing changed."""

    records: Dataset
    session: Session
    timers: Timers
    deadline: float
    full: bool
    size: int
    """Bytes of the response."""
    notes: tuple[str, ...] = ()
    """What was odd about the cache, and worked around."""


@dataclass(frozen=True, slots=True)
class Failed:
    """With `flush`, this cache's data must go now. The connection stays unless `Close` follows."""

    reason: str
    flush: bool


@dataclass(frozen=True, slots=True)
class Close:
    """Close the connection. `reconnect_now` is a step of negotiation, which always ends, and no failure."""

    reconnect_now: bool
    wait: float | None = None
    """Seconds until the next connection, in place of the usual backoff, if the cache said that it leaves."""


Action = Send | Synced | Failed | Close
