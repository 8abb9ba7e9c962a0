"""Rules for every test: seeded properties, and nothing left running."""

import gc
import logging
import os
import stat
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def open_sockets():
    found = set()
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with suppress(OSError):
            info = os.fstat(int(name))
            if stat.S_ISSOCK(info.st_mode):
                found.add((int(name), info.st_ino))
    return found


@pytest.fixture(autouse=True)
def nothing_left_running():
    threads, sockets = set(threading.enumerate()), open_sockets()
    yield
    new = [t for t in set(threading.enumerate()) - threads if not isinstance(t, threading._DummyThread)]
    for thread in new:
        if not thread.name.startswith("pytest_timeout"):
            thread.join(5)
            assert not thread.is_alive(), f"thread left running: {thread.name}"
    if open_sockets() - sockets:
        gc.collect()
        assert not open_sockets() - sockets, "socket left open"


@pytest.fixture(autouse=True)
def log_level_restored():
    """The daemon sets the level of our logger, since it owns its process. In a test it does not."""
    logger = logging.getLogger("rpki_supervisor")
    level = logger.level
    yield
    logger.setLevel(level)


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data that CONTRIBUTING.md describes."""
    if not os.environ.get("RPKI_TEST_DATA"):
        pytest.skip("RPKI_TEST_DATA does not name a folder of real data")
    return Path(os.environ["RPKI_TEST_DATA"])
