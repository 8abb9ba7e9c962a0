"""Starts, stops and restarts the source actors, so that there is one for each source of the config.

Only the supervisor actor uses this, and it never waits for a source actor. One that is told to stop is
forgotten at once, and whatever it still sends is dropped because of its old incarnation. One that crashes is
started again after a delay, which grows if it keeps crashing.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from rpki_supervisor.actors.context import Context, Meter
from rpki_supervisor.actors.messages import SourceCommand, SourceCrashed
from rpki_supervisor.actors.sources.source_actor import Retune, SourceActor
from rpki_supervisor.config.schema.sources import scrubbed
from rpki_supervisor.model.concurrency.waiting import backoff
from rpki_supervisor.model.text.printable import describe_failure, printable
from rpki_supervisor.state.supervisor_state import SupervisorState

_LONGEST_RESTART_DELAY = 600.0


@dataclass
class _Child:
    actor: SourceActor[Any]
    crashes: int
    started_at: float


def actor_class(kind: str) -> type[SourceActor[Any]]:
    """The actor for a kind of source. Its modules are loaded when the first such source is prepared."""
    if kind == "rtr":
        from rpki_supervisor.actors.sources.rtr_source import RtrSourceActor

        return RtrSourceActor
    from rpki_supervisor.actors.sources.json_source import JsonSourceActor

    return JsonSourceActor


class Children:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._children: dict[str, _Child] = {}

    def start(self, state: SupervisorState, source_id: str, crashes: int = 0) -> None:
        context, source = self._context, state.config.sources[source_id]
        incarnation = state.sources[source_id].incarnation
        meter = context.meters[source_id] = Meter()
        delay = backoff(crashes, _LONGEST_RESTART_DELAY) if crashes else 0.0
        actor = actor_class(source.kind)(
            context, _settings(state, source_id), state.bindings.of(source_id), incarnation, meter, delay
        )
        self._children[source_id] = _Child(actor, crashes, context.clock.now() + delay)

        def crashed(error: BaseException) -> None:
            reason = printable(scrubbed(f"its actor crashed: {describe_failure(error)}", source))
            context.report(SourceCrashed(source_id, incarnation, reason))

        spawn = partial(context.workers.spawn, "actor", source_id=source_id, incarnation=incarnation)
        try:
            actor.launch(spawn, crashed)
        except RuntimeError as error:
            # The process is out of threads. That passes, and held data must go on answering meanwhile.
            context.scheduler.set(actor, context.clock.now() + max(delay, 1.0), partial(crashed, error))

    def restart(self, state: SupervisorState, source_id: str) -> None:
        """Start a crashed source's actor again. The delay grows with each crash soon after the last."""
        child = self._children[source_id]
        lasted = self._context.clock.now() - child.started_at > _LONGEST_RESTART_DELAY
        self.start(state, source_id, 1 if lasted else child.crashes + 1)

    def follow(self, before: SupervisorState, after: SupervisorState) -> None:
        """Follow a commit: stop removed and replaced sources, start new ones, and retune the rest."""
        for id, state in before.sources.items():
            if id not in after.sources or after.sources[id].incarnation != state.incarnation:
                self._stop(id)
        new_limits = after.config.limits != before.config.limits
        for id, source in after.config.sources.items():
            if id not in self._children:
                self.start(after, id)
            elif new_limits or (
                source is not before.config.sources[id] and source != before.config.sources[id]
            ):
                self.send(id, _settings(after, id))

    def send(self, source_id: str, command: SourceCommand) -> None:
        self._children[source_id].actor.send(command)

    def stop_all(self) -> None:
        for id in list(self._children):
            self._stop(id)

    def _stop(self, source_id: str) -> None:
        self._children.pop(source_id).actor.dismiss()
        del self._context.meters[source_id]


def _settings(state: SupervisorState, source_id: str) -> Retune:
    source = state.bindings.located(state.config.sources[source_id])
    return Retune(source, state.config.limits, state.revision.revision)
