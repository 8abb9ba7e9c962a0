"""Checks that a config change does not set a limit below what is already in use.

A change takes effect whole or not at all, so it must not make room by dropping data, subscribers or snapshots
that somebody holds. It is refused instead. The check runs when the change is prepared and again at the
commit, because usage can grow in between.
"""

from collections.abc import Iterable

from rpki_supervisor.actors.context import Context
from rpki_supervisor.actors.keyed_semaphore import PARSING
from rpki_supervisor.actors.supervisor.retention import bytes_of
from rpki_supervisor.model.errors import ResourceLimitError
from rpki_supervisor.state.sources.source_data import SourceData
from rpki_supervisor.state.supervisor_state import Candidate, SupervisorState

_Waiting = Iterable[tuple[str, SourceData]]


def check_limits(
    candidate: Candidate, state: SupervisorState, context: Context, waiting: _Waiting = ()
) -> None:
    """Raise `ResourceLimitError`, naming each limit that `candidate` would break.

    `waiting` is the data that sources have reported and that is not published yet. Nothing is ever evicted to
    make a limit fit, except retained snapshots that nobody holds.
    """
    old, new = state.config.limits, candidate.config.limits
    retiring = len(context.workers.retiring(state.incarnations))
    over = []
    if len(candidate.config.sources) > new.max_sources:
        over.append(
            f"limits.max_sources is {new.max_sources:,}, and there are {len(candidate.config.sources):,}"
        )
    if candidate.starting and retiring >= new.max_retiring_workers:
        over.append(
            f"limits.max_retiring_workers is {new.max_retiring_workers:,}, and {retiring:,} threads have not"
            " ended; no source can start until some do"
        )
    if new != old:
        usage = _usage(candidate, state, context, waiting) | {"max_retiring_workers": retiring}
        for name, used in usage.items():
            if getattr(new, name) < min(used, getattr(old, name)):
                over.append(f"limits.{name} would be {getattr(new, name):,}, below the {used:,} in use")
    if over:
        raise ResourceLimitError("; ".join(over))


def _usage(
    candidate: Candidate, state: SupervisorState, context: Context, waiting: _Waiting
) -> dict[str, int]:
    sources = state.config.sources
    leaving = {*candidate.removed, *(() if candidate.handover else candidate.replaced)}
    published = ((id, source.data) for id, source in state.sources.items() if source.data is not None)
    held = [(id, data.records.size, data.size) for id, data in (*published, *waiting)]
    arriving = [(id, meter.records, meter.bytes) for id, meter in context.meters.copy().items()]
    sizes = [row for row in held + arriving if row[0] in sources and row[0] not in leaving]
    feeds = context.subscribers.feeds()
    return {
        "max_records": max((records for _, records, _ in sizes), default=0),
        "max_document_bytes": max((size for id, _, size in sizes if sources[id].kind == "json"), default=0),
        "max_response_bytes": max((size for id, _, size in sizes if sources[id].kind == "rtr"), default=0),
        "max_parses": context.semaphores.taken(PARSING),
        "max_subscriptions": len(feeds),
        "max_queued_events": max((feed.queued for feed in feeds), default=0),
        "max_queued_bytes": max((feed.queued_bytes for feed in feeds), default=0),
        "max_retained_bytes": bytes_of([*context.publisher.last.views, *context.retention.views_in_use()]),
    }
