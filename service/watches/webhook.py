"""Delivers the alerts of one watch, in order, on a thread of its own.

The receiver may be slow or dead, so `put` only queues. One alert is tried a bounded number of times before
the next gets its turn, and the queue is bounded too. Every alert ends up delivered, still queued, or counted
and logged as given up. No message here contains the URL, which is a secret.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable

from rpki_supervisor.config.schema.sources import Tls
from rpki_supervisor.config.schema.watch_settings import WatchService
from rpki_supervisor.model.clock import Clock
from rpki_supervisor.model.concurrency.threads import start_thread
from rpki_supervisor.model.concurrency.waiting import backoff
from rpki_supervisor.model.errors import RpkiError
from rpki_supervisor.model.validate.watch_results import WebhookStatus
from rpki_supervisor.transports.budget import Budget, RetryLater
from rpki_supervisor.transports.cancel import Cancel, Cancelled
from rpki_supervisor.transports.http import Rejected, post_json

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 10
"""The waits between them double from a second, and add up to about eight minutes."""
MAX_QUEUED = 200
LONGEST_WAIT = 3600.0


def call_webhook(service: WatchService, body: bytes, cancel: Cancel) -> None:
    """Post `body` once. Blocks for at most `request_timeout`, and raises as `post_json` does."""
    assert service.webhook is not None
    tls = None if service.ca_file is None else Tls(service.ca_file)
    post_json(service.webhook, body, tls, service.proxy, Budget(0, service.request_timeout, cancel))


def _way_to_receiver(service: WatchService) -> object:
    return service.webhook, service.proxy, service.ca_file


class Webhook:
    """Queues and delivers the alerts of one watch. Any thread may use it.

    `on_progress` is called after each attempt to deliver one.
    """

    def __init__(
        self, service: WatchService, queued: Iterable[bytes], clock: Clock, on_progress: Callable[[], None]
    ) -> None:
        self._service, self._clock, self._on_progress = service, clock, on_progress
        self._changed, self._cancel = threading.Condition(), Cancel()
        self._queue = deque(queued)
        """The first is the one that is being tried."""
        self._attempts, self._not_before = 0, 0.0
        self._delivered = self._undelivered = 0
        self._error: str | None = None
        self._closing = False
        self._thread = start_thread(f"webhook-{service.id}", self._run)

    def put(self, body: bytes) -> None:
        with self._changed:
            if len(self._queue) >= MAX_QUEUED:
                del self._queue[1]  # The oldest that is not under way. The newest tell the present state.
                self._give_up(f"{MAX_QUEUED} alerts are waiting")
            self._queue.append(body)
            self._changed.notify()

    def retune(self, service: WatchService) -> None:
        """Use other settings from now on. If they name another way to the receiver, try that at once."""
        with self._changed:
            old, self._service = self._service, service
            if _way_to_receiver(old) != _way_to_receiver(service):
                self._attempts, self._not_before, self._error = 0, 0.0, None
                self._changed.notify()

    def queued(self) -> tuple[bytes, ...]:
        with self._changed:
            return tuple(self._queue)

    def status(self) -> WebhookStatus:
        with self._changed:
            return WebhookStatus(
                queued=len(self._queue),
                delivered=self._delivered,
                undelivered=self._undelivered,
                error=self._error,
            )

    def stop(self) -> None:
        """Start no further call."""
        with self._changed:
            self._closing = True
            self._changed.notify()

    def close(self, patience: float) -> None:
        """Stop, and break off a call that is still under way after `patience` seconds."""
        self.stop()
        self._thread.join(patience)
        self._cancel.cancel()
        self._thread.join()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def _run(self) -> None:
        stop_listening = self._clock.listen(self._wake)
        try:
            while (call := self._next()) is not None:
                try:
                    call_webhook(*call, self._cancel)
                except Cancelled:
                    return
                except Exception as error:
                    self._finish(call[0], error)
                else:
                    self._finish(call[0], None)
                self._on_progress()
        finally:
            stop_listening()

    def _next(self) -> tuple[WatchService, bytes] | None:
        with self._changed:
            while not self._closing:
                wait = self._not_before - self._clock.now()
                if self._queue and wait <= 0:
                    return self._service, self._queue[0]
                self._changed.wait(self._clock.nap(wait) if self._queue else None)
        return None

    def _finish(self, used: WatchService, error: Exception | None) -> None:
        with self._changed:
            if error is None:
                self._queue.popleft()
                self._attempts, self._error, self._delivered = 0, None, self._delivered + 1
                return
            if _way_to_receiver(used) != _way_to_receiver(self._service):
                return
            # The text of an error that is not ours could quote the URL.
            self._error = str(error) if isinstance(error, RpkiError) else type(error).__name__
            self._attempts += 1
            wait = error.seconds if isinstance(error, RetryLater) else 0.0
            if isinstance(error, Rejected) or self._attempts >= MAX_ATTEMPTS:
                self._queue.popleft()
                self._attempts = 0
                self._give_up(self._error)
            else:
                wait = max(wait, backoff(self._attempts, LONGEST_WAIT))
                if self._attempts == 1:
                    log.warning("watch %s: the webhook failed, and is tried again: %s", used.id, self._error)
            self._not_before = self._clock.now() + min(wait, LONGEST_WAIT)

    def _give_up(self, why: str) -> None:
        self._undelivered += 1
        log.error("watch %s: an alert was not delivered to the webhook: %s", self._service.id, why)
