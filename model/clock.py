"""Time as a parameter: the system's clock, and one that a test moves by hand."""

import math
import time
from collections.abc import Callable
from functools import partial


def _elapsed_time() -> Callable[[], float]:
    """A clock that nobody can set and that runs on while the machine is suspended."""
    # Linux needs CLOCK_BOOTTIME for that; macOS counts sleep in CLOCK_MONOTONIC, Windows in monotonic().
    for name in ("CLOCK_BOOTTIME", "CLOCK_MONOTONIC"):
        if hasattr(time, name):
            return partial(time.clock_gettime, getattr(time, name))
    return time.monotonic


class Clock:
    """The system's clock. Deadlines are values of `now()`; `math.inf` is no deadline."""

    def __init__(self) -> None:
        self.now: Callable[[], float] = _elapsed_time()
        """Seconds from an arbitrary start. An attribute, since every query calls it."""

    def wall(self) -> float:
        """UTC, in seconds since 1970. It may jump either way."""
        return time.time()

    def to_wall(self, moment: float) -> float:
        """The UTC time of a value of `now()`."""
        return moment - self.now() + self.wall()

    def from_wall(self, utc: float) -> float:
        """The value of `now()` at a UTC time."""
        return utc - self.wall() + self.now()

    def nap(self, seconds: float) -> float | None:
        """How long a thread should really wait for `seconds` to pass; None is until it is woken."""
        # A thread's timeout stands still while the machine is suspended, so look again every second.
        return None if seconds == math.inf else min(seconds, 1.0)

    def listen(self, moved: Callable[[], None]) -> Callable[[], None]:
        """Call `moved` whenever the clock is moved by hand. Returns the function that ends this."""
        return lambda: None


SYSTEM_CLOCK = Clock()


class ManualClock(Clock):
    """A clock that stands still until `advance` is called. It starts at `wall`, or at the real time."""

    def __init__(self, wall: float | None = None) -> None:
        self._elapsed = 0.0
        self._start = float(math.ceil(time.time())) if wall is None else wall
        self._listeners: list[Callable[[], None]] = []
        self.now = lambda: self._elapsed

    def wall(self) -> float:
        return self._start + self._elapsed

    def nap(self, seconds: float) -> float | None:
        return None

    def listen(self, moved: Callable[[], None]) -> Callable[[], None]:
        self._listeners.append(moved)
        return partial(self._listeners.remove, moved)

    def advance(self, seconds: float) -> None:
        """Move time on in one jump.

        Blocks until each supervisor on this clock has published the expiries and failbacks that fell
        due. Network work that the jump starts, such as a poll, finishes later.
        """
        if seconds < 0:
            raise ValueError("time only moves forward; set_wall() sets the date back")
        self._elapsed += seconds
        self._notify()

    def set_wall(self, utc: float) -> None:
        """Set the date, as an administrator or NTP would. No time passes."""
        self._start = utc - self._elapsed
        self._notify()

    def _notify(self) -> None:
        for moved in tuple(self._listeners):
            moved()
