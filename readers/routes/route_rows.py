"""The batches that every reader of route files yields, and how cells of text become such a batch.

Route lists, JSON and Parquet all end in a table of cells, so the rules for a row are written once, here.
A row is read rightly or refused. Columns are parsed whole, and only the few rows that this leaves
unexplained, such as those with an AS_SET, are looked at one by one.
"""

import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.errors import InvalidInputError, ResourceLimitError
from rpki_supervisor.model.tables.vrp_keys import Indices
from rpki_supervisor.model.text.asns import BAD_ASN, NO_ORIGIN, parse_asn, parse_asns, parse_origin
from rpki_supervisor.model.text.columns import Column, shown
from rpki_supervisor.model.text.prefixes import LENGTHS, Prefixes, parse_prefix, parse_prefixes
from rpki_supervisor.model.validate.paths import Paths, parse_path
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.readers.routes.column_names import RouteColumns, named_columns

MAX_DOCUMENT = 1 << 30
MAX_COLUMNS = 200
"""Columns past these are never a part of the route."""

_THOUSANDS = re.compile(r"\d{1,3}\.\d{3}")
_NETMASK = re.compile(r"255(\.\d+){3}")
_LIST_TO_PATH = str.maketrans("[]", "{}", "'\"")
_WITHDRAWALS = frozenset(("w", "withdraw", "withdrawn", "withdrawal"))


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options of `iter_routes`, as the reader of each format takes them."""

    columns: Sequence[str] | None
    local_asn: int | None
    on_bad_row: Callable[[str], None] | None
    on_note: Callable[[str], None]

    def refuse(self, place: str, why: object) -> None:
        """Raise `InvalidInputError` for a bad row, unless the caller wants to hear of it and go on."""
        if self.on_bad_row is None:
            raise InvalidInputError(f"{place}: {why}") from None
        self.on_bad_row(f"{place}: {why}")


class PathSource(Protocol):
    """The AS paths of a batch, which are only worked out if somebody asks for them."""

    def texts(self, rows: Indices) -> list[str]: ...
    def parse(self) -> Paths: ...


class TableDump(NamedTuple):
    """One dump of a routing table in an MRT file. It reaches from its table of peers to the next one."""

    table: bytes
    """The router's BGP identifier and the table's name."""
    time: int
    record: int
    """The number of its first record."""


@dataclass(frozen=True, eq=False, repr=False)
class RouteRows:
    """Some consecutive routes of a file, as `iter_routes` yields them. Each column has one entry a route."""

    routes: Routes
    """The prefixes and origins, ready for `validate_many`."""
    peer_asns: NDArray[np.int64] | None
    """The AS that each route was heard from, or `None` if the file does not say. A bad cell is negative."""
    positions: Indices
    """The number of the line, record or row that each route stands in, counting from 1."""
    unit: str
    """What `positions` counts: "line", "record" or "row"."""
    as_sets: dict[int, str] = field(default_factory=dict)
    """The text of each origin that is an AS_SET, by its place in the batch."""
    path_source: PathSource | None = None
    written_prefixes: NDArray[np.bytes_] | None = None
    table_dumps: Sequence[TableDump] = ()

    def __len__(self) -> int:
        return len(self.routes)

    def __repr__(self) -> str:
        return f"<RouteRows: {len(self)}>"

    @cached_property
    def paths(self) -> Paths | None:
        """The AS paths, ready for `verify_paths`, or `None` if the file has only origins."""
        return None if self.path_source is None else self.path_source.parse()

    def path_texts(self, rows: Indices | None = None) -> list[str] | None:
        """The AS paths as text, with their prepends and AS_SETs: all of them, or those at `rows`."""
        if self.path_source is None:
            return None
        return self.path_source.texts(np.arange(len(self)) if rows is None else rows)

    def without_known_origin(self) -> Indices:
        """The routes that the dumping router made itself, if nobody has said what its AS is."""
        if self.peer_asns is None:
            return np.empty(0, np.intp)
        return np.flatnonzero((self.peer_asns == 0) & (self.routes.origins == 0))

    def prefix_bytes(self, rows: Indices) -> list[bytes]:
        """The prefixes at `rows`, as a route list wrote them, and otherwise in their canonical form."""
        if self.written_prefixes is None:
            return list(map(str.encode, self.routes.prefixes.take(rows).texts()))
        written: list[bytes] = self.written_prefixes[rows].tolist()
        return written


class CellTable(ABC):
    """Rows of cells. Each format says how to get at its cells, and may give faster ways than these."""

    def __init__(self, width: int) -> None:
        self.width = width

    @abstractmethod
    def values(self, column: int, rows: Indices) -> list[Any]:
        """The cells as Python values. A cell that is absent is `None` or empty."""

    def whole(self, column: int, rows: Indices) -> Column:
        """The cells in the form that `parse_prefixes` and `parse_asns` read fastest."""
        return self.values(column, rows)

    def paths(self, column: int, rows: Indices) -> list[str | None]:
        """The cells as the text of AS paths."""
        return list(map(path_text, self.values(column, rows)))

    def path_ends(self, column: int, rows: Indices) -> Column:
        """The last word of each path."""
        return [(path or "").rpartition(" ")[2] for path in self.paths(column, rows)]

    def named_columns(self, names: Sequence[str], rows: Indices) -> RouteColumns:
        """What the columns hold, going by their names and by the first value of each."""
        return named_columns(
            names,
            lambda column: next((str(cell) for cell in self.values(column, rows) if cell is not None), ""),
        )


def gathered(blocks: Iterator[bytes]) -> bytes:
    """All of `blocks`, for a format that cannot be streamed. Raises `ResourceLimitError`."""
    whole = io.BytesIO()
    for block in blocks:
        whole.write(block)
        if whole.tell() > MAX_DOCUMENT:
            raise ResourceLimitError(
                f"a file that cannot be streamed is limited to {MAX_DOCUMENT:,} bytes; use JSON lines or MRT"
            )
    return whole.getvalue()


def path_text(cell: object) -> str | None:
    """The text of a path that may be a list, or a list as Python prints it. Inner lists are AS_SETs."""
    if cell is None:
        return None
    text = str(cell)
    if text[:1] + text[-1:] == "[]" or (text[:1] + text[-1:] == "()" and "," in text):
        text = text[1:-1].translate(_LIST_TO_PATH)
        if "{" not in text:
            return " ".join(text.replace(",", " ").split())
        return " ".join(word.replace(" ", "") for word in re.findall(r"\{[^{}]*\}|[^\s,]+", text))
    return text


class _WrittenPaths(NamedTuple):
    table: CellTable
    column: int
    rows: Indices
    origins: NDArray[np.int64]

    def texts(self, rows: Indices) -> list[str]:
        return [path or "" for path in self.table.paths(self.column, self.rows[rows])]

    def parse(self) -> Paths:
        paths = Paths.parse(self.texts(np.arange(len(self.rows))), errors="mark")
        # A path that is empty originates in its peer, which `Paths.parse` cannot know.
        np.copyto(paths.origin_codes, self.origins, where=paths.origin_codes == NO_ORIGIN)
        return paths


class RowParser:
    """Turns the tables of one file into batches, in the file's order."""

    def __init__(self, unit: str, options: ReadOptions) -> None:
        self.unit, self._options = unit, options
        self._dots_are_asdot = False

    def parse(
        self,
        table: CellTable,
        columns: RouteColumns,
        rows: Indices,
        positions: Indices,
        faults: dict[int, str] | None = None,
    ) -> RouteRows:
        """The routes in `rows` of `table`. `positions` and `faults` are by row of the table.

        `faults` are the rows that the format's own reader has found to be bad, each with the reason.
        """
        if columns.type is not None:
            types = table.values(columns.type, rows)
            rows = rows[np.array([str(kind).lower() not in _WITHDRAWALS for kind in types], bool)]
        written = _prefix_cells(table, columns, rows)
        prefixes = parse_prefixes(written)
        faults = _lengths_elsewhere(table, columns, rows, prefixes) | (faults or {})
        peers = None if columns.peer is None else parse_asns(table.whole(columns.peer, rows))
        ends = None if columns.path is None else parse_asns(table.path_ends(columns.path, rows))
        origins = ends if columns.origin is None else parse_asns(table.whole(columns.origin, rows))
        assert origins is not None
        if columns.origin is not None:
            faults |= self._thousands(table, columns.origin, rows, origins)
        unusual = (prefixes.family == 0) | (origins < 0) | np.isin(rows, list(faults))
        if ends is not None:
            unusual |= (ends >= 0) & (ends != origins)

        places, as_sets = np.flatnonzero(unusual), {}
        absent: list[Any] = [None] * len(places)
        cells = zip(
            places.tolist(),
            absent if columns.origin is None else table.values(columns.origin, rows[places]),
            absent if columns.path is None else table.paths(columns.path, rows[places]),
            strict=True,
        )
        for at, origin, path in cells:
            try:
                if why := faults.get(rows[at]):
                    raise InvalidInputError(why)
                if not prefixes.family[at]:
                    raise _bad_prefix(_prefix_texts(table, columns, rows[at : at + 1])[0])
                found = self._origin(origin, path, None if peers is None else int(peers[at]))
            except InvalidInputError as error:
                self._options.refuse(f"{self.unit} {positions[rows[at]]}", error)
                found = BAD_ASN
            if isinstance(found, str):
                as_sets[at], found = found, NO_ORIGIN
            origins[at] = found

        as_written = written if isinstance(written, np.ndarray) else None
        if len(kept := np.flatnonzero(origins != BAD_ASN)) < len(rows):
            rows, prefixes, origins = rows[kept], prefixes.take(kept), origins[kept]
            peers = None if peers is None else peers[kept]
            as_written = None if as_written is None else as_written[kept]
            as_sets = dict(zip(kept.searchsorted(list(as_sets)).tolist(), as_sets.values(), strict=True))
        paths = None if columns.path is None else _WrittenPaths(table, columns.path, rows, origins)
        routes = Routes(prefixes, origins)
        return RouteRows(routes, peers, positions[rows], self.unit, as_sets, paths, as_written)

    def _origin(self, cell: object, path: str | None, peer: int | None) -> int | str:
        """The origin of one row, as text if it is an AS_SET."""
        if isinstance(cell, list) and (len(cell) == 1 or path is not None):
            cell = cell[0] if len(cell) == 1 else None
        if cell is None or cell == "" or cell != cell:
            if path is None:
                raise InvalidInputError("the origin is missing")
            return self._origin_of_path(path, peer)
        origin = parse_origin(cell)
        end = (path or "").rpartition(" ")[2]
        if origin is None:
            return _set_text(str(cell))
        if end[-1:].isdecimal() and parse_asn(end) != origin:
            raise InvalidInputError(f"the origin could be {origin} or {end}, which ends the path")
        return origin

    def _origin_of_path(self, path: str, peer: int | None) -> int | str:
        origin = parse_path(path, BAD_ASN).origin
        if origin is None:
            return _set_text(path.rpartition("{")[2])
        if origin != BAD_ASN:
            return origin
        # The route has not left the AS or confederation where it began, which is the peer's (RFC 6811).
        home = peer or self._options.local_asn or peer
        if home is None or home < 0:
            raise InvalidInputError("the origin is missing: the path names no AS; give it with --local-as")
        return home

    def _thousands(
        self, table: CellTable, column: int, rows: Indices, asns: NDArray[np.int64]
    ) -> dict[int, str]:
        """The rows whose origin, such as 64.496, could be asdot or a number with a thousands separator.

        The doubt ends with the first large AS number that is written in any other way.
        """
        faults = {}
        for at in () if self._dots_are_asdot else np.flatnonzero(asns >= 1000):
            (cell,) = table.values(column, rows[at : at + 1])
            if not _THOUSANDS.fullmatch(str(cell)):
                self._dots_are_asdot = True
                break
            plain = cell.replace(".", "")
            faults[int(rows[at])] = (
                f"the origin {cell} could be {plain}, or {asns[at]} in asdot; write one of these"
            )
        return faults


