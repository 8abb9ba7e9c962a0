"""The bytes of a route file, unpacked, in blocks.

Unpacking takes longer than decoding, and needs no GIL. So a packed file is unpacked by a thread, which starts
as soon as the file is opened and stays a bounded number of blocks ahead. This module imports little, so that
a command can start that thread first and then import the rest of the program.
"""

import io
import os
import select
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, NamedTuple, TypeAlias, cast

from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.concurrency.threads import serial_executor
from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.text.urls import refuse_url
from rpki_supervisor.readers.compression import is_packed, unpacked

RouteFile: TypeAlias = str | os.PathLike[str] | IO[bytes]

BLOCK_BYTES = 1 << 20
HEAD_BYTES = 8
_PIPE_PATIENCE = 0.05
"""The longest that lines from a pipe wait for others to fill their block, in seconds."""
_BLOCKS_AHEAD = 32


class RouteBytes(NamedTuple):
    """An open route file."""

    file: IO[bytes]
    blocks: Iterator[bytes]
    head: bytes
    """The first bytes of a file that can seek and stands at its start. For any other it is empty."""


@contextmanager
def opened(path: RouteFile) -> Iterator[RouteBytes]:
    """Open a path, or take a file that is open and leave it open. Raises `OSError`."""
    if isinstance(path, io.TextIOBase):
        raise InvalidInputError("open the file for reading bytes, with mode 'rb'")
    with ExitStack() as stack:
        if isinstance(file := path, str | os.PathLike):
            refuse_url(file, "a route file", InvalidInputError)
            file = stack.enter_context(open(file, "rb"))
        if isinstance(file, io.RawIOBase):
            file = io.BufferedReader(file)
            stack.callback(file.detach)
        blocks, start, head = _blocks(cast(io.BufferedIOBase, file)), 0, b""
        if file.seekable():
            start, head = file.tell(), file.read(HEAD_BYTES)
            file.seek(start)
            if is_packed(head):
                blocks = _ahead(blocks, stack)
        yield RouteBytes(file, blocks, b"" if start else head)


def _blocks(file: io.BufferedIOBase) -> Iterator[bytes]:
    """The unpacked content in blocks of `BLOCK_BYTES`. Those of a slow pipe are smaller, and come sooner."""
    is_pipe = not file.seekable()
    held, deadline = bytearray(), 0.0
    # Few large steps, since the thread that unpacks has to wait for the GIL several times in each.
    for piece in unpacked(file, BLOCK_BYTES):
        if not held:
            deadline = monotonic() + _PIPE_PATIENCE
        held += piece
        while len(held) >= BLOCK_BYTES or (held and is_pipe and not _has_more(file, deadline)):
            yield bytes(memoryview(held)[:BLOCK_BYTES])
            del held[:BLOCK_BYTES]
            deadline = monotonic() + _PIPE_PATIENCE
    if held:
        yield bytes(held)


def _ahead(blocks: Iterator[bytes], stack: ExitStack) -> Iterator[bytes]:
    """The same blocks, made by a thread that starts now and ends with `stack`."""
    pool = serial_executor("unpack")
    stack.callback(pool.shutdown, cancel_futures=True)
    coming = deque(pool.submit(next, blocks, b"") for _ in range(_BLOCKS_AHEAD))

    def take() -> bytes:
        coming.append(pool.submit(next, blocks, b""))
        return coming.popleft().result()

    return iter(take, b"")


def _has_more(pipe: io.BufferedIOBase, deadline: float) -> bool:
    patience = deadline - monotonic()
    try:
        return patience > 0 and bool(select.select([pipe], [], [], patience)[0])
    except (OSError, ValueError):  # Windows cannot wait for a pipe, and not every stream has a descriptor.
        return False
