"""The actor of a JSON source, which decides when and how to poll. The supervisor actor judges the result.

Most polls of a URL are conditional, so that an unchanged document is not sent again. But a "not modified"
cannot be trusted for long: Routinator's ETag changes only when its records do, while the date in its export
changes at each run. So the whole document is fetched in good time before the one that we hold goes stale.
"""

import math
from dataclasses import replace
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
from rpki_supervisor.state.sources.source_data import DocumentInfo, SourceData
from rpki_supervisor.transports.budget import RetryLater

LONGEST_CONDITIONAL = 900.0
"""For so many seconds at most, "not modified" is believed of a document that can age."""
LONGEST_RETRY_AFTER = 3600.0
"""A server that asks for a longer pause could make our data expire."""


class JsonSourceActor(SourceActor[JsonSource]):
    _held: DocumentInfo | None = None
    """What the poll under way compares against."""
    _confirmed: DocumentInfo | None = None
    """What the last poll found unchanged. The same bytes can come with a new ETag."""
    _polled_at: float | None = None
    _fetched_whole_at: float | None = None
    """When the server last sent the document itself. `None` makes the next poll unconditional."""
    _paused_until = -math.inf
    """The end of the pause that the server asked for with `Retry-After`."""
    _valid_until = math.inf
    """The end that the last document stated for itself (UTC)."""
    _again = False
    """A refresh was asked for while a poll was under way, which may have read the older document."""

    def start_attempt(self, now: float) -> None:
        state = self.context.publisher.last.state.sources.get(self.source.id)
        ours = state is not None and state.incarnation == self.incarnation and not state.inherited
        data = state.data if ours and state is not None else None
        self._held = None if data is None else data.document
        if self._held and self._confirmed and self._held.served_digest == self._confirmed.served_digest:
            self._held = self._confirmed
        if self._again:
            self._again, self._fetched_whole_at = False, None
        if data and self._held and now >= whole_fetch_due(data, self._fetched_whole_at):
            self._held = replace(self._held, validators=None)
        timeout = self.source.request_timeout
        attempt = Attempt(now + timeout, f"timed out: no document within request_timeout ({timeout:g} s)")
        work = partial(
            load, self.source, self.binding, self._held, self.limits, self.context, self.meter, attempt.cancel
        )
        self.run("poll" if self.binding is None else "reader", attempt, work, self.relay_to_self)

    def attempt_ended(self, ended: Ended, now: float) -> None:
        self._polled_at = now
        if ended.error is not None:
            self.report_failure(ended.error)
            self.back_off(now)
        elif isinstance(ended.result, RetryLater):
            pause = min(ended.result.seconds, LONGEST_RETRY_AFTER)
            self.report_failure(f"{ended.result}; it asked for a pause, and gets one of {pause:g} s")
            self.back_off(now)
            self._paused_until = now + pause
            self.due = max(self.due, self._paused_until)
        else:
            if ended.result is not self._held:
                self._fetched_whole_at = now
            self._confirmed = ended.result if isinstance(ended.result, DocumentInfo) else None
            if self._confirmed is not None:
                self.report(JsonUnchanged(self.source.id, self.incarnation, self._confirmed.served_digest))
            elif ended.result is not None:
                self._valid_until = ended.result.valid_until
                self.report(JsonLoaded(self.source.id, self.incarnation, ended.result))
            self.failures, self.due = 0, self._poll_after(now)
        if self._again:
            self.due = now

    def on_command(self, command: SourceCommand, now: float) -> None:
        if isinstance(command, Refresh):
            self._again = True
        elif isinstance(command, Retune) and self.attempt is None and self._polled_at is not None:
            next_poll = self._poll_after(self._polled_at)
            self.due = min(self.due, max(next_poll, self._paused_until)) if self.failures else next_poll

    def _poll_after(self, last: float) -> float:
        """When to poll next. That is sooner as the document's end nears, to get its successor in time."""
        left = self.context.clock.from_wall(self._valid_until) - last
        return last + min(self.source.poll_interval, max(left / 2, 1) if left > 0 else math.inf)

    def longest_backoff(self) -> float:
        return self.source.poll_interval

    def busy_with(self) -> str:
        return "fetching"


def whole_fetch_due(data: SourceData, last: float | None) -> float:
    """When to fetch without conditions: halfway from the `last` time to when `data` goes stale or expires."""
    if last is None:
        return -math.inf
    if min(data.stale_at, data.deadline, data.prune_at) == math.inf:
        return math.inf
    halves = [(end - last) / 2 for end in (data.stale_at, data.deadline) if end > last]
    return last + min([LONGEST_CONDITIONAL, *halves])