def _set_text(text: str) -> str:
    return "{" + ",".join(str(parse_asn(member)) for member in re.findall(r"[\w.]+", text)) + "}"


def _prefix_cells(table: CellTable, columns: RouteColumns, rows: Indices) -> Column:
    cells = table.whole(columns.prefix, rows)
    if columns.length is None or (isinstance(cells, np.ndarray) and (np.strings.find(cells, b"/") > 0).all()):
        return cells
    return _prefix_texts(table, columns, rows)


def _prefix_texts(table: CellTable, columns: RouteColumns, rows: Indices) -> list[Any]:
    prefixes = table.values(columns.prefix, rows)
    if columns.length is None:
        return prefixes
    return [
        f"{prefix}/{str(length).removeprefix('/')}" if prefix and "/" not in str(prefix) else prefix
        for prefix, length in zip(prefixes, table.values(columns.length, rows), strict=True)
    ]


def _bad_prefix(cell: object) -> InvalidInputError:
    if cell is None or cell == "":
        return InvalidInputError("the prefix is missing")
    parse_prefix(cell)
    return InvalidInputError(f"there are stray characters around the prefix: {str(cell)[:80]!a}")


def _lengths_elsewhere(
    table: CellTable, columns: RouteColumns, rows: Indices, prefixes: Prefixes
) -> dict[int, str]:
    """The rows whose address has no length, while another of their cells could be that length."""
    hosts = np.flatnonzero(prefixes.length == np.where(prefixes.family == 4, 32, 128))
    if columns.length is not None or not len(hosts):
        return {}
    hosts = hosts[prefixes.family[hosts] != 0]
    hosts = hosts[
        np.array(["/" not in str(cell) for cell in table.values(columns.prefix, rows[hosts])], bool)
    ]
    faults = {}
    for column in set(range(min(table.width, MAX_COLUMNS))) - columns.explained - {columns.prefix}:
        cells = table.values(column, rows[hosts])
        for row, family, cell in zip(
            rows[hosts].tolist(), prefixes.family[hosts].tolist(), cells, strict=True
        ):
            text = str(cell).removeprefix("/").removesuffix(".0" if str(cell).count(".") == 1 else "")
            if text in LENGTHS[family] or _NETMASK.fullmatch(text):
                faults[row] = (
                    f"the address has no length, and {shown(cell)} could be it; write the prefix as"
                    " 192.0.2.0/24, or name that column 'length', as in --columns prefix,length,asn"
                )
    return faults
