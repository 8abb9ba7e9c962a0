import io

import pytest

from rpki_supervisor import ClientConfig, Supervisor, read_routes
from rpki_supervisor.service.cli.route_files import audit_report
from tests.support.cli import run

ROUTES = """
192.0.2.0/25 64496
198.51.100.0/22 64496
198.51.100.0/24 64499
198.51.101.0/24 {1,2}
2001:db8::/32 64497
"""
BOTH = "--asn", "AS64496", "--asn", 64497


@pytest.fixture
def audit(cache):
    return lambda *words, routes=ROUTES: run("audit", "-", "--source", cache.url, *words, stdin=routes)


def test_text_says_what_to_fix(audit):
    status, out, err = audit(*BOTH)
    assert (status, err) == (0, "")
    assert out.startswith("3 routes of AS64496, AS64497 against 2 VRPs")
    for part in (
        "Routes without a ROA: 1\n  198.51.100.0/22 AS64496\n",
        "192.0.2.0/25 AS64496  /25 is longer than the max length",
        "ROAs that match no route: 1\n  192.0.2.0/24-24 AS64496\n",
        "2001:db8::/32-48 AS64497  allows 131,071 prefixes; 1 announced",
        "Proposed ROAs: 3\n",
        "turn invalid: 2\n  198.51.100.0/24 AS64499\n  198.51.101.0/24 AS_SET\n",
    ):
        assert part in out


def test_csv_has_a_row_for_each_finding(audit):
    assert audit(*BOTH, "--format", "csv").out.splitlines() == [
        "finding,prefix,max_length,asn,reason,announced",
        "not_found,198.51.100.0/22,,64496,,",
        "invalid,192.0.2.0/25,,64496,length,",
        "unused,192.0.2.0/24,24,64496,,",
        "too_permissive,2001:db8::/32,48,64497,,1",
        "proposed,192.0.2.0/25,25,64496,,",
        "proposed,198.51.100.0/22,22,64496,,",
        "proposed,2001:db8::/32,32,64497,,",
        "would_turn_invalid,198.51.100.0/24,,64499,,",
        "would_turn_invalid,198.51.101.0/24,,,,",
    ]


def test_json_of_address_space(audit):
    found = audit("--within", "192.0.2.0/24", "--json").json
    assert (found["within"], found["counts"]["invalid"], found["not_found"]) == (["192.0.2.0/24"], 1, [])
    assert found["invalid"] == [{"prefix": "192.0.2.0/25", "origin": 64496, "reason": "length"}]
    assert found["proposed"] == [{"prefix": "192.0.2.0/25", "max_length": 25, "asn": 64496}]


@pytest.mark.parametrize("rows_at_once", [1, 1000])
def test_the_json_has_what_python_gets(audit, cache, monkeypatch, rows_at_once):
    monkeypatch.setattr(audit_report, "_ROWS_AT_ONCE", rows_at_once)
    routes = ROUTES + "192.0.2.0/24 {1,2}\n2001:db8::/64 64497\n3fff::/20 4200000000\n"
    with Supervisor.start(ClientConfig.of(cache.url)) as supervisor:
        supervisor.wait_ready(timeout=20)
        expected = supervisor.snapshot().audit(read_routes(io.BytesIO(routes.encode()))).to_dict()
    found = audit("--json", routes=routes).json
    assert all(expected["counts"].values())
    assert {name: found[name] for name in expected} == expected | {"snapshot_id": found["snapshot_id"]}


def test_text_tells_all_is_well_from_nothing_to_audit_and_cuts_long_lists(audit, monkeypatch):
    assert "nothing to fix" in audit("--asn", 64496, routes="192.0.2.0/24 64496").out
    out = audit("--asn", 5).out
    assert "none of these routes" in out and "nothing to fix" not in out
    monkeypatch.setattr(audit_report, "SHOWN", 1)
    assert "Proposed ROAs: 3; the first 1 follow" in audit(*BOTH).out


@pytest.mark.parametrize("words", [("--asn", "x"), ("--within", "192.0.2.1/24")])
def test_a_wrong_scope_is_refused_before_any_connection(audit, cache, words):
    assert (audit(*words).status, cache.connections) == (1, 0)
