"""A JSON export to the first answer. StayRTR is timed until it listens. Memory is the whole process's."""

import os
import statistics
import time
from collections.abc import Iterator

from benchmarks.measure import Probe, Row, check, if_installed, in_fresh_process
from benchmarks.peers import StayRtr
from benchmarks.processes import memory_of
from benchmarks.workload import Workload, first_answer, first_answer_of_program
from rpki_supervisor import ClientConfig


def our_load(path: str, probe: Probe) -> tuple[float, int]:
    return first_answer(ClientConfig.of(path), probe), memory_of(os.getpid(), "VmHWM")


def stayrtr_load(work: Workload) -> tuple[float, int]:
    with StayRtr(work.export, refresh=3600) as cache:
        figures = time.perf_counter() - cache.started_at, cache.peak_memory()
        check("the number of VRPs in StayRTR", int(cache.wait_for(r"\((\d+) uniques")[1]), len(work.vrps))
    return figures


def run(work: Workload) -> Iterator[Row]:
    ours = [in_fresh_process(our_load, str(work.export), work.probe) for _ in range(work.repeats)]
    theirs = if_installed(lambda: [stayrtr_load(work) for _ in range(work.repeats)])
    seconds, peak = map(statistics.median, zip(*ours, strict=True))
    their_seconds, their_peak = map(statistics.median, zip(*theirs, strict=True)) if theirs else (None, None)
    yield Row("JSON export to first answer", seconds, "StayRTR", their_seconds, better=10)
    whole = work.median(lambda: first_answer_of_program(str(work.export), work.probe))
    yield Row("JSON export from process start, imports included", whole, "StayRTR", their_seconds)
    yield Row("peak memory of a JSON load", peak, "StayRTR", their_peak, better=3, unit="B")
