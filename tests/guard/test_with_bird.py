"""Parts of the set vanish in turn from the preferred source, and BIRD's table stays the same."""

import random
import re
import time

import pytest

from benchmarks.peers import run
from rpki_supervisor import load_snapshot
from rpki_supervisor.testing import wait_for_status
from tests.peers.routers import BirdRouter
from tests.support.running import config, group, json_source, poll
from tests.support.validators import HOUR, LASTING, settled


@pytest.fixture(params=["made up", "real"])
def rows(request):
    """The header and the rows of a CSV export."""
    if request.param == "real":
        export = max(request.getfixturevalue("real_data").glob("global/*.bz2"))
        return [",".join(line.split(",")[:4]) for line in load_snapshot(export).export("csv").splitlines()]
    anchors = ["ripe"] * 8 + ["arin"] * 5 + ["apnic"] * 4 + ["lacnic"] * 2 + ["afrinic"]
    prefixes = [
        f"10.{n >> 8}.{n & 255}.0/24" if n < 50_000 else f"2001:db8:{n:x}::/48" for n in range(60_000)
    ]
    lines = [f"AS{65000 + n % 500},{p},{p[-2:]},{anchors[n % 20]}" for n, p in enumerate(prefixes)]
    return ["ASN,IP Prefix,Max Length,Trust Anchor", *lines]


def damaged_copies(rows):
    for anchor in sorted({row.split(",")[3] for row in rows[1:]}):
        yield [row for row in rows if row.split(",")[3] != anchor]
    yield [row for row in rows if ":" not in row]
    gone = set(random.Random(1).sample(range(1, len(rows)), len(rows) // 100))
    yield [row for at, row in enumerate(rows) if at not in gone]
    yield rows[: len(rows) * 2 // 3]
    yield rows[: len(rows) // 3]


class Bird(BirdRouter):
    def changes(self):
        """How many records it has been given and how many were taken from it, in all."""
        text = run("birdc", "-s", self._control, "show protocols all")
        return tuple(
            sum(map(int, re.findall(rf"Import {what}: +(\d+)", text))) for what in ("updates", "withdraws")
        )

    def wait_for_changes(self, expected):
        """Another process can only be polled."""
        deadline = time.monotonic() + 60
        while not self._control.exists() or (found := self.changes()) != expected:
            assert time.monotonic() < deadline, (found, expected)
            time.sleep(0.05)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("has_spare", [True, False])
def test_birds_table_does_not_change(start, stack, cache, clock, tmp_path, rows, has_spare):
    file = tmp_path / "vrps.csv"

    def write(lines):
        (tmp_path / "draft").write_text("\n".join([*lines, ""]) + "\n" * int(clock.now() // 60))
        (tmp_path / "draft").replace(file)

    write(rows)
    full = load_snapshot(file).vrps
    groups = [group("main", 1, json_source("a", file, poll_interval=10**6, max_age=None, stale_after=None))]
    groups += [group("spare", 2, cache(full, **LASTING).source("b"))] if has_spare else []
    sup = settled(start(config(*groups)))
    port = stack.enter_context(sup.serve_rtr("127.0.0.1:0", refresh=1)).addresses[0][1]
    bird = stack.enter_context(Bird(tmp_path, port))
    bird.wait_for_changes((len(full), 0))
    serial = sup.get_status().routers[0].serial

    for lines in damaged_copies(rows):
        write(lines)
        assert not poll(sup, "a").healthy
        clock.advance(2 * HOUR if has_spare else HOUR - 1)
        assert (sup.get_status().active_group, sup.snapshot().vrps) == (groups[-1].id, full)
        write(rows)
        sup.refresh("a")
        wait_for_status(sup, lambda status: status.sources["a"].healthy, 60)
        clock.advance(60)
        assert sup.get_status().active_group == "main"

    # BIRD has asked once more since the last change, and has still got nothing new.
    queries = sup.get_status().routers[0].queries
    deadline = time.monotonic() + 30
    while (router := sup.get_status().routers[0]).queries < queries + 2:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert (router.serial, bird.changes()) == (serial, (len(full), 0))
