"""Which source a command answers from, and what it says when none works."""

import json
import threading

import pytest

from rpki_supervisor import ClientConfig, Vrp
from rpki_supervisor.service.cli import data
from rpki_supervisor.testing import RtrCache
from tests.support.cli import run, write_export

ROUTE = "validate", "192.0.2.0/24", "64496", "--json"
OURS, THEIRS = Vrp("192.0.2.0/24", 24, 64496), Vrp("192.0.2.0/24", 24, 64511)


@pytest.fixture
def once_loaded(monkeypatch):
    """Do something as soon as the command has seen that one source has data."""

    def arrange(path, action):
        (source_id,) = ClientConfig.of(path).sources
        decided, done = data._decided, threading.Event()

        def watching(status, every_source):
            if status.sources[source_id].usable and not done.is_set():
                done.set()
                action()
            return decided(status, every_source)

        monkeypatch.setattr(data, "_decided", watching)

    return arrange


def test_the_preferred_source_answers_even_if_it_syncs_last(cache, tmp_path, once_loaded):
    other = write_export(tmp_path / "other.json", THEIRS)
    with cache.hold() as hold:
        once_loaded(other, lambda: (hold.wait(), hold.release()))
        result = run(*ROUTE, "-s", cache.url, "-s", other)
    assert (result.json["verdict"], result.err) == ("valid", "")


def test_among_unhealthy_sources_the_preferred_one_answers_too(tmp_path, once_loaded):
    stale = write_export(tmp_path / "stale.json", THEIRS, age=3 * 3600)
    with RtrCache() as empty, empty.hold() as hold:
        once_loaded(stale, lambda: (hold.wait(), hold.release()))
        result = run(*ROUTE, "-s", empty.url, "-s", stale)
    assert (result.json["verdict"], result.json["healthy"]) == ("not-found", False)
    assert "its set is empty" in result.err


def test_a_slow_fallback_is_not_waited_for(cache):
    with RtrCache([THEIRS]) as slow, slow.hold():
        assert run(*ROUTE, "-s", cache.url, "-s", slow.url, "--timeout", 1000).json["verdict"] == "valid"


def test_a_failed_source_is_passed_over_with_a_warning(cache, dead_url):
    result = run(*ROUTE, "-s", dead_url, "-s", cache.url)
    assert result.json["verdict"] == "valid"
    assert result.err.startswith(f"warning: {dead_url}: ")


def test_a_source_that_hangs_is_passed_over_at_the_timeout(cache):
    with RtrCache([THEIRS]) as slow, slow.hold():
        result = run(*ROUTE, "-s", slow.url, "-s", cache.url, "--timeout", 1)
    assert result.json["verdict"] == "valid"
    assert "when the time was up" in result.err


def test_when_all_have_failed_each_cause_is_given_without_waiting(tmp_path, dead_url):
    old = write_export(tmp_path / "old.json", OURS, age=3 * 86400)
    status, out, err = run(*ROUTE, "-s", dead_url, "-s", tmp_path / "none.json", "-s", old, "--timeout", 1000)
    assert (status, out) == (1, "")
    head, *causes = err.splitlines()
    assert head == "error: no usable data"
    for line, word in zip(causes, ["refused", "none.json", "--ignore-expiry"], strict=True):
        assert word in line


def test_paths_are_verified_by_the_first_source_that_has_aspas(cache):
    with RtrCache([OURS], max_version=1) as old:
        words = "verify-path", "64500 64496", "--role", "customer", "--json", "-s", old.url
        assert "it supplies no ASPAs" in run(*words).err
        assert run(*words, "-s", cache.url).json["verdict"] == "valid"


def test_an_archive_is_read_whole_or_as_of_a_time(tmp_path):
    noon = 1_700_049_600  # 2023-11-15T12:00:00Z
    vrps = Vrp("192.0.2.0/24", 24, 64496, expires=noon), THEIRS
    words = *ROUTE, "-s", write_export(tmp_path / "old.json", *vrps, generated=noon - 3600)
    assert run(*words, "--ignore-expiry").json["verdict"] == "valid"
    assert run(*words, "--as-of", "2023-11-15T11:59:59Z").json["verdict"] == "valid"
    assert run(*words, "--as-of", "2023-11-15T12:00:00Z").json["verdict"] == "invalid"


def test_a_time_long_after_an_archive_gets_a_warning(tmp_path):
    vrp = Vrp("192.0.2.0/24", 24, 64496, expires=1_700_049_600)
    words = *ROUTE, "-s", write_export(tmp_path / "old.json", vrp, generated=1_700_000_000), "--as-of"
    assert "had expired" not in run(*words, "2023-11-15").err
    assert "1 of its 1 records had expired" in run(*words, "2024-01-01").err


