"""ASPA verification of paths from a provider, which is the longer of the two procedures."""

from collections.abc import Iterator, Mapping
from itertools import groupby, pairwise

import numpy as np

from benchmarks import made_up
from benchmarks.measure import Row, check, timed
from benchmarks.workload import Workload, synced
from rpki_supervisor import ClientConfig, Paths

VALID, UNKNOWN, INVALID = 0, 1, 2


def plain_verdict(aspas: Mapping[int, tuple[int, ...]], path: list[int]) -> int:
    """A path is valid if attested ramps from its two ends meet, and invalid if no possible ramps do."""
    asns = [asn for asn, _ in groupby(path)]

    def ramps_meet(unattested: bool) -> bool:
        def ramp(hops: list[int]) -> int:
            for length, (customer, provider) in enumerate(pairwise(hops), 1):
                if not (provider in aspas[customer] if customer in aspas else unattested):
                    return length
            return len(hops)

        return ramp(asns) + ramp(asns[::-1]) >= len(asns)

    return VALID if ramps_meet(unattested=False) else UNKNOWN if ramps_meet(unattested=True) else INVALID


def paths_a_second(work: Workload, paths: list[list[int]], parsed: Paths, count: int) -> float:
    aspas = made_up.aspas(count, seed=work.seed)
    codes = np.array([plain_verdict(aspas, path) for path in paths])
    export = made_up.write_export(work.folder / "aspas.json", work.vrps[:100], aspas)

    def once() -> float:
        return timed(
            lambda: supervisor.verify_paths(parsed, role="provider"),
            lambda verdicts: check("verify_paths", verdicts.codes, codes),
        )

    with synced(ClientConfig.of(str(export))) as supervisor:
        return len(paths) / work.median(once)


def run(work: Workload) -> Iterator[Row]:
    paths = made_up.paths(work.scaled(500_000), seed=work.seed)
    parsed = Paths.parse([" ".join(map(str, path)) for path in paths])
    for count in (work.scaled(4000, 50), work.scaled(50_000)):
        name = f"`verify_paths`, parsed paths, {count:,} made-up ASPAs"
        yield Row(name, paths_a_second(work, paths, parsed, count), "the goal", 2e6, better=1, unit="/s")
