"""The shipped alert rules and dashboard, checked with promtool and against the metrics of a real daemon."""

import json
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import urllib3
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from rpki_supervisor import ClientConfig, LiveConfig, Supervisor
from rpki_supervisor.service.daemon.daemon import Daemon
from rpki_supervisor.service.http import metrics_collector
from rpki_supervisor.testing import ManualClock, RtrCache, wait_for_status
from tests.support.cli import write_export
from tests.support.programs import need
from tests.support.running import A, all_healthy, many, single
from tests.support.secure import Authority

EXAMPLES = Path(__file__).parents[2] / "examples"
RULES, DASHBOARD = EXAMPLES / "prometheus-alerts.yml", EXAMPLES / "grafana-dashboard.json"

HEALTHY = """
persistence.path = "state.db"
service.http = {{ listen = ["127.0.0.1:0"], normal_lag = 0.001 }}
service.rtr.listen = ["127.0.0.1:0"]
service.rtr.tls_listen = ["127.0.0.1:0"]
service.rtr.cert_file = "{leaf.cert_file}"
service.rtr.key_file = "{leaf.key_file}"
[groups.main]
priority = 1
sources.a = {{ kind = "rtr", host = "127.0.0.1", port = {port} }}
sources.ours = {{ kind = "json", location = "ours.json", max_age = "never", stale_after = "never" }}
[groups.spare]
priority = 2
sources.b = {{ kind = "json", location = "spare.json" }}
"""
DAYS_8 = 8 * 86400

# For each alert: metrics with a value a minute, a minute at which it is quiet, and one at which it fires.
FAULTS = {
    "RpkiSupervisorDown": ({"up": "1x9 0x20"}, 11, 12),
    "RpkiNoData": ({"ready": "0x20"}, 4, 5),
    "RpkiNoHealthyGroup": ({"ready": "1x20", "healthy": "0x20"}, 9, 10),
    "RpkiDataAboutToExpire": ({"ready": "1x9", "healthy": "0x9", "time_left_seconds": "1860-60x9"}, 3, 4),
    "RpkiSourceUnhealthy": ({'source_healthy{source="a"}': "0x9 1 0x30"}, 25, 26),
    "RpkiSourceLostRecords": ({'incident_missing_vrps{kind="loss"}': "_ _ 900x9"}, 1, 2),
    "RpkiHoldEnding": (
        {
            'incident_end_timestamp_seconds{kind="loss",group="g",source="a"}': "3600x60",
            'source_held_records{group="g",source="a"}': "900x60",
            'group_active{group="g"}': "1x60",
        },
        45,
        46,
    ),
    "RpkiSourceCollapsed": ({'incident{kind="collapse"}': "0 1", 'incident{kind="loss"}': "1 1"}, 0, 1),
    "RpkiSourceFrozen": ({'incident{kind="frozen"}': "0 1", 'incident{kind="loss"}': "1 1"}, 0, 1),
    "RpkiGroupShort": ({'incident_missing_vrps{kind="short"}': "900x20"}, 9, 10),
    "RpkiFailoversRepeat": ({"failovers_total": "0x60 1 2 3 4x9 5x9"}, 70, 75),
    "RpkiRtrServerDown": ({"rtr_up": "1 0x9"}, 2, 3),
    "RpkiRouterBehind": ({'router_lag_seconds{router="192.0.2.1"}': "0+60x90"}, 70, 71),
    "RpkiRoutersGone": ({"routers": "1x99 0x30"}, 114, 115),
    "RpkiStoreFailing": ({"store_healthy": "0x20"}, 9, 10),
    "RpkiWatchFailing": ({'watch_healthy{watch="mine"}': "0x20"}, 14, 15),
    "RpkiJournalFailing": ({"journal_healthy": "0x20"}, 9, 10),
    "RpkiPinned": ({"pinned": "1x20"}, 9, 10),
    "RpkiReloadRefused": ({"reload_refused": "1x20"}, 9, 10),
    "RpkiPartLeftOff": ({"left_off_parts": "1x20"}, 9, 10),
    "RpkiCertificateExpiring": ({"certificate_expiry_timestamp_seconds": f"{DAYS_8}x9 86400x90"}, 69, 70),
    "RpkiClientCertificateExpiring": ({"source_certificate_expiry_timestamp_seconds": "86400x90"}, 59, 60),
}


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    """The metric families of a daemon with a validator, a local file, a spare, a store and a router."""
    folder, vrps = tmp_path_factory.mktemp("healthy"), many(2000)
    write_export(folder / "ours.json", A)
    write_export(folder / "spare.json", *vrps[5:])
    with ExitStack() as stack:
        cache, leaf = stack.enter_context(RtrCache(vrps)), Authority(folder).issue("127.0.0.1")
        (folder / "rpki.toml").write_text(HEALTHY.format(port=cache.port, leaf=leaf))
        daemon = stack.enter_context(Daemon(LiveConfig(folder / "rpki.toml", env={})))
        all_healthy(daemon.supervisor)
        addresses = daemon.components.addresses
        router = stack.enter_context(Supervisor.start(ClientConfig.of(f"rtr://{addresses['rtr'][0]}")))
        wait_for_status(router, lambda status: status.ready)
        with urllib3.PoolManager(timeout=20) as pool:
            scrapes = [pool.request("GET", f"http://{addresses['http'][0]}/metrics").data for _ in range(3)]
    return list(text_string_to_metric_families(scrapes[-1].decode()))


