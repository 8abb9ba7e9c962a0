"""What the supervisor actor is told.

Waiting goes one way: callers wait for actors, and the supervisor actor waits for nobody. News travels
to it as these messages; orders travel from it as the messages in `source.py` and `builder.py`.
"""

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rpki_supervisor.actors.changes import Ticket
from rpki_supervisor.actors.views import Recipe
from rpki_supervisor.actors.world import Candidate
from rpki_supervisor.model.freshness import Arrival
from rpki_supervisor.model.source_state import SourceData
from rpki_supervisor.model.view import View

if TYPE_CHECKING:
    from rpki_supervisor.actors.source import Order


@dataclass(frozen=True, slots=True)
class Stamped:
    """A message that counts only while its incarnation is current."""

    source_id: str
    incarnation: int


@dataclass(frozen=True, slots=True)
class EndOfData(Stamped):
    data: SourceData


@dataclass(frozen=True, slots=True)
class JsonLoaded(Stamped):
    arrival: Arrival


@dataclass(frozen=True, slots=True)
class JsonUnchanged(Stamped):
    served_digest: str


@dataclass(frozen=True, slots=True)
class SourceFailed(Stamped):
    reason: str
    flush: bool = False


@dataclass(frozen=True, slots=True)
class SourceActivity(Stamped):
    activity: str
    next_try: float | None
    revision: int


@dataclass(frozen=True, slots=True)
class SourceCrashed(Stamped):
    reason: str


@dataclass(frozen=True, slots=True)
class Relay(Stamped):
    """A timer or a worker's result, for the source's own actor. It passes the gate like everything else."""

    order: "Order"


@dataclass(frozen=True, slots=True)
class Pruned(Stamped):
    before: SourceData
    after: SourceData


@dataclass(frozen=True, slots=True)
class Built:
    views: tuple[tuple[Recipe, View], ...]


@dataclass(frozen=True, slots=True)
class Commit:
    ticket: Ticket
    candidate: Candidate


@dataclass(frozen=True, slots=True)
class RefreshSources:
    source_id: str | None


@dataclass(frozen=True, slots=True)
class Settle:
    """Set `done` once the state that follows from the time is published; with `fully`, all held data too."""

    done: threading.Event
    fully: bool = False


@dataclass(frozen=True, slots=True)
class Wake:
    """Time has passed, or a candidate was cancelled."""


@dataclass(frozen=True, slots=True)
class Reconcile:
    """The supervisor actor's note to itself. It waits behind the news that came meanwhile."""


News = Stamped | Built | Commit | RefreshSources | Settle | Wake | Reconcile
