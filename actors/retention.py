"""Old snapshots that a token can still name, and the memory that snapshots hold."""

import threading
from collections.abc import Iterable
from weakref import WeakSet

from rpki_supervisor.config.schema import Limits
from rpki_supervisor.model.clock import Clock
from rpki_supervisor.model.errors import SnapshotGone
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.text import printable
from rpki_supervisor.model.view import View


def bytes_of(views: Iterable[View]) -> int:
    """The memory of `views`, where those that share their VRPs count once."""
    return sum({id(view.records.vrps): view.nbytes for view in views}.values())


class Retention:
    """Only snapshots whose id was given out as a token are retained, so an embedding host pays nothing."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._alive: WeakSet[Snapshot] = WeakSet()
        self._retained: dict[str, Snapshot] = {}

    def track(self, snapshot: Snapshot) -> Snapshot:
        """Count `snapshot` as in use for as long as anyone holds it."""
        with self._lock:
            self._alive.add(snapshot)
        return snapshot

    def views_in_use(self) -> list[View]:
        with self._lock:
            return [snapshot.view for snapshot in self._alive]

    def keep(self, snapshot: Snapshot, limits: Limits) -> None:
        if snapshot.snapshot_id not in self._retained:
            with self._lock:
                self._retained[snapshot.snapshot_id] = self._twin(snapshot)
            self.trim(limits)

    def get(self, token: str) -> Snapshot:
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
                len(self._retained) > limits.max_retained_snapshots
                or bytes_of(snapshot.view for snapshot in self._retained.values()) > limits.max_retained_bytes
            ):
                del self._retained[next(iter(self._retained))]

    def clear(self) -> None:
        with self._lock:
            self._retained.clear()
