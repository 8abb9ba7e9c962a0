"""What the actors of one supervisor share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from rpki_supervisor.actors.board import Board
from rpki_supervisor.actors.ledger import Bookkeeper
from rpki_supervisor.actors.messages import News
from rpki_supervisor.actors.retention import Retention
from rpki_supervisor.actors.scheduler import Scheduler
from rpki_supervisor.actors.subscriptions import Hub
from rpki_supervisor.actors.turns import Turns
from rpki_supervisor.actors.workers import Workers
from rpki_supervisor.model.clock import Clock
from rpki_supervisor.model.source_state import Generation


@dataclass
class Meter:
    """How much of a response or document has arrived. Its source writes it, and anyone reads it."""

    bytes: int = 0
    records: int = 0


@dataclass(eq=False)
class Context:
    """Every member is safe to use from any thread."""

    clock: Clock
    board: Board
    scheduler: Scheduler
    workers: Workers
    retention: Retention
    report: Callable[[News], None]
    """Sends to the supervisor actor."""
    turns: Turns = field(default_factory=Turns)
    hub: Hub = field(default_factory=Hub)
    ledger: Bookkeeper = field(default_factory=Bookkeeper)
    meters: dict[str, Meter] = field(default_factory=dict)
    """By source id."""
    sightings: dict[str, Generation] = field(default_factory=dict)
    """Those of `Intake`, which alone changes them once the actors run. The store copies them."""