def test_slurm_applies(cache, tmp_path):
    path = tmp_path / "local.json"
    filters = {"prefixFilters": [{"asn": 64496}], "bgpsecFilters": []}
    assertions = {"prefixAssertions": [], "bgpsecAssertions": []}
    path.write_text(
        json.dumps(
            {"slurmVersion": 1, "validationOutputFilters": filters, "locallyAddedAssertions": assertions}
        )
    )
    assert run(*ROUTE, "-s", cache.url, "--slurm", path).json["verdict"] == "not-found"


def test_a_config_file_gives_the_whole_group_and_its_store_is_left_alone(
    cache, tmp_path, once_loaded, monkeypatch
):
    write_export(tmp_path / "other.json", THEIRS)
    config = tmp_path / "rpki.toml"
    config.write_text(
        f"""schema_version = 1
        [persistence]
        path = "state.db"
        [groups.main]
        priority = 1
        sources.a = {{kind = "rtr", host = "127.0.0.1", port = {cache.port}}}
        sources.b = {{kind = "json", location = "other.json"}}
        """
    )
    with cache.hold() as hold:
        once_loaded("b", lambda: (hold.wait(), hold.release()))
        answer = run(*ROUTE, "-c", config).json
    assert (answer["verdict"], answer["sources"]) == ("valid", ["a", "b"])
    assert not (tmp_path / "state.db").exists()
    monkeypatch.setenv("RPKI_SUPERVISOR_CONFIG", str(config))
    assert run(*ROUTE).json["sources"] == ["a", "b"]


def test_no_credential_is_shown(dead_url):
    url = dead_url.replace("rtr://", "http://user:hunter2@") + "/vrps.json?token=hunter2"
    for words in ROUTE, ["status"], ["status", "--json"]:
        result = run(*words, "-s", url, "--verbose")
        assert "127.0.0.1" in result.out + result.err
        assert "hunter2" not in result.out + result.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give --source"),
        (["-s", "a.json", "-c", "a.toml"], "not both"),
        (["-s", "a.json", "--as-of", "yesterday"], "--as-of: 'yesterday' is not a time"),
        (["-s", "a.json", "--as-of", "2026-01-01", "--ignore-expiry"], "not both"),
    ],
)
def test_options_that_make_no_sense_are_usage_errors(words, message):
    status, out, err = run(*ROUTE, *words)
    assert (status, out) == (2, "")
    assert message in err


def test_as_of_is_refused_for_a_live_cache(cache):
    assert "live cache" in run(*ROUTE, "-s", cache.url, "--as-of", "2026-01-01").err


def test_an_archive_does_not_answer_before_its_date_nor_a_record_before_its_start(tmp_path):
    dated = write_export(tmp_path / "new.json", THEIRS, generated=1_700_049_600)
    assert "the export is dated 2023-11-15T12:00:00Z" in run(*ROUTE, "-s", dated, "--as-of", "2019-01-01").err
    rows = "AS64496,192.0.2.0/24,,2020-01-01 00:00:00\nAS1,10.0.0.0/8,8,2010-01-01 00:00:00\n"
    (tmp_path / "roas.csv").write_text("ASN,IP Prefix,Max Length,Not Before\n" + rows)
    words = *ROUTE, "-s", tmp_path / "roas.csv", "--as-of"
    assert [run(*words, f"{year}-01-01").json["verdict"] for year in (2019, 2020)] == ["not-found", "valid"]


def test_validate_names_the_slurm_rules_with_their_comments(cache, tmp_path):
    filters = {"prefixFilters": [{"asn": 64496, "comment": "[bold]ticket 7"}], "bgpsecFilters": []}
    added = {"prefix": "192.0.0.0/16", "asn": 1, "comment": "lab"}
    assertions = {"prefixAssertions": [added], "bgpsecAssertions": []}
    rules = {"slurmVersion": 1, "validationOutputFilters": filters, "locallyAddedAssertions": assertions}
    (tmp_path / "local.json").write_text(json.dumps(rules))
    words = "validate", "192.0.2.0/24", "64496", "-s", cache.url, "--slurm", tmp_path / "local.json"
    shown = " ".join(run(*words).out.split())
    assert '192.0.0.0/16-16 AS1 was added by the SLURM assertion for 192.0.0.0/16 AS1 ("lab")' in shown
    assert 'was removed by the SLURM filter for AS64496 ("[bold]ticket 7")' in shown
    assert run(*words, "--json").json["filtered"][0]["rules"][0]["comment"] == "[bold]ticket 7"
