import csv
import gzip
import io
import json

import pytest

from benchmarks.mrt_writer import attributes, peer_table, rib
from rpki_supervisor import Vrp
from tests.support.cli import run, write_export

VALID, INVALID, NOT_FOUND = "192.0.2.0/24 64496\n", "192.0.2.0/25 AS64496\n", "198.51.100.0/24 64498\n"
ROUTES = VALID + INVALID + NOT_FOUND + "2001:db8::/32 {64497,64498}\n"
PATHS = "192.0.2.0/24|64500|64500 64496\n192.0.2.0/24|64501|64501 64496\n198.51.100.0/24|64500|64500 {1,2}\n"


@pytest.fixture
def check(cache):
    return lambda routes, *words: run("check", "-", "--source", cache.url, *words, stdin=routes)


def test_the_summary_counts_verdicts_and_explains_invalid_routes(check):
    status, out, err = check(ROUTES)
    assert (status, err) == (0, "")
    lines = [line.split() for line in out.splitlines()]
    assert lines[0][:4] == ["4", "routes", "against", "2"]
    assert lines[1:4] == [["valid", "1", "25.0%"], ["not-found", "1", "25.0%"], ["invalid", "2", "50.0%"]]
    assert "line 2  192.0.2.0/25 AS64496" in out
    assert "longer than the max length" in out


def test_the_summary_in_json(check):
    summary = check(ROUTES, "--json").json
    assert (summary["routes"], summary["validity"]) == (4, {"valid": 1, "not-found": 1, "invalid": 2})
    assert [route["line"] for route in summary["first_invalid"]] == [2, 4]


def test_csv_has_a_row_for_each_route_and_can_be_checked_again(check):
    out = check(ROUTES, "--format", "csv").out
    assert list(csv.reader(io.StringIO(out))) == [
        ["prefix", "origin", "validity", "reason"],
        ["192.0.2.0/24", "64496", "valid", ""],
        ["192.0.2.0/25", "64496", "invalid", "length"],
        ["198.51.100.0/24", "64498", "not-found", ""],
        ["2001:db8::/32", "{64497,64498}", "invalid", "as"],
    ]
    assert check(out, "--format", "csv").out == out


def test_rows_can_be_chosen_by_verdict(check):
    out = check(ROUTES, "--format", "jsonl", "--only", "invalid").out
    assert list(map(json.loads, out.splitlines())) == [
        {"prefix": "192.0.2.0/25", "origin": 64496, "validity": "invalid", "reason": "length"},
        {"prefix": "2001:db8::/32", "origin": "{64497,64498}", "validity": "invalid", "reason": "as"},
    ]
    assert check(VALID, "--format", "jsonl").json["reason"] is None


def test_a_compressed_file_of_several_batches(cache, tmp_path):
    path = tmp_path / "routes.gz"
    path.write_bytes(gzip.compress(ROUTES.encode() * 1000 + VALID.encode() * 70_000))
    assert run("check", path, "-s", cache.url, "--json").json["validity"]["valid"] == 71_000
    changes = run("check", path, "-s", cache.url, "--remove-roa", "192.0.2.0/24 64496", "--json").json
    assert len(changes["changes"]) == changes["changed"] == 72_000


def test_an_mrt_dump(check):
    entries = [(0, attributes("64500 64496")), (0, attributes("64500 {1,2}")), (1, b"")]
    dump = peer_table([64500, 0]) + rib("192.0.2.0/24", entries)
    out = check(dump, "--role", "customer", "--local-as", "AS64496", "--format", "csv").out
    assert out.splitlines()[1:] == [
        '192.0.2.0/24,64496,valid,"64500 64496",valid,',
        '192.0.2.0/24,"{1,2}",invalid,"64500 {1,2}",invalid,as',
        '192.0.2.0/24,64496,valid,"",invalid,',
    ]
    assert "record 2  192.0.2.0/24 {1,2}" in check(dump, "--local-as", 64496).out
    assert "truncated" in check(dump[:-1]).err


def test_a_routers_own_route_is_never_called_invalid_for_lack_of_its_as(check, cache):
    uncovered = peer_table([0]) + rib("198.51.100.0/24", [(0, b"")])
    dump = uncovered + rib("192.0.2.0/24", [(0, b"")])
    assert check(uncovered, "--json").json["validity"]["not-found"] == 1
    assert check(dump, "--json", "--skip-bad-rows").json["skipped"] == 1
    for status, out, err in (
        check(dump),
        check(uncovered, "--add-roa", "198.51.100.0/24 64496"),
        run("audit", "-", "-s", cache.url, "--asn", 64496, stdin=dump),
    ):
        assert (status, out) == (1, "")
        assert "does not name its AS; give it with --local-as" in err


@pytest.mark.parametrize("text", ["", "error: no such prefix list\n", '{"routes": []}'])
def test_input_without_a_route_is_an_error(check, text):
    status, out, err = check(text)
    assert (status, out, "no route found" in err) == (1, "", True)


def test_a_bad_row_stops_the_check_unless_it_may_be_skipped(check):
    routes = VALID + "192.0.2/24 1\n" + INVALID
    status, out, err = check(routes)
    assert (status, out) == (1, "")
    assert err.startswith("error: standard input: line 2: '192.0.2/24' is not an IP prefix")
    skipping = check(routes, "--skip-bad-rows", "--json")
    assert (skipping.json["routes"], skipping.json["skipped"]) == (2, 1)
    assert "line 2" in skipping.err


