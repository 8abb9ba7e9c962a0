"""Telling a client how long our data has left, even when that is less than the protocol can say.

The expire interval cannot be under ten minutes. Two supervisors that read each other would therefore grant
each other ten more minutes at every poll, and keep data alive long after its validator has died.

So in the last ten minutes we send the time that is left in the refresh interval, and mark that with a retry
interval of 13 s. To a router these are ordinary timers, which make it ask again sooner. A supervisor reads
the time from them and passes on no more than that, and it renews nothing once the time is up. A cache whose
expire interval is always ten minutes lacks the mark, and works as any other.
"""

import math
from dataclasses import replace

from rpki_supervisor.model.session import Timers
from rpki_supervisor.rtr.pdu import TIMER_RANGES

_LEAST_EXPIRE = TIMER_RANGES["expire"][0]
_MARK = 13
_REFRESH_AT_THE_END = 30


def timers_until(timers: Timers, seconds: float) -> Timers:
    """`timers`, shortened so that a router outlives data that has `seconds` left as little as it can."""
    if seconds < _LEAST_EXPIRE:
        return Timers(_REFRESH_AT_THE_END + int(max(seconds, 0)) // 2, _MARK, _LEAST_EXPIRE)
    if timers.expire <= seconds:
        return timers
    expire = int(seconds)
    return Timers(min(timers.refresh, expire // 2), min(timers.retry, expire // 2), expire)


def seconds_left(timers: Timers) -> float:
    """How long the data has left in the supervisor that sent `timers`, or infinity if they do not say."""
    if timers.retry != _MARK or timers.expire != _LEAST_EXPIRE or timers.refresh < _REFRESH_AT_THE_END:
        return math.inf
    return 2.0 * (timers.refresh - _REFRESH_AT_THE_END)


def unmarked(timers: Timers) -> Timers:
    """An operator's timers, with the retry interval a second longer if it could be taken for the mark."""
    return replace(timers, retry=_MARK + 1) if timers.retry == _MARK else timers
