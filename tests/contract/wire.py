"""Takes the races out of a running supervisor: what the sources report waits here until it is delivered."""

import threading

from rpki_supervisor.actors import messages
from rpki_supervisor.actors.messages import SourceCommand
from rpki_supervisor.testing import wait_for_status

PATIENCE = 60
OUTCOMES = (messages.EndOfData, messages.JsonLoaded, messages.JsonUnchanged, messages.SourceFailed)


class Wire:
    """Stands between the supervisor actor and all who send to it. Attach it while the sources rest."""

    def __init__(self, sup, clock):
        self._sup, self._clock, self._actor = sup, clock, sup.engine._supervisor
        self._changed = threading.Condition()
        self._held, self._traffic = [], 0
        self.holding = (*OUTCOMES, messages.Commit)
        self.chatter = {}
        """The last activity, and the last timer or result, that passed for each source id."""
        self.send, sup.engine.context.report = sup.engine.context.report, self._report

    def _report(self, message):
        with self._changed:
            self._traffic += isinstance(message, messages.SourceReport)
            if isinstance(message, self.holding):
                self._held.append(message)
            else:
                self.send(message)
                if isinstance(message, messages.Relay | messages.SourceActivity):
                    self.chatter.setdefault(message.source_id, {})[type(message)] = message
            self._changed.notify_all()

    def take(self, kinds):
        with self._changed:
            taken = [message for message in self._held if isinstance(message, kinds)]
            self._held = [message for message in self._held if not isinstance(message, kinds)]
        return taken

    def await_outcomes(self, source_ids):
        self._await(lambda: set(source_ids) <= {m.source_id for m in self._held if isinstance(m, OUTCOMES)})

    def await_held(self, kinds):
        self._await(lambda: any(isinstance(message, kinds) for message in self._held))
        (message,) = self.take(kinds)
        return message

    def await_commit(self, future):
        """The candidate on its way to the supervisor actor, or None if the change was answered without."""
        future.add_done_callback(self._wake)
        self._await(lambda: future.done() or any(isinstance(m, messages.Commit) for m in self._held))
        return next(iter(self.take(messages.Commit)), None)

    def _wake(self, _):
        with self._changed:
            self._changed.notify_all()

    def _await(self, condition):
        with self._changed:
            assert self._changed.wait_for(condition, PATIENCE), self._sup.get_status().describe_sources()

    def source_actor(self, source_id):
        return self._actor._children._children[source_id].actor.actor_ref

    def flush(self):
        """Until the supervisor actor has acted on all that it was sent, even if it waits for a view."""
        for _ in range(2):
            self._actor.actor_ref.ask([messages.Wake()], timeout=PATIENCE)

    def settle(self):
        """Until all that it was sent is published."""
        self._clock.advance(0)

    def come_to_rest(self):
        """Until no source has anything left to do at this time."""
        while True:
            traffic = self._traffic
            self.settle()
            for source_id in wait_for_status(self._sup, _resting, PATIENCE).sources:
                self.source_actor(source_id).ask([SourceCommand()], timeout=PATIENCE)
            if traffic == self._traffic:
                return


def _resting(status):
    return all(source.activity in ("idle", "waiting") for source in status.sources.values())
