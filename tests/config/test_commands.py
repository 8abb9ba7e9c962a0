import io
import json
import sys
import tomllib
from pathlib import Path

import pytest

from rpki_supervisor import Secret, Tls, load_config
from rpki_supervisor.config.files import schema_versions
from rpki_supervisor.service.cli import main

A = "groups.main.sources.a"


@pytest.fixture
def run(capsys, monkeypatch, file):
    monkeypatch.chdir(file.parent)
    monkeypatch.setenv("RPKI_SUPERVISOR_CONFIG", str(file))

    def command(*words, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        return (main(["config", *words]), *capsys.readouterr())

    return command


def test_init_writes_a_working_file_once(run):
    assert run("init", "new.toml")[0] == 0
    assert run("check", "-c", "new.toml") == (0, "Valid: 1 source in 1 group.\n", "")
    status, _, said = run("init", "new.toml")
    assert status == 1 and "exists already" in said
    head, mark, examples = Path("new.toml").read_text().partition("# A group to")
    for start in ("[", "priority", "kind", "location", "path", "listen"):
        examples = examples.replace(f"# {start}", start)
    Path("new.toml").write_text(head + mark + examples)
    assert run("check", "-c", "new.toml")[:2] == (0, "Valid: 2 sources in 2 groups.\n")


def test_init_takes_sources(run):
    url = "https://u:hunter2@example.net/x"
    assert run("init", "new.toml", "-s", "rtr://cache.example:8282", "-s", url)[0] == 0
    first, second = load_config("new.toml").client.sources.values()
    assert (first.endpoint, second.location) == ("rtr://cache.example:8282", url)
    assert "hunter2" not in Path("new.toml").read_text()


def test_check_lists_problems_in_key_files_too(run):
    status, out, _ = run("check", "--set", f"{A}.tls.ca_file=missing.pem", "--set", "required=roas", "--json")
    paths = [".".join(problem["path"]) for problem in json.loads(out)["problems"]]
    assert status == 1 and paths == [f"{A}.tls.ca_file", "required.0"]


def test_show_gives_origins_and_masks_secrets_even_in_an_invalid_file(run, file, monkeypatch):
    monkeypatch.setenv("RPKI_SUPERVISOR_groups__main__sources__a__ssh__password", "hunter2")
    text = file.read_text().replace("vrps.json", "https://u:hunter3@h/x")
    file.write_text(text + 'pasword = "hunter4"\nheaders = { A = "hunter5" }\ntls = "hunter6"\n')
    status, out, said = run("show")
    assert status == 0 and "warning:" in said and "hunter" not in out + said
    shown = json.loads(run("show", "--json")[1])
    assert shown[f"{A}.port"] == {"value": 3323, "origin": str(file)}
    assert shown[f"{A}.ssh.password"]["origin"].startswith("environment RPKI_SUPERVISOR_")
    assert tomllib.loads(out)["groups"]["main"]["priority"] == 1


def test_show_knows_the_defaults(run):
    assert run("show", "limits.max_parses")[1] == "limits.max_parses = 2  # default\n"


def test_set_refuses_to_break_a_file_and_repairs_a_broken_one(run, file):
    text = file.read_text()
    assert run("set", f"{A}.port=0")[0] == run("set", f"{A}.pasword=x", "--force")[0] == 1
    assert file.read_text() == text
    file.write_text(text.replace("3323", "0\nprot = 1"))
    status, _, said = run("set", f"{A}.port", "3323")
    assert status == 0 and "warning" in said and "prot" in said
    assert run("set", "--unset", f"{A}.prot")[::2] == (0, "")
    assert load_config(file).client.sources["a"].port == 3323


def test_set_takes_a_secret_from_standard_input(run, file):
    assert run("set", f"{A}.ssh.known_hosts=k", f"{A}.ssh.password=-", stdin="hunter2\n")[0] == 0
    assert load_config(file).client.sources["a"].ssh.password == Secret("hunter2")
    assert "hunter2" not in file.read_text()


def test_set_says_when_the_saved_value_is_overridden(run, monkeypatch):
    monkeypatch.setenv("RPKI_SUPERVISOR_startup_timeout", "1")
    assert "overridden by environment" in run("set", "startup_timeout=2")[2]


def test_patch_merges_toml_or_json(run, file):
    assert run("patch", "-", stdin=f"[groups.main]\n[{A}]\nport = 1\n[{A}.tls]\n")[0] == 0
    Path("patch.json").write_text(
        '\ufeff{"groups.spare": null, "groups": {"main": {"priority": 5}}}', "utf-8"
    )
    assert run("patch", "patch.json")[0] == 0
    [group] = load_config(file).client.groups
    assert (group.priority, len(group.sources), group.sources[0].port, group.sources[0].tls) == (
        5,
        2,
        1,
        Tls(),
    )


def test_the_reference_is_what_the_schema_generates(run):
    page = Path(__file__).parents[2] / "docs" / "config-reference.md"
    assert run("schema", "--markdown")[1] == page.read_text(), "run the command at the top of the page"


def test_the_json_schema_describes_a_file(run):
    schema = json.loads(run("schema")[1])
    [group] = schema["properties"]["groups"]["additionalProperties"]["oneOf"]
    rtr, _ = group["properties"]["sources"]["additionalProperties"]["oneOf"]
    assert rtr["required"] == ["kind", "host"] and not rtr["additionalProperties"]
    assert rtr["properties"]["port"].items() >= {"maximum": 65535, "x-live-change": "replace"}.items()
    assert "context_provider" not in rtr["properties"]["tls"]["properties"]


def test_set_says_how_to_quote_an_id_with_a_dot(run):
    assert run("init", "new.toml", "-s", "rtr://cache.example")[0] == 0
    status, _, said = run("set", "-c", "new.toml", "groups.cache.example.priority=2")
    assert status == 1 and "An id with a dot" in said
    assert run("set", "-c", "new.toml", 'groups."cache.example".priority=2')[0] == 0
    assert "An id with a dot" not in run("set", "-c", "new.toml", "limits.max_parse=2")[2]


def test_migrate_rewrites_an_older_file_only_if_the_result_is_valid(run, file, monkeypatch):
    before = file.read_text()
    assert run("migrate") == (0, "Nothing to change.\n", "")
    monkeypatch.setattr(schema_versions, "MIGRATIONS", [lambda tree: tree.update(startup_timeout=-1)])
    assert run("migrate")[0] == 1 and file.read_text() == before
    monkeypatch.setattr(schema_versions, "MIGRATIONS", [lambda tree: tree.update(startup_timeout=5)])
    assert run("migrate") == (0, f"Saved {file}\n", "")
    assert tomllib.loads(file.read_text()) == tomllib.loads(before) | {
        "schema_version": 2,
        "startup_timeout": 5,
    }
    assert "# Rack 1." in file.read_text()


def test_an_overlay_may_hold_only_comments_but_may_not_be_empty(run, file):
    overlay, both = Path("local.toml"), ("-c", str(file), "-c", "local.toml")
    overlay.write_text("# Local changes go here.\n")
    assert run("check", *both)[0] == 0
    assert "groups: is required" in run("check", "-c", "local.toml")[2]
    assert run("set", "startup_timeout=5", *both)[0] == 0
    assert "# Local changes go here." in overlay.read_text() and "startup_timeout = 5" in overlay.read_text()
    overlay.write_text("\n")
    assert "is empty" in run("check", *both)[2]


def test_init_turns_on_the_store_and_every_listener_but_only_locally(run):
    assert run("init", "new.toml", "-s", "rtr://cache.example")[0] == 0
    document = load_config("new.toml")
    assert Path(document.client.persistence.path) == Path("state.db").absolute()
    assert document.service.admin.listen == (f"ipc://{Path('admin.sock').absolute()}",)
    assert document.service.http.listen + document.service.rtr.listen == ("127.0.0.1:8323", "127.0.0.1:3324")
