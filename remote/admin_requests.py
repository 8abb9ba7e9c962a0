"""What the admin channel can be asked, and the log of who changed what.

A request may be any bytes, and always gets a reply. Every change and every refusal is logged with its
sender. The log names paths and error codes but never values, which may be secrets.
"""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from rpki_supervisor.actors.engine import Engine, Feed
from rpki_supervisor.config.files.plain_config import from_tree, to_tree
from rpki_supervisor.config.files.tree import format_path, parse_path
from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.concurrency.waiting import wait_for
from rpki_supervisor.model.errors import ClosedError, InvalidInputError, ResyncRequired, RpkiError
from rpki_supervisor.model.incidents import Incident
from rpki_supervisor.model.packing import from_plain, to_plain
from rpki_supervisor.model.revision import ConfigRevision
from rpki_supervisor.model.status import Status
from rpki_supervisor.model.text.printable import describe_failure, printable
from rpki_supervisor.remote.admin_wire import event_to_plain, pack_error, pack_result, unpack_request
from rpki_supervisor.state.config_changes import ApplyConfig, ConfigReceipt, PatchConfig, check_revision

log = logging.getLogger(__name__)

LONGEST_WAIT = 5.0
"""The seconds that one request waits for an event. The client then asks again, which shows it is alive."""
FEED_IDLE_SECONDS = 120.0
_PATHS_LOGGED = 20


@dataclass(frozen=True)
class Arguments:
    """The arguments of all operations together. Each operation reads the ones that it needs."""

    change: Literal["apply", "patch"] = "apply"
    config: dict[str, Any] | None = None
    changes: tuple[tuple[list[str], Any], ...] = ()
    revision: str | None = None
    handover: float | None = None
    source: str | None = None
    as_of: float | None = None
    duration: float = 0.0
    feed: str = ""
    wait: float = 0.0


@dataclass
class _Subscriber:
    feed: Feed
    seen_at: float


