"""Route lists: text with a route on each line, such as CSV, CAIDA's pfx2as and the output of `bgpdump -m`.

The lines up to the first route decide the layout, which then holds for the whole list. A later line that
does not fit the layout is a bad row. It is never read in another way, and never dropped in silence.
"""

import io
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.errors import InvalidInputError, ResourceLimitError
from rpki_supervisor.model.tables.vrp_keys import Indices
from rpki_supervisor.model.text.columns import Column
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.readers.routes.route_list_cells import CellGrid, Spans
from rpki_supervisor.readers.routes.route_list_layout import (
    BGPDUMP,
    BGPDUMP_TYPES,
    COMMENT_MARKS,
    Layout,
    find_layout,
    has_content,
    holds_route,
    is_router_text,
    resembles_row,
)
from rpki_supervisor.readers.routes.route_rows import CellTable, ReadOptions, RouteRows, RowParser, path_text

MAX_LINE = 1 << 20
MAX_TITLE_LINES = 20
MAX_LEADING_LINES = 100_000

_STARTS_ADDRESS = np.isin(np.arange(256), list(b"0123456789:"))
_STARTS_COMMENT = np.isin(np.arange(256), list(COMMENT_MARKS.encode() + b"/"))
_ROUTER_TEXT = (
    "this looks like a router's own output, whose columns cannot be read for certain. Give an MRT dump"
    " instead (BIRD: 'mrt dump table \"master4\" to \"rib.mrt\"'; FRR: 'dump bgp routes-mrt rib.mrt';"
    " OpenBGPD: 'dump table-v2 \"rib.mrt\"'; GoBGP: [[mrt-dump]]), or FRR's 'show bgp json'. For another"
    " router, peer it with one of these"
)


