"""Fetches the bytes of an export, from a file or a URL.

A fetch gives the whole document or raises. It keeps within a `Budget` of time and size, and can be cancelled.
"""

import os
import stat
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from rpki_supervisor.model.errors import TransportError
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.transports.budget import Budget, Fetched, Validators
from rpki_supervisor.transports.cancel import Cancel
from rpki_supervisor.transports.failures import describe

if TYPE_CHECKING:
    from rpki_supervisor.config.schema.client import JsonSource

# A usual export is read in one call, with no copy.
_FILE_STEP: Final = 128 << 20


def fetch(
    source: "JsonSource",
    *,
    validators: Validators | None = None,
    max_bytes: int,
    cancel: Cancel,
    progress: Callable[[int], None] = lambda _: None,
) -> Fetched | None:
    """Read a source's whole document, or return `None` if the server says that `validators` still hold.

    Blocks for at most `request_timeout`. `progress` is told the number of bytes so far. Raises
    `TransportError` (`Cancelled` is one) or `ResourceLimitError`, with no credential in them or behind them.
    """
    budget = Budget(max_bytes, source.request_timeout, cancel, progress)
    if not source.is_url:
        return read_file(source.location, budget)
    from rpki_supervisor.transports.http import get

    return get(source, validators, budget)


def read_file(path: str | os.PathLike[str], budget: Budget) -> Fetched:
    """Read a regular file that holds still meanwhile. Raises `TransportError` or `ResourceLimitError`."""
    name = printable(os.fspath(path))
    budget.check()
    try:
        # Checked before opening, which can itself act on a device, and after, in case of a swap.
        _require_regular(os.stat(path), name)
        with open(path, "rb", buffering=0, opener=_open_without_waiting) as file:
            before = _require_regular(os.fstat(file.fileno()), name)
            budget.check(before.st_size)
            pieces, size = [], 0
            while size < before.st_size and (piece := file.read(min(before.st_size - size, _FILE_STEP))):
                pieces.append(piece)
                size += len(piece)
                budget.progress(size)
                budget.check()
            after = os.fstat(file.fileno())
    except (OSError, ValueError) as error:
        raise TransportError(f"cannot read {name}: {describe(error)}") from None
    if not size == before.st_size == after.st_size or before.st_mtime_ns != after.st_mtime_ns:
        raise TransportError(f"{name} changed while it was being read")
    return Fetched(b"".join(pieces), after.st_mtime)


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _require_regular(info: os.stat_result, name: str) -> os.stat_result:
    if not stat.S_ISREG(info.st_mode):
        kind = "a directory" if stat.S_ISDIR(info.st_mode) else "a pipe, socket or device"
        raise TransportError(f"cannot read {name}: it is {kind}, not a regular file")
    return info
