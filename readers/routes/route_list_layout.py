"""Which column of a route list holds what, going by its header and its first route.

A guess would give wrong verdicts, so whatever leaves a doubt is refused:

- A column is the origin only if the header says so, or if there is no header and no other reading fits.
- A line above the first route is a title only if it cannot be a header.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.text.prefixes import LENGTHS
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.readers.routes.column_names import NAME_THEM, RouteColumns, meanings, named_columns
from rpki_supervisor.readers.routes.route_list_cells import ANY, BLANKS, split_line

COMMENT_MARKS = "#%!"
BGPDUMP_TYPES = ("BGP4MP", "TABLE_DUMP")

_SEPARATORS = (b"|", b"\t", b";", b",", BLANKS)
_TWO_WORDS = re.compile(
    r"\b(as (path|number)|(origin|peer|neighbou?r) asn?|ip prefix|(max|prefix) length|next hop)\b", re.I
)
# These take in malformed values too, so that a bad first row is an error and not a title.
_PREFIX = re.compile(r"[\da-f]*[.:][\w.:]*/-?\w*|\d+(\.\d+){3}|[\da-f:]{0,40}::[\da-f:.]*|(\w+:){7}\w+", re.I)
_DATE = re.compile(r"\d+/\d+/\d+")
_THOUSANDS = re.compile(r"\d{1,3}([ ,]\d{3})+")
_ORIGIN = re.compile(r"(AS ?)?[-+]?\d+(\.\d+)?|\{.*\}", re.I)
_HOP = r"(AS)?[-+]?\d+(\.\d+)?"
_PATH = re.compile(rf"[({{\['\"]*{_HOP}([\s,(){{}}\[\]'\"]+{_HOP})*[)}}\],'\"]*", re.I)
_PFX2AS_ORIGINS = re.compile(r"[\d.]+([_,][\d.]+)*")
_NO_CONTENT = re.compile(rf"[\s\"']*(?:[{COMMENT_MARKS}]|//)|[\s\"',;|+=\x1a-]*$")
_RIS_WHOIS = re.compile(r"%\s*Format:\s*<origin>\s*<tab>\s*<prefix>\s*<tab>")
_ROUTER_TEXT = re.compile(
    r"^ *(\*|>)|\d +[ie?]$| via [\da-f]+[.:]|unicast \[|^BIRD \d|^BGP (table|routing|router)"
    r"|(status|origin) codes| destinations, |^flags: |next ?hop  ",
    re.I,
)


@dataclass(frozen=True)
class Layout:
    """How the lines of one list are cut into cells, and what the cells mean."""

    separator: bytes
    columns: RouteColumns
    header: str | None = None
    must_hold_no_number: int | None = None
    """The column after the origin. A number there would mean that the origin stands elsewhere in that row."""
    path_to_line_end: bool = False
    pfx2as: bool = False
    """In CAIDA's files, `_` stands between several origins, and `,` between the members of an AS_SET."""


BGPDUMP = Layout(b"|", RouteColumns(prefix=5, path=6, peer=4, explained=frozenset(range(20))))


def has_content(line: str) -> bool:
    """False for an empty row, a comment and a ruled line."""
    return not _NO_CONTENT.match(line)


def holds_route(line: str) -> bool:
    """Whether this line is the first of the data, rather than a title or the header."""
    return has_content(line) and (line.startswith(BGPDUMP_TYPES) or bool(_splits(line)))


def is_router_text(lines: Sequence[str]) -> bool:
    """Whether any of these lines looks like the output of a router's `show` command."""
    return any(_ROUTER_TEXT.search(line.rstrip()) for line in lines if has_content(line))


def resembles_row(line: str, layout: Layout) -> bool:
    """Whether a line above the first route is a route with a broken prefix."""
    cells, columns = split_line(line, layout.separator), layout.columns
    prefix = _cell(cells, columns.prefix)
    if not prefix[:1].isdigit() or _DATE.fullmatch(prefix):
        return False
    return bool(_PATH.fullmatch(_cell(cells, columns.path if columns.origin is None else columns.origin)))


def find_layout(row: str, above: Sequence[str], names: Sequence[str] | None = None) -> Layout:
    """The layout of a list whose first route is `row`, under the lines `above`.

    `names` stands in for the header. Raises `InvalidInputError`.
    """
    if row.startswith(BGPDUMP_TYPES):
        return BGPDUMP
    refusals = []
    for separator, cells in _splits(row):
        header, named = _header(separator, cells, above)
        try:
            if names is not None:
                return replace(_by_names(separator, cells, names), header=header, must_hold_no_number=None)
            if header is not None:
                return _loosened(replace(_by_names(separator, cells, named), header=header), cells, named)
            layout = _by_content(separator, cells)
        except InvalidInputError as refusal:
            refusals.append(refusal)
            continue
        if separator == BLANKS and is_router_text([row]):
            raise InvalidInputError("there is no header")
        for line in above:
            if _could_be_header(line, separator, cells) and not resembles_row(line, layout):
                raise InvalidInputError(
                    f"'{printable(line.strip(), 60)}' above it could be a header, and does not say which"
                    f" column is the origin; if it is a title, put # before it, or else {NAME_THEM}"
                )
        return _loosened(layout, cells, ())
    raise refusals[0]


def _splits(row: str) -> list[tuple[bytes, list[str]]]:
    """The ways to split `row` that leave a prefix in a cell of its own."""
    present = [s for s in _SEPARATORS if s == BLANKS or s.decode() in row]
    splits = [(separator, split_line(row, separator)) for separator in present]
    return [(separator, cells) for separator, cells in splits if any(map(_PREFIX.fullmatch, cells))]


