"""What is taken for a file, a URL or neither, and the ids that locations get."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest

from rpki_supervisor import (
    AdminClient,
    ClientConfig,
    ConfigurationError,
    JsonSource,
    Persistence,
    RpkiError,
    SharedSnapshotClient,
    Slurm,
    Tls,
    load_config,
    load_snapshot,
    open_journal,
    read_routes,
)
from rpki_supervisor.service.cli import main

LOCATION = "groups.spare.sources.c.location"
MISTYPED = [
    "localhost:8323/v.json?token=hunter2",
    "localhost:8323/hunter2/v.json",
    "[::1]:8323/hunter2/v.json",
    "localhost/v.json?token=hunter2",
    "u:hunter2@localhost/v.json",
    "u:hunter2/x@localhost/v.json",
    "hunter2@localhost/v.json",
    "//u:hunter2@localhost/v.json",
    '"https://localhost/v.json?token=hunter2"',
    "'https://u:hunter2@localhost/v.json'",
    "<https://localhost/hunter2>",
    "url=https://localhost/hunter2",
    "https//localhost/hunter2",
    "https:/localhost/hunter2",
    "htps:/u:hunter2@localhost/v.json",
    "rtr+ssh:/u:hunter2@localhost",
    "rtr+ssh:u:hunter2@localhost",
    "rtr+ssh//u:hunter2@localhost",
]
FILES = [
    "vrps.json",
    "http/vrps.json",
    "rtr-dump.csv",
    "vrps@2025.json",
    "vrps-2025-07-20T10:01:45Z.json",
    "2025-07-20T10:01/vrps.json",
    "exports/me@host/vrps.json",
    "./v.json?page=1",
    "./localhost:8323/v.json",
    "/srv/localhost:8323/v.json",
    "C:\\data\\vrps.json",
    "C:/data/vrps.json",
]


@pytest.mark.parametrize("text", MISTYPED)
def test_a_mistyped_url_is_refused_without_being_repeated(text, file, all_text):
    for attempt in (
        lambda: ClientConfig.of(text),
        lambda: JsonSource("a", text),
        lambda: Tls(ca_file=text),
        lambda: Persistence(text),
        lambda: load_config(file, overrides={LOCATION: text}),
        lambda: load_config(file, overrides={"slurm.files": [text]}),
        lambda: load_config(file).patch({LOCATION: text}),
    ):
        with pytest.raises(ConfigurationError, match="URL") as caught:
            attempt()
        assert "hunter2" not in all_text(caught.value)
    assert "hunter2" not in file.read_text()


@pytest.mark.parametrize("text", MISTYPED)
def test_no_command_shows_a_mistyped_url(text, file, capsys):
    file.write_text(file.read_text().replace('"vrps.json"', json.dumps(text)))
    assert main(["config", "check", "-c", str(file)]) == 1
    assert main(["config", "show", "-c", str(file)]) == 0
    assert main(["status", "--source", text]) != 0
    said = "".join(capsys.readouterr())
    assert "mistyped URL" in said and "hunter2" not in said


@pytest.mark.parametrize("text", [*MISTYPED, "https://u:hunter2@127.0.0.1:1/v.json"])
def test_a_url_in_place_of_a_route_file_journal_or_key_is_not_repeated(text, tmp_path, all_text):
    for attempt in (
        lambda: read_routes(text),
        lambda: open_journal(text),
        lambda: open_journal(tmp_path / "journal.db").import_exports(text),
        lambda: AdminClient("tcp://127.0.0.1:1", key_file=text),
    ):
        with pytest.raises(RpkiError, match="not a URL") as caught:
            attempt()
        assert "hunter2" not in all_text(caught.value)


@pytest.mark.parametrize(
    "command",
    [
        "check URL -s vrps.json",
        "check URL -s vrps.json --nagios",
        "audit URL --asn 1 -s vrps.json",
        "history --journal URL",
        "history import URL --journal journal.db",
        "validate 192.0.2.0/24 1 --journal=URL",
        "export -s vrps.json -o URL",
        "status URL",
        "status --timeout URL",
        "URL",
    ],
)
@pytest.mark.parametrize("url", ["u:hunter2@localhost/v.json", "https://localhost/v.json?token=hunter2"])
def test_no_command_repeats_a_url_that_is_in_the_wrong_place(command, url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vrps.json").write_text('{"roas": [{"asn": 1, "prefix": "10.0.0.0/8", "maxLength": 8}]}')
    assert main(command.replace("URL", url).split()) != 0
    said = "".join(capsys.readouterr())
    assert said and "hunter2" not in said and "a bug" not in said


@pytest.mark.parametrize("name", FILES)
def test_an_unusual_file_name_is_still_a_file(name):
    (source,) = ClientConfig.of(name).sources.values()
    assert (source.is_url, source.endpoint) == (False, name)


def test_a_file_that_is_named_like_a_url_can_be_saved_and_loaded_again(file):
    odd = str(file.parent / "v.json?page=1")
    assert load_config(file).patch({LOCATION: odd}).client.sources["c"].location == odd


LOCATIONS = [
    "rtr://127.0.0.1",
    "rtr://127.0.0.1:3323",
    "rtr+tls://127.0.0.1",
    "rtr://[2001:db8::1]",
    "rtr://[2001:db8:1::]",
    "http://127.0.0.1:8323/json",
    "http://127.0.0.1:8323/csv",
    "vrps.json",
    "one/vrps.json",
    "two/vrps.json",
]


def id_of(location):
    (id,) = ClientConfig.of(location).sources
    return id


def test_an_id_does_not_depend_on_the_other_locations_or_their_order():
    for pair in itertools.permutations(LOCATIONS, 2):
        assert list(ClientConfig.of(*pair).sources) == list(map(id_of, pair))


def test_ids_are_readable_and_outlast_a_new_credential():
    assert list(map(id_of, LOCATIONS[:3])) == ["127.0.0.1", "127.0.0.1-3323", "127.0.0.1-324"]
    assert id_of("./vrps.json") == id_of(Path("vrps.json")) == "vrps.json"
    assert id_of("https://u:a@localhost/v?t=a") == id_of("https://u:b@localhost/v?t=b")


def test_the_same_endpoint_twice_is_numbered():
    first, second = ClientConfig.of("rtr://localhost", "rtr://localhost").sources.values()
    assert second == replace(first, id="localhost-2")


@pytest.mark.parametrize("text", ["https://u:hunter2@localhost/v.json", "localhost:1/v.json?token=hunter2"])
@pytest.mark.parametrize("call", [load_config, load_snapshot, Slurm.load, AdminClient, SharedSnapshotClient])
def test_a_call_that_takes_no_url_does_not_repeat_one(call, text, all_text):
    with pytest.raises(RpkiError, match="should be") as caught:
        call(text)
    assert "hunter2" not in all_text(caught.value)
