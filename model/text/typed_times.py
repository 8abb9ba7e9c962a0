"""Moments and lengths of time as people type them, such as `03:12`, `2h ago` and `90m`.

A time of day is read on the local clock, since that is the one that the person looked at. A date without a
zone is UTC, as it is in every export. Because the two differ, an answer repeats the moment with its zone.
"""

import math
import re
import time
from datetime import UTC, datetime, timedelta
from datetime import time as time_of_day
from typing import Final, TypeAlias

from rpki_supervisor.model.clock import SYSTEM_CLOCK
from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.text.columns import shown
from rpki_supervisor.model.text.times import LATEST, parse_time

MomentLike: TypeAlias = datetime | str | float

_UNITS: Final = {
    word: seconds
    for seconds, words in (
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86_400, "d day days"),
        (604_800, "w week weeks"),
    )
    for word in words.split()
}
_AMOUNT: Final = r"([0-9]{1,12}(?:\.[0-9]{1,9})?) ?([a-z]+) ?"
_CLOCK: Final = re.compile(
    r"(?:(?P<day>today|yesterday) (?:at )?)?"
    r"(?P<hour>[0-9]{1,2})(?P<rest>:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?)"
    r" ?(?P<zone>z|[+-][0-9]{2}(?::?[0-9]{2})?)?"
)
_SPACED_ZONE: Final = re.compile(r"(?<=[0-9]) ?(?:utc|gmt)(?=[+-])|(?<=[0-9]) (?=[+-][0-9:]+$)")


def _words(text: str) -> str:
    """In small letters with single spaces. Text that is far too long to be a time gives none."""
    return " ".join(text.lower().split()) if len(text) <= 100 else ""


def parse_duration(text: str) -> float:
    """Seconds from text such as `2h`, `1h30m`, `45 minutes` or `3600`. Raises `InvalidInputError`."""
    words = _words(text)
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", words):
        return float(words)
    parts = re.findall(_AMOUNT, words)
    if not re.fullmatch(f"(?:{_AMOUNT})+", words) or any(unit not in _UNITS for _, unit in parts):
        raise InvalidInputError(f"{shown(text)} is not a length of time: write it as 90s, 30m, 2h or 7d")
    return sum(float(amount) * _UNITS[unit] for amount, unit in parts)


def parse_moment(value: object, now: float | None = None) -> float:
    """Unix seconds from all that `parse_time` takes, and from `now`, `2h ago`, `03:12` or `yesterday 23:50`.

    A time of day alone is the latest such time that is not after `now`. Raises `InvalidInputError`.
    """
    if not isinstance(value, str):
        return parse_time(value)
    now = SYSTEM_CLOCK.wall() if now is None else now
    text = _SPACED_ZONE.sub("", _words(value))
    text = re.sub(r" ?(utc|gmt)$", "z", text)
    try:
        if text == "now":
            return now
        if text.endswith(" ago"):
            return max(now - parse_duration(text.removesuffix(" ago")), 0)
        clock = _CLOCK.fullmatch(text)
        moment = parse_time(text) if clock is None else _on_the_clock(clock, now)
    except ValueError:
        raise InvalidInputError(
            f"{shown(value)} is not a time: write it as 2026-01-31T12:00:00Z, 03:12, '03:12 UTC', '2h ago'"
            " or Unix seconds"
        ) from None
    if moment is None:
        raise InvalidInputError(
            f"the local clock skipped or repeated {shown(value)} when summer time changed:"
            " add the offset from UTC, as in 02:30+02:00"
        )
    return moment


def _on_the_clock(found: re.Match[str], now: float) -> float | None:
    clock = time_of_day.fromisoformat(f"{found['hour']:0>2}{found['rest']}{(found['zone'] or '').upper()}")
    today = datetime.fromtimestamp(now, clock.tzinfo).date()
    moment = datetime.combine(today, clock)
    if found["day"] == "yesterday" or (not found["day"] and moment.timestamp() > now):
        moment -= timedelta(days=1)
    return moment.timestamp() if moment.timestamp() == moment.replace(fold=1).timestamp() else None


def moment_text(utc: float, *, local: bool = False) -> str:
    """ISO 8601 text, rounded up to a millisecond so that typing it again finds what happened at `utc`."""
    milliseconds = math.ceil(round(min(max(utc, 0), LATEST - 86_400) * 1000, 3))
    moment = datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=milliseconds)
    moment = moment.astimezone() if local else moment
    text = moment.isoformat(timespec="milliseconds" if moment.microsecond else "seconds")
    return text.replace("+00:00", "Z")


def moment_with_zone(utc: float) -> str:
    """The moment on the local clock with the name of its zone, and in UTC too where that differs."""
    local, universal = moment_text(utc, local=True), moment_text(utc)
    if local == universal:
        return f"{universal} (UTC)"
    return f"{local} ({time.localtime(utc).tm_zone}), which is {universal} (UTC)"
