"""Reads points in time as exports and users write them, and writes them in one form.

A time is held as Unix seconds. Text that names no zone is taken as UTC, and all that is written is in UTC.
"""

import re
from datetime import UTC, date, datetime, time
from numbers import Real
from typing import Final

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.text.columns import shown

LATEST: Final = 253_402_300_799
"""The end of the year 9999. Milliseconds given for seconds land past it."""

_SECONDS: Final = re.compile(r"[0-9]{9,18}(\.[0-9]*)?|0")
"""Fewer digits are a date (20260131), a year, or a time that was cut off: never a moment before 1973."""


def parse_time(value: object) -> float:
    """Unix seconds from themselves, a date, a datetime or ISO 8601 text, which is UTC if it names no zone.

    Raises `InvalidInputError`.
    """
    moment = value
    if isinstance(moment, str):
        text = moment.strip()
        try:
            moment = float(text) if _SECONDS.fullmatch(text) else datetime.fromisoformat(text.upper())
        except ValueError:
            moment = None
    if type(moment) is date:
        moment = datetime.combine(moment, time.min)
    if isinstance(moment, datetime):
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    if isinstance(moment, Real) and not isinstance(moment, bool) and not moment < 0 and moment <= LATEST:
        return float(moment)
    raise InvalidInputError(f"{shown(value)} is not a time: give Unix seconds or 2026-01-31T12:00:00Z")


def utc_text(utc: float) -> str:
    """RFC 3339, to the second."""
    return datetime.fromtimestamp(min(max(utc, 0), LATEST), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
