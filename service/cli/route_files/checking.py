"""Does the work of `check`: it reads the routes, validates them, and hands each batch to a report.

The file is read a batch at a time, and every batch is validated against the same snapshot.
"""

import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.records import RecordClass, vrp_of_roa
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.validate.aspa import Role
from rpki_supervisor.model.validate.verdicts import ERROR_CODE, Verdicts
from rpki_supervisor.readers.routes.route_rows import RouteRows
from rpki_supervisor.service.cli.data import load_data
from rpki_supervisor.service.cli.options import DataOptions
from rpki_supervisor.service.cli.route_files.check_reports import CheckedBatch, ReportOptions, report_for
from rpki_supervisor.service.cli.route_files.route_input import RouteInput
from rpki_supervisor.service.what_if import Supposition, TypedRoa

_ROA = re.compile(r"\s*([^\s,=-]+)(?:-([0-9]{1,3}))?(?:\s*=>\s*|[\s,]+)([^\s,]+)\s*")


def parse_roa(text: str) -> TypedRoa:
    """Read "192.0.2.0/24-26 AS64496". The max length may be left out."""
    found = _ROA.fullmatch(text)
    if found is None:
        raise InvalidInputError(f"'{printable(text, 80)}' is not a ROA such as '192.0.2.0/24-26 AS64496'")
    prefix, max_length, asn = found.groups()
    roa = TypedRoa(prefix, asn, None if max_length is None else int(max_length))
    vrp_of_roa(*roa)  # so that a mistake is reported before any data is loaded
    return roa


def run_check(
    routes: RouteInput,
    role_name: str | None,
    add_roa: Sequence[str],
    remove_roa: Sequence[str],
    format: str,
    only: Sequence[str],
    options: DataOptions,
) -> int:
    """Write the report and return the exit status."""
    role = None if role_name is None else Role.parse(role_name)
    add, remove = list(map(parse_roa, add_roa)), list(map(parse_roa, remove_roa))
    writes_rows = format in ("csv", "jsonl") or bool(add or remove)
    with routes.batches(show_progress=not (writes_rows and sys.stdout.isatty())) as batches:
        need = {RecordClass.VRPS, RecordClass.ASPAS} if role else {RecordClass.VRPS}
        data = load_data(options, need=need, monitoring=format == "nagios")
        changed = Supposition(data.snapshot, add, remove).after if add or remove else None
        report = report_for(format, ReportOptions(data, role, changed is not None, only))
        for batch in batches:
            report.add(_check_batch(batch, data.snapshot, changed, role, routes))
    return report.finish(routes.skipped)


def _check_batch(
    batch: RouteRows, snapshot: Snapshot, changed: Snapshot | None, role: Role | None, routes: RouteInput
) -> CheckedBatch:
    validity = snapshot.validate_many(batch.routes)
    good = routes.answerable(batch, snapshot, changed or snapshot)
    extra: Verdicts[Any] | None = None
    if changed is not None:
        extra = changed.validate_many(batch.routes)
    elif role is not None:
        if batch.paths is None:
            raise InvalidInputError(f"{routes.name}: there are origins, but no AS paths to verify")
        extra = snapshot.verify_paths(batch.paths, role, batch.peer_asns, errors="mark")
        for row, why in sorted(extra.errors.items()):
            if good[row]:
                routes.refuse(f"{batch.unit} {batch.positions[row]}: {why}")
        good &= extra.codes != ERROR_CODE
    return CheckedBatch(batch, np.flatnonzero(good), validity, extra)
