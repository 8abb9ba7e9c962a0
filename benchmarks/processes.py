"""Child processes that are always ended, and whose output can be waited on."""

import os
import re
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path
from typing import Self


class MissingPeerError(Exception):
    """A program or library to compare with is not installed."""


def find(program: str) -> str:
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin")
    if path is None:
        raise MissingPeerError(f"{program} is not installed")
    return path


def free_port() -> int:
    """A loopback port for a program that cannot be told to pick its own."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def memory_of(pid: int, field: str) -> int:
    """Bytes of a `/proc/PID/status` field: `VmRSS` is resident now, `VmHWM` its peak. Linux only."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


class Process:
    """A running program, as a context manager. `lines` holds what it has written to either stream."""

    def __init__(self, *command: str | int | os.PathLike[str], cwd: Path | None = None) -> None:
        self.lines: list[str] = []
        self._ended = False
        self._changed = threading.Condition()
        self.started_at = time.perf_counter()
        self._child = subprocess.Popen(
            [str(part) for part in command],
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self.pid = self._child.pid
        self._reader = threading.Thread(target=self._read, name=f"output-of-{self.pid}", daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self._child.stdout
        for line in self._child.stdout:
            with self._changed:
                self.lines.append(line.rstrip("\n"))
                self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def mark(self) -> int:
        """The place in the output from which a later `wait_for(since=...)` looks."""
        return len(self.lines)

    def wait_for(self, pattern: str, *, since: int = 0, timeout: float = 90) -> re.Match[str]:
        """Block until a line matches. Raises `TimeoutError`, at once if the program has ended."""
        deadline = time.monotonic() + timeout
        with self._changed:
            while True:
                for line in self.lines[since:]:
                    if match := re.search(pattern, line):
                        return match
                since = len(self.lines)
                if self._ended or not self._changed.wait(deadline - time.monotonic()):
                    output = "\n".join(self.lines[-20:])
                    raise TimeoutError(f"{self._child.args!r} did not write {pattern!r}:\n{output}")

    def wait_for_port(self, port: int, timeout: float = 10) -> None:
        """Block until it accepts connections: for programs that say nothing once they listen."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                socket.create_connection(("127.0.0.1", port), timeout).close()
                return
            except ConnectionRefusedError:
                if self._ended or time.monotonic() > deadline:
                    output = "\n".join(self.lines[-20:])
                    raise TimeoutError(f"{self._child.args!r} does not listen:\n{output}") from None
                time.sleep(0.002)

    def send(self, line: str) -> None:
        assert self._child.stdin
        print(line, file=self._child.stdin, flush=True)

    def peak_memory(self) -> int:
        return memory_of(self.pid, "VmHWM")

    def close(self) -> None:
        """Kill the program and wait for it. May be called twice."""
        self._child.kill()
        self._child.wait()
        self._reader.join()
        self._child.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
