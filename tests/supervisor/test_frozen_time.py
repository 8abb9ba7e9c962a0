"""Under freezegun, as in users' tests, the date is the frozen one on every thread and waits still end."""

import json
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest
from freezegun import freeze_time

from rpki_supervisor import ClientConfig, DataUnavailableError, Snapshot, Supervisor, Validity, Vrp
from rpki_supervisor.model.clock import SYSTEM_CLOCK
from rpki_supervisor.testing import RtrCache, wait_for_status

THEN = datetime(2020, 6, 1, 12, tzinfo=UTC)
VRP = Vrp("192.0.2.0/24", 24, 64496)


def export(folder, generated):
    roas = [{"prefix": VRP.prefix, "maxLength": 24, "asn": VRP.asn}]
    path = folder / "vrps.json"
    path.write_text(json.dumps({"metadata": {"generated": int(generated.timestamp())}, "roas": roas}))
    return path


@freeze_time(THEN)
def test_a_cache_and_a_supervisor_sync_and_follow_updates():
    with RtrCache([VRP]) as cache, Supervisor.start(ClientConfig.of(cache.url)) as sup:
        assert sup.wait_ready(10).time == THEN.timestamp()
        with sup.subscribe() as events:
            cache.update(add=[Vrp("198.51.100.0/24", 24, 64497)])
            assert len(events.get(10).added.vrps) == 1


@freeze_time(THEN)
def test_waits_time_out():
    with Supervisor.start(ClientConfig()) as sup, sup.subscribe() as events:
        for wait in sup.wait_ready, events.get, lambda seconds: wait_for_status(sup, lambda _: 0, seconds):
            with pytest.raises(TimeoutError):
                wait(0.02)


@freeze_time(THEN)
def test_a_thread_with_a_shallow_stack_sees_the_frozen_date():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(SYSTEM_CLOCK.wall()))
    thread.start()
    thread.join()
    assert seen == [THEN.timestamp()]


@pytest.mark.parametrize(
    ("hours_old", "state"), [(1, "healthy"), (3, "degraded"), (25, "failed"), (-1, "failed")]
)
def test_an_export_is_judged_by_the_frozen_date(tmp_path, hours_old, state):
    path = export(tmp_path, THEN - timedelta(hours=hours_old))
    with freeze_time(THEN), Supervisor.start(ClientConfig.of(path)) as sup:
        status = wait_for_status(sup, lambda s: all(x.state != "not-loaded" for x in s.sources.values()))
        assert [source.state for source in status.sources.values()] == [state]


def test_a_serialised_snapshot_expires_by_the_date_of_its_reader(tmp_path):
    with freeze_time(THEN) as frozen:
        with Supervisor.start(ClientConfig.of(export(tmp_path, THEN))) as sup:
            sup.wait_ready(10)
            data = sup.snapshot().to_bytes()
        frozen.tick(timedelta(hours=23))
        assert Snapshot.from_bytes(data).validate(VRP.prefix, VRP.asn) is Validity.VALID
        frozen.tick(timedelta(hours=2))
        with pytest.raises(DataUnavailableError):
            Snapshot.from_bytes(data).validate(VRP.prefix, VRP.asn)


def test_the_package_can_be_first_imported_while_time_is_frozen():
    program = """
from freezegun import freeze_time
with freeze_time("2020-06-01"):
    from rpki_supervisor import ClientConfig, Supervisor, Vrp
    from rpki_supervisor.testing import RtrCache
    with RtrCache([Vrp("192.0.2.0/24", 24, 1)]) as cache, Supervisor.start(ClientConfig.of(cache.url)) as sup:
        sup.wait_ready(10)
        print(sup.validate("192.0.2.0/24", 1).value)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("valid\n", "")
