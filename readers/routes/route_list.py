"""Lists of routes, read as a stream of batches: `prefix asn`, `prefix|peer|path` and `bgpdump -m` text."""

import codecs
import io
import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.errors import InvalidInputError, ResourceLimitError
from rpki_supervisor.model.text.asns import NO_ORIGIN, parse_asn, parse_asns, parse_origin
from rpki_supervisor.model.text.prefixes import parse_prefix, parse_prefixes
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.readers.compression import unpacked
from rpki_supervisor.readers.routes.route_list_cells import Cells, Offsets, Spans
from rpki_supervisor.readers.routes.route_list_layout import (
    BGPDUMP_TYPES,
    COMMENT_MARKS,
    Layout,
    find_layout,
    has_content,
    holds_route,
    names_columns,
    resembles_row,
)

MAX_LINE = 1 << 20
MAX_TITLE_LINES = 20
MAX_LEADING_LINES = 100_000

_FINAL_SET = re.compile(r"\{[^{}]*\}$")
_NO_ROUTES = "no route found: expected 'prefix asn' rows, 'prefix|peer|path' rows or the text of 'bgpdump -m'"


@dataclass(frozen=True)
class RouteBatch:
    """Some consecutive routes of a list. Every member has one entry a route."""

    routes: Routes
    lines: Offsets
    """Line numbers, from 1."""
    prefix_texts: NDArray[np.bytes_]
    """As written."""
    sets: dict[int, str]
    """The origins that are an AS_SET, by row."""
    paths: list[str] | None
    neighbors: NDArray[np.int64] | None

    def __len__(self) -> int:
        return len(self.lines)


def read_routes(
    stream: io.BufferedIOBase,
    *,
    with_paths: bool = False,
    columns: Sequence[str] | None = None,
    on_bad_row: Callable[[str], None] | None = None,
    on_title: Callable[[str], None] | None = None,
    block_size: int = 1 << 20,
) -> Iterator[RouteBatch]:
    """The routes in `stream` (plain, gzip, bzip2 or xz), parsed `block_size` bytes at a time.

    Blocks on `stream`. Raises InvalidInputError, naming the line, for a list that cannot be read for
    certain, and for a bad row unless `on_bad_row` takes the message. A line past MAX_LINE is a
    ResourceLimitError. `columns` stands in for a header. `on_title` hears of each line above the first
    route that is passed over. Paths and neighbors are kept only `with_paths`.
    """
    blocks = _blocks(stream, block_size)
    found = _find_start(blocks, columns, on_title)
    if found is None:
        return
    layout, start = found
    if with_paths and layout.path is None:
        raise InvalidInputError(f"line {start[0]}: there is an origin but no AS path to verify")
    for first_line, text in chain([start], blocks):
        batch = _Block(text, first_line, layout).batch(with_paths, on_bad_row)
        if len(batch):
            yield batch


def _blocks(stream: io.BufferedIOBase, size: int) -> Iterator[tuple[int, bytes]]:
    """Whole lines in UTF-8, with the number of the first."""
    pieces = _evened(unpacked(stream), size)
    head = next(pieces, b"")
    decoder = codecs.getincrementaldecoder(json.detect_encoding(head))("replace")
    lines = io.IncrementalNewlineDecoder(decoder, translate=True)
    number, rest = 1, b""
    for data in chain([head], pieces, [b""]):
        # Text from a web page has no-break spaces, and files that were joined have a BOM in the middle.
        text = rest + lines.decode(data, final=not data).replace("\xa0", " ").replace("\ufeff", "").encode()
        cut = text.rfind(b"\n") + 1
        text, rest = text[:cut], text[cut:]
        if text:
            yield number, text
            number += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
        if len(rest) > MAX_LINE:
            raise ResourceLimitError(f"line {number}: longer than the limit of {MAX_LINE:,} bytes")
    if rest:
        yield number, rest + b"\n"


