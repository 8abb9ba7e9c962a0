"""Time as a parameter: the system's clock, and one that a test moves by hand.

There are three kinds of time. The age of data is measured by `Clock.now`, dates come from `Clock.wall`, and
waits for the network or for a thread are measured by `monotonic`, which no test can move.

Users' tests often run under freezegun. It replaces `time.monotonic` and `time.time` by functions whose
answer depends on how deep the calling thread's stack is. Nothing here calls those, so under freezegun every
thread sees the same frozen date, and every timeout still ends.
"""

import datetime
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple


def _first_clock(*names: str) -> Callable[[], float]:
    """The first of these POSIX clocks that the system has. Windows has none of them."""
    for name in names:
        if hasattr(time, name):
            return partial(time.clock_gettime, getattr(time, name))
    return partial(time.monotonic)  # freezegun looks for the function itself among a module's names


monotonic = _first_clock("CLOCK_UPTIME_RAW", "CLOCK_MONOTONIC")
"""The seconds of `time.monotonic`, read from the clock that it reads on macOS and on Linux."""


class ClockReading(NamedTuple):
    """A date, and the values of `Clock.now` between which it was read. Two of them show a date being set."""

    utc: float
    earliest: float
    latest: float


class Clock:
    """The system's clock. Deadlines are values of `now()`; `math.inf` is no deadline."""

    def __init__(self) -> None:
        # It runs on while the machine is suspended. Linux needs CLOCK_BOOTTIME for that, and macOS does not.
        self.now: Callable[[], float] = _first_clock("CLOCK_BOOTTIME", "CLOCK_MONOTONIC")
        """Seconds from an arbitrary start. An attribute, since every query calls it."""

    def wall(self) -> float:
        """UTC, in seconds since 1970. It may jump either way."""
        return datetime.datetime.now(datetime.UTC).timestamp()

    def read(self) -> ClockReading:
        earliest = self.now()
        return ClockReading(self.wall(), earliest, self.now())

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
        self._start = float(math.ceil(SYSTEM_CLOCK.wall())) if wall is None else wall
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
