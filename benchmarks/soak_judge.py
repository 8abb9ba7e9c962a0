"""What the soak run checks: every answer, and that the process does not grow."""

import os
import statistics
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks import made_up
from benchmarks.measure import PATIENCE, check
from benchmarks.processes import memory_of
from benchmarks.soak_sources import BEACONS, Triple, changing
from benchmarks.table import INVALID, NOT_FOUND, VALID, Column, Table, verdicts
from rpki_supervisor import ClientConfig, Snapshot, Supervisor

ASSERTED = ("240.1.0.0/24", 24, 64500)
"""All that the run's SLURM rules say."""

_MEMORY_SLACK = 1.05, 16 * 2**20


def editions_in(snapshot: Snapshot) -> dict[str, list[int]]:
    found = {id: [vrp.asn for vrp in snapshot.vrps.within(prefix)] for id, prefix in BEACONS.items()}
    return {id: editions for id, editions in found.items() if editions}


class Judge:
    """Its expectation comes from the sources' recipes and `table.verdicts`, and not from the product."""

    def __init__(self, stable: Table, pool: list[Triple]) -> None:
        self._pool, self._stable_count = pool, len(stable)
        self._routes = made_up.routes(stable, 2000) + Table.of([*pool, ASSERTED])
        self.columns = self._routes.prefixes(), self._routes.asn.tolist()
        self._stable_codes = verdicts(stable, self._routes)
        self._seen = dict.fromkeys(BEACONS, 0)
        self.snapshots = self.verdicts = self.events = 0
        self.slowest_query = 0.0

    def watch(
        self, supervisor: Supervisor, configs: Mapping[int, ClientConfig], stop: threading.Event
    ) -> None:
        """Query until `stop`. Some group is usable throughout, so any exception is a finding."""
        with supervisor.subscribe() as events:
            at, count, judged = events.snapshot.snapshot_id, len(events.snapshot.vrps), None
            del events.snapshot
            while not stop.wait(0.005):
                start, snapshot = time.perf_counter(), supervisor.snapshot()
                row = self.verdicts % len(self._routes)
                one = supervisor.validate(self.columns[0][row], self.columns[1][row])
                self.slowest_query = max(self.slowest_query, time.perf_counter() - start)
                unchanged = supervisor.snapshot() is snapshot
                if snapshot.snapshot_id != judged:
                    judged = snapshot.snapshot_id
                    codes = self.judge(snapshot, configs[snapshot.config_revision.revision])
                if unchanged:
                    check("a single verdict", one.code, codes[row])
                    self.verdicts += 1
                while at != judged:
                    event = events.get(PATIENCE)
                    check("the snapshot before an event", event.previous_snapshot_id, at)
                    at, count = event.snapshot_id, count + event.added.size - event.removed.size
                    self.events += 1
                check("the VRPs that the events add up to", count, len(snapshot.vrps))

    def judge(self, snapshot: Snapshot, config: ClientConfig) -> Column:
        """Raise `WrongAnswerError` unless it is whole editions of one group. Returns the right verdicts."""
        editions, records = editions_in(snapshot), {ASSERTED} if config.slurm else set()
        (group,) = (group for group in config.groups if group.id == snapshot.group)
        check("sources from outside the group", editions.keys() - {s.id for s in group.sources}, set())
        check("the sources of the view", sorted(editions), sorted(snapshot.source_ids))
        for id, found in editions.items():
            check(f"the editions of {id}", found, [max(found[0], self._seen[id])])
            self._seen[id] = found[0]
            records |= changing(self._pool, id, found[0])
        check("the number of VRPs", len(snapshot.vrps), self._stable_count + len(records))
        codes = self.expected(records)
        check(f"the verdicts of {snapshot.snapshot_id}", snapshot.validate_many(*self.columns).codes, codes)
        self.snapshots += 1
        self.verdicts += len(codes)
        return codes

    def expected(self, records: set[Triple]) -> Column:
        """The right verdicts of `columns` under the stable records and these."""
        parts = np.stack([self._stable_codes, verdicts(Table.of(records), self._routes)])
        return np.select([(parts == VALID).any(0), (parts == INVALID).any(0)], [VALID, INVALID], NOT_FOUND)


class Usage(NamedTuple):
    memory: float
    threads: float
    descriptors: float

    @classmethod
    def of(cls, pid: int) -> "Usage":
        return cls(
            memory_of(pid, "VmRSS"), *(len(os.listdir(f"/proc/{pid}/{part}")) for part in ("task", "fd"))
        )

    @classmethod
    def at_rest(cls, pid: int) -> "Usage":
        """The lows of a few looks, since a thread that has done its work may not have ended yet."""
        looks = []
        for _ in range(5):
            time.sleep(0.02)
            looks.append(cls.of(pid))
        return cls(*map(min, zip(*looks, strict=True)))

    def __str__(self) -> str:
        return f"{self.memory / 2**20:.0f} MiB, {self.threads:g} threads, {self.descriptors:g} descriptors"


def thirds(samples: Sequence[Usage]) -> list[Usage]:
    """The usage in each third of a run. A thread or a socket may be about to end, so their lows count."""
    parts = (zip(*part.tolist(), strict=True) for part in np.array_split(np.array(samples), 3))
    return [Usage(statistics.median(memory), min(threads), min(files)) for memory, threads, files in parts]


def growth(samples: Sequence[Usage]) -> Iterator[str]:
    """What the last third of a run used more of than the second. The first warms the heaps up."""
    _, before, after = thirds(samples)
    if after.memory > before.memory * _MEMORY_SLACK[0] + _MEMORY_SLACK[1]:
        yield "memory"
    yield from (name for name in ("threads", "descriptors") if getattr(after, name) > getattr(before, name))
