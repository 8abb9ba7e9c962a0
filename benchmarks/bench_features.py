"""Everyday features that have no target of their own, each beside a related figure that gives it a scale."""

import ipaddress
import json
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks import made_up
from benchmarks.bench_aspa import plain_verdict
from benchmarks.bench_cli import COMMAND, LABELS, seconds
from benchmarks.measure import Probe, Row, check, timed
from benchmarks.table import verdicts
from benchmarks.workload import Workload, config_of, first_answer
from rpki_supervisor import Aspa, Slurm, Snapshot, Vrp, load_snapshot


def checked(work: Workload, call: Callable[[], Any], expected: Any, view: Callable[[Any], Any]) -> float:
    """The median seconds of a call whose result, seen through `view`, must be `expected`."""
    return work.median(lambda: timed(call, lambda got: check("the answer", view(got), expected)))


def each(work: Workload, ask: Callable[..., Any], codes: Any, *columns: list[Any]) -> float:
    """Seconds for one of many single calls."""
    whole = checked(work, lambda: list(map(ask, *columns)), codes, lambda got: [one.code for one in got])
    return whole / len(codes)


def batch(work: Workload, ask: Callable[..., Any], codes: Any, *columns: Any) -> float:
    return checked(work, lambda: ask(*columns), codes, lambda got: got.codes)


def queries(work: Workload, snapshot: Snapshot) -> Iterator[Row]:
    count = work.scaled(200_000)
    routes, codes = work.routes[:count], work.codes[:count]
    prefixes, origins, few = routes.prefixes(), routes.asn.tolist(), count // 10
    validate = each(work, snapshot.validate, codes[:few], prefixes[:few], origins)
    ours = each(work, lambda *route: snapshot.explain(*route).verdict, codes[:few], prefixes[:few], origins)
    yield Row("`explain`, one route at a time", ours, "`validate`", validate)
    networks = list(map(ipaddress.ip_network, prefixes))
    ours, strings = (batch(work, snapshot.validate_many, codes, c, origins) for c in (networks, prefixes))
    yield Row(f"`validate_many` on {count:,} `ipaddress` networks", ours, "on strings", strings)

    aspas = made_up.aspas(work.scaled(4000, 50), seed=work.seed)
    snapshot = snapshot.with_changes([Aspa(*aspa) for aspa in aspas.items()], remove=snapshot.aspas)
    paths = made_up.paths(count, seed=work.seed)
    texts = [" ".join(map(str, path)) for path in paths]
    codes = np.array([plain_verdict(aspas, path) for path in paths])
    ours = each(work, snapshot.verify_path, codes[:few], texts[:few], ["provider"] * few)
    yield Row("`verify_path`, one path at a time", ours, "`validate`", validate)
    ours, text = (batch(work, snapshot.verify_paths, codes, column, "provider") for column in (paths, texts))
    yield Row(f"`verify_paths` on {count:,} lists of numbers", ours, "on text", text)


def records(work: Workload, snapshot: Snapshot) -> Iterator[Row]:
    expected = set(work.vrps.triples())

    def holds_all(*columns: Any) -> bool:
        return len(columns[0]) == len(expected) and expected.issuperset(zip(*columns, strict=True))

    def right_columns(got: dict[str, Any]) -> bool:
        return holds_all(got["prefix"], got["max_length"].tolist(), got["asn"].tolist())

    def right_vrps(got: list[Vrp]) -> bool:
        return holds_all(*([getattr(vrp, name) for vrp in got] for name in ("prefix", "max_length", "asn")))

    def right_export(text: str) -> bool:
        (path := work.folder / "exported").write_text(text, encoding="utf-8")
        return load_snapshot(path).vrps == snapshot.vrps

    for name, call, view in (
        ("all VRPs as the columns of a data frame", snapshot.vrps.columns, right_columns),
        ("all VRPs as a list of objects", lambda: list(snapshot.vrps), right_vrps),
        ("a JSON export", snapshot.export, right_export),
        ("a CSV export", lambda: snapshot.export("csv"), right_export),
    ):
        yield Row(name, checked(work, call, True, view), "our full sync", work.full_sync)


def derived(work: Workload, snapshot: Snapshot) -> Iterator[Row]:
    added, removed = made_up.delta(work.vrps, 0)
    add, remove = ([Vrp(*triple) for triple in table.triples()] for table in (added, removed))
    routes = added + removed
    asked, changed = (routes.prefixes(), routes.asn.tolist()), work.vrps - removed + added

    def what_if() -> Any:
        return snapshot.with_changes(add, remove).validate_many(*asked)

    def copied() -> Any:
        return pickle.loads(pickle.dumps(snapshot)).validate_many(*asked)

    for name, call, vrps in (
        ("`with_changes` of 20 VRPs, to first answer", what_if, changed),
        ("a snapshot pickled and unpickled, to first answer", copied, work.vrps),
    ):
        yield Row(name, batch(work, call, verdicts(vrps, routes)), "our full sync", work.full_sync)


def with_slurm(work: Workload) -> Row:
    asns = np.unique(work.vrps.asn)[::20]
    asserted = work.routes[: work.scaled(5000, 50)]
    asserted = replace(asserted, max_length=asserted.length)
    assertions = [{"prefix": prefix, "asn": asn} for prefix, _, asn in asserted.triples()]
    slurm = Slurm.from_document(
        {
            "slurmVersion": 1,
            "validationOutputFilters": {
                "prefixFilters": [{"asn": asn} for asn in asns.tolist()],
                "bgpsecFilters": [],
            },
            "locallyAddedAssertions": {"prefixAssertions": assertions, "bgpsecAssertions": []},
        }
    )
    effective = (work.vrps[~np.isin(work.vrps.asn, asns)] + asserted).unique()
    probe = Probe.of(effective, work.routes[:20_000])
    ours = work.fresh(first_answer, replace(config_of([work.cache]), slurm=slurm), probe)
    return Row(
        f"a full sync under {len(asns) + len(asserted):,} SLURM rules", ours, "without", work.full_sync
    )


def commands(work: Workload) -> Iterator[Row]:
    probe, source = work.probe, ("--source", work.cache.url)
    numpy = seconds(work, sys.executable, "-c", "import numpy")

    def judge(text: str) -> None:
        check("the verdict", json.loads(text)["verdict"], LABELS[probe.codes[0]])

    route = probe.prefixes[0], str(probe.origins[0])
    ours = seconds(work, COMMAND, "validate", *route, *source, "--json", judge=judge)
    yield Row("the `validate` command, sync included", ours, "`import numpy`", numpy)


def run(work: Workload) -> Iterator[Row]:
    snapshot = load_snapshot(work.export)
    for rows in queries, records, derived:
        yield from rows(work, snapshot)
    yield with_slurm(work)
    yield from commands(work)
