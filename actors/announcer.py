"""The actor that tells subscribers and the log what was published, in order, after the fact."""

import logging
from contextlib import suppress
from dataclasses import dataclass

from rpki_supervisor.actors.base import Actor
from rpki_supervisor.actors.context import Context
from rpki_supervisor.model.events import Reason, event_between
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.status import Notice

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Announce:
    before: Snapshot
    after: Snapshot
    reason: Reason
    time: float


class Announcer(Actor[Announce | Notice]):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context

    def handle(self, message: Announce | Notice) -> None:
        if isinstance(message, Notice):
            log_safely(log, logging.WARNING if message.level == "warning" else logging.INFO, message.text)
        elif feeds := self._context.hub.feeds():
            event = event_between(message.before, message.after, message.reason, message.time)
            for feed in feeds:
                feed.put(event, message.before, message.after)

    def finish(self) -> None:
        self._context.hub.close(self._context.board.closed or "the supervisor has stopped")


def log_safely(logger: logging.Logger, level: int, text: str) -> None:
    """The host's filters and handlers are its own code, and nothing that they raise may stop an actor."""
    with suppress(BaseException):
        logger.log(level, "%s", text)