def promtool(folder, *tests):
    """Run `promtool test rules`. JSON is YAML too."""
    (folder / "tests.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    command = [need("promtool"), "test", "rules", folder / "tests.yml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


def case(series, *expectations):
    """Each expectation is an expression, a minute, and whether the expression then has any result."""
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {
                "expr": f"group({expression})",
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": "{}", "value": 1}] * found,
            }
            for expression, minute, found in expectations
        ],
    }


def steady(families):
    """The samples as series that keep their values for three hours."""
    return {
        f"{sample.name}{{{labels_of(sample)}}}": f"{min(sample.value, 1e15):f}x180"
        for family in families
        for sample in family.samples
    }


def queries():
    panels = json.loads(DASHBOARD.read_text())["panels"]
    return [target["expr"].replace("$instance", "here") for panel in panels for target in panel["targets"]]


def labels_of(sample):
    return ",".join(f'{name}="{value}"' for name, value in (sample.labels | {"instance": "here"}).items())


def test_each_alert_fires_on_its_fault_and_no_sooner(tmp_path):
    assert list(FAULTS) == re.findall(r"- alert: (\w+)", RULES.read_text())
    cases = [case({'up{job="rpki-supervisor"}': "0x9"}, ('ALERTS{alertstate="firing"}', 5, True))]
    for name, (series, quiet, firing) in FAULTS.items():
        alert = f'ALERTS{{alertname="{name}",alertstate="firing"}}'
        named = {f"rpki_supervisor_{metric}": values for metric, values in series.items()}
        cases.append(case(named, (alert, quiet, False), (alert, firing, True)))
    promtool(tmp_path, *cases)


def test_a_real_loss_fires_its_alerts_and_shows_on_the_dashboard(tmp_path):
    vrps, clock, registry = many(10_000), ManualClock(), CollectorRegistry()
    with RtrCache(vrps) as cache, Supervisor.start(single(cache.source("a")), clock=clock) as supervisor:
        all_healthy(supervisor)
        cache.update(remove=vrps[:900])
        wait_for_status(supervisor, lambda status: status.incidents)
        registry.register(metrics_collector(supervisor))
        series = steady(registry.collect())
    for name in series:  # promtool's time starts at 0
        if "incident_end_timestamp" in name:
            series[name] = f"{float(series[name].partition('x')[0]) - clock.wall():f}x180"
    lost, ending = (f'ALERTS{{alertname="{name}"}}' for name in ("RpkiSourceLostRecords", "RpkiHoldEnding"))
    shown = [(f"({query}) > 0", 1, True) for query in queries() if re.search("incident_missing|held", query)]
    assert len(shown) == 2
    promtool(tmp_path, case(series, (lost, 1, True), (ending, 40, False), (ending, 50, True), *shown))


def test_a_pin_that_is_about_to_end_is_not_taken_for_data_that_expires(tmp_path):
    series = {"pinned": "1x30", "ready": "1x30", "healthy": "0x30", "time_left_seconds": "1800-60x30"}
    named = {f"rpki_supervisor_{metric}": values for metric, values in series.items()}
    promtool(tmp_path, case(named, ('ALERTS{alertname!="RpkiPinned"}', 20, False), ("ALERTS", 20, True)))


def test_no_alert_fires_on_a_healthy_daemon(tmp_path, healthy):
    ever = "max_over_time(ALERTS[3h])"
    a_local_file = 'rpki_supervisor_source_lacking_records{source="ours"} > 100'
    promtool(tmp_path, case(steady(healthy), (ever, 180, False), (a_local_file, 180, True)))


def test_no_alert_fires_on_a_short_restart_a_failover_and_back_or_a_router_that_only_polls(tmp_path):
    series = {
        "up": "1x9 0 1x150",
        "ready": "1x9 0x2 1x150",
        "healthy": "1x9 0x2 1x150",
        "time_left_seconds": "600x9 0x2 600x150",
        "failovers_total": "0x70 1x9 2x80",
        "router_lag_seconds": "0+60x60 0+60x60",
        "routers": "0x30 1x1 0x120",
    }
    named = {f"rpki_supervisor_{metric}": values for metric, values in series.items()}
    promtool(tmp_path, case(named, ('max_over_time(ALERTS{alertstate="firing"}[3h])', 150, False)))


@pytest.mark.parametrize(
    "file", [RULES, DASHBOARD, EXAMPLES.parent / "docs/migrating.md"], ids=lambda f: f.name
)
def test_only_metrics_that_exist_are_named(healthy, file):
    existing = {family.name + "_total" * (family.type == "counter") for family in healthy}
    named = set(re.findall(r"\b(?:rpki_supervisor|process)_\w+", file.read_text()))
    assert named and named <= existing


def test_every_query_of_the_dashboard_has_a_result_on_a_real_daemon(tmp_path, healthy):
    # The daemon of the fixture has no incident, and shows no client certificate to its sources.
    expected = [(query, 90, not re.search("incident_|source_certificate", query)) for query in queries()]
    promtool(tmp_path, case(steady(healthy), *expected))
