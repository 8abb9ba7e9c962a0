"""Says what a store must be able to do, so that a user can supply one of their own.

A backend only keeps byte strings by name, and changes several of them in one step. What those bytes mean, and
whether they are damaged, is decided by the other modules of this folder.
"""

from collections.abc import Collection, Mapping
from typing import Protocol, runtime_checkable

from rpki_supervisor.model.errors import PersistenceError

FORMAT = 2

MOST_DATED_NAMES = 4096
"""The dates of undated documents are kept for this many source ids and locations."""


class DamagedStoreError(PersistenceError):
    """The store's content is not what was written. A full disk, a lock or a permission is never this."""


def newer_format(version: int, known: int = FORMAT) -> PersistenceError:
    return PersistenceError(
        f"it has format {version} and this release knows format {known}; it is left as it is:"
        " upgrade, or choose another path"
    )


@runtime_checkable
class StoreBackend(Protocol):
    """A store of your own, for `Persistence(backend=...)`. Encoding, checksums and compaction are ours.

    Calls come one at a time, though not all from one thread, and may block. Whatever one raises is
    reported as a `PersistenceError`, and tried again.
    """

    def open(self) -> None:
        """Become the only writer, or raise. It is called again after a failure, and after `close`."""

    def read(self, names: Collection[str]) -> Mapping[str, bytes]:
        """The values of those `names` that exist."""

    def write(self, values: Mapping[str, bytes], keep: Collection[str]) -> None:
        """Durably, and whole or not at all: set `values`, and delete what is in neither argument."""

    def set_aside(self) -> str:
        """Move the damaged content out of the way, leaving an empty store. Returns where it went."""

    def close(self) -> None:
        """Stop being the writer."""
