"""Which source a command answers from, and what it says when none works."""

import json
import threading

import pytest

from rpki_supervisor import ClientConfig, Vrp
from rpki_supervisor.actors.sources import loading
from rpki_supervisor.service.cli import data
from rpki_supervisor.testing import RtrCache
from tests.support.cli import run, write_export
from tests.support.running import many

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
    preferred, draft = tmp_path / "preferred.json", write_export(tmp_path / "draft", OURS, age=4 * 3600)
    preferred.write_text("")
    with pytest.MonkeyPatch.context() as patch:
        # The preferred export is read only after the other one has become active.
        loaded, fetch = threading.Event(), loading.fetch

        def late(source, **options):
            if source.location == str(preferred):
                assert loaded.wait(30)
            return fetch(source, **options)

        patch.setattr(loading, "fetch", late)
        once_loaded(stale, lambda: (draft.replace(preferred) if draft.exists() else None, loaded.set()))
        result = run(*ROUTE, "-s", preferred, "-s", stale)
    assert (result.json["verdict"], result.json["healthy"]) == ("valid", False)
    assert "older than stale_after" in result.err


def test_a_slow_fallback_is_not_waited_for_long(cache, monkeypatch):
    monkeypatch.setattr(data, "WAIT_FOR_SPARES", 0.05)
    with RtrCache([THEIRS]) as slow, slow.hold():
        result = run(*ROUTE, "-s", cache.url, "-s", slow.url, "--timeout", 1000)
    assert result.json["verdict"] == "valid" and "could not be checked against a spare" in result.err


def test_a_half_loaded_source_does_not_answer_beside_a_slower_spare(once_loaded):
    with RtrCache([THEIRS]) as half, RtrCache([OURS, *many(2000)]) as full, full.hold() as hold:
        once_loaded(half.url, lambda: (hold.wait(), hold.release()))
        result = run(*ROUTE, "-s", half.url, "-s", full.url)
    assert result.json["verdict"] == "valid" and "is short: it has 1 VRPs" in result.err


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