def _evened(pieces: Iterator[bytes], size: int) -> Iterator[bytes]:
    held = b""
    for piece in pieces:
        held += piece
        whole = len(held) - len(held) % size
        yield from (held[start : start + size] for start in range(0, whole, size))
        held = held[whole:]
    if held:
        yield held


def _find_start(
    blocks: Iterator[tuple[int, bytes]], columns: Sequence[str] | None, on_title: Callable[[str], None] | None
) -> tuple[Layout, tuple[int, bytes]] | None:
    """The layout, and the rest of the block from the first route on. None for a list with nothing in it."""
    titles: list[tuple[int, str]] = []
    comments: deque[tuple[int, str]] = deque(maxlen=3)
    for first_line, text in blocks:
        reader = io.BytesIO(text)
        for number, raw in enumerate(reader, first_line):
            if number > MAX_LEADING_LINES:
                raise ResourceLimitError(f"the list begins with {MAX_LEADING_LINES:,} lines without a route")
            line = raw.decode().rstrip("\n")
            if "\0" in line and not holds_route(line):
                raise InvalidInputError("this is not text; 'bgpdump -m' turns an MRT file into a list")
            if not has_content(line):
                comments.extend([(number, line)] if re.search(r"\w", line) else [])
            elif holds_route(line):
                above = [above for _, above in chain(comments, titles)]
                try:
                    layout = find_layout(line, above, columns)
                except InvalidInputError as error:
                    raise InvalidInputError(f"line {number}: {error}") from None
                start, rows = _rows_among(titles, layout, number, on_title)
                return layout, (start, rows + raw + reader.read())
            elif len(titles) < MAX_TITLE_LINES:
                titles.append((number, line))
            else:
                raise _no_routes(titles)
    if titles and not names_columns(titles[-1][1]):
        raise _no_routes(titles)
    return None


def _rows_among(
    titles: list[tuple[int, str]], layout: Layout, end: int, on_title: Callable[[str], None] | None
) -> tuple[int, bytes]:
    """Of the lines above the first route, those that are broken rows: as a block that ends at line `end`."""
    rows: dict[int, str] = {}
    under_header = False
    for number, line in titles:
        if line == layout.header:
            under_header = True
        elif under_header or resembles_row(line, layout):
            rows[number] = line
        elif on_title is not None:
            on_title(f"line {number}: passed over as a title: {printable(line, 80)}")
    start = min(rows, default=end)
    return start, "".join(rows.get(number, "") + "\n" for number in range(start, end)).encode()


def _no_routes(titles: list[tuple[int, str]]) -> InvalidInputError:
    number, line = titles[0]
    return InvalidInputError(f"line {number} ({printable(line, 60)}): {_NO_ROUTES}")


