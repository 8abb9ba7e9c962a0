"""The data of one run, and the figures that several subjects compare with. Each is made on first use."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks import made_up, real
from benchmarks.measure import PATIENCE, Probe, check, if_installed, in_fresh_process, timed
from benchmarks.processes import Process
from benchmarks.replay import Replay
from benchmarks.rtrlib import RtrlibRun, rtrlib_validate
from benchmarks.table import Column, Table, verdicts
from rpki_supervisor import ClientConfig, Group, RtrSource, Supervisor
from rpki_supervisor.actors.supervisor.children import actor_class


@contextmanager
def synced(config: ClientConfig) -> Iterator[Supervisor]:
    """A supervisor whose sources all have their data."""
    with Supervisor.start(config) as supervisor:
        for source in config.sources:
            supervisor.wait_ready(timeout=PATIENCE, source=source)
        supervisor.wait_ready(timeout=PATIENCE)
        yield supervisor


def config_of(*groups: list[Replay]) -> ClientConfig:
    """Groups "g0", "g1"... in order of preference. A source's id is its cache's port."""
    sources = [[RtrSource(id=str(c.port), host="127.0.0.1", port=c.port) for c in each] for each in groups]
    return ClientConfig(
        groups=tuple(Group(id=f"g{n}", priority=n + 1, sources=tuple(each)) for n, each in enumerate(sources))
    )


def first_answer(config: ClientConfig, probe: Probe, as_batch: bool = False) -> float:
    """Seconds from `Supervisor.start` to the first answer, or to the answers to all of `probe`."""
    # A program has made its config before it starts. One that was unpickled has not loaded the schema.
    groups = (replace(group, sources=tuple(map(replace, group.sources))) for group in config.groups)
    config = replace(config, groups=tuple(groups))
    # The first start would import the code of its sources. `first_answer_of_program` times all imports.
    for source in config.sources.values():
        actor_class(source.kind)
    with ExitStack() as stack:

        def start() -> Supervisor:
            supervisor = stack.enter_context(Supervisor.start(config))
            supervisor.wait_ready(timeout=PATIENCE)
            (probe.check if as_batch else probe.first_answer)(supervisor)
            return supervisor

        return timed(start, probe.check)


_PROGRAM = """
import sys
from rpki_supervisor import ClientConfig, Supervisor
location, prefix, origin, patience = sys.argv[1:]
with Supervisor.start(ClientConfig.of(location)) as supervisor:
    supervisor.wait_ready(timeout=float(patience))
    verdict = supervisor.validate(prefix, int(origin))
    print("answer", verdict.code, len(supervisor.snapshot().vrps), flush=True)
"""


def first_answer_of_program(location: str, probe: Probe) -> float:
    """Seconds from starting Python to the first answer, with the imports that `first_answer` omits."""
    with Process(
        sys.executable, "-c", _PROGRAM, location, probe.prefixes[0], probe.origins[0], PATIENCE
    ) as it:
        answer = it.wait_for(r"^answer (\d+) (\d+)", timeout=PATIENCE).groups()
        seconds = time.perf_counter() - it.started_at
    check("the first answer and the number of VRPs", tuple(map(int, answer)), (probe.codes[0], probe.vrps))
    return seconds


@dataclass
class Workload:
    """Real data from the folder `data`, else made-up data at `scale` times the global size."""

    folder: Path
    stack: ExitStack
    """Ends what is shared, when the run ends."""
    data: Path | None = None
    scale: float = 1
    seed: int = 1
    repeats: int = 3

    def scaled(self, count: int, least: int = 500) -> int:
        return max(int(count * self.scale), least)

    def median(self, figure: Callable[[], float]) -> float:
        return statistics.median(figure() for _ in range(self.repeats))

    def fresh(self, figure: Callable[..., float], *arguments: object) -> float:
        """The median of a figure that is taken in a new interpreter each time."""
        return self.median(lambda: in_fresh_process(figure, *arguments))

    def batch(self, supervisor: Supervisor, codes: Column, *columns: Any) -> float:
        """The median seconds of `validate_many(*columns)`, which must answer `codes`."""

        def judge(answer: Any) -> None:
            check("validate_many", answer.codes, codes)

        return self.median(lambda: timed(lambda: supervisor.validate_many(*columns), judge))

    @cached_property
    def vrps(self) -> Table:
        if self.data:
            return real.vrps(self.export).sorted()
        return made_up.vrps(self.scaled(made_up.GLOBAL_VRPS), seed=self.seed)

    @cached_property
    def routes(self) -> Table:
        if self.data:
            return real.routes(self.data)
        return made_up.routes(self.vrps, self.scaled(made_up.GLOBAL_ROUTES), seed=self.seed)

    @cached_property
    def export(self) -> Path:
        path = self.folder / "export.json"
        if self.data:
            return real.as_if_fresh(real.exports(self.data)[-1], path)
        return made_up.write_export(path, self.vrps, made_up.aspas(100, seed=self.seed))

    @cached_property
    def routes_file(self) -> Path:
        return made_up.write_routes(self.folder / "routes.txt", self.routes)

    @cached_property
    def codes(self) -> Column:
        """The right verdicts of `routes`."""
        return verdicts(self.vrps, self.routes)

    @cached_property
    def probe(self) -> Probe:
        return self.probe_for(self.vrps)

    def probe_for(self, vrps: Table) -> Probe:
        return Probe.of(vrps, self.routes[:2000])

    @cached_property
    def cache(self) -> Replay:
        """Serves `vrps`. It is shared: a subject that sends deltas starts its own."""
        return self.stack.enter_context(Replay(self.vrps))

    @cached_property
    def nearly_equal(self) -> list[Table]:
        """`vrps`, and two sets that are 20 records away from it, as caches are that poll at other times."""
        deltas = (made_up.delta(self.vrps, number) for number in (0, 1))
        return [self.vrps, *((self.vrps - removed + added).sorted() for added, removed in deltas)]

    @cached_property
    def full_sync(self) -> float:
        return self.fresh(first_answer, config_of([self.cache]), self.probe)

    @cached_property
    def _rtrlib_runs(self) -> list[RtrlibRun] | None:
        def run() -> RtrlibRun:
            figures = rtrlib_validate(self.cache.port, self.routes_file)
            check("RTRlib's verdicts", figures.codes, self.codes)
            return figures

        return if_installed(lambda: [run() for _ in range(self.repeats)])

    def rtrlib(self, figure: Callable[[RtrlibRun], Any]) -> float | None:
        """The median of one of RTRlib's figures on `vrps` and `routes`."""
        return statistics.median(map(figure, self._rtrlib_runs)) if self._rtrlib_runs else None
