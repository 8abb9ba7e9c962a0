"""The one way in for route files. It unpacks a file, recognises it by its content, and picks the reader.

Memory does not grow with the file, except for a JSON document. A file without a single route is an error,
since "0 routes" would pass for "nothing is invalid".
"""

import codecs
import io
import json
import logging
import os
import re
import select
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from typing import IO, TypeAlias, cast

from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.concurrency.threads import serial_executor
from rpki_supervisor.model.errors import InvalidInputError, ResourceLimitError
from rpki_supervisor.model.text.asns import AsnLike, parse_asn
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.text.urls import refuse_url
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.readers.compression import is_packed, unpacked
from rpki_supervisor.readers.routes.column_names import meanings
from rpki_supervisor.readers.routes.mrt import is_mrt, read_mrt
from rpki_supervisor.readers.routes.route_json import read_json
from rpki_supervisor.readers.routes.route_list import MAX_LINE, read_route_list
from rpki_supervisor.readers.routes.route_parquet import read_parquet
from rpki_supervisor.readers.routes.route_rows import ReadOptions, RouteRows, gathered

RouteFile: TypeAlias = str | os.PathLike[str] | IO[bytes]

BLOCK_BYTES = 1 << 20
_PIPE_PATIENCE = 0.05
"""The longest that lines from a pipe wait for others to fill their block, in seconds."""
_BLOCKS_AHEAD = 32
_HEAD_BYTES = 8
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

    It blocks until the file is read, and holds only the distinct routes in memory. The formats, the
    options and the errors are those of `iter_routes`.
    """
    batches = iter_routes(path, columns=columns, local_asn=local_asn, on_bad_row=on_bad_row, on_note=on_note)
    return distinct_routes(batch.routes for batch in batches)


def distinct_routes(batches: Iterator[Routes]) -> Routes:
    """The distinct routes of all `batches`. Repeats are dropped on the way, so that they fill no memory."""
    parts: list[Routes] = []
    waiting = 0
    for routes in batches:
        parts.append(routes)
        waiting += len(routes)
        if waiting > max(len(parts[0]), 2_000_000):
            parts, waiting = [Routes.concat(parts).distinct()], 0
    return Routes.concat(parts).distinct()


def iter_routes(
    path: RouteFile,
    *,
    columns: Sequence[str] | None = None,
    local_asn: AsnLike | None = None,
    on_bad_row: Callable[[str], None] | None = None,
    on_note: Callable[[str], None] | None = None,
) -> Iterator[RouteRows]:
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
    name = ""
    if isinstance(path, str | os.PathLike):
        refuse_url(path, "a route file", InvalidInputError)
        name = f"{printable(str(path))}: "
    if isinstance(path, io.TextIOBase):
        raise InvalidInputError("open the file for reading bytes, with mode 'rb'")
    if columns is not None:
        named = meanings(columns)
        if "prefix" not in named or not named.keys() & {"origin", "path"}:
            raise InvalidInputError("--columns has to name 'prefix', and 'asn' or 'path'")
    options = ReadOptions(
        columns=columns,
        local_asn=None if local_asn is None else parse_asn(local_asn),
        on_bad_row=on_bad_row,
        on_note=on_note or (lambda note: _log.warning("%s%s", name, note)),
    )
    with ExitStack() as stack:
        file = stack.enter_context(open(path, "rb")) if isinstance(path, str | os.PathLike) else path
        if isinstance(file, io.RawIOBase):
            file = io.BufferedReader(file)
            stack.callback(file.detach)
        try:
            yield from _checked(_read(cast(io.BufferedIOBase, file), options, stack), options)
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


def _read(file: io.BufferedIOBase, options: ReadOptions, stack: ExitStack) -> Iterator[RouteRows]:
    blocks = _blocks(file)
    if file.seekable():
        start, magic = file.tell(), file.read(_HEAD_BYTES)
        file.seek(start)
        if start == 0 and magic.startswith(_PARQUET_MAGIC):
            return read_parquet(cast(IO[bytes], file), options)
        if is_packed(magic):
            blocks = stack.enter_context(closing(_ahead(blocks)))
    head, blocks = _peek(blocks, lambda head: len(head) >= _HEAD_BYTES)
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


def _blocks(file: io.BufferedIOBase) -> Iterator[bytes]:
    """The unpacked content in blocks of `BLOCK_BYTES`. Those of a slow pipe are smaller, and come sooner."""
    is_pipe = not file.seekable()
    held, deadline = bytearray(), 0.0
    for piece in unpacked(file):
        if not held:
            deadline = monotonic() + _PIPE_PATIENCE
        held += piece
        while len(held) >= BLOCK_BYTES or (held and is_pipe and not _has_more(file, deadline)):
            yield bytes(memoryview(held)[:BLOCK_BYTES])
            del held[:BLOCK_BYTES]
            deadline = monotonic() + _PIPE_PATIENCE
    if held:
        yield bytes(held)


def _ahead(blocks: Iterator[bytes]) -> Generator[bytes, None, None]:
    """The same blocks, made by another thread. Unpacking takes longer than decoding, and needs no GIL."""
    pool = serial_executor("unpack")
    try:
        coming = deque(pool.submit(next, blocks, b"") for _ in range(_BLOCKS_AHEAD))
        while block := coming.popleft().result():
            coming.append(pool.submit(next, blocks, b""))
            yield block
    finally:
        pool.shutdown(cancel_futures=True)


def _has_more(pipe: io.BufferedIOBase, deadline: float) -> bool:
    patience = deadline - monotonic()
    try:
        return patience > 0 and bool(select.select([pipe], [], [], patience)[0])
    except (OSError, ValueError):  # Windows cannot wait for a pipe, and not every stream has a descriptor.
        return False
