import json
import re
import signal
import subprocess
import time
import urllib.request

from rpki_supervisor import VrpTable
from rpki_supervisor.service.cli.demo import VRPS
from rpki_supervisor.service.cli.live_demo import (
    LOSS_BEGINS,
    LOSS_ENDS,
    LOSS_SPREADS,
    OUTAGE_BEGINS,
    OUTAGE_ENDS,
    CacheScript,
)
from rpki_supervisor.testing import wait_for_status
from tests.support.cli import COMMAND
from tests.support.running import all_healthy, caught_up, config, group, many


def test_the_demo_serves_the_page_until_ctrl_c():
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(
        [*COMMAND, "demo", "--serve"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A test run in the background of a shell ignores the signal, and a child would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as demo:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/", demo.stdout.readline())[0]
            with direct.open(url) as page, direct.open(url + "page/status") as status:
                assert b"<title>rpki-supervisor" in page.read()
                found = json.load(status)
            assert found["counts"]["vrps"] >= 750_000
            assert (list(found["watches"]), found["has_journal"]) == (["customers"], True)
            assert [(each["kind"], each["source"]) for each in found["incidents"]] == [("frozen", "delta")]
            assert abs(found["time"] - time.time()) < 60
            with direct.open(f"{url}api/v1/validate?prefix=192.0.2.0/24&origin=64496&as_of=1h+ago") as past:
                assert json.load(past)["verdict"] == "invalid"
            demo.send_signal(signal.SIGINT)
            said, _ = demo.communicate(timeout=30)
        finally:
            demo.kill()
    assert demo.returncode == 0
    assert "Traceback" not in said


def test_the_story_has_changes_a_failover_a_failback_and_a_loss(cache, start):
    alpha, bravo, charlie = caches = [cache([*VRPS, *many(2000)]) for _ in range(3)]
    main = group("main", 1, alpha.source("alpha"), bravo.source("bravo"), failback_delay=0)
    sup = start(config(main, group("spare", 2, charlie.source("charlie"))))
    all_healthy(sup)
    script = CacheScript(caches, VrpTable.of(many(600)))
    for number in range(OUTAGE_BEGINS + 1):
        script.step(number)
    wait_for_status(sup, lambda status: status.active_group == "spare")
    script.step(OUTAGE_ENDS)
    sup.refresh()
    caught_up(sup, "alpha", alpha)
    caught_up(sup, "bravo", bravo)
    assert sup.get_status().active_group == "main"
    assert len(sup.snapshot().vrps) > 1
    assert sup.snapshot().vrps == charlie.records.vrps

    script.step(LOSS_BEGINS)
    wait_for_status(sup, lambda status: status.sources["alpha"].held >= 600)
    script.step(LOSS_SPREADS)
    wait_for_status(sup, lambda status: ("short", "main") in [each.key for each in status.incidents])
    script.step(LOSS_ENDS)
    wait_for_status(sup, lambda status: not status.incidents)
