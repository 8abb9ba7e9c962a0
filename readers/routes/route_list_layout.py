"""Which column of a route list holds what, judged from its header and its first route.

Where they leave doubt (`192.0.2.0/24 24 64496`) the list is refused: a guess would give wrong verdicts.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.readers.routes.route_list_cells import ANY, BLANKS, split_line

COMMENT_MARKS = "#%!"
BGPDUMP_TYPES = ("BGP4MP", "TABLE_DUMP")

_SEPARATORS = (b"|", b"\t", b";", b",", BLANKS)
# Header names without case or punctuation, the surest first.
_NAMES = {
    "prefix": "prefix ipprefix routeprefix prefixes pfx cidr route route6 network nlri subnet net",
    "origin": "originasn originas origin asn asnumber asnum autnum as originasns origins",
    "path": "aspath path",
    "neighbor": "peerasn peeras neighborasn neighboras neighbourasn neighbouras peer neighbor neighbour",
    "length": "length prefixlength prefixlen len mask netmask masklen",
    "other": "maxlength maxlen id index count",
}
_TWO_WORDS = re.compile(
    r"\b(as (path|number)|(origin|peer|neighbou?r) asn?|ip prefix|max length|next hop)\b", re.I
)
# These take in malformed values too, so that a bad first row is an error and not a title.
_PREFIX = re.compile(r"[\da-f]*[.:][\w.:]*/-?\w*|\d+(\.\d+){3}|[\da-f:]{0,40}::[\da-f:.]*|(\w+:){7}\w+", re.I)
_DATE = re.compile(r"\d+/\d+/\d+")
_THOUSANDS = re.compile(r"\d{1,3}( \d{3})+")
_ORIGIN = re.compile(r"(AS ?)?[-+]?\d+(\.\d+)?|\{.*\}", re.I)
_HOP = r"(AS)?[-+]?\d+(\.\d+)?"
_PATH = re.compile(rf"[({{\[]?{_HOP}([\s,(){{}}\[\]]+{_HOP})*[)}}\]]?", re.I)
_NO_CONTENT = re.compile(rf"[\s\"']*(?:[{COMMENT_MARKS}]|//)|[\s\"',;|+=\x1a-]*$")
_NAME_THEM = "name the columns in a header such as 'prefix,asn', or with --columns"


@dataclass(frozen=True)
class Layout:
    """Column numbers, from 0. At least one of `origin` and `path` is set."""

    separator: bytes
    prefix: int
    origin: int | None = None
    path: int | None = None
    neighbor: int | None = None
    guard: int | None = None
    """A column in which a number would mean that the origin's column is not the origin after all."""
    path_to_line_end: bool = False
    header: str | None = None
    bgpdump: bool = False


BGPDUMP = Layout(b"|", prefix=5, path=6, neighbor=4, bgpdump=True)


def has_content(line: str) -> bool:
    """False for an empty row, a comment and a ruled line."""
    return not _NO_CONTENT.match(line)


def holds_route(line: str) -> bool:
    """Whether this line is the first of the data, rather than a title or the header."""
    return has_content(line) and (line.startswith(BGPDUMP_TYPES) or bool(_readings(line)))


def names_columns(line: str) -> bool:
    """Whether this line could be a header."""
    return any("prefix" in _named(split_line(line, separator)) for separator in _SEPARATORS)


def resembles_row(line: str, layout: Layout) -> bool:
    """Whether a line above the first route is a route with a broken prefix."""
    cells = split_line(line, layout.separator)
    prefix = _cell(cells, layout.prefix)
    if not prefix[:1].isdigit() or _DATE.fullmatch(prefix):
        return False
    return bool(_PATH.fullmatch(_cell(cells, layout.path if layout.origin is None else layout.origin)))


def find_layout(row: str, above: Sequence[str], columns: Sequence[str] | None = None) -> Layout:
    """The layout of a list whose first route is `row`, under the lines `above`. Raises InvalidInputError."""
    if row.startswith(BGPDUMP_TYPES):
        return BGPDUMP
    refusals = []
    for separator, cells in _readings(row):
        try:
            return _layout(separator, cells, above, columns)
        except InvalidInputError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _readings(row: str) -> list[tuple[bytes, list[str]]]:
    """The ways to split `row` that leave a prefix in a cell of its own."""
    present = [s for s in _SEPARATORS if s == BLANKS or s.decode() in row]
    readings = [(separator, split_line(row, separator)) for separator in present]
    return [(separator, cells) for separator, cells in readings if any(map(_PREFIX.fullmatch, cells))]


