"""Holds the data from which a command answers, and puts its condition into words.

The data may come from a daemon, from one reading of the sources or from a journal. A command gets the same
`Data` in each case, so it need not know which.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from rpki_supervisor.model.records import CLASS_NOUNS, RecordClass
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.status import SourceStatus, Status
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.text.times import utc_text
from rpki_supervisor.service.cli import output


@dataclass(frozen=True)
class Data:
    """What a command answers from. Nothing runs behind it, so there is nothing to close."""

    snapshot: Snapshot
    status: Status
    by_source: Mapping[str, Dataset] = field(default_factory=dict)
    """The records of each source that has any, before SLURM. Filled only for `every_source`."""

    def describe(self) -> str:
        records = output.records(self.snapshot.view.records.counts())
        return f"{records} from {', '.join(self.snapshot.source_ids) or 'a pin'}"

    def provenance(self) -> dict[str, Any]:
        return {"sources": list(self.snapshot.source_ids), "healthy": self.status.healthy}

    def trouble(self) -> str | None:
        """Why the group that answers is not healthy."""
        if self.status.healthy:
            return None
        if pin := pin_remark(self.status):
            return pin
        members = (s for s in self.status.sources.values() if s.group == self.status.active_group)
        return (
            "; ".join(cause(source) for source in members if not source.healthy) or self.status.active_reason
        )


def pin_remark(status: Status) -> str | None:
    if status.pinned_until is None:
        return None
    return f"the records are pinned until {utc_text(status.pinned_until)}, by {status.pinned_by}"


def cause(source: SourceStatus, need: Collection[RecordClass] = ()) -> str:
    """One line on why a source does not answer, or is not healthy."""
    if source.state == "not-loaded":
        why = f"still {source.activity} when the time was up (--timeout)"
    elif source.usable and (
        lacking := [CLASS_NOUNS[name] for name in sorted(need) if name not in source.counts]
    ):
        why = f"it supplies no {' or '.join(lacking)}"
    else:
        why = (source.problem or source.state).replace("ignore_expiry", "--ignore-expiry")
    return f"{source.endpoint}: {why}"
