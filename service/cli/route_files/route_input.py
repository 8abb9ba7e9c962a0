"""Reads the route file of `check` and `audit`, and tells the user how that is going.

A bad row stops the command, unless `--skip-bad-rows` is given. The first few are then named and all are
counted, so no route is left out without a word.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import IO

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.validate.verdicts import NOT_FOUND_CODE
from rpki_supervisor.readers.routes.route_bytes import RouteBytes
from rpki_supervisor.readers.routes.route_file import read_options, routes_in
from rpki_supervisor.readers.routes.route_rows import RouteRows
from rpki_supervisor.service.cli import output

_BAD_ROWS_NAMED = 10


@dataclass
class RouteInput:
    """A route file as the command line names it. `skipped` counts the bad rows that were passed over."""

    file: str
    source: RouteBytes
    columns: str | None
    local_as: str | None
    skip_bad_rows: bool
    skipped: int = 0

    @property
    def name(self) -> str:
        return "standard input" if self.file == "-" else printable(self.file)

    def refuse(self, message: str) -> None:
        """Stop at a bad row, or with `--skip-bad-rows` count it."""
        if not self.skip_bad_rows:
            raise InvalidInputError(f"{self.name}: {message}")
        self.skipped += 1
        if self.skipped <= _BAD_ROWS_NAMED:
            output.warn(f"{self.name}: {message}")

    def answerable(self, batch: RouteRows, *snapshots: Snapshot) -> NDArray[np.bool_]:
        """Which rows can get a true verdict. The others are refused.

        A dump does not name the AS of the router's own routes. That matters once a VRP covers such a route.
        """
        good, own = np.ones(len(batch), bool), batch.without_known_origin()
        if len(own) and self.local_as is None:
            for snapshot in snapshots:
                good[own] &= snapshot.validate_many(batch.routes.take(own)).codes == NOT_FOUND_CODE
            rows = np.flatnonzero(~good)
            for position, prefix in zip(batch.positions[rows], batch.prefix_bytes(rows), strict=True):
                self.refuse(
                    f"{batch.unit} {position}: the router made the route to {prefix.decode()} itself, and the"
                    " dump does not name its AS; give it with --local-as"
                )
        return good

    @contextmanager
    def batches(self, *, show_progress: bool) -> Iterator[Iterator[RouteRows]]:
        """The batches of the file. The first is read on entry, so a wrong file does not wait for a sync."""
        options = read_options(
            None if self.columns is None else self.columns.split(","),
            self.local_as,
            self.refuse if self.skip_bad_rows else None,
            lambda note: output.warn(f"{self.name}: {note}", label="note"),
        )
        batches = routes_in(self.source, options, f"{self.name}: ")
        first = next(batches)
        with ExitStack() as stack:

            def with_progress() -> Iterator[RouteRows]:
                advance = stack.enter_context(_progress(self.source.file, wanted=show_progress))
                for batch in chain([first], batches):
                    yield batch
                    advance(len(batch))

            yield with_progress()
        if self.skipped:
            output.warn(f"{self.name}: skipped {output.counted(self.skipped, 'malformed row')}")


@contextmanager
def _progress(stream: IO[bytes], *, wanted: bool) -> Iterator[Callable[[int], None]]:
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
