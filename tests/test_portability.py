"""Nothing that only Linux, or only Unix, has is needed to import and embed."""

import subprocess
import sys

CHILD = """
import ctypes, importlib, mmap, os, pkgutil, select, signal, socket, sys, time

# Libraries have their own ways on each system, and choose them as they are imported.
import asyncio, fastapi, numpy, paramiko, prometheus_client, pydantic, typer, uvicorn, zmq

HIDDEN = {
    os: "fork register_at_fork geteuid fchown O_NONBLOCK sched_getaffinity",
    time: "CLOCK_BOOTTIME CLOCK_MONOTONIC clock_gettime",
    socket: "TCP_KEEPIDLE TCP_KEEPINTVL TCP_KEEPCNT TCP_USER_TIMEOUT SO_REUSEPORT SO_PEERCRED",
    select: "epoll poll",
    signal: "SIGHUP SIGURG",
    mmap: "MADV_HUGEPAGE MAP_PRIVATE",
    ctypes: "CDLL",
}
for module, names in HIDDEN.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(fcntl=None, resource=None, pwd=None, grp=None, termios=None)
sys.modules.pop("selectors")
sys.platform = "another"


def hide_proc(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(arguments[0])


sys.addaudithook(hide_proc)

import rpki_supervisor

for found in pkgutil.walk_packages(rpki_supervisor.__path__, "rpki_supervisor."):
    importlib.import_module(found.name)
for name in rpki_supervisor.__all__:
    getattr(rpki_supervisor, name)

from rpki_supervisor import ClientConfig, Supervisor, Vrp
from rpki_supervisor.store.moments import Moment
from rpki_supervisor.model.clock import SYSTEM_CLOCK
from rpki_supervisor.testing import RtrCache

assert Moment.of(SYSTEM_CLOCK).scale
# Enough for a large response, after which memory is handed back.
vrps = [Vrp(f"10.{n >> 9}.{n >> 1 & 255}.{n % 2 * 128}/25", 25, 64496) for n in range(60_000)]


def verdicts(location, cache=None):
    with Supervisor.start(ClientConfig.of(location)) as supervisor:
        supervisor.wait_ready(60)
        if cache is not None:
            with supervisor.subscribe() as events:
                cache.update(add=[Vrp("192.0.2.0/24", 24, 64497)])
                events.get(60)
            with open("vrps.json", "w") as file:
                file.write(supervisor.snapshot().export())
        batch = supervisor.validate_many(["10.0.0.0/25", "10.0.0.0/26", "11.0.0.0/8"] * 100, [64496] * 300)
        return supervisor.validate("192.0.2.0/24", 64497), *batch.labels()[:3]


with RtrCache(vrps) as cache:
    print(*verdicts(cache.url, cache))
print(*verdicts("vrps.json"))
"""


def test_it_imports_syncs_and_validates_without_what_only_linux_has(tmp_path):
    child = subprocess.run([sys.executable, "-c", CHILD], cwd=tmp_path, capture_output=True, text=True)
    assert (child.returncode, child.stderr) == (0, "")
    assert child.stdout.splitlines() == ["valid valid invalid not-found"] * 2
