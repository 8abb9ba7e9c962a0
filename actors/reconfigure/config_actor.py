"""The actor that validates a change and proposes its revision, while the sources keep working."""

from dataclasses import dataclass

from rpki_supervisor.actors.base import Actor
from rpki_supervisor.actors.context import Context
from rpki_supervisor.actors.messages import Commit
from rpki_supervisor.actors.reconfigure.changes import ApplyConfig, Ticket
from rpki_supervisor.actors.reconfigure.preparation import prepare
from rpki_supervisor.actors.supervisor.world import receipt_for


@dataclass(frozen=True, slots=True)
class Prepare:
    change: ApplyConfig
    ticket: Ticket


class ConfigActor(Actor[Prepare]):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context

    def handle(self, message: Prepare) -> None:
        ticket, state = message.ticket, self._context.board.last
        if not ticket.open:
            return
        try:
            candidate = prepare(message.change, state.world, self._context)
        except BaseException as refusal:  # preparing changes nothing, so the caller gets whatever it raises
            ticket.decide(refusal)
            return
        if candidate.changed:
            self._context.report(Commit(ticket, candidate))
        else:
            ticket.decide(receipt_for(candidate, state.world, state.snapshot.snapshot_id))