def whole_lines(blocks: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
    """`blocks` cut between lines, each with the number of its first line. Every line ends in a line feed."""
    number, rest = 1, b""
    for block in blocks:
        text = rest + block
        cut = text.rfind(b"\n") + 1
        text, rest = text[:cut], text[cut:]
        if text:
            yield number, text
            number += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
        if len(rest) > MAX_LINE:
            raise ResourceLimitError(f"line {number}: longer than the limit of {MAX_LINE:,} bytes")
    if rest:
        yield number, rest + b"\n"


def read_route_list(text: Iterator[bytes], options: ReadOptions) -> Iterator[RouteRows]:
    """A batch for each block of `text`, which is UTF-8."""
    blocks = whole_lines(text)
    found = _find_start(blocks, options)
    if found is None:
        return
    layout, start = found
    parser = RowParser("line", options)
    for first_line, lines in chain([start], blocks):
        table = _ListTable(lines, layout)
        rows, faults = table.bgpdump_rows() if layout is BGPDUMP else table.plain_rows()
        positions = first_line + table.line_of_row
        yield parser.parse(table, layout.columns, rows, positions, faults)


def _find_start(
    blocks: Iterator[tuple[int, bytes]], options: ReadOptions
) -> tuple[Layout, tuple[int, bytes]] | None:
    """The layout, and the rest of the block from the first route on. `None` for a list with nothing in it."""
    titles: list[tuple[int, str]] = []
    comments: deque[tuple[int, str]] = deque(maxlen=3)
    for first_line, text in blocks:
        reader = io.BytesIO(text)
        for number, raw in enumerate(reader, first_line):
            if number > MAX_LEADING_LINES:
                raise ResourceLimitError(f"the list begins with {MAX_LEADING_LINES:,} lines without a route")
            line = raw.decode().rstrip("\n")
            if "\0" in line and not holds_route(line):
                raise InvalidInputError("this is not text, an MRT dump or a Parquet file")
            if not has_content(line):
                comments.extend([(number, line)] if re.search(r"\w", line) else [])
            elif holds_route(line):
                above = [above for _, above in chain(comments, titles)]
                try:
                    layout = find_layout(line, above, options.columns)
                except InvalidInputError as error:
                    why = _ROUTER_TEXT if is_router_text([*above, line]) else error
                    raise InvalidInputError(f"line {number}: {why}") from None
                start, rows = _rows_among(titles, layout, number, options)
                return layout, (start, rows + raw + reader.read())
            elif len(titles) < MAX_TITLE_LINES:
                titles.append((number, line))
            else:
                raise _no_routes(titles)
    if titles:
        raise _no_routes(titles)
    return None


def _rows_among(
    titles: list[tuple[int, str]], layout: Layout, end: int, options: ReadOptions
) -> tuple[int, bytes]:
    """Of the lines above the first route, those that are broken rows, as a block that ends at line `end`."""
    rows: dict[int, str] = {}
    under_header = False
    for number, line in titles:
        if line == layout.header:
            under_header = True
        elif under_header or resembles_row(line, layout):
            rows[number] = line
        else:
            options.on_note(f"line {number}: passed over as a title: {printable(line, 80)}")
    start = min(rows, default=end)
    return start, "".join(rows.get(number, "") + "\n" for number in range(start, end)).encode()


def _no_routes(titles: list[tuple[int, str]]) -> InvalidInputError:
    number, line = titles[0]
    why = _ROUTER_TEXT if is_router_text([line for _, line in titles]) else "no route found here or below"
    if line.lstrip().startswith(("{", "[")):
        why = "no route found; if this is JSON, nothing may stand before it"
    return InvalidInputError(f"line {number} ({printable(line, 60)}): {why}")


class _ListTable(CellTable):
    """The cells of some lines. A row is a line, except that pfx2as has a row for each origin."""

    def __init__(self, text: bytes, layout: Layout) -> None:
        self._layout = layout
        self._grid = grid = CellGrid(text, layout.separator)
        self._spans: dict[int, Spans] = {}
        self._origins: list[str] | None = None
        self._path_column: int | Indices | None = layout.columns.path
        self._has_lists = layout is not BGPDUMP and (b"[" in text or b"(" in text)
        super().__init__(int(grid.counts.max()))
        self.line_of_row: Indices = np.arange(len(grid))

    def plain_rows(self) -> tuple[Indices, dict[int, str]]:
        """The rows that should be routes, and the reasons for those among them that cannot be."""
        grid, layout = self._grid, self._layout
        wanted = grid.lines.starts < grid.lines.ends
        doubtful = _STARTS_COMMENT.take(grid.first_bytes())
        doubtful |= ~_STARTS_ADDRESS.take(grid.first_bytes(self._column(layout.columns.prefix)))
        doubtful_lines = np.flatnonzero(doubtful & wanted)
        lines = grid.texts(grid.lines.take(doubtful_lines))
        wanted[doubtful_lines] = [line != layout.header and has_content(line) for line in lines]
        shifted = np.zeros(len(grid), bool)
        if layout.must_hold_no_number is not None and self.width > layout.must_hold_no_number:
            cells = grid.array(grid.column(layout.must_hold_no_number))
            digits = np.strings.lstrip(cells, b"ASas")
            is_number = np.strings.isdigit(np.strings.replace(digits, b".", b"0", 1))
            shifted = is_number | np.strings.startswith(cells, b"{")
        if layout.pfx2as:
            self._split_origins()
        why = "another number follows the origin, unlike in the first row; which is the origin?"
        faults = dict.fromkeys(np.flatnonzero(shifted[self.line_of_row]).tolist(), why)
        for at, line in zip(doubtful_lines.tolist(), lines, strict=True):
            if line.count('"') % 2 and not re.search("[.:]", line) and not layout.pfx2as:
                faults[at] = (
                    "a quoted cell ends here that began on an earlier line; keep each row on one line"
                )
        return np.flatnonzero(wanted[self.line_of_row]), faults

    def bgpdump_rows(self) -> tuple[Indices, dict[int, str]]:
        """As `plain_rows`. Withdrawals and changes of state are no routes."""
        grid = self._grid
        types, kinds = grid.array(grid.column(0)), grid.array(grid.column(2))
        # With ADD-PATH (RFC 8050) a path identifier stands before the path.
        self._path_column = 6 + np.strings.endswith(types, b"_AP").astype(np.intp)
        ours: NDArray[np.bool_] = np.any(
            [np.strings.startswith(types, name.encode()) for name in BGPDUMP_TYPES], axis=0
        )
        wanted = ours & ((kinds == b"A") | (kinds == b"B"))
        cut_short = wanted & (grid.counts <= self._path_column + 1)
        faults = dict.fromkeys(np.flatnonzero(cut_short).tolist(), "the line is cut short")
        for row in np.flatnonzero(~wanted & ~(ours & ((kinds == b"W") | (kinds == b"STATE")))).tolist():
            if has_content(grid.text_at(grid.lines, row)):
                wanted[row], faults[row] = True, "this is not a line of 'bgpdump -m'"
        return np.flatnonzero(wanted), faults

    def whole(self, column: int, rows: Indices) -> Column:
        if self._origins is not None and column == self._layout.columns.origin:
            return self.values(column, rows)
        return self._grid.array(self._cells(column, rows))

    def values(self, column: int, rows: Indices) -> list[Any]:
        if self._origins is not None and column == self._layout.columns.origin:
            return [self._origins[row] for row in rows.tolist()]
        return self._grid.texts(self._cells(column, rows))

    def paths(self, column: int, rows: Indices) -> list[str | None]:
        paths = self.values(column, rows)
        for at in np.flatnonzero(self._grid.counts[self.line_of_row[rows]] <= column).tolist():
            paths[at] = None
        return list(map(path_text, paths)) if self._has_lists else paths

    def path_ends(self, column: int, rows: Indices) -> Column:
        if self._has_lists:
            return super().path_ends(column, rows)
        return self._grid.array(self._grid.last_words(self._cells(column, rows)))

    def _cells(self, column: int, rows: Indices) -> Spans:
        spans = self._column(column)
        every_line = self._origins is None and len(rows) == len(self._grid)
        return spans if every_line else spans.take(self.line_of_row[rows])

    def _column(self, column: int) -> Spans:
        if column not in self._spans:
            if column == self._layout.columns.path and self._path_column is not None:
                spans = self._grid.column(self._path_column, to_line_end=self._layout.path_to_line_end)
            else:
                spans = self._grid.column(column)
            self._spans[column] = spans
        return self._spans[column]

    def _split_origins(self) -> None:
        cells = self._grid.texts(self._column(2))
        self.line_of_row = self.line_of_row.repeat([cell.count("_") + 1 for cell in cells])
        self._origins = [
            "{" + origin + "}" if "," in origin and "{" not in origin else origin
            for origin in "_".join(cells).split("_")
        ]
