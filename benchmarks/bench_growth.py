"""How the cost grows with the input, on made-up data: ten times the global set, and shapes that hurt.

A shape is timed at two sizes. At 4 times the size, linear work costs 4 times as much and quadratic work 16.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks import made_up
from benchmarks.bench_memory import memory_held
from benchmarks.measure import PATIENCE, Probe, Row, check
from benchmarks.replay import Replay
from benchmarks.table import Table, verdicts
from benchmarks.workload import Workload, config_of, first_answer, synced
from rpki_supervisor import ClientConfig, Guard, Routes, RtrSource
from rpki_supervisor.testing import wait_for_status


def sync_and_memory(work: Workload, count: int) -> tuple[float, float]:
    vrps = made_up.vrps(count, seed=work.seed)
    probe = Probe.of(vrps, made_up.routes(vrps, 2000))
    with Replay(vrps) as cache:
        return work.fresh(first_answer, config_of([cache]), probe), memory_held(work, [cache], probe)


def sync_and_queries(make: Callable[[int], Table], work: Workload, count: int) -> float:
    """A sync, a batch of as many routes as VRPs, and single calls for a hundredth of them."""
    vrps = make(count)
    routes = made_up.routes(vrps, count, seed=work.seed)
    codes, prefixes, origins = verdicts(vrps, routes), routes.prefixes(), routes.asn.tolist()

    def once() -> float:
        start = time.perf_counter()
        with synced(config_of([cache])) as supervisor:
            batch = supervisor.validate_many(prefixes, origins)
            singles = list(map(supervisor.validate, prefixes[::100], origins[::100]))
            seconds = time.perf_counter() - start
        check("validate_many", batch.codes, codes)
        check("validate", [verdict.code for verdict in singles], codes[::100])
        return seconds

    with Replay(vrps) as cache:
        return work.median(once)


def queries(arrange: Callable[[Table], Table], work: Workload, count: int) -> float:
    routes = arrange(work.routes[:count])
    codes, parsed = verdicts(work.vrps, routes), Routes.parse(routes.prefixes(), routes.asn)

    with synced(config_of([work.cache])) as supervisor:
        return work.batch(supervisor, codes, parsed)


def believing(cache: Replay) -> ClientConfig:
    """A config under which the guard lets any withdrawal through."""
    source = RtrSource(id="cache", host="127.0.0.1", port=cache.port, allow_empty=True)
    return ClientConfig.of(source, guard=Guard(hold=0))


def half_withdrawn(work: Workload, count: int) -> float:
    vrps = made_up.vrps(count, seed=work.seed).shuffled()
    removed, kept = vrps[: count // 2], vrps[count // 2 :]
    probe = Probe.of(kept, made_up.routes(vrps, 2000))

    def once() -> float:
        with Replay(vrps) as cache, synced(believing(cache)) as supervisor:
            sent = cache.update(vrps[:0], removed)
            wait_for_status(supervisor, lambda status: status.counts["vrps"] == len(kept), PATIENCE)
            probe.first_answer(supervisor)
            seconds = time.perf_counter() - sent
            probe.check(supervisor)
        return seconds

    return work.median(once)


SHAPES: dict[str, tuple[Callable[[Workload, int], float], int]] = {
    "sync and queries, {:,} VRPs, all IPv6": (
        partial(sync_and_queries, partial(made_up.vrps, ipv6=1)),
        400_000,
    ),
    "sync and queries, {:,} VRPs in chains 100 deep": (partial(sync_and_queries, made_up.chains), 200_000),
    "sync and queries, {:,} VRPs on one prefix": (partial(sync_and_queries, made_up.crowd), 100_000),
    "{:,} sorted queries": (partial(queries, Table.sorted), 800_000),
    "{:,} queries of ten routes": (partial(queries, lambda some: some[np.arange(len(some)) % 10]), 800_000),
    "half of {:,} VRPs withdrawn at once": (half_withdrawn, 720_000),
}


def run(work: Workload) -> Iterator[Row]:
    count = work.scaled(made_up.GLOBAL_VRPS)
    (seconds, held), (more_seconds, more_held) = (
        sync_and_memory(work, count),
        sync_and_memory(work, 10 * count),
    )
    yield Row(f"full RTR sync of {10 * count:,} VRPs", more_seconds, "a tenth of them", seconds, within=13)
    yield Row(f"memory held for {10 * count:,} VRPs", more_held, "a tenth of them", held, within=11, unit="B")
    for name, (measure, size) in SHAPES.items():
        size = work.scaled(size)
        yield Row(
            name.format(size), measure(work, size), "a quarter of them", measure(work, size // 4), within=8
        )
