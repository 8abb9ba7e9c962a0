"""The sources of the soak run, and what each of their editions holds. Run as a module, it is one cache."""

import itertools
import json
import os
import pickle
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.processes import Process
from benchmarks.table import Table
from rpki_supervisor import Vrp, load_snapshot
from rpki_supervisor.testing import RtrCache

Triple = tuple[str, int, int]

BEACONS = {"a": "240.0.0.0/24", "b": "240.0.1.0/24", "c": "240.0.2.0/24"}
"""Each source has a VRP for its own prefix, whose ASN is its edition: a snapshot says what it is made of."""
LOST = 600
"""The number of stable records that a cache lacks during a loss."""
LEAST_VRPS = 3000
_POOL, _STRIDE = 400, 10


def changing(pool: list[Triple], source_id: str, edition: int) -> set[Triple]:
    """What an edition holds beside the stable records: a window that slides over the pool, and a beacon."""
    start = edition * _STRIDE + list(BEACONS).index(source_id) * _POOL // 3
    return {pool[(start + n) % _POOL] for n in range(_POOL // 4)} | {(BEACONS[source_id], 24, edition)}


def prepare(folder: Path, vrps: Table) -> tuple[Table, list[Triple]]:
    """Split `vrps` into the stable records and the pool, and leave them in `folder` for the sources."""
    table = vrps.shuffled()
    stable, pool = table[_POOL:].sorted(), table[:_POOL].triples()
    (folder / "stable.roas").write_text(_roas(stable.triples()))
    Export(folder, pool, "c").write(())
    loaded = load_snapshot(folder / "c.json").vrps
    plain = type(loaded).from_rows(loaded.rows(4), loaded.rows(6))
    (folder / "records.pickle").write_bytes(pickle.dumps((plain, pool)))
    return stable, pool


def _roas(triples: Iterable[Triple]) -> str:
    """Each record has a trust anchor and an expiry, as rpki-client's have."""
    rest = f'"ta":"ripe","expires":{int(time.time()) + 8 * 86_400}'
    return "".join(
        f',{{"prefix":"{prefix}","maxLength":{most},"asn":{asn},{rest}}}' for prefix, most, asn in triples
    )


class Export:
    def __init__(self, folder: Path, pool: list[Triple], source_id: str) -> None:
        self.id, self.path, self.edition, self._pool = source_id, folder / f"{source_id}.json", 0, pool

    def advance(self) -> None:
        self.edition += 1
        self.write(changing(self._pool, self.id, self.edition))

    def write(self, extra: Iterable[Triple]) -> None:
        draft = self.path.with_suffix(".new")
        with draft.open("w") as out, self.path.with_name("stable.roas").open() as stable:
            out.write(f'{{"metadata":{json.dumps({"generated": int(time.time())})},"roas":[')
            stable.read(len(","))
            out.writelines(iter(lambda: stable.read(2**20), ""))
            out.write(_roas(extra) + "]}")
        draft.replace(self.path)

    @contextmanager
    def missing(self) -> Iterator[None]:
        self.path.unlink()
        yield
        self.advance()


class Cache:
    """An `RtrCache` in a process of its own, so that it can be killed, and adds nothing to our memory."""

    def __init__(self, folder: Path, source_id: str) -> None:
        self.id, self.port, self.edition, self._folder = source_id, 0, 1, folder
        self._start()

    def _start(self) -> None:
        arguments = (self._folder, self.id, self.port, self.edition)
        self._process = Process(sys.executable, "-m", __name__, *arguments, cwd=Path(__file__).parent.parent)
        try:
            self.port = int(self._process.wait_for(r"^listening (\d+)")[1])
        except BaseException:
            self.close()
            raise
        self._alive = True

    def advance(self) -> None:
        self.edition += 1
        if self._alive:
            self._process.send(str(self.edition))

    @contextmanager
    def killed(self) -> Iterator[None]:
        """It comes back on the same port, with a new session."""
        self.close()
        yield
        self._start()

    @contextmanager
    def stalled(self) -> Iterator[None]:
        os.kill(self._process.pid, signal.SIGSTOP)
        yield
        os.kill(self._process.pid, signal.SIGCONT)

    @contextmanager
    def losing(self) -> Iterator[None]:
        """It withdraws `LOST` stable records at once, and announces them again afterwards."""
        self._process.send(str(-self.edition))
        yield
        self._process.send(str(self.edition))

    def close(self) -> None:
        self._alive = False
        self._process.close()


def _serve(folder: Path, source_id: str, port: int, edition: int) -> None:
    stable, pool = pickle.loads((folder / "records.pickle").read_bytes())

    losable = set(itertools.islice((vrp for vrp in stable if vrp.asn), LOST))

    def records(edition: int) -> set[Vrp]:
        """A negative number stands for that edition during a loss."""
        own = {Vrp(*triple) for triple in changing(pool, source_id, abs(edition))}
        return own if edition < 0 else own | losable

    held = records(edition)
    with RtrCache(stable.apply(stable.of(held), stable.EMPTY), port=port, retry=2) as cache:
        print("listening", cache.port, flush=True)
        # Only the last of the editions that have piled up: on a busy machine it would never catch up.
        while editions := os.read(sys.stdin.fileno(), 2**20).split():
            old, held = held, records(int(editions[-1]))
            cache.update(add=held - old, remove=old - held)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
