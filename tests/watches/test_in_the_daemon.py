"""Watches as an operator meets them: in the config file, the command line, the HTTP API and plans."""

import json
import signal
from dataclasses import replace

import pytest

from rpki_supervisor import AdminClient, ConfigurationError, LiveConfig, PatchConfig, Slurm, Vrp, load_config
from rpki_supervisor.service.daemon.daemon import Daemon
from rpki_supervisor.testing import wait_for_status
from tests.support.cli import run
from tests.support.daemons import ADMIN, Served, config_text, edit, status_when
from tests.support.http import refusal, samples, serving
from tests.support.running import A, B, C, all_healthy, group, many, single
from tests.support.webhooks import steps, write_routes

WATCH = '[service.watch.mine]\nroutes = ["mine.txt"]\nwebhook = { file = "hook.txt" }\n'
HIJACK = Vrp(A.prefix, 24, 64511)


@pytest.fixture
def upstream(cache):
    return cache([A, B, C])


@pytest.fixture
def file(tmp_path, upstream, receiver, mine):
    (tmp_path / "hook.txt").write_text(receiver.hook)
    (tmp_path / "rpki.toml").write_text(config_text(upstream, ADMIN, WATCH))
    return tmp_path / "rpki.toml"


@pytest.fixture
def daemon(file):
    with Daemon(LiveConfig(file, env={})) as daemon:
        wait_for_status(daemon.supervisor, lambda status: status.watches["mine"].counts)
        yield daemon


def write_slurm(path):
    """These rules replace the VRP of route A by one for another AS."""
    filters = {"prefixFilters": [{"prefix": A.prefix}], "bgpsecFilters": []}
    assertions = {"prefixAssertions": [{"prefix": A.prefix, "asn": 64511}], "bgpsecAssertions": []}
    rules = {"slurmVersion": 1, "validationOutputFilters": filters, "locallyAddedAssertions": assertions}
    path.write_text(json.dumps(rules))
    return path


def test_the_daemon_reports_once_across_a_stop_and_a_kill(file, upstream, receiver):
    edit(file, ADMIN, ADMIN + '[persistence]\npath = "state.db"\n')
    with Served(file.parent, "-c", file) as served:
        status_when(served.admin, lambda status: status.watches["mine"].counts)
        upstream.set(vrps=[HIJACK, B, C])
        assert steps(receiver.next()) == [(A.prefix, A.asn, "valid", "invalid")]
        status_when(served.admin, lambda status: status.watches["mine"].webhook.delivered)
        served.process.send_signal(signal.SIGTERM)
        assert served.process.wait(30) == 0
        assert "watch mine: 1 route became invalid" in served.log
        assert "s3cr3t" not in served.log
    assert (file.parent / "state.db.watches").exists()
    with Served(file.parent, "-c", file) as served:
        assert (
            not status_when(served.admin, lambda status: status.watches["mine"].counts).watches["mine"].alerts
        )
    upstream.set(vrps=[HIJACK, C])
    with Served(file.parent, "-c", file):
        alert = receiver.next()
    assert (alert["cause"], steps(alert)) == ("restart", [(B.prefix, B.asn, "valid", "not-found")])


def test_a_patch_and_a_reload_change_watches_at_once(daemon, file, upstream, receiver):
    sup = daemon.supervisor
    changes = {"service.watch.other.asns": [C.asn], "service.watch.other.webhook": receiver.hook}
    receipt = sup.ask(PatchConfig(changes, sup.get_status().config_revision))
    assert ([change.path for change in receipt.changes], receipt.queued) == (
        [("service", "watch", "other")],
        (),
    )
    assert not wait_for_status(sup, lambda status: status.watches["other"].vrps).pending_reload
    assert "s3cr3t" not in file.read_text() + run("config", "show", "-c", file).out
    upstream.set(vrps=[A, B])
    assert receiver.next()["watch"] == "other"

    file.write_text(config_text(upstream, ADMIN))
    assert len(daemon.reload().changes) == 2
    assert sup.get_status().watches == {}
    file.write_text(config_text(upstream, ADMIN, WATCH))
    daemon.reload()
    assert wait_for_status(sup, lambda status: status.watches["mine"].counts).watches["mine"].routes == 2


