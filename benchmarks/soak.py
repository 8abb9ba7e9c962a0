"""Run a supervisor on three sources under steady deltas, failures and config changes, and check every answer.

Two are RTR caches in other processes and one is a JSON file. One at a time is killed, stalled, missing or
replaced. With --daemon it runs a daemon with two sources and every service on instead, which needs BIRD.
All stays on loopback. Exit status 1 means a wrong verdict, a failed query, or growth. Linux only.
"""

import argparse
import itertools
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from benchmarks import made_up
from benchmarks.measure import PATIENCE, WrongAnswerError, check
from benchmarks.processes import MissingPeerError
from benchmarks.soak_daemon import DaemonSoak
from benchmarks.soak_judge import ASSERTED, Judge, Usage, editions_in, growth, thirds
from benchmarks.soak_sources import LEAST_VRPS, Cache, Export, prepare
from benchmarks.table import Table
from rpki_supervisor import (
    ClientConfig,
    Group,
    JsonSource,
    RpkiError,
    RtrSource,
    Slurm,
    Status,
    Supervisor,
    Vrp,
)

_LAYOUTS = (("a", "b", "c"), ("ab", "c"), ("a", "bc"), ("ac", "b"), ("abc",))
_LEAST_ROUNDS = 4


class Soak:
    def __init__(self, stack: ExitStack, vrps: Table, scale: float, seed: int) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.rng, self.pace = random.Random(seed), max(0.25 * min(scale, 1), 0.02)
        stable, pool = prepare(folder, vrps)
        self.size, self.judge, self.export = len(stable), Judge(stable, pool), Export(folder, pool, "c")
        self.export.advance()
        self.caches: dict[str, Cache] = {}
        for id in "ab":
            self.caches[id] = Cache(folder, id)
            stack.callback(self.caches[id].close)
        self.done: Counter[str] = Counter()
        self.layout, self.slurm, self.patience, self.profiles = ["a", "b", "c"], False, 10, Counter[str]()
        self.configs = {1: self.config()}
        self.supervisor = stack.enter_context(Supervisor.start(self.configs[1]))
        self.supervisor.wait_ready(PATIENCE)
        stop = threading.Event()
        self.judging = stack.enter_context(ThreadPoolExecutor(1)).submit(
            self.judge.watch, self.supervisor, self.configs, stop
        )
        self.stop_judging = stop.set
        stack.callback(stop.set)
        self.recover()

    def config(self) -> ClientConfig:
        def source(id: str) -> JsonSource | RtrSource:
            profile = f"p{self.profiles[id]}"
            if id == self.export.id:
                return JsonSource(id=id, location=self.export.path, trust_profile_id=profile)
            port, timeout = self.caches[id].port, self.patience * self.pace
            return RtrSource(
                id=id, host="127.0.0.1", port=port, query_timeout=timeout, trust_profile_id=profile
            )

        # In a small run, the records that tell the sources apart are over 2% of the set.
        groups = tuple(
            Group(
                id=ids,
                priority=rank,
                partial=self.size < 50_000,
                failback_delay=2 * self.pace,
                sources=tuple(map(source, ids)),
            )
            for rank, ids in enumerate(self.layout, 1)
        )
        return ClientConfig(groups=groups, slurm=Slurm([Vrp(*ASSERTED)]) if self.slurm else None)

    def commit(self, restarted: tuple[str, ...] = (), handover: float | None = None) -> None:
        config, revision = self.config(), self.supervisor.get_config().revision
        self.configs[revision.revision + 1] = config
        self.configs.pop(revision.revision - 100, None)
        receipt = self.supervisor.apply_config(config, expected_revision=revision, handover=handover)
        check("the receipt", (receipt.restarted_source_ids, receipt.leaves_no_data), (restarted, False))
        self.done["config changes"] += receipt.changed

    def beat(self) -> None:
        """A delta from each cache, and a config change that restarts nothing."""
        for cache in self.caches.values():
            cache.advance()
            self.done["deltas"] += 1
        match self.rng.randrange(8):
            case 0:
                self.layout = list(self.rng.choice(_LAYOUTS))
            case 1:
                self.slurm = not self.slurm
            case 2 | 3 | 4 if len(self.layout) > 1:
                self.layout.append(self.layout.pop(0))
            case _:
                self.patience = 21 - self.patience
        self.commit()
        self.pause()

    def pause(self) -> None:
        if self.judging.done():
            self.judging.result()
        time.sleep(self.pace)

    def until(self, what: str, reached: Callable[[Status], object], meanwhile: Callable[[], None]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not reached(status := self.supervisor.get_status()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{what} did not happen within {PATIENCE} s: {status.describe_sources()}")
            meanwhile()

    def outage(self, name: str, id: str, trouble: AbstractContextManager[None]) -> None:
        with trouble:
            self.supervisor.refresh(id)
            self.until(f"the failure of {id}", lambda s: s.healthy and not s.sources[id].healthy, self.beat)
            for _ in range(4):
                self.beat()
        self.done[name] += 1

    def replace(self, id: str) -> None:
        self.profiles[id] += 1
        self.commit((id,), self.rng.choice((None, PATIENCE)))
        self.done["replacements"] += 1

    def round(self, number: int) -> None:
        cache = self.caches[self.rng.choice("ab")]
        match number % 5:
            case 0:
                self.outage("caches killed", cache.id, cache.killed())
            case 1:
                self.outage("caches stalled", cache.id, cache.stalled())
            case 2:
                self.outage("files missing", self.export.id, self.export.missing())
            case 3:
                self.export.advance()
                self.replace(self.rng.choice("abc"))
            case 4:
                self.replace(cache.id)
                self.outage("caches stalled while loading", cache.id, cache.stalled())
        self.supervisor.refresh()
        for _ in range(4):
            self.beat()
        self.recover()

    def recover(self) -> None:
        """Every source must reach its newest edition, and the preferred group must answer from those."""
        sources: list[Cache | Export] = [*self.caches.values(), self.export]
        newest = {source.id: [source.edition] for source in sources}

        def recovered(status: Status) -> bool:
            supervisor, preferred = self.supervisor, self.layout[0]
            return (
                all(s.healthy and not s.handover and s.activity == "idle" for s in status.sources.values())
                and not status.retiring_workers
                and editions_in(supervisor.snapshot()) == {id: newest[id] for id in preferred}
                and all(editions_in(supervisor.snapshot(id)) == {id: newest[id]} for id in newest)
            )

        self.until("the recovery", recovered, self.pause)

    def run(self, seconds: float) -> list[Usage]:
        """The usage after each round."""
        end, samples = time.monotonic() + seconds, []
        for number in itertools.count():
            if number >= _LEAST_ROUNDS and time.monotonic() >= end:
                break
            self.round(number)
            samples.append(Usage.at_rest(os.getpid()))
            print(f"round {number + 1}: {samples[-1]}", file=sys.stderr, flush=True)
        self.stop_judging()
        self.judging.result()
        return samples

    def report(self, samples: list[Usage]) -> None:
        judge, failovers = self.judge, self.supervisor.get_status().failovers
        print(
            f"3 sources of {self.size:,} VRPs, {len(samples)} rounds, {failovers:,} failovers and failbacks"
        )
        print(", ".join(f"{count:,} {name}" for name, count in self.done.items()))
        print(f"{judge.verdicts:,} verdicts, {judge.snapshots:,} snapshots, {judge.events:,} events checked")
        print(f"no wrong verdict and no failed query; the slowest took {judge.slowest_query * 1000:.0f} ms")
        for name, usage in zip(("first", "second", "last"), thirds(samples), strict=True):
            print(f"{name} third: {usage}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="how long to begin new rounds (default 10)")
    parser.add_argument("--scale", type=float, default=1, help="times the global number of VRPs (default 1)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--daemon", action="store_true", help="soak a daemon in another process")
    options = parser.parse_args(arguments)
    if not (0 < options.minutes <= 7 * 24 * 60 and 0 < options.scale <= 10 and options.seed >= 0):
        parser.error("--minutes takes up to a week and --scale up to 10, both above 0; --seed is 0 or more")
    vrps = made_up.vrps(max(int(made_up.GLOBAL_VRPS * options.scale), LEAST_VRPS), seed=options.seed)
    try:
        with ExitStack() as stack:
            if options.daemon:
                daemon = DaemonSoak(stack, vrps)
                share = min(options.scale, 1)
                samples = daemon.run(max(int(50 * share), 2), seconds=options.minutes * 60, pause=0.2 * share)
                daemon.report(samples)
            else:
                soak = Soak(stack, vrps, options.scale, options.seed)
                samples = soak.run(options.minutes * 60)
                soak.report(samples)
                check("the threads that outlived close", soak.supervisor.close(), ())
    except (WrongAnswerError, MissingPeerError, RpkiError, TimeoutError) as finding:
        print(f"FAILED: {type(finding).__name__}: {finding}")
        return 1
    grown = list(growth(samples))
    print(
        f"FAILED: growth in {' and '.join(grown)}" if grown else "memory, threads and descriptors stayed flat"
    )
    return 1 if grown else 0


if __name__ == "__main__":
    sys.exit(main())
