"""How much time has passed since a store was written, by a date that may have been set back."""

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
    """From the writer's clock to ours."""

    by: float
    trusted_until: float = math.inf
    """If the date is behind that of the write, the data may be of any age: what can expire has expired."""


def shift_between(written: Moment, present: Moment, tolerance: float, *, by_date_too: bool) -> Shift:
    """On one scale, the clock that nobody can set decides; with `by_date_too`, a date that is further on."""
    by_date = present.utc - written.utc
    if written.scale == present.scale and present.now >= written.now:
        return Shift(min(present.now - written.now - by_date, 0.0) if by_date_too else 0.0)
    by = present.now - written.now - max(by_date, 0.0)
    return Shift(by, present.now if by_date < -tolerance else math.inf)


@cache
def _system_scale() -> str | None:
    """Names the start of the system's clock, where the system tells."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return None
    offsets = Path("/proc/self/timens_offsets")  # a container may have its own start
    return " ".join((boot + (offsets.read_text() if offsets.exists() else "")).split())
