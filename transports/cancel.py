"""Lets one thread end the blocking work of another.

Python cannot interrupt a thread. So a step that blocks first registers a function that wakes it, such as one
that shuts its socket down, and long work calls `check` between its pieces.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rpki_supervisor.model.errors import TransportError


class Cancelled(TransportError):
    """The work was called off by its owner."""

    code = "cancelled"


class Cancel:
    """Set once, from any thread. Blocking steps register what wakes them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._wakers: list[Callable[[], object]] = []
        self.cancelled = False

    def cancel(self) -> None:
        """Wake whatever is blocked. Wakers run on this thread, so they must not block or raise."""
        with self._lock:
            if not self.cancelled:
                self.cancelled = True
                for wake in tuple(self._wakers):
                    wake()

    def check(self) -> None:
        """Raise `Cancelled` if the work was called off."""
        if self.cancelled:
            raise Cancelled("cancelled")

    @contextmanager
    def waking(self, wake: Callable[[], object]) -> Iterator[None]:
        """Have `cancel` call `wake` during the block, and never after it. Raises if already cancelled."""
        with self._lock:
            self.check()
            self._wakers.append(wake)
        try:
            yield
        finally:
            with self._lock:
                self._wakers.remove(wake)
