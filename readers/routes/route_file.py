"""The one way in for route files. It recognises a file by its content, and picks the reader.

Memory does not grow with the file, except for a JSON document. A file without a single route is an error,
since "0 routes" would pass for "nothing is invalid".
"""

import codecs
import io
import json
import logging
import os
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import chain

from rpki_supervisor.model.errors import InvalidInputError, ResourceLimitError
from rpki_supervisor.model.text.asns import AsnLike, parse_asn
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.readers.routes.column_names import meanings
from rpki_supervisor.readers.routes.current_routes import current_routes
from rpki_supervisor.readers.routes.mrt import is_mrt, read_mrt
from rpki_supervisor.readers.routes.route_bytes import HEAD_BYTES, RouteBytes, RouteFile, opened
from rpki_supervisor.readers.routes.route_json import read_json
from rpki_supervisor.readers.routes.route_list import MAX_LINE, read_route_list
from rpki_supervisor.readers.routes.route_parquet import read_parquet
from rpki_supervisor.readers.routes.route_rows import ReadOptions, RouteRows, gathered

_PARQUET_MAGIC = b"PAR1"
_FIRST_LINES = re.compile(rb"[\s\[{]*+.+\n")
"""Enough of a text to tell JSON from a route list, and JSON lines from a document."""
_JSON_START = re.compile(rb'\s*+(\{\s*+["}]|\[\s*+[{\["\]])')

_log = logging.getLogger(__name__)


def read_routes(
    path: RouteFile,
    *,
    columns: Sequence[str] | None = None,
    local_asn: AsnLike | None = None,
    on_bad_row: Callable[[str], None] | None = None,
    on_note: Callable[[str], None] | None = None,
) -> Routes:
    """Read the distinct pairs of prefix and origin in a route file, sorted, ready for `validate_many`.

    If a router has appended several MRT dumps of one table to the file, only the newest of them counts.

    It blocks until the file is read, and holds only the distinct routes in memory. The formats, the
    options and the errors are those of `iter_routes`.
    """
    batches = iter_routes(path, columns=columns, local_asn=local_asn, on_bad_row=on_bad_row, on_note=on_note)
    return current_routes(batches)


def iter_routes(
    path: RouteFile,
    *,
    columns: Sequence[str] | None = None,
    local_asn: AsnLike | None = None,
    on_bad_row: Callable[[str], None] | None = None,
    on_note: Callable[[str], None] | None = None,
) -> Generator[RouteRows, None, None]:
    """Stream every route of a file in batches, in the file's order, with its AS path and peer if it has any.

    `path` may also be a file that is open for reading bytes, such as a pipe. The format is recognised by
    the content: an MRT dump, a route list, JSON, JSON lines or Parquet, plain or packed with gzip, bzip2
    or xz. `columns` names the columns in order, in place of the file's own names. `local_asn` is the
    origin of the routes that a router made itself, for which its dump names no AS.

    Iterating blocks on the file. A packed file is unpacked by a thread, which ends with the iterator.
    It raises `OSError` if the file cannot be read, `ResourceLimitError` past
    a limit, and `InvalidInputError` for a file that is truncated, ambiguous or without a route, and for a
    bad row. The batches before an error are then not the whole file. With `on_bad_row`, a bad row is
    skipped, and the function gets the message. `on_note` hears of what else is passed over, such as a
    title or an unknown type of MRT record; by default that is logged as a warning.
    """
    name = f"{printable(str(path))}: " if isinstance(path, str | os.PathLike) else ""
    on_note = on_note or (lambda note: _log.warning("%s%s", name, note))
    options = read_options(columns, local_asn, on_bad_row, on_note)
    with opened(path) as source:
        yield from routes_in(source, options, name)


def read_options(
    columns: Sequence[str] | None,
    local_asn: AsnLike | None,
    on_bad_row: Callable[[str], None] | None,
    on_note: Callable[[str], None],
) -> ReadOptions:
    """The options of `iter_routes`, checked. Raises `InvalidInputError`."""
    if columns is not None:
        named = meanings(columns)
        if "prefix" not in named or not named.keys() & {"origin", "path"}:
            raise InvalidInputError("--columns has to name 'prefix', and 'asn' or 'path'")
    asn = None if local_asn is None else parse_asn(local_asn)
    return ReadOptions(columns=columns, local_asn=asn, on_bad_row=on_bad_row, on_note=on_note)


def routes_in(source: RouteBytes, options: ReadOptions, name: str) -> Iterator[RouteRows]:
    """As `iter_routes`, for a file that has been opened. The message of each error starts with `name`."""
    try:
        yield from _checked(_read(source, options), options)
    except (InvalidInputError, ResourceLimitError) as error:
        raise type(error)(f"{name}{error}") from None


def _checked(batches: Iterator[RouteRows], options: ReadOptions) -> Iterator[RouteRows]:
    routes = own = 0
    for rows in filter(len, batches):
        routes += len(rows)
        own += len(rows.without_known_origin())
        yield rows
    if not routes:
        raise InvalidInputError("no route found")
    if own:
        options.on_note(
            f"the router made {own:,} of the routes itself, and gives AS0 as their origin;"
            " name its real AS with --local-as"
        )


def _read(source: RouteBytes, options: ReadOptions) -> Iterator[RouteRows]:
    if source.head.startswith(_PARQUET_MAGIC):
        return read_parquet(source.file, options)
    head, blocks = _peek(source.blocks, lambda head: len(head) >= HEAD_BYTES)
    if is_mrt(head):
        return read_mrt(blocks, options)
    if head.startswith(_PARQUET_MAGIC):
        # Parquet has its table of contents at the end, so one that is piped or packed is read into memory.
        return read_parquet(io.BytesIO(gathered(blocks)), options)
    text = _as_utf8(blocks, json.detect_encoding(head))
    head, text = _peek(text, lambda head: len(head) > MAX_LINE or _FIRST_LINES.match(head))
    return read_json(head, text, options) if _JSON_START.match(head) else read_route_list(text, options)


def _as_utf8(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("replace"), translate=True)
    for block in chain(blocks, [b""]):
        text = decoder.decode(block, final=not block)
        # Text from a web page has no-break spaces, and files that were joined have a BOM in the middle.
        yield text.replace("\xa0", " ").replace("\ufeff", "").encode()


def _peek(blocks: Iterator[bytes], enough: Callable[[bytes], object]) -> tuple[bytes, Iterator[bytes]]:
    """The start of `blocks`, until it is `enough` or they end, and all the blocks again."""
    head = b""
    for block in blocks:
        head += block
        if enough(head):
            break
    return head, chain([head], blocks)