def test_a_watch_goes_on_when_the_supervisor_is_rebuilt(daemon, file, upstream, receiver):
    old = daemon.supervisor
    edit(file, ADMIN, ADMIN + '[persistence]\npath = "state.db"\n')
    daemon.reload()
    assert daemon.supervisor is not old
    upstream.set(vrps=[HIJACK, B, C])
    assert steps(receiver.next()) == [(A.prefix, A.asn, "valid", "invalid")]


def test_status_and_metrics_count_by_verdict(daemon, file, mine):
    write_routes(mine, A, "192.0.2.0/25 AS64496", "203.0.113.0/24 AS1", "203.0.113.0/24 AS2")
    wait_for_status(daemon.supervisor, lambda status: status.watches["mine"].webhook.delivered)
    assert "Watch mine: 4 routes (1 valid, 2 not-found, 1 invalid)" in run("status", "-c", file).out
    with serving(daemon.supervisor) as api:
        found = samples(api.get("/metrics").data)
        assert api.json("/api/v1/watches")["watches"] == [api.json("/api/v1/status")["watches"]["mine"]]
        assert "WatchedRoutePage" in api.json("/openapi.json")["components"]["schemas"]
    assert [found["watch_routes", verdict, "mine"] for verdict in ("valid", "not-found", "invalid")] == [
        1,
        2,
        1,
    ]
    assert found["watch_healthy", "mine"] == found["webhook_delivered_total", "mine"] == 1


def test_the_routes_and_a_what_if_are_paged_over_all_watches(daemon, file, mine):
    sup, path = daemon.supervisor, "/api/v1/watches/routes"
    write_routes(file.parent / "more.txt", *many(3), "192.0.2.0/25 AS64496", "192.0.2.0/24 AS1")
    sup.ask(PatchConfig({"service.watch.more.routes": [file.parent / "more.txt"]}, sup.get_config().revision))
    wait_for_status(sup, lambda status: status.watches["more"].counts)
    with serving(sup) as api:
        pages = [api.json(path, limit=3)]
        while pages[-1]["next"]:
            pages.append(api.json(path + pages[-1]["next"]))
        assert [route["watch"] for page in pages for route in page["routes"]] == ["mine"] * 2 + ["more"] * 5
        invalid = api.json(path, verdict="invalid", watch="more")["routes"]
        assert [(r["prefix"], r["reason"]) for r in invalid] == [(A.prefix, "as"), ("192.0.2.0/25", "length")]

        body = {"add": [{"prefix": "10.0.0.0/8", "asn": 1}], "remove": [{"prefix": B.prefix, "asn": B.asn}]}
        first = api.post("/api/v1/watches/what-if?limit=3", body).json()
        second = api.post("/api/v1/watches/what-if" + first["next"], body).json()
        assert first["counts"] == {"mine": {"valid to not-found": 1}, "more": {"not-found to invalid": 3}}
        prefixes = [change["prefix"] for change in first["changes"] + second["changes"]]
        assert (prefixes, second["next"]) == ([vrp.prefix for vrp in (B, *many(3))], None)

        assert refusal(api.get(path, watch="nobody"))[0] == 400
        write_routes(mine, A)
        wait_for_status(sup, lambda status: status.watches["mine"].routes == 1)
        assert refusal(api.get(path + pages[0]["next"]))[0] == 410


def test_a_plan_shows_the_records_and_the_verdicts_that_would_change(daemon, file, receiver):
    write_slurm(file.parent / "slurm.json")
    edit(file, ADMIN, ADMIN + '[slurm]\nfiles = ["slurm.json"]\n')
    assert run("plan", "-c", file).out.splitlines()[2:] == [
        "It would add 1 VRP and remove 1 VRP, leaving 3 VRPs.",
        "Watch mine: 1 valid to invalid",
        f"  192.0.2.0/24 AS64496: valid to invalid (added {HIJACK}, removed {A})",
    ]
    assert run("plan", "-c", file, "--json").json["effect"]["watches"]["mine"]["total"] == 1
    with AdminClient(f"ipc://{file.parent}/admin.sock") as admin:
        new = load_config(file).client
        assert admin.plan_config(new).effect == daemon.supervisor.plan_config(new).effect
        assert admin.reload().effect is None
    assert receiver.next()["cause"] == "configuration_changed"


