"""The actor of a JSON source: it decides when to poll. The supervisor actor judges what a poll brings."""

import math
from functools import partial

from rpki_supervisor.actors.messages import JsonLoaded, JsonUnchanged, SourceCommand
from rpki_supervisor.actors.sources.loading import load
from rpki_supervisor.actors.sources.source_actor import (
    Attempt,
    Ended,
    Refresh,
    Retune,
    SourceActor,
)
from rpki_supervisor.config.schema.client import JsonSource
from rpki_supervisor.model.source_state import DocumentInfo


class JsonSourceActor(SourceActor[JsonSource]):
    _held: DocumentInfo | None = None
    """What the poll under way compares against."""
    _confirmed: DocumentInfo | None = None
    """What the last poll found unchanged. The same bytes can come with a new ETag."""
    _polled_at: float | None = None
    _valid_until = math.inf
    """The end that the last document stated for itself (UTC)."""
    _again = False
    """A refresh was asked for while a poll was under way, which may have read the older document."""

    def start_attempt(self, now: float) -> None:
        state = self.context.publisher.last.world.sources.get(self.source.id)
        ours = state is not None and state.incarnation == self.incarnation and not state.inherited
        self._held = state.data.document if ours and state is not None and state.data is not None else None
        if self._held and self._confirmed and self._held.served_digest == self._confirmed.served_digest:
            self._held = self._confirmed
        self._again = False
        timeout = self.source.request_timeout
        attempt = Attempt(now + timeout, f"timed out: no document within request_timeout ({timeout:g} s)")
        work = partial(
            load, self.source, self.binding, self._held, self.limits, self.context, self.meter, attempt.cancel
        )
        self.run("poll" if self.binding is None else "reader", attempt, work, self.through_gate)

    def attempt_ended(self, ended: Ended, now: float) -> None:
        self._polled_at = now
        if ended.error is not None:
            self.report_failure(ended.error)
            self.back_off(now)
        else:
            self._confirmed = ended.result if isinstance(ended.result, DocumentInfo) else None
            if self._confirmed is not None:
                self.report(JsonUnchanged(self.source.id, self.incarnation, self._confirmed.served_digest))
            elif ended.result is not None:
                self._valid_until = ended.result.valid_until
                self.report(JsonLoaded(self.source.id, self.incarnation, ended.result))
            self.failures, self.due = 0, self._poll_after(now)
        if self._again:
            self.due = now

    def obey(self, order: SourceCommand, now: float) -> None:
        if isinstance(order, Refresh):
            self._again = True
        elif isinstance(order, Retune) and self.attempt is None and self._polled_at is not None:
            next_poll = self._poll_after(self._polled_at)
            self.due = min(self.due, next_poll) if self.failures else next_poll

    def _poll_after(self, last: float) -> float:
        """Sooner as the document's own end nears, so that its successor is here in time."""
        left = self.context.clock.from_wall(self._valid_until) - last
        return last + min(self.source.poll_interval, max(left / 2, 1) if left > 0 else math.inf)

    def longest_backoff(self) -> float:
        return self.source.poll_interval

    def busy_with(self) -> str:
        return "fetching"
