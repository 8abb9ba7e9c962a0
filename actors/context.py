"""Holds what the actors of one supervisor share.

Actors do not refer to each other. Each is given this context, through which it reads the published state,
sets timers, starts threads and reports to the supervisor actor.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from rpki_supervisor.actors.keyed_semaphore import KeyedSemaphore
from rpki_supervisor.actors.messages import SupervisorMessage
from rpki_supervisor.actors.outputs.rtr_serials import RtrSerials
from rpki_supervisor.actors.outputs.subscriptions import Subscribers
from rpki_supervisor.actors.reconfigure.ledger_writer import LedgerWriter
from rpki_supervisor.actors.scheduler import Scheduler
from rpki_supervisor.actors.state_publisher import StatePublisher
from rpki_supervisor.actors.supervisor.retention import Retention
from rpki_supervisor.model.clock import Clock
from rpki_supervisor.model.concurrency.threads import Workers
from rpki_supervisor.state.sources.freshness import DocumentDates


@dataclass
class Meter:
    """How much of a response or document has arrived. Its source writes it, and anyone reads it."""

    bytes: int = 0
    records: int = 0


@dataclass(eq=False)
class Context:
    """Every member is safe to use from any thread."""

    clock: Clock
    publisher: StatePublisher
    scheduler: Scheduler
    workers: Workers
    retention: Retention
    report: Callable[[SupervisorMessage], None]
    """Sends to the supervisor actor."""
    semaphores: KeyedSemaphore = field(default_factory=KeyedSemaphore)
    subscribers: Subscribers = field(default_factory=Subscribers)
    ledger: LedgerWriter = field(default_factory=LedgerWriter)
    rtr_serials: RtrSerials = field(default_factory=RtrSerials)
    meters: dict[str, Meter] = field(default_factory=dict)
    """How much each source has received of the response or document under way, by source id."""
    document_dates: DocumentDates = field(default_factory=dict)
    """Once the actors run, only `PendingUpdates` changes these. The store copies them."""
