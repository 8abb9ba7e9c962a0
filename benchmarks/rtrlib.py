"""RTRlib, through a small C program: a judge of verdicts, and the speed to beat."""

import json
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.peers import run
from benchmarks.processes import MissingPeerError, find
from benchmarks.table import Column


@dataclass(frozen=True)
class RtrlibRun:
    """Seconds for each step and for the whole process, and the bytes by which the sync grew the process."""

    codes: Column
    whole: float
    sync: float
    parsing: float
    lookups: float
    memory: int


def build_driver(folder: Path) -> Path:
    """Compile the program, once for each folder. Raises `MissingPeerError` without a compiler or RTRlib."""
    driver = folder / "rtrlib_driver"
    if not driver.exists():
        probe = [find("cc"), "-E", "-x", "c", "-"]
        if subprocess.run(probe, input=b"#include <rtrlib/rtrlib.h>", capture_output=True).returncode:
            raise MissingPeerError("RTRlib's headers (librtr-dev) are not installed")
        run("cc", "-O2", "-pthread", Path(__file__).with_name("rtrlib_driver.c"), "-lrtr", "-o", driver)
    return driver


def rtrlib_validate(port: int, routes_file: Path) -> RtrlibRun:
    """Sync from a cache on loopback and validate `prefix origin` rows. Leaves its files beside them."""
    driver, codes = build_driver(routes_file.parent), routes_file.with_suffix(".codes")
    start = time.perf_counter()
    figures = run(str(driver), port, routes_file, codes)
    whole = time.perf_counter() - start
    return RtrlibRun(np.fromfile(codes, np.uint8), whole, **json.loads(figures))