class Requests:
    """Answers from whichever supervisor is current. Any thread may call it."""

    def __init__(self, engine: Callable[[], Engine]) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._subscribers: dict[str, _Subscriber] = {}
        self._changes: dict[str, Callable[[Arguments], ConfigReceipt]] = {
            "apply": lambda given: self._commit(self._apply_config(given, _revision(given))),
            "patch": lambda given: self._commit(_patch_config(given)),
            "reload": lambda given: engine().attached().reload(given.handover),
        }
        self._questions: dict[str, Callable[[Arguments], object]] = {
            "get_config": self._get_config,
            "get_status": self._get_status,
            "snapshot": self._snapshot,
            "plan": self._plan,
            "plan_reload": lambda given: to_plain(engine().attached().plan_reload(given.handover)),
            "plan_pin": self._plan_pin,
            "subscribe": self._subscribe,
            "next_event": self._next_event,
            "unsubscribe": lambda given: self.drop_subscribers(lambda name, _: name == given.feed),
        }

    def answer(self, request: bytes, who: str) -> tuple[bytes, bool]:
        """The reply to any bytes, and whether it is the receipt of a change. Blocks."""
        try:
            operation, arguments = unpack_request(request)
            given = from_plain(arguments, Arguments)
            if operation in self._changes:
                return pack_result(to_plain(self._audited(operation, given, who))), True
            if operation == "accept":
                return pack_result(to_plain(self._accept(given.source or "", who))), False
            if operation in ("pin", "unpin"):
                return pack_result(self._pin(operation, given, who).to_dict()), False
            if operation == "tell":
                self._tell(given, who)
                return pack_result(None), True
            if operation not in self._questions:
                raise InvalidInputError(f"this release has no operation {printable(operation, 40)}")
            return pack_result(self._questions[operation](given)), False
        except RpkiError as error:
            return pack_error(error), False
        except Exception as error:
            # Its text could quote a secret of the request.
            place = describe_failure(error).partition(":")[0].partition("(")[0]
            log.error("an admin request of %s failed with %s", who, place)
            return pack_error(RpkiError(f"the request failed with {place}")), False

    def drop_subscribers(self, which: Callable[[str, float], bool] = lambda name, idle: True) -> None:
        """End the subscriptions that `which` picks, given each one's name and its idle seconds."""
        now = monotonic()
        with self._lock:
            for name in [name for name, each in self._subscribers.items() if which(name, now - each.seen_at)]:
                self._subscribers.pop(name).feed.end(ResyncRequired("the subscription has ended"))

    def _audited(self, operation: str, given: Arguments, who: str) -> ConfigReceipt:
        with _refusal_logged(operation, who):
            receipt = self._changes[operation](given)
        log.info("%s by %s: %s", operation, who, summary(receipt))
        return receipt

    def _accept(self, source_id: str, who: str) -> tuple[Incident, ...]:
        with _refusal_logged("accept", who):
            ended = self._engine().accept(source_id)
        what = ", ".join(" ".join(incident.key) for incident in ended) or "nothing"
        log.info("accept of source %s by %s: it ended %s", source_id, who, what)
        return ended

    def _pin(self, operation: str, given: Arguments, who: str) -> Status:
        """The supervisor logs the pin itself, with its maker."""
        with _refusal_logged(operation, who):
            if operation == "unpin":
                return self._engine().set_pin(None, who)
            return self._engine().pin(given.as_of, given.duration, who)

    def _plan_pin(self, given: Arguments) -> bytes:
        pinned = self._engine().set_to_pin(given.as_of)
        return self._engine().current().snapshot.view.records.diff(pinned.view.records).to_bytes()

    def _tell(self, given: Arguments, who: str) -> None:
        with _refusal_logged(given.change, who):
            patch = given.change == "patch"
            change = _patch_config(given) if patch else self._apply_config(given, _revision(given))
            self._engine().tell(change).add_done_callback(partial(_log_outcome, given.change, who))

    def _commit(self, change: ApplyConfig | PatchConfig) -> ConfigReceipt:
        return self._engine().submit(change, has_callbacks=False).result()

    def _apply_config(self, given: Arguments, revision: ConfigRevision | None) -> ApplyConfig:
        state = self._engine().publisher.read().state
        # Placeholders must not be filled from another config than the one that the sender has seen.
        check_revision(revision or state.revision, state.revision)
        config = from_tree(given.config or {}, current=state.config)
        return ApplyConfig(config, state.revision, handover=given.handover)

    def _plan(self, given: Arguments) -> object:
        revision = None if given.revision is None else _revision(given)
        return to_plain(self._engine().plan(self._apply_config(given, revision)))

    def _get_config(self, _: Arguments) -> object:
        state = self._engine().publisher.read().state
        return [to_tree(state.config), str(state.revision)]

    def _get_status(self, _: Arguments) -> object:
        self._engine().look_at_files()
        return self._engine().status().to_dict()

    def _snapshot(self, given: Arguments) -> bytes:
        return self._engine().snapshot(given.source).to_bytes()

    def _subscribe(self, _: Arguments) -> object:
        feed, snapshot = self._engine().open_feed(with_snapshots=False)
        name = secrets.token_hex(16)
        with self._lock:
            self._subscribers[name] = _Subscriber(feed, monotonic())
        return [name, snapshot.to_bytes()]

    def _next_event(self, given: Arguments) -> object:
        subscriber = self._subscribers.get(given.feed)
        if subscriber is None:
            raise ResyncRequired("the subscription is unknown: it was idle too long, or the daemon restarted")
        subscriber.seen_at = monotonic()
        wait = given.wait if 0 <= given.wait < LONGEST_WAIT else LONGEST_WAIT
        try:
            step = wait_for(subscriber.feed.poll, subscriber.feed.listening, wait)
        except ClosedError:
            raise ResyncRequired("the supervisor was closed or rebuilt, so its epoch is over") from None
        return None if step is None else event_to_plain(step.event)


@contextmanager
def _refusal_logged(operation: str, who: str) -> Iterator[None]:
    try:
        yield
    except RpkiError as error:
        log.warning("%s by %s: refused (%s)", operation, who, error.code)
        raise


def _log_outcome(operation: str, who: str, future: Future[ConfigReceipt]) -> None:
    with suppress(Exception), _refusal_logged(operation, who):
        log.info("%s by %s: %s", operation, who, summary(future.result()))


def _revision(given: Arguments) -> ConfigRevision:
    return ConfigRevision.parse(given.revision or "")


def _patch_config(given: Arguments) -> PatchConfig:
    changes = {parse_path(tuple(path)): value for path, value in given.changes}
    return PatchConfig(changes, _revision(given), handover=given.handover)


def summary(receipt: ConfigReceipt) -> str:
    """One line for the log: the revision and the paths, never a value."""
    parts = [f"revision {receipt.config_revision}"]
    for label, changes in ("changed", receipt.changes), ("queued for reload", receipt.queued):
        if changes:
            paths = ", ".join(format_path(change.path) for change in changes[:_PATHS_LOGGED])
            more = f" and {len(changes) - _PATHS_LOGGED} more" if len(changes) > _PATHS_LOGGED else ""
            parts.append(f"{label}: {printable(paths, 4000)}{more}")
    otherwise = "only the files changed" if receipt.changed else "nothing changed"
    return "; ".join(parts if len(parts) > 1 else [*parts, otherwise])
