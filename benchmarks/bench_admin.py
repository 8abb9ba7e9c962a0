"""The admin channel of a daemon in another process: round trips, and a reload with many sources."""

import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.measure import PATIENCE, Row, check, timed
from benchmarks.workload import Workload
from rpki_supervisor import AdminClient, NotRunningError, Supervisor, Vrp, load_config
from rpki_supervisor.testing import RtrCache

SOURCES = 200
TRIPS = 200


def write_config(file: Path, port: int, sources: int, timeout: int) -> None:
    """`timeout` is that of the first source."""
    tables = [
        f'[groups.main.sources.s{n}]\nkind = "rtr"\nhost = "127.0.0.1"\nport = {port}\n'
        f"query_timeout = {60 if n else timeout}\n"
        for n in range(sources)
    ]
    head = '[service.admin]\nlisten = ["ipc://admin.sock"]\n[groups.main]\npriority = 1\n'
    file.write_text("".join([head, *tables]))


@contextmanager
def daemon(file: Path) -> Iterator[AdminClient]:
    """Once all its sources have synced."""
    command = [sys.executable, "-m", "rpki_supervisor", "serve", "-c", str(file)]
    with (
        subprocess.Popen(command, stderr=subprocess.DEVNULL) as process,
        AdminClient(f"ipc://{file.parent}/admin.sock") as admin,
    ):
        try:
            deadline, synced = time.monotonic() + PATIENCE, False
            while not synced and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.05)
                with suppress(NotRunningError):
                    synced = all(source.healthy for source in admin.get_status().sources.values())
            check("the daemon has synced", synced, True)
            yield admin
        finally:
            process.terminate()


def trip_seconds(call: Callable[[], object], expected: object) -> float:
    return statistics.median(timed(call, lambda got: check("the reply", got, expected)) for _ in range(TRIPS))


def run(work: Workload) -> Iterator[Row]:
    file, timeouts = work.folder / "admin.toml", itertools.count(61)
    with RtrCache([Vrp("192.0.2.0/24", 24, 64496)]) as cache:
        write_config(file, cache.port, 1, 60)
        with Supervisor.start(load_config(file).client) as local:
            local.wait_ready(PATIENCE)
            in_process = trip_seconds(lambda: local.get_status().counts["vrps"], 1)
        with daemon(file) as admin:
            trip = trip_seconds(lambda: admin.get_status().counts["vrps"], 1)
        yield Row("an admin round trip: the status, over the local socket", trip, "in process", in_process)

        def reload() -> float:
            write_config(file, cache.port, SOURCES, next(timeouts))
            wanted = [("groups", "main", "sources", "s0", "query_timeout")]
            return timed(
                admin.reload, lambda got: check("the changes", [c.path for c in got.changes], wanted)
            )

        write_config(file, cache.port, SOURCES, 60)
        started = time.perf_counter()
        with daemon(file) as admin:
            start, connections = time.perf_counter() - started, cache.connections
            seconds = work.median(reload)
            check("connections after the reloads", cache.connections, connections)
        yield Row(
            f"a reload with {SOURCES} sources, one of them changed", seconds, "starting the daemon", start
        )
