"""Carries stored deadlines over to the clock of the process that reads them.

Deadlines are on a clock that nobody can set, but that clock starts again at a reboot. So each write notes
both that clock and the date. A reader on the same clock goes by the clock, and any other reader by the date.
If the date is behind that of the write by more than the tolerance, the age of the data is unknown, and
whatever can expire counts as expired.
"""

import math
import secrets
from functools import cache
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from rpki_supervisor.model.clock import Clock

_scales: WeakKeyDictionary[Clock, str] = WeakKeyDictionary()


class Moment(NamedTuple):
    """One instant, as UTC and as a clock's `now()`. Values of `now()` compare if `scale` is the same."""

    utc: float
    now: float
    scale: str

    @classmethod
    def of(cls, clock: Clock) -> "Moment":
        shared = _system_scale() if type(clock) is Clock else None
        return cls(clock.wall(), clock.now(), shared or _scales.setdefault(clock, secrets.token_hex(8)))

    @property
    def utc_offset(self) -> float:
        return self.utc - self.now


class Shift(NamedTuple):
    """The seconds to add to a time on the writer's clock to get the same time on ours."""

    by: float
    trusted_until: float = math.inf
    """If the date is behind that of the write, the data may be of any age: what can expire has expired."""


def shift_between(written: Moment, present: Moment, tolerance: float, *, by_date_too: bool) -> Shift:
    """The shift from the clock at `written` to the clock at `present`.

    If both are the same clock, it decides how much time has passed. With `by_date_too`, the date decides
    where it says that more has.
    """
    by_date = present.utc - written.utc
    if written.scale == present.scale and present.now >= written.now:
        return Shift(min(present.now - written.now - by_date, 0.0) if by_date_too else 0.0)
    by = present.now - written.now - max(by_date, 0.0)
    return Shift(by, present.now if by_date < -tolerance else math.inf)


@cache
def _system_scale() -> str | None:
    """A name for this boot of the machine, which is when its clock started. `None` if that is unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return None
    offsets = Path("/proc/self/timens_offsets")  # a container may have its own start
    return " ".join((boot + (offsets.read_text() if offsets.exists() else "")).split())