class _Block:
    """Lines parsed as columns. Only the few that this leaves unexplained are looked at one by one."""

    def __init__(self, text: bytes, first_line: int, layout: Layout) -> None:
        self.first_line, self.layout = first_line, layout
        self.cells = cells = Cells(text, layout.separator)
        self.prefixes = cells.column(layout.prefix)
        self.paths: Spans | None = None
        self.doubtful = np.isin(cells.first_bytes(), list(COMMENT_MARKS.encode() + b"/"))
        self.wanted = cells.lines.starts < cells.lines.ends
        if layout.bgpdump:
            self._sort_bgpdump()
        elif layout.path is not None:
            self.paths = cells.column(layout.path, to_line_end=layout.path_to_line_end)
        if layout.origin is not None:
            self.origins = cells.column(layout.origin)
        else:
            assert self.paths is not None
            self.origins = cells.last_words(self.paths)
        self.flaws = self._flaws()

    def batch(self, with_paths: bool, on_bad_row: Callable[[str], None] | None) -> RouteBatch:
        cells = self.cells
        texts = cells.array(self.prefixes)
        prefixes, origins = parse_prefixes(texts), parse_asns(cells.array(self.origins))
        odd = self.doubtful | (prefixes.family == 0) | (origins < 0)
        for rows, _ in self.flaws:
            odd |= rows
        sets = {}
        for row in np.flatnonzero(odd & self.wanted).tolist():
            try:
                origin = self._settle(row, parsed=prefixes.family[row] != 0)
            except InvalidInputError as error:
                message = f"line {self.first_line + row}: {error}"
                if on_bad_row is None:
                    raise InvalidInputError(message) from None
                on_bad_row(message)
                origin = None
            if origin is None:
                self.wanted[row] = False
            elif isinstance(origin, str):
                sets[row], origins[row] = origin, NO_ORIGIN
            else:
                origins[row] = origin
        kept = np.flatnonzero(self.wanted)
        if len(kept) < len(cells):
            texts, prefixes, origins = texts[kept], prefixes.take(kept), origins[kept]
            sets = dict(zip(np.searchsorted(kept, list(sets)).tolist(), sets.values(), strict=True))
        paths = neighbors = None
        if with_paths and self.paths is not None:
            paths = cells.texts(self.paths.take(kept))
            if self.layout.neighbor is not None:
                neighbors = parse_asns(cells.array(cells.column(self.layout.neighbor).take(kept)))
        return RouteBatch(Routes(prefixes, origins), kept + self.first_line, texts, sets, paths, neighbors)

    def _sort_bgpdump(self) -> None:
        cells = self.cells
        types, kinds = cells.array(cells.column(0)), cells.array(cells.column(2))
        self.foreign = ~np.any(
            [np.strings.startswith(types, name.encode()) for name in BGPDUMP_TYPES], axis=0
        )
        self.wanted &= (kinds == b"A") | (kinds == b"B") | self.foreign
        # With ADD-PATH (RFC 8050) a path identifier stands before the path.
        self.path_column = 6 + np.strings.endswith(types, b"_AP").astype(np.intp)
        self.paths = cells.column(self.path_column)

    def _flaws(self) -> list[tuple[NDArray[np.bool_], str]]:
        """Rows whose cells may well parse, and still not mean what the layout says."""
        cells, guard = self.cells, self.layout.guard
        if self.layout.bgpdump:
            cut_short = cells.counts <= self.path_column + 1
            return [
                (self.foreign, "this is not a line of 'bgpdump -m'"),
                (cut_short, "the line is cut short"),
            ]
        if guard is None or not (cells.counts > guard).any():
            return []
        beyond = cells.array(cells.column(guard))
        rows = np.strings.isdigit(np.strings.lstrip(beyond, b"ASas")) | np.strings.startswith(beyond, b"{")
        return [(rows, "another number follows the origin, unlike in the first row; which is the origin?")]

    def _settle(self, row: int, *, parsed: bool) -> int | str | None:
        """The origin (as text for an AS_SET), or None for a line that is no route. Raises if it is bad."""
        cells, layout = self.cells, self.layout
        line = cells.text_at(cells.lines, row)
        if line == layout.header or not has_content(line):
            return None
        for rows, why in self.flaws:
            if rows[row]:
                raise InvalidInputError(why)
        prefix, origin = cells.text_at(self.prefixes, row), cells.text_at(self.origins, row)
        if not prefix:
            raise InvalidInputError("the prefix is missing")
        parse_prefix(prefix)
        if not parsed:
            raise InvalidInputError(f"there are stray characters around the prefix: {prefix[:80]!a}")
        if layout.origin is None and self.paths is not None:
            origin = self._origin_of_path(row, cells.text_at(self.paths, row)) or origin
        if not origin:
            raise InvalidInputError("the origin is missing")
        number = parse_origin(origin)
        return "{" + ",".join(re.findall(r"\d+", origin)) + "}" if number is None else number

    def _origin_of_path(self, row: int, path: str) -> str | None:
        if found := _FINAL_SET.search(path):
            return found[0]
        if self.layout.neighbor is None or not (path == "" or path.endswith((")", "]"))):
            return None
        if self.layout.path is not None and self.cells.counts[row] <= self.layout.path:
            raise InvalidInputError("the path is missing")
        # The route has not left the AS or confederation where it began, which is the peer's (RFC 6811).
        return str(parse_asn(self.cells.text_at(self.cells.column(self.layout.neighbor), row)))
