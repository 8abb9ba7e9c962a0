"""The outcome of one config change, while it is still open.

A commit, a refusal, a cancellation and the supervisor's closing can race to decide a change. Exactly one of
them claims it, so a caller is never told that a committed change was cancelled, or the reverse.
"""

import operator
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future

from rpki_supervisor.model.errors import RpkiError
from rpki_supervisor.state.config_changes import ConfigReceipt


class PendingChange:
    """One change's outcome. Whoever claims it first decides it: a commit, a refusal or a cancellation."""

    def __init__(
        self,
        release: Callable[[], None] | None = None,
        run_callbacks: Callable[[Callable[[], None]], object] = operator.call,
    ) -> None:
        """`release` frees the slot. `run_callbacks` picks the thread on which the future's callbacks run."""
        self.future: Future[ConfigReceipt] = Future()
        self._release, self._run_callbacks = release, run_callbacks
        self._lock = threading.RLock()
        self._claimed = self._answered = False
        self.future.add_done_callback(self._done)

    @property
    def open(self) -> bool:
        return not self._claimed and not self.future.cancelled()

    def claim(self) -> bool:
        """Take the right to decide the change. Only the first caller gets it, and only if not cancelled."""
        with self._lock:
            first, self._claimed = not self._claimed, True
            return first and self.future.set_running_or_notify_cancel()

    def claim_or_raise(self) -> None:
        if not self.claim():
            raise CancelledError

    def answer(self, outcome: ConfigReceipt | BaseException) -> None:
        """Give the outcome of a claimed change. The slot is freed first, ready for the caller's next."""
        with self._lock:
            if self._answered or self.future.cancelled():
                return
            self._answered = True
        self._free()
        if isinstance(outcome, RpkiError):
            outcome.__traceback__ = None  # the text says all, and the actor's frames hold whole tables
        if isinstance(outcome, BaseException):
            self._run_callbacks(lambda: self.future.set_exception(outcome))
        else:
            self._run_callbacks(lambda: self.future.set_result(outcome))

    def decide(self, outcome: ConfigReceipt | BaseException) -> None:
        """Answer, unless someone else has claimed the change."""
        if self.claim():
            self.answer(outcome)

    def _done(self, _: object) -> None:
        self.claim()  # tells those in concurrent.futures.wait() of a cancellation
        self._free()

    def _free(self) -> None:
        with self._lock:
            release, self._release = self._release, None
            if release is not None:
                release()
