"""The one source of a supervisor's timers.

Every timer runs on the supervisor's clock, so a test that advances a `ManualClock` fires them all. A timer
only prompts an actor to look at the time again. One that fires late therefore changes no verdict.
"""

import math
import threading
from collections.abc import Callable, Hashable

from rpki_supervisor.model.clock import Clock


class Scheduler:
    """At most one timer per key. An action must be quick, because it runs under the scheduler's lock."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._changed = threading.Condition()
        self._timers: dict[Hashable, tuple[float, Callable[[], None]]] = {}
        self._wakes_at = math.inf
        self._stopped = False

    def set(self, key: Hashable, when: float, action: Callable[[], None]) -> None:
        """Replace the timer of `key`. `math.inf` only removes it."""
        with self._changed:
            self._timers.pop(key, None)
            if when < math.inf:
                self._timers[key] = (when, action)
            if when < self._wakes_at or when <= self._clock.now():
                self._changed.notify()

    def cancel(self, key: Hashable) -> None:
        with self._changed:
            self._timers.pop(key, None)

    def fire_due(self) -> None:
        with self._changed:
            now = self._clock.now()
            for key in [key for key, (when, _) in self._timers.items() if when <= now]:
                self._timers.pop(key)[1]()

    def run(self) -> None:
        with self._changed:
            while not self._stopped:
                self.fire_due()
                self._wakes_at = min((when for when, _ in self._timers.values()), default=math.inf)
                self._changed.wait(self._clock.nap(self._wakes_at - self._clock.now()))

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._timers.clear()
            self._changed.notify()
