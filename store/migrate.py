"""Reading a store of format 1 as one of format 2.

Format 2 adds what the guard remembers. The records, the SLURM rules and their checksums are the same in both
formats, so only the head and the documents' dates are converted, and only in memory. The next write then
stores them in format 2, in one transaction like any other.

The settings that format 1 does not know take the defaults that they had when format 2 was introduced.
"""

import math
from typing import Any

_HOUR, _DAY, _WEEK = 3600.0, 86400.0, 7 * 86400.0


def head_from_format_1(head: dict[str, Any]) -> dict[str, Any]:
    _, now, _ = head["written"]
    groups = [group | {"sources": _sources(group["sources"], now)} for group in head["state"]["groups"]]
    state = head["state"] | {"guard": (_HOUR, 500, 0.02), "groups": groups}
    return head | {"state": state, "document_dates": head["sightings"]}


def dates_from_format_1(dates: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Format 1 has one date for each name, where format 2 has a list. A list is left as it is."""
    return {name: [entry] if isinstance(entry[0], str) else entry for name, entry in dates.items()}


def _sources(sources: list[dict[str, Any]], now: float) -> list[dict[str, Any]]:
    def is_hand_kept(source: dict[str, Any]) -> bool:
        return source["freshness"] is not None and source["freshness"][0] is None

    def converted(source: dict[str, Any]) -> dict[str, Any]:
        troubled_since, healthy_from, healthy_until = source["health"]
        was_healthy = healthy_from < healthy_until and healthy_from <= now
        # Format 1 remembered each earlier count for a day.
        hour, week = (
            [(until - _DAY + span, count) for until, count in source["peaks"]] for span in (_HOUR, _WEEK)
        )
        return source | {
            "supplement": is_hand_kept(source) and not all(map(is_hand_kept, sources)),
            "ageless": is_hand_kept(source) or bool(source["freshness"] and source["freshness"][2]),
            "data": source["data"] and source["data"] | {"upstream_deadline": math.inf},
            "troubled_since": None if was_healthy else troubled_since,
            "history": {"hour": hour, "week": week},
        }

    return list(map(converted, sources))
