"""The work of `check`: read routes, judge them, and hand each batch to a report."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, cast

import numpy as np

from rpki_supervisor.model.errors import InvalidInputError, ResourceLimitError
from rpki_supervisor.model.records import RecordClass, Vrp, vrp_of_roa
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.validate.aspa import Role
from rpki_supervisor.model.validate.verdicts import ERROR_CODE, Verdicts
from rpki_supervisor.readers.routes.route_list import RouteBatch, read_routes
from rpki_supervisor.service.cli import output
from rpki_supervisor.service.cli.check_reports import Judged, Setting, report_for
from rpki_supervisor.service.cli.data import load_data
from rpki_supervisor.service.cli.options import DataOptions

_BAD_ROWS_NAMED = 10
_ROA = re.compile(r"\s*([^\s,=-]+)(?:-([0-9]{1,3}))?(?:\s*=>\s*|[\s,]+)([^\s,]+)\s*")


@dataclass(frozen=True, kw_only=True)
class Check:
    file: str
    columns: Sequence[str] | None
    skip_bad_rows: bool
    role: str | None
    add: Sequence[str]
    remove: Sequence[str]
    report: str
    only: Sequence[str]


def parse_roa(text: str) -> Vrp:
    """Read "192.0.2.0/24-26 AS64496". Without a max length it is the prefix's own."""
    found = _ROA.fullmatch(text)
    if found is None:
        raise InvalidInputError(f"'{printable(text, 80)}' is not a ROA such as '192.0.2.0/24-26 AS64496'")
    prefix, max_length, asn = found.groups()
    return vrp_of_roa(prefix, asn, None if max_length is None else int(max_length))


def run_check(job: Check, options: DataOptions) -> int:
    """Write the report and return the exit status."""
    role = None if job.role is None else Role.parse(job.role)
    add, remove = list(map(parse_roa, job.add)), list(map(parse_roa, job.remove))
    if job.file == "-" and sys.stdin is None:
        raise InvalidInputError("standard input is closed")
    name = "standard input" if job.file == "-" else job.file
    bad_rows = _BadRows(name)
    on_bad_row = bad_rows.note if job.skip_bad_rows else None
    with ExitStack() as stack:
        stream = cast(
            io.BufferedIOBase,
            sys.stdin.buffer if job.file == "-" else stack.enter_context(open(job.file, "rb")),
        )
        batches = read_routes(
            stream,
            with_paths=role is not None,
            columns=job.columns,
            on_bad_row=on_bad_row,
            on_title=lambda message: output.warn(f"{name}: {message}", label="note"),
        )
        # A wrong file should not have to wait for a sync to be told so.
        with _naming(name):
            first = list(islice(batches, 1))
        data = load_data(
            options,
            need={RecordClass.VRPS, RecordClass.ASPAS} if role else {RecordClass.VRPS},
            monitoring=job.report == "nagios",
        )
        changed = data.snapshot.with_changes(add, remove) if add or remove else None
        report = report_for(job.report, Setting(data, role, changed is not None, job.only))
        with _naming(name), _progress(stream, wanted=not (report.streams and sys.stdout.isatty())) as advance:
            for batch in chain(first, batches):
                report.add(_judge(batch, data.snapshot, changed, role, on_bad_row))
                advance(len(batch))
    if bad_rows.count:
        output.warn(f"{name}: skipped {output.counted(bad_rows.count, 'malformed row')}")
    return report.finish(bad_rows.count)


def _judge(
    batch: RouteBatch,
    snapshot: Snapshot,
    changed: Snapshot | None,
    role: Role | None,
    on_bad_row: Callable[[str], None] | None,
) -> Judged:
    validity = snapshot.validate_many(batch.routes)
    rows = np.arange(len(batch))
    second: Verdicts[Any] | None = None
    if changed is not None:
        second = changed.validate_many(batch.routes)
    elif role is not None and batch.paths is not None:
        second = snapshot.verify_paths(batch.paths, role, batch.neighbors, errors="mark")
        for row, why in sorted(second.errors.items()):
            if on_bad_row is None:
                raise InvalidInputError(f"line {batch.lines[row]}: {why}")
            on_bad_row(f"line {batch.lines[row]}: {why}")
        rows = rows[second.codes != ERROR_CODE]
    return Judged(batch, rows, validity, second)


class _BadRows:
    def __init__(self, name: str) -> None:
        self.name, self.count = name, 0

    def note(self, message: str) -> None:
        self.count += 1
        if self.count <= _BAD_ROWS_NAMED:
            output.warn(f"{self.name}: {message}")


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (InvalidInputError, ResourceLimitError) as error:
        raise type(error)(f"{printable(name)}: {error}") from None


@contextmanager
def _progress(stream: io.BufferedIOBase, *, wanted: bool) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and the function that takes the number of routes just done."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda count: None
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    size = os.fstat(stream.fileno()).st_size if stream.seekable() else 0
    columns = (
        TextColumn("{task.fields[routes]:,} routes"),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    with Progress(
        *columns, console=output.console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task, done = bar.add_task("", total=size or None, routes=0), 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            bar.update(task, completed=stream.tell() if size else 0, routes=done)

        yield advance
