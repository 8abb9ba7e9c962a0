"""A cache's timers, made fit to use."""

from dataclasses import replace

from rpki_supervisor.model.session import Timers
from rpki_supervisor.rtr.pdu import TIMER_RANGES


def usable_timers(sent: Timers) -> tuple[Timers, tuple[str, ...]]:
    """The timers brought into their ranges, and a note for each that was not."""
    timers, notes = sent, []
    for name, (lowest, highest) in TIMER_RANGES.items():
        value = getattr(sent, name)
        if value != (clamped := min(max(value, lowest), highest)):
            timers = replace(timers, **{name: clamped})
            notes.append(f"the cache's {name} interval of {value} s is out of range: using {clamped} s")
    if timers.refresh >= timers.expire:
        timers = replace(timers, refresh=timers.expire // 2)
        notes.append(f"the cache's data would expire before its refresh: polling every {timers.refresh} s")
    return timers, tuple(notes)