def _layout(
    separator: bytes, cells: list[str], above: Sequence[str], columns: Sequence[str] | None
) -> Layout:
    header, names = _header(separator, cells, above)
    if columns is not None:
        names = list(columns)
    named = _named(names)
    if columns is not None and not ("prefix" in named and named.keys() & {"origin", "path"}):
        raise InvalidInputError("--columns has to name 'prefix', and 'asn' or 'path'")
    prefix = named["prefix"][0] if "prefix" in named else _prefix_column(cells)
    if "length" in named and "/" not in _cell(cells, prefix):
        raise InvalidInputError("the length has a column of its own; write prefixes as 192.0.2.0/24")
    if named.keys() & {"origin", "path"}:
        layout = _by_names(Layout(separator, prefix, header=header), cells, named, len(names))
    else:
        taken = {index for indexes in named.values() for index in indexes}
        layout = _by_content(Layout(separator, prefix, header=header), cells, taken)
    if columns is not None:
        return replace(layout, guard=None)
    if layout.origin is not None and layout.path is None and max(len(names), sum(map(bool, cells))) == 2:
        # Two plain columns need no fixed separator, and lists typed by hand have none.
        first = prefix < layout.origin
        return Layout(ANY, prefix=int(not first), origin=int(first), guard=2, header=header)
    return layout


def _header(separator: bytes, cells: list[str], above: Sequence[str]) -> tuple[str | None, list[str]]:
    """The nearest line whose names fit the first route. It may be written as a comment."""
    for line in reversed(above):
        joined = _TWO_WORDS.sub(lambda found: found[0].replace(" ", "_"), line)
        names = split_line(joined.lstrip(COMMENT_MARKS + " "), separator)
        named = _named(names)
        if separator == BLANKS and len(names) > len(cells):
            continue  # Names of several words cannot be matched with their columns.
        if "prefix" in named:
            if _PREFIX.fullmatch(_cell(cells, named["prefix"][0])):
                return line, names
        elif separator != BLANKS and named and len(names) >= len(cells):
            return line, names
    return None, []


def _named(names: Sequence[str]) -> dict[str, list[int]]:
    plain = [re.sub(r"[\W_]", "", name).lower() for name in names]
    found = {
        meaning: [index for word in words.split() for index, name in enumerate(plain) if name == word]
        for meaning, words in _NAMES.items()
    }
    return {meaning: indexes for meaning, indexes in found.items() if indexes}


def _by_names(layout: Layout, cells: list[str], named: dict[str, list[int]], width: int) -> Layout:
    path = named.get("path", [None])[0]
    # In tables of BGP attributes "origin" is IGP, EGP or INCOMPLETE, and "peer" is often an address.
    origin = next((i for i in named.get("origin", ()) if _ORIGIN.fullmatch(_cell(cells, i))), None)
    neighbor = next((i for i in named.get("neighbor", ()) if _ORIGIN.fullmatch(_cell(cells, i))), None)
    if origin is None and path is None:
        origin = named["origin"][0]
    spread = layout.separator == BLANKS and path is not None
    if spread and path != width - 1:
        raise InvalidInputError("between blanks, the path has to be the last column; use commas or '|'")
    if origin is not None and path is not None:
        ends = (cells[path:] if spread else _cell(cells, path).split())[-1:]
        if ends and ends[0].isdigit() and ends[0] != cells[origin].upper().removeprefix("AS"):
            raise _ambiguous("origin", [cells[origin], f"{ends[0]}, which ends the path"])
    guard = width if not spread and width - 1 in (origin, path) else None
    return replace(layout, origin=origin, path=path, neighbor=neighbor, guard=guard, path_to_line_end=spread)


def _by_content(layout: Layout, cells: list[str], taken: set[int]) -> Layout:
    numbers = [i for i, cell in enumerate(cells) if i not in taken and _ORIGIN.fullmatch(cell)]
    paths = [i for i, cell in enumerate(cells) if i not in taken and _PATH.fullmatch(cell)]
    three = layout.prefix == 0 and len(cells) == 3 and 1 in paths and 2 not in taken
    if three and ((layout.separator == b"|" and 2 in paths) or cells[2].startswith(cells[1] + " ")):
        return replace(layout, neighbor=1, path=2)
    if longer := [i for i in paths if i not in numbers and " " in cells[i]]:
        if len(longer) == 1 and not numbers:
            if _THOUSANDS.fullmatch(cell := cells[longer[0]]):
                raise _ambiguous("origin", [cell.replace(" ", ""), f"the end of the path {cell}"])
            return replace(layout, path=longer[0])
        numbers += longer
    elif len(marked := [i for i in numbers if cells[i][:2].upper() == "AS"]) == 1:
        after = marked[0] + 1
        return replace(layout, origin=marked[0], guard=None if after in numbers else after)
    if not numbers:
        raise InvalidInputError(f"there is no AS number among the cells {printable(repr(cells), 100)}")
    if len(numbers) > 1:
        raise _ambiguous("origin", [cells[i] for i in numbers])
    return replace(layout, origin=numbers[0], guard=numbers[0] + 1)


def _prefix_column(cells: list[str]) -> int:
    addresses = [index for index, cell in enumerate(cells) if _PREFIX.fullmatch(cell)]
    found = [index for index in addresses if "/" in cells[index]] or addresses
    if len(found) > 1:
        raise _ambiguous("prefix", [cells[index] for index in found])
    return found[0]


def _ambiguous(what: str, values: list[str]) -> InvalidInputError:
    return InvalidInputError(f"the {what} could be {printable(' or '.join(values), 100)}; {_NAME_THEM}")


def _cell(cells: list[str], index: int | None) -> str:
    return cells[index] if index is not None and index < len(cells) else ""
