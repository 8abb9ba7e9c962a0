"""A full sync, from `Supervisor.start` to the first answer. BIRD is timed from its start to End of Data."""

import time
from collections.abc import Iterator

from benchmarks.measure import Row, check, if_installed
from benchmarks.peers import Bird
from benchmarks.replay import Replay
from benchmarks.workload import Workload, config_of, first_answer


def bird_sync(work: Workload, cache: Replay) -> float | None:
    def once() -> float:
        with Bird(cache.port) as bird:
            bird.wait_synced()
            seconds = time.perf_counter() - bird.started_at
            check("the number of VRPs in BIRD", bird.count(), len(work.vrps))
        return seconds

    return if_installed(lambda: work.median(once))


def run(work: Workload) -> Iterator[Row]:
    yield Row(
        "full RTR sync, in address order", work.full_sync, "BIRD", bird_sync(work, work.cache), better=2
    )
    with Replay(work.vrps.shuffled()) as cache:
        ours = work.fresh(first_answer, config_of([cache]), work.probe)
        yield Row(
            "full RTR sync, shuffled, families interleaved", ours, "BIRD", bird_sync(work, cache), better=2
        )
