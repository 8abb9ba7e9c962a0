"""What a route watch adds to a small delta: from the new data being published to the watch's event."""

from collections.abc import Iterator

import numpy as np

from benchmarks import made_up
from benchmarks.bench_changes import time_of_valid
from benchmarks.measure import PATIENCE, Row, check, timed
from benchmarks.replay import Replay
from benchmarks.table import verdicts
from benchmarks.workload import Workload, config_of, synced
from rpki_supervisor import Routes


def run(work: Workload) -> Iterator[Row]:
    deltas = [made_up.delta(work.vrps, number) for number in range(work.repeats)]
    routes = sum((added for added, _ in deltas), work.routes[:1_000_000])
    parsed = Routes.parse(routes.prefixes(), routes.asn)
    vrps, codes = work.vrps, verdicts(work.vrps, routes)

    def one_delta() -> float:
        nonlocal vrps, codes
        added, removed = deltas.pop()
        vrps = vrps - removed + added
        before, codes = codes, verdicts(vrps, routes)
        changed = np.flatnonzero(before != codes)
        expected = list(zip(changed.tolist(), codes[changed].tolist(), strict=True))
        cache.update(added, removed)
        time_of_valid(supervisor, added)
        return timed(
            lambda: watch.get(PATIENCE),
            lambda event: check("changes", [(each.row, each.after.code) for each in event.changes], expected),
        )

    with (
        Replay(vrps) as cache,
        synced(config_of([cache])) as supervisor,
        supervisor.watch_routes(parsed) as watch,
    ):
        check("the first verdicts", watch.get(PATIENCE).changes.after, codes)
        everything = work.batch(supervisor, codes, parsed)
        ours = work.median(one_delta)
    name = f"a 20-record delta against {len(routes):,} watched routes"
    yield Row(name, ours, "validating them all", everything, better=10)
