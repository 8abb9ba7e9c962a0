"""Old snapshots that a token can still name, and the memory that snapshots hold."""

import threading
from collections.abc import Iterable
from weakref import WeakSet

from rpki_supervisor.config.schema.client import Limits
from rpki_supervisor.model.clock import Clock
from rpki_supervisor.model.errors import SnapshotGone
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.view import View

_PASSING = 2
"""The present snapshot and the one before: enough to follow up on an answer while an update arrives."""


def bytes_of(views: Iterable[View]) -> int:
    """The memory of `views`, where those that share their VRPs count once."""
    return sum({id(view.records.vrps): view.nbytes for view in views}.values())


class Retention:
    """Only snapshots whose id was given out are retained, so an embedding host pays nothing."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._alive: WeakSet[Snapshot] = WeakSet()
        self._retained: dict[str, Snapshot] = {}
        self._passing: set[str] = set()
        """Those that have only answered. Nobody has asked for their token, so they make way first."""

    def track(self, snapshot: Snapshot) -> Snapshot:
        """Count `snapshot` as in use for as long as anyone holds it."""
        with self._lock:
            self._alive.add(snapshot)
        return snapshot

    def views_in_use(self) -> list[View]:
        with self._lock:
            return [snapshot.view for snapshot in self._alive]

    def keep(self, snapshot: Snapshot, limits: Limits, *, passing: bool = False) -> None:
        name = snapshot.snapshot_id
        with self._lock:
            if not passing:
                self._passing.discard(name)
            if name in self._retained:
                return
            self._retained[name] = self._twin(snapshot)
            if passing:
                self._passing.add(name)
        self.trim(limits)

    def get(self, token: str) -> Snapshot:
        with self._lock:
            self._passing.discard(token)
            snapshot = self._retained.get(token)
        if snapshot is None:
            raise SnapshotGone(f"snapshot {printable(token, 80)} is no longer retained")
        return self.track(self._twin(snapshot))

    def _twin(self, snapshot: Snapshot) -> Snapshot:
        """Another object, so that being retained does not look like being in use."""
        return Snapshot(
            snapshot.view,
            snapshot.snapshot_id,
            deadline=snapshot.deadline,
            clock=self._clock,
            source_ids=snapshot.source_ids,
            group=snapshot.group,
            generated_at=snapshot.generated_at,
        )

    def trim(self, limits: Limits) -> None:
        """Evict the oldest until the rest fit."""
        with self._lock:
            while self._retained and (
                len(self._passing) > _PASSING
                or len(self._retained) > limits.max_retained_snapshots
                or bytes_of(snapshot.view for snapshot in self._retained.values()) > limits.max_retained_bytes
            ):
                name = min(self._retained, key=lambda name: name not in self._passing)
                del self._retained[name]
                self._passing.discard(name)

    def clear(self) -> None:
        with self._lock:
            self._retained.clear()
            self._passing.clear()
