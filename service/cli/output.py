"""Writing results to standard output, and everything else to standard error.

Text from a source or a file may hold control characters or markup. It is always shown as plain text.
"""

import json
import logging
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.service import LOG_FORMAT

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.text import Text

LOGGER = "rpki_supervisor"
PIPE_CLOSED = 141
"""What a shell reports for a program that SIGPIPE ended."""

_STYLES = {
    **dict.fromkeys(("valid", "healthy"), "bold green"),
    **dict.fromkeys(("not-found", "unknown", "degraded", "not-loaded", "pinned"), "bold yellow"),
    **dict.fromkeys(("invalid", "failed", "expired"), "bold red"),
}
_NOUNS = {"vrps": "VRP", "router_keys": "router key", "aspas": "ASPA"}


def write(data: str | bytes) -> None:
    """Write to standard output at once. If its reader has gone, the command ends without a word."""
    if isinstance(data, str):
        data = data.encode(sys.stdout.encoding, "backslashreplace")
    try:
        # Under PYTHONUNBUFFERED this is a raw stream, which may take only a part.
        rest = memoryview(data)
        while rest:
            rest = rest[sys.stdout.buffer.write(rest) :]
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python flushes again as it exits, and would complain.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise typer.Exit(PIPE_CLOSED) from None
        raise


def write_json(value: object) -> None:
    write(json.dumps(value, indent=2) + "\n")


def replace_file(path: Path, chunks: Iterable[bytes]) -> None:
    """Write `path` so that a reader sees its old content or the whole of the new. Raises `OSError`."""
    if path.exists() and not path.is_file():
        with open(path, "wb") as device:
            device.writelines(chunks)
        return
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.new")
    try:
        with open(draft, "xb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def warn(message: str, label: str = "warning") -> None:
    lines = (printable(line, 2000) for line in message.split("\n"))
    print(f"{label}:", "\n".join(lines), file=sys.stderr)


def set_up_logging(verbose: bool) -> None:
    """Log to standard error if `verbose`. Otherwise a command says in its own words what went wrong."""
    logger = logging.getLogger(LOGGER)
    handler = logging.StreamHandler() if verbose else logging.NullHandler()
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    logger.handlers = [handler]
    logger.setLevel(logging.INFO if verbose else logging.NOTSET)


def console(*, stderr: bool = False) -> "Console":
    """Make a console that reads no markup, and folds lines only for a terminal."""
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 10_000
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def show(*parts: "RenderableType") -> None:
    """Write each part on lines of its own."""
    target = console()
    with target.capture() as captured:
        for part in parts:
            target.print(part)
    write("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))


def text(*parts: "str | Text", style: str = "") -> "Text":
    """The parts joined, with the control characters of plain ones spelt out."""
    from rich.text import Text

    return Text.assemble(*(printable(p, 2000) if isinstance(p, str) else p for p in parts), style=style)


def state(word: str) -> "Text":
    """A verdict or the state of a source, in its colour."""
    return text(str(word), style=_STYLES.get(word, ""))


def table(
    rows: Iterable[Sequence["str | Text"]], head: Sequence[str] = (), right: Sequence[int] = ()
) -> "RenderableType":
    """Indented columns without rules. Those numbered in `right` are aligned to the right."""
    from rich.padding import Padding
    from rich.table import Table

    cells = [[text(cell) for cell in row] for row in rows]
    grid = Table(box=None, show_header=bool(head), header_style="dim", pad_edge=False)
    for index, name in enumerate(head or [""] * max(map(len, cells), default=0)):
        grid.add_column(name, justify="right" if index in right else "left", overflow="fold")
    for row in cells:
        grid.add_row(*row)
    return Padding(grid, (0, 0, 0, 2), expand=False)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def records(counts: Mapping[str, int]) -> str:
    """Put counts into words, such as "723,524 VRPs, 100 ASPAs"."""
    shown = [counted(number, _NOUNS[name]) for name, number in counts.items() if number or name == "vrps"]
    return ", ".join(shown) or "no records"


def span(seconds: float | None) -> str:
    """A length of time, roughly."""
    if seconds is None:
        return "-"
    for unit, size in ("d", 86400), ("h", 3600), ("min", 60):
        if abs(seconds) >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{round(seconds)} s"
