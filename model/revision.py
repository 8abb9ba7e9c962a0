"""The ids of a config revision and of a snapshot.

These ids travel to other processes and outlast restarts, so a plain counter would be ambiguous. A revision
therefore also names its store and the start that made it, and a snapshot id begins with its revision. Numbers
can be compared only within one start.
"""

import re
from dataclasses import dataclass, replace
from functools import total_ordering
from typing import Any

from rpki_supervisor.model.errors import InvalidInputError

_REVISION = r"([0-9a-z]{1,64})-([0-9a-z]{1,64})-([0-9]{1,18})"


@total_ordering
@dataclass(frozen=True, slots=True)
class ConfigRevision:
    """One committed configuration.

    `store_id` names the publisher and lasts with its store; each start has a new `epoch`.
    Comparing revisions of different epochs by order raises `TypeError`.
    """

    store_id: str
    epoch: str
    revision: int

    def __lt__(self, other: "ConfigRevision") -> bool:
        if not isinstance(other, ConfigRevision):
            return NotImplemented
        if (self.store_id, self.epoch) != (other.store_id, other.epoch):
            raise TypeError("revisions of different epochs have no order")
        return self.revision < other.revision

    def __str__(self) -> str:
        return f"{self.store_id}-{self.epoch}-{self.revision}"

    def next(self) -> "ConfigRevision":
        """The revision that the next commit of this epoch gets."""
        return replace(self, revision=self.revision + 1)

    @classmethod
    def parse(cls, text: str) -> "ConfigRevision":
        """The inverse of `str`. Raises `InvalidInputError`."""
        found = re.fullmatch(_REVISION, text)
        if found is None:
            raise InvalidInputError(f"{text[:80]!r} is not a config revision")
        return cls(found[1], found[2], int(found[3]))


class SnapshotId(str):
    """Names one snapshot. It is a string, safe in a URL, from which the config revision can be read."""

    __slots__ = ()

    @classmethod
    def of(cls, revision: ConfigRevision, sequence: int, variant: str | None = None) -> "SnapshotId":
        """`variant` (digits and small letters) sets apart a snapshot that is derived from a published one."""
        return cls(f"{revision}.{sequence}.{variant}" if variant else f"{revision}.{sequence}")

    @classmethod
    def parse(cls, text: str) -> "SnapshotId":
        """Check text from outside. Raises `InvalidInputError`."""
        if not re.fullmatch(_REVISION + r"\.[0-9]{1,18}(\.[0-9a-z]{1,64})?", text):
            raise InvalidInputError(f"{text[:80]!r} is not a snapshot id")
        return cls(text)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """Lets results that hold a snapshot id be fields of pydantic models, and FastAPI's responses."""
        return {
            "type": "function-after",
            "function": {"type": "no-info", "function": cls.parse},
            "schema": handler(str),
        }

    @property
    def config_revision(self) -> ConfigRevision:
        """The revision of the config under which the snapshot was made."""
        return ConfigRevision.parse(self.partition(".")[0])

    @property
    def sequence(self) -> int:
        """Grows with each snapshot of an epoch, and may skip numbers."""
        return int(self.split(".")[1])

    def follows(self, other: "SnapshotId") -> bool:
        """Whether it was published after `other`, in the same epoch."""
        ours, theirs = self.config_revision, other.config_revision
        same_epoch = (ours.store_id, ours.epoch) == (theirs.store_id, theirs.epoch)
        return same_epoch and self.sequence > other.sequence
