"""The daemon's log, which can neither stall the daemon nor fill a disk.

Standard error may be a pipe that nobody reads, and a write to it then blocks for ever. Every thread logs, so
one such write would stop routers, sources and the shutdown alike. Clients can also provoke the same line
thousands of times a second. Therefore:

- Only one thread writes to standard error. The others queue their text, and never wait.
- Of lines that differ only in their numbers, only the first few of each minute are written.
- Whatever is left out for either reason is counted, and a later line says so.
"""

import io
import logging
import os
import re
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.concurrency.threads import start_thread
from rpki_supervisor.service import LOG_FORMAT

log = logging.getLogger(__name__)

MAX_QUEUED_BYTES = 2**20
REPEAT_SECONDS = 60.0
MAX_REPEATED_WARNINGS, MAX_REPEATED_NOTES = 20, 200
_MAX_KINDS = 1000
_FLUSH_SECONDS = 1.0
_NUMBERS = re.compile(r"[0-9a-f]*:[0-9a-f:]+|\b[0-9]+\b")
_NEVER_LEFT_OUT = __name__, "rpki_supervisor.remote.admin_requests"
"""The second logger records who changed the config."""


class BackgroundWriter(io.TextIOBase):
    """A text stream that never blocks. A thread copies what is written to a file descriptor."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._queue: deque[bytes] = deque()
        self._queued_bytes = self._lost_lines = 0
        self._changed, self._finishing = threading.Condition(), False
        self._thread = start_thread("log", self._run)

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        with self._changed:
            # Once a line is lost, all are until the queue is empty, so that the gap is in one place.
            if self._lost_lines or self._queued_bytes > MAX_QUEUED_BYTES:
                self._lost_lines += data.count(b"\n")
            else:
                self._queue.append(data)
                self._queued_bytes += len(data)
            self._changed.notify()
        return len(text)

    def finish(self, timeout: float) -> bool:
        """End the thread once the queue is written. Returns whether that happened within `timeout`."""
        with self._changed:
            self._finishing = True
            self._changed.notify()
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while data := self._take():
            # Not through sys.stderr: Python needs that stream's lock to exit, and we may hold it for ever.
            with suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]

    def _take(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._queued_bytes or self._lost_lines or self._finishing)
            if self._lost_lines:
                self._queue.append(
                    f"the log fell behind, and {self._lost_lines:,} lines were lost\n".encode()
                )
            data = b"".join(self._queue)
            self._queue.clear()
            self._queued_bytes = self._lost_lines = 0
        return data


class RepeatFilter(logging.Filter):
    """Lets only the first few lines of each kind pass, until `summarise` starts a new period."""

    def __init__(self, now: Callable[[], float] = monotonic) -> None:
        super().__init__()
        self._now, self._started = now, now()
        self._lock = threading.RLock()
        self._seen: Counter[tuple[int, str]] = Counter()
        self._last_left_out: dict[tuple[int, str], str] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.name in _NEVER_LEFT_OUT:
            return True
        text = record.getMessage()
        kind = record.levelno, _NUMBERS.sub("", text)
        with self._lock:
            if kind not in self._seen and len(self._seen) >= _MAX_KINDS:
                kind = record.levelno, ""
            self._seen[kind] += 1
            if self._seen[kind] <= _allowed(record.levelno):
                return True
            self._last_left_out[kind] = text
        return False

    def summarise(self, *, at_exit: bool = False) -> None:
        """If the period is over, log what was left out in it, and start the next."""
        if not at_exit and self._now() - self._started < REPEAT_SECONDS:
            return
        with self._lock:
            seen, left_out = self._seen, self._last_left_out
            self._seen, self._last_left_out, self._started = Counter(), {}, self._now()
        for (level, pattern), text in left_out.items():
            count = seen[level, pattern] - _allowed(level)
            log.log(level, "%s more lines like this one were left out: %s", f"{count:,}", text)


def _allowed(level: int) -> int:
    return MAX_REPEATED_WARNINGS if level >= logging.WARNING else MAX_REPEATED_NOTES


@contextmanager
def daemon_log() -> Iterator[RepeatFilter]:
    """Take over the process's log and standard error, those of libraries included, for the block."""
    stderr, writer, repeats = sys.stderr, BackgroundWriter(2), RepeatFilter()
    handler = logging.StreamHandler(writer)
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    handler.addFilter(repeats)
    logging.getLogger("rpki_supervisor").setLevel(logging.INFO)
    logging.root.addHandler(handler)
    sys.stderr = writer
    try:
        yield repeats
    finally:
        repeats.summarise(at_exit=True)
        if writer.finish(_FLUSH_SECONDS):  # else even the last words of the process must not wait
            logging.root.removeHandler(handler)
            sys.stderr = stderr
