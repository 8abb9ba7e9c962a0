import json
import re
import signal
import subprocess
import urllib.request

from rpki_supervisor.service.cli.demo import OUTAGE_BEGINS, OUTAGE_ENDS, CacheScript
from rpki_supervisor.testing import wait_for_status
from tests.support.cli import COMMAND
from tests.support.running import A, all_healthy, caught_up, config, group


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
            with direct.open(url) as page, direct.open(url + "api/v1/status") as status:
                assert b"<title>rpki-supervisor" in page.read()
                assert json.load(status)["counts"]["vrps"] >= 750_000
            demo.send_signal(signal.SIGINT)
            said, _ = demo.communicate(timeout=30)
        finally:
            demo.kill()
    assert demo.returncode == 0
    assert "Traceback" not in said


def test_the_story_has_changes_a_failover_and_a_failback(cache, start):
    alpha, bravo, charlie = caches = [cache([A]) for _ in range(3)]
    main = group("main", 1, alpha.source("alpha"), bravo.source("bravo"), failback_delay=0)
    sup = start(config(main, group("spare", 2, charlie.source("charlie"))))
    all_healthy(sup)
    script = CacheScript(caches)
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
