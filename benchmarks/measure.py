"""What the subjects share: a row of the report, ways to time, and checks of answers."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from benchmarks.processes import MissingPeerError
from benchmarks.table import Column, Table, verdicts

T = TypeVar("T")
PATIENCE = 120


@dataclass(frozen=True)
class Row:
    """Our figure beside another. One that needs a missing peer is `None`.

    The target is to be `better` times as good, or to cost at most `within` times as much. A row with
    neither only informs. In the unit "/s" more is better; in the others, less.
    """

    work: str
    ours: float | None
    against: str
    theirs: float | None
    better: float | None = None
    within: float | None = None
    unit: Literal["s", "B", "/s"] = "s"

    @property
    def advantage(self) -> float | None:
        if self.ours is None or self.theirs is None:
            return None
        # Memory is counted in pages, so a tiny run may see none.
        ours, theirs = max(self.ours, 1e-9), max(self.theirs, 1e-9)
        return ours / theirs if self.unit == "/s" else theirs / ours

    @property
    def needed(self) -> float | None:
        return 1 / self.within if self.within else self.better

    @property
    def result(self) -> str:
        if self.advantage is None:
            return "not run"
        return "" if self.needed is None else "met" if self.advantage >= self.needed else "short"


class WrongAnswerError(Exception):
    """A figure counts only with the right answers."""


def check(what: str, got: Any, expected: Any) -> None:
    """Raise `WrongAnswerError` unless two values, or two columns, are equal."""
    if isinstance(expected, np.ndarray):
        if len(got) != len(expected):
            raise WrongAnswerError(f"{what}: {len(got)} answers to {len(expected)} questions")
        if len(rows := np.flatnonzero(np.asarray(got) != expected)):
            raise WrongAnswerError(f"{what}: {len(rows)} wrong answers, the first in row {rows[0]}")
    elif got != expected:
        raise WrongAnswerError(f"{what}: {got!r}, not {expected!r}")


@dataclass(frozen=True)
class Probe:
    """Questions with known answers, which show that a supervisor holds the right VRPs. Small to pickle."""

    vrps: int
    prefixes: list[str]
    origins: list[int]
    codes: Column

    @classmethod
    def of(cls, vrps: Table, routes: Table) -> "Probe":
        return cls(len(vrps), routes.prefixes(), routes.asn.tolist(), verdicts(vrps, routes))

    def first_answer(self, queries: Any) -> None:
        check("the first answer", queries.validate(self.prefixes[0], self.origins[0]).code, self.codes[0])

    def check(self, queries: Any) -> None:
        check("the number of VRPs", len(queries.snapshot().vrps), self.vrps)
        check("verdicts", queries.validate_many(self.prefixes, self.origins).codes, self.codes)


def timed(work: Callable[[], T], judge: Callable[[T], object] | None = None) -> float:
    """Seconds for one call. Its result then goes to `judge`."""
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    if judge:
        judge(result)
    return seconds


def if_installed(measure: Callable[[], T]) -> T | None:
    try:
        return measure()
    except MissingPeerError:
        return None


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    """Call a module's function in a new interpreter, which has no warm heap and none of the run's data."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
