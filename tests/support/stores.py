"""Large sets without a Python object per record, a backend in memory, and children that use a store."""

import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from rpki_supervisor.model.tables.vrp_table import Rows, VrpTable
from rpki_supervisor.testing import wait_for_status

ROOT = Path(__file__).parent.parent.parent


def table(count, asn=65000, first=0):
    """`count` /24s, from the `first` after 11.0.0.0 on."""
    length = np.full(count, 24)
    addresses = (11 << 24) + (np.arange(first, first + count) << 8)
    return VrpTable.from_rows(Rows(addresses, length, length, np.full(count, asn)), VrpTable.EMPTY.rows(6))


def loaded(sup):
    """Wait until every source has data of its own, then until that is stored."""
    wait_for_status(sup, lambda status: all(source.updates for source in status.sources.values()))
    sup.flush()
    return sup


def sql(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


@contextmanager
def child(code, *arguments):
    """Python in another process, with pipes both ways. It is killed when the block ends."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as it:
        try:
            yield it
        finally:
            it.kill()


def output_of(code, *arguments):
    with child(code, *arguments) as it:
        text = it.communicate(timeout=60)[0]
        assert it.returncode == 0, text
    return text.splitlines()


class MemoryBackend:
    def __init__(self):
        self.values, self.writes, self.is_open, self.error = {}, [], False, None
        self.entered, self.proceed = threading.Event(), threading.Event()
        self.proceed.set()

    def open(self):
        assert not self.is_open
        self.is_open = True

    def read(self, names):
        return {name: self.values[name] for name in names if name in self.values}

    def write(self, values, keep):
        self.entered.set()
        assert self.proceed.wait(30)
        if self.error:
            raise self.error
        self.values = {name: self.values[name] for name in keep} | dict(values)
        self.writes.append(sum(map(len, values.values())))

    def set_aside(self):
        self.values = {}
        return "nothing"

    def close(self):
        self.is_open = False