def test_a_plan_says_that_a_source_which_has_not_loaded_is_unknown(daemon, file, upstream):
    edit(file, f"port = {upstream.port}", "port = 1")
    lines = run("plan", "-c", file).out.splitlines()
    assert lines[2:4] == [
        "At first it would remove 3 VRPs, leaving no usable data.",
        "Watch mine: 2 valid to unknown",
    ]
    assert lines[-1] == "The effect of source a is unknown, because it has not loaded yet."
    assert run("plan", "-c", file, "--handover", 60).out.splitlines()[2:] == [
        "At first it would change no record.",
        "Watch mine: no verdict would change",
        lines[-1],
    ]


def test_a_plan_in_python_covers_the_open_route_watches_and_comes_true(start, upstream, tmp_path):
    sup = start(single(upstream.source("a")))
    all_healthy(sup)
    current, revision = sup.get_config()
    spare = group("spare", 2, upstream.source("b"))
    new = replace(
        current, slurm=Slurm.load(write_slurm(tmp_path / "s.json")), groups=(*current.groups, spare)
    )
    with sup.watch_routes([A.prefix, B.prefix], [A.asn, B.asn]) as watch:
        watch.get(10)
        effect = sup.plan_config(new).effect
        assert (effect.added, effect.removed, effect.unknown_source_ids) == ({"vrps": 1}, {"vrps": 1}, ("b",))
        sup.apply_config(new, expected_revision=revision)
        assert effect.watches[watch.id].listed == tuple(watch.get(10))
    assert sup.plan_config(current).effect.watches == {}


def test_a_test_message_is_sent_and_its_failure_explained(file, receiver):
    assert run("test-webhook", "-c", file)[:2] == (0, "The webhook of watch mine took the test message.\n")
    assert receiver.next()["cause"] == "test"
    receiver.replies = [(404, {})]
    failed = run("test-webhook", "mine", "-c", file)
    assert (failed.status, "HTTP 404" in failed.err, "s3cr3t" in failed.err) == (1, True, False)
    assert "these have one: mine" in run("test-webhook", "other", "-c", file).err


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("[service.watch.a]", "should name routes"),
        ('[service.watch]\nroutes = ["a.txt"]', r"as in \[service.watch.NAME\]"),
        ('[service.watch.a]\nprefixes = ["192.0.2.1/24"]', "no host bits"),
        ("[service.watch.a]\nasns = [1.10]", "should be an AS number"),
        ('[service.watch.a]\nwebhook = "example.net/hooks/s3cr3t"', "should be an http"),
        ('[service.watch.a]\nasns = [1]\nproxy = "http://127.0.0.1:1"', "no effect without webhook"),
    ],
)
def test_a_wrong_watch_is_refused_with_its_place(tmp_path, table, message):
    (tmp_path / "a.toml").write_text(f"groups = {{}}\n{table}\n")
    with pytest.raises(ConfigurationError, match=message) as caught:
        load_config(tmp_path / "a.toml", env={})
    assert "service.watch" in str(caught.value)
    assert "s3cr3t" not in str(caught.value)


def test_a_watch_can_be_set_from_the_environment_and_saved(file, tmp_path):
    document = load_config(file, env={"RPKI_SUPERVISOR_SERVICE__WATCH__MINE__ASNS": "AS1, 2"})
    (watch,) = document.service.watch
    assert (watch.asns, watch.routes) == ((1, 2), (str(tmp_path / "mine.txt"),))
    assert "s3cr3t" not in repr(document)
    changed = replace(document.service, watch=(replace(watch, prefixes=[A.prefix]),))
    replace(document, service=changed).save()
    assert load_config(file, env={}).service.watch == (replace(watch, prefixes=[A.prefix], asns=[]),)