def _names(line: str, separator: bytes) -> list[str]:
    joined = _TWO_WORDS.sub(lambda found: found[0].replace(" ", "_"), line).lstrip(COMMENT_MARKS + " ")
    return split_line(joined, separator)


def _header(separator: bytes, cells: list[str], above: Sequence[str]) -> tuple[str | None, list[str]]:
    """The nearest line whose names fit the first route, and those names. It may be written as a comment."""
    for line in reversed(above):
        if _RIS_WHOIS.match(line):
            return line, ["origin", "prefix", "peers"]
        names, by_blanks = _names(line, separator), separator == BLANKS
        if len(names) == 1 and len(cells) == 2:
            names, by_blanks = _names(line, ANY), True
        named = meanings(names)
        if by_blanks and (len(names) > len(cells) or len(named) < 2):
            continue  # These may be the words of a sentence, or names of several words.
        if "prefix" in named:
            if len(names) > 1 and _PREFIX.fullmatch(_cell(cells, named["prefix"][0])):
                return line, names
        elif named.keys() & {"origin", "path"} and len(names) >= len(cells):
            return line, names
    return None, []


def _could_be_header(line: str, separator: bytes, cells: list[str]) -> bool:
    if not has_content(line):
        return False
    counts = {each: sum(map(bool, _names(line, each))) for each in _SEPARATORS if each != BLANKS}
    if counts.get(separator, 0) > 1 or len(cells) in counts.values():
        return True
    words = _names(line, BLANKS)
    if separator not in (BLANKS, b"\t") or len(words) < 2:
        return False
    return len(words) == len(cells) or "  " in line.strip() or bool(meanings(words))


def _by_names(separator: bytes, cells: list[str], names: Sequence[str]) -> Layout:
    prefix = None if "prefix" in meanings(names) else _prefix_column(cells)
    columns = named_columns(names, lambda index: _cell(cells, index), prefix)
    last = len(names) - 1
    spread = separator == BLANKS and columns.path is not None
    if spread and columns.path != last:
        raise InvalidInputError("between blanks, the path has to be the last column; use commas or '|'")
    if spread and columns.path is not None and columns.path > 1 and _has_optional_numbers(names):
        raise InvalidInputError("between blanks, an empty cell would shift the path; use commas or '|'")
    after = last + 1 if not spread and last in (columns.origin, columns.path) else None
    pfx2as = separator == b"\t" and (columns.prefix, columns.length, columns.origin) == (0, 1, 2)
    return Layout(separator, columns, None, after, path_to_line_end=spread, pfx2as=pfx2as)


def _has_optional_numbers(names: Sequence[str]) -> bool:
    return any(re.fullmatch("med|metric|weight|l[ocal_]*pre?f", name, re.I) for name in names)


def _by_content(separator: bytes, cells: list[str]) -> Layout:
    prefix = _prefix_column(cells)
    numbers = [index for index, cell in enumerate(cells) if _ORIGIN.fullmatch(cell)]
    paths = [index for index, cell in enumerate(cells) if index not in numbers and _PATH.fullmatch(cell)]
    if prefix == 0 and len(cells) == 3 and 1 in numbers:
        has_length = "/" not in cells[0] and cells[1] in LENGTHS[6 if ":" in cells[0] else 4]
        if has_length and separator != b"|" and _PFX2AS_ORIGINS.fullmatch(cells[2]):
            return Layout(separator, RouteColumns(0, length=1, origin=2), must_hold_no_number=3, pfx2as=True)
        hops = cells[2].split()
        is_path = 2 in paths or hops[:1] == [cells[1]] or cells[2].startswith("{")
        if (separator == b"|" and is_path) or (len(hops) > 1 and hops[0] == cells[1]):
            return Layout(separator, RouteColumns(0, peer=1, path=2))
    if len(numbers + paths) > 1:
        raise _ambiguous("origin", [cells[index] for index in sorted(numbers + paths)])
    if numbers:
        return Layout(separator, RouteColumns(prefix, origin=numbers[0]), must_hold_no_number=numbers[0] + 1)
    if not paths or not re.search(r"^\[|\d,? ", path := cells[paths[0]]):
        raise InvalidInputError(f"there is no AS number among the cells {printable(repr(cells), 100)}")
    if _THOUSANDS.fullmatch(path):
        raise _ambiguous("origin", [re.sub(r"\D", "", path), f"the end of the path {path}"])
    return Layout(separator, RouteColumns(prefix, path=paths[0]))


def _loosened(layout: Layout, cells: list[str], names: Sequence[str]) -> Layout:
    """Two plain columns need no fixed separator, and lists that are typed by hand have none."""
    columns = layout.columns
    if columns.origin is None or columns.path is not None or max(len(names), sum(map(bool, cells))) != 2:
        return layout
    first = columns.prefix < columns.origin
    explained = frozenset((0, 1) if names else ())
    columns = RouteColumns(prefix=int(not first), origin=int(first), explained=explained)
    return Layout(ANY, columns, layout.header, must_hold_no_number=2)


def _prefix_column(cells: list[str]) -> int:
    found = [index for index, cell in enumerate(cells) if _PREFIX.fullmatch(cell)]
    if len(found) > 1:
        raise _ambiguous("prefix", [cells[index] for index in found])
    return found[0]


def _ambiguous(what: str, values: list[str]) -> InvalidInputError:
    return InvalidInputError(f"the {what} could be {printable(' or '.join(values), 100)}; {NAME_THEM}")


def _cell(cells: list[str], index: int | None) -> str:
    return cells[index] if index is not None and index < len(cells) else ""