def test_a_wrong_file_is_refused_before_any_connection(cache, tmp_path):
    assert "No such file" in run("check", tmp_path / "none", "-s", cache.url).err
    assert "--columns" in run("check", "-", "-s", cache.url, stdin="192.0.2.0/24 24 64496").err
    assert cache.connections == 0


def test_columns_can_be_named(check):
    assert (
        check("192.0.2.0/24 24 64496", "--columns", "prefix,-,asn", "--json").json["validity"]["valid"] == 1
    )


def test_a_role_verifies_the_paths_too(check):
    rows = list(csv.DictReader(io.StringIO(check(PATHS, "--role", "customer", "--format", "csv").out)))
    assert [(row["validity"], row["path"], row["path_validity"]) for row in rows] == [
        ("valid", "64500 64496", "valid"),
        ("valid", "64501 64496", "invalid"),
        ("not-found", "64500 {1,2}", "invalid"),
    ]
    assert check(PATHS, "--role", "provider", "--json").json["path_validity"]["valid"] == 2
    assert "AS64496 does not list AS64501" in check(PATHS, "--role", "customer").out


def test_the_peer_has_to_start_the_path(check):
    summary = check("192.0.2.0/24|64999|64500 64496\n", "--role", "peer", "--json").json
    assert "not with the neighbor AS64999" in summary["first_invalid_paths"][0]["reason"]


def test_a_bad_path_is_named_by_its_line_and_never_reaches_a_cell(check):
    routes = PATHS + "\n192.0.2.0/24|1|=cmd() 64496\n"
    assert "line 5" in check(routes, "--role", "peer").err
    result = check(routes, "--role", "peer", "--format", "csv", "--skip-bad-rows")
    assert len(result.out.splitlines()) == 4
    assert "cmd" not in result.out


def test_what_if_lists_only_the_routes_that_would_change(check):
    words = "--add-roa", "198.51.100.0/22-23 AS64498", "--remove-roa", "2001:db8::/32-48,64497"
    assert check(ROUTES, *words, "--format", "csv").out.splitlines() == [
        "prefix,origin,before,after",
        "198.51.100.0/24,64498,not-found,invalid",
        '2001:db8::/32,"{64497,64498}",invalid,not-found',
    ]
    out = check(ROUTES, *words).out
    assert out.split()[:5] == ["198.51.100.0/24", "AS64498", "not-found", "->", "invalid"]
    assert "2 would change, of 4 routes" in out
    assert check(ROUTES, "--add-roa", "203.0.113.0/24 => AS1", "--json").json["changes"] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--remove-roa", "203.0.113.0/24 1"], "there is no ROA for 203.0.113.0/24 and AS1"),
        (["--add-roa", "203.0.113.0/24"], "is not a ROA"),
        (["--add-roa", "203.0.113.0/24-16 1"], "max length"),
        (["--role", "friend"], "not a role"),
        (["--role", "peer"], "no AS path"),
    ],
)
def test_a_question_that_cannot_be_answered_is_an_error(check, words, message):
    status, out, err = check(ROUTES, *words)
    assert (status, out) == (1, "")
    assert message in err


@pytest.mark.parametrize(
    ("routes", "words", "status", "start"),
    [
        (VALID, [], 0, "RPKI OK - 1 valid | valid=1 not_found=0 invalid=0"),
        (VALID + NOT_FOUND, [], 1, "RPKI WARNING - 1 not found, 1 valid"),
        (VALID + "x y\n", ["--skip-bad-rows"], 1, "RPKI WARNING - 1 malformed"),
        (ROUTES, [], 2, "RPKI CRITICAL - 2 invalid (192.0.2.0/25 AS64496, "),
        (PATHS, ["--role", "peer"], 2, "RPKI CRITICAL - 2 with an invalid path"),
        ("", [], 3, "RPKI UNKNOWN - standard input: no route found"),
        (VALID + "x y\n", [], 3, "RPKI UNKNOWN - standard input: line 2"),
        (VALID, ["--no-such-option"], 3, "RPKI UNKNOWN - No such option"),
        (VALID, ["--timeout", "soon"], 3, "RPKI UNKNOWN - Invalid value"),
        (VALID, ["--json"], 3, "RPKI UNKNOWN - --nagios does not go with"),
    ],
)
def test_nagios_gets_one_line_and_its_status(check, routes, words, status, start):
    result = check(routes, "--nagios", *words)
    assert (result.status, result.out.count("\n")) == (status, 1)
    assert result.out.startswith(start)


def test_nagios_warns_of_stale_data_and_knows_nothing_without_data(tmp_path, dead_url):
    stale = write_export(tmp_path / "a|b.json", Vrp("192.0.2.0/24", 24, 64496), age=3 * 3600)
    status, out, _ = run("check", "-", "--nagios", "-s", stale, stdin=VALID)
    assert (status, out.count("|")) == (1, 1)
    assert "not healthy" in out
    status, out, _ = run("check", "-", "--nagios", "-s", dead_url, stdin=VALID)
    assert (status, out.count("\n")) == (3, 1)


def test_the_real_table_against_the_real_global_set(real_data):
    source = real_data / "global/rpki-client_20250720T100145Z.json.bz2"
    words = "-s", source, "--ignore-expiry", "--timeout", 100, "--json"
    counts = run("check", real_data / "routes/prefix_origin.txt.gz", *words).json["validity"]
    # RTRlib's counts, and 356 routes with an AS_SET, which are never valid.
    assert counts["valid"] == 643_628
    assert counts["invalid"] >= 54_954
    assert counts["not-found"] >= 548_614
    assert sum(counts.values()) == 1_247_552
