import errno
import os
import signal
import subprocess
import sys
import tomllib
from copy import deepcopy
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpki_supervisor import (
    ClientConfig,
    ConfigDocument,
    ConfigurationConflictError,
    ConfigurationError,
    Secret,
    Tls,
    load_config,
)
from rpki_supervisor.config.files.edit import editing
from rpki_supervisor.config.files.loaded_config import Inputs
from rpki_supervisor.config.files.toml_text import rewrite
from rpki_supervisor.config.files.tree import put

A, B, C = "groups.main.sources.a", "groups.main.sources.b", "groups.spare.sources.c"
RACK_2 = '\n# Rack 2.\n[groups.main.sources.b]\nkind = "rtr"\nhost = "127.0.0.2"\n# max_version = 1\n'
LOGIN = {f"{B}.ssh": {"known_hosts": "hosts", "password": "hunter2"}}


def with_source(document, name, **fields):
    groups = tuple(
        replace(group, sources=tuple(replace(s, **fields) if s.id == name else s for s in group.sources))
        for group in document.client.groups
    )
    return replace(document, client=replace(document.client, groups=groups))


def on_disk(folder):
    return "".join(path.read_text() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("changes", "old", "new"),
    [
        ({f"{A}.port": 1}, "3323", "1"),
        ({f"{A}.port": None}, "# Not the usual port.\nport = 3323  # since the move\n", ""),
        ({f"{A}.min_version": 1}, "the move\n", "the move\nmin_version = 1\n"),
        ({f"{A}.tls": {}}, "the move\n", f"the move\n\n[{A}.tls]\n"),
        ({"startup_timeout": 5}, "schema_version = 1\n", "schema_version = 1\nstartup_timeout = 5\n"),
        ({B: None}, RACK_2, ""),
        ({B: None, B + "2": {"kind": "rtr", "host": "127.0.0.2"}}, "sources.b]", "sources.b2]"),
        (
            {'groups.main.sources."d.example"': {"kind": "rtr", "host": "h"}},
            RACK_2,
            RACK_2 + '\n[groups.main.sources."d.example"]\nkind = "rtr"\nhost = "h"\n',
        ),
        (
            {C: None},
            f'# Copied every hour.\n[{C}]\nkind = "json"\nlocation = "vrps.json"\n',
            "[groups.spare.sources]\n",
        ),
    ],
)
@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_an_edit_touches_only_its_own_lines(file, changes, old, new, mark, newline):
    text = file.read_text()
    assert old in text
    file.write_text(mark + text, encoding="utf-8", newline=newline)
    assert load_config(file).patch(changes) == load_config(file)
    assert file.read_bytes().decode() == mark + text.replace(old, new).replace("\n", newline)
    assert file.stat().st_mode & 0o777 == 0o600
    assert os.listdir(file.parent) == [file.name]


def test_comments_go_with_a_renamed_group_and_a_moved_source(file):
    text, document = file.read_text(), load_config(file)
    main, spare = document.client.groups
    document = replace(document, client=ClientConfig(groups=(main, replace(spare, id="last")))).save()
    assert file.read_text() == text.replace("groups.spare", "groups.last")
    groups = (
        replace(main, sources=main.sources[:1]),
        replace(spare, id="last", sources=(*spare.sources, main.sources[1])),
    )
    replace(document, client=ClientConfig(groups=groups)).save()
    expected = text.replace(RACK_2, "").replace("groups.spare", "groups.last") + RACK_2.replace(
        "main", "last"
    )
    assert file.read_text() == expected


LAYOUTS = [
    "[groups.g]\npriority = 1\n[groups.g.sources.a]\n[limits]\n[groups.g.sources.a.tls]\nca_file = 'c'",
    '# top\n\ngroups.g.priority = 1\n\n# far\n\ngroups.g.sources.a = { host = "h", tls.ca_file = "c" } #\n',
    "[groups]\ng = { priority = 1, sources = { a = { host = 'h' }, b = {} } }\n",
    "required = [\n'vrps', # ]\n['x'],\n]\n[ groups . 'g' ]\nsources.a.host = '''\n[limits]\n# no\n'''\n",
    "groups = {} # none\n[[limits]]\na = 1\n[[limits]]\na = nan\n",
    "# only a comment",
]
NAMES = st.sampled_from(["a", "b"])
PATHS = st.one_of(
    st.sampled_from([("required",), ("limits",), ("limits", "max_parses"), ("groups",)]),
    st.builds(
        lambda group, source, rest, length: ("groups", group, "sources", source, *rest)[:length],
        st.sampled_from(["g", "h.1"]),
        NAMES,
        st.sampled_from([("host",), ("tls", "ca_file"), ("ssh", "password")]),
        st.integers(2, 6),
    ),
)
VALUES = st.one_of(
    st.sampled_from([None, None, {}, 1, True, 0.5, ["x", "y"], {"env": "X"}, {"a": {"host": "h"}}]),
    st.text("a\"'\\\n#[\x1b\x7fé\u2028", max_size=4),
)


@pytest.mark.parametrize("text", LAYOUTS, ids=range(len(LAYOUTS)))
@given(changes=st.lists(st.tuples(PATHS, VALUES), min_size=1, max_size=4))
def test_any_layout_takes_any_change(text, changes):
    tree = tomllib.loads(text, parse_float=lambda number: 0.25)
    for path, value in changes:
        put(tree, path, deepcopy(value))
    assert tomllib.loads(rewrite(text, tree)) == tree


@pytest.mark.parametrize(
    "changes",
    [
        {f"{A}.port": 1, f"{B}.port": 0},
        {f"{A}.prot": None},
        {f"{A}.port": object()},
        {f"{A}.tls.context_provider": "x"},
        {"groups": None},
        {"schema_version": 9},
        {"a b": 1},
        {**LOGIN, f"{B}.port": 0},
        {f"{B}.ssh": {"known_hosts": "hosts", "password": "********"}},
    ],
)
def test_a_bad_edit_writes_nothing(file, changes, all_text):
    text = file.read_text()
    with pytest.raises(ConfigurationError) as caught:
        load_config(file).patch(changes)
    assert on_disk(file.parent) == text
    assert "hunter2" not in all_text(caught.value)


def test_a_value_is_saved_where_it_takes_effect(file, tmp_path):
    site = tmp_path / "site.toml"
    site.write_text(f"{A}.port = 1\n")
    document = load_config(file, site).patch({f"{A}.port": 2, f"{B}.port": 3})
    assert (
        "port = 2" in site.read_text()
        and "port = 3323" in file.read_text()
        and "port = 3\n" in file.read_text()
    )
    assert list(document.patch({A: None}).client.sources) == ["b", "c"]


def test_secrets_are_encrypted_and_then_left_as_they_are(file, tmp_path):
    url = "https://example.net/x?token=hunter3"
    document = load_config(file).patch(
        {**LOGIN, f"{C}.location": url, f"{C}.headers.X-Key": Secret("hunter4")}
    )
    key = tmp_path / "lab.toml.key"
    assert "hunter" not in on_disk(tmp_path) + repr(document) and key.stat().st_mode & 0o777 == 0o600
    sources = load_config(file).client.sources
    assert (sources["b"].ssh.password, sources["c"].location) == (Secret("hunter2"), url)
    text = file.read_text()
    document = document.patch({**LOGIN, f"{C}.location": "https://example.net/x?<unchanged>", f"{A}.port": 1})
    with_source(document, "b", id="d").save()
    assert file.read_text() == text.replace("port = 3323", "port = 1").replace("sources.b", "sources.d")
    key.chmod(0o644)
    with pytest.raises(ConfigurationError, match="chmod 600"):
        load_config(file)
    key.unlink()
    with pytest.raises(ConfigurationError, match=r"cannot read .*lab\.toml\.key"):
        load_config(file)


def test_what_the_environment_gave_never_reaches_the_disk(file, tmp_path):
    file.write_text(file.read_text() + f'[{B}.ssh]\nknown_hosts = "hosts"\npassword = {{ env = "PW" }}\n')
    text = file.read_text()
    env = {"PW": "hunter2", "RPKI_SUPERVISOR_groups__main__sources__a__port": "4444"}
    document = with_source(load_config(file, env=env), "b", id="d").save()
    assert on_disk(tmp_path) == text.replace("sources.b", "sources.d")
    env["RPKI_SUPERVISOR_groups__main__sources__d__ssh__password"] = "hunter3"
    document = with_source(load_config(file, env=env, assignments=["startup_timeout=77"]), "d", port=5)
    assert document.save().client == document.save(tmp_path / "copy.toml").client == document.client
    assert not any(word in on_disk(tmp_path) for word in ("hunter", "4444", "77", "encrypted"))


def test_a_whole_save_never_overwrites_a_stranger_unasked(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = file.read_text()
    document = ConfigDocument(ClientConfig.of("rtr+ssh://u:hunter2@h?known_hosts=" + str(tmp_path / "k")))
    assert document.save("new.toml").client == document.client == load_config("new.toml").client
    for refused in (
        lambda: document.save("new.toml"),
        lambda: document.save(file),
        lambda: document.force_save(file.name),
    ):
        with pytest.raises(ConfigurationError, match="exists"):
            refused()
    assert file.read_text() == text
    document.force_save(f"./{file.name}")
    assert load_config(file) == document and "hunter2" not in on_disk(tmp_path)


def test_a_copy_in_another_folder_means_the_same(file, tmp_path):
    document = load_config(file).patch(LOGIN)
    (tmp_path / "other").mkdir()
    document.save(tmp_path / "other" / "copy.toml")
    assert load_config(tmp_path / "other" / "copy.toml") == document


def test_a_save_keeps_what_others_saved_and_a_forced_one_does_not(file):
    mine = with_source(load_config(file), "a", port=1)
    load_config(file).patch({f"{B}.port": 2})
    assert [source.port for source in mine.save().client.groups[0].sources] == [1, 2]
    file.write_text("broken")
    assert mine.force_save() == mine == load_config(file)


def test_an_injected_object_cannot_be_saved(file):
    with pytest.raises(ConfigurationError, match="context_provider"):
        with_source(load_config(file), "a", tls=Tls(context_provider=list)).save()


def test_a_link_stays_a_link(file, tmp_path):
    link = tmp_path / "link.toml"
    link.symlink_to(file)
    load_config(link).patch({f"{A}.port": 1})
    assert link.is_symlink() and load_config(file).client.sources["a"].port == 1


def test_an_editor_that_saved_meanwhile_is_not_overwritten(file):
    with pytest.raises(ConfigurationConflictError), editing(Inputs.of(file), {f"{A}.port": 1}) as edit:
        file.write_text("groups = {}")
        edit.save()
    assert on_disk(file.parent) == "groups = {}"


@pytest.mark.parametrize("failing", range(4))
def test_a_full_disk_leaves_the_old_file(file, monkeypatch, failing):
    text, calls = file.read_text(), iter(range(99))

    def fsync(descriptor):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(ConfigurationError, match="cannot be saved: No space"):
        load_config(file).patch({f"{A}.port": 1})
    assert on_disk(file.parent) == text


KILLED = """
import itertools, os, pathlib, signal, sys
from rpki_supervisor import load_config
from rpki_supervisor.config.files.edit import editing
import cryptography.fernet, tomlkit, rpki_supervisor.config.files.toml_text

source = pathlib.Path(sys.argv[1])
load_config(source)
for step in itertools.count():
    file = source.parent / str(step) / source.name
    file.parent.mkdir()
    file.write_bytes(source.read_bytes())
    if os.fork() == 0:
        calls = itertools.count()
        def on_call(frame, event, function):
            names = ("open", "write", "flush", "fsync", "replace", "unlink", "fchown", "close")
            if event == "c_return" and function.__name__ in names and next(calls) == step:
                os.kill(os.getpid(), signal.SIGKILL)
        with editing(load_config(file).loaded.inputs, %r) as edit:
            sys.setprofile(on_call)
            edit.save()
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    print(status, flush=True)
    if status != -signal.SIGKILL:
        break
"""


def test_killed_at_any_step_the_file_is_the_old_one_or_the_new(file, tmp_path):
    script = KILLED % LOGIN
    statuses = [int(line) for line in subprocess.check_output([sys.executable, "-c", script, file]).split()]
    assert len(statuses) > 20 and statuses == [-signal.SIGKILL] * (len(statuses) - 1) + [0]
    outcomes = []
    for step in range(len(statuses)):
        survivor = tmp_path / str(step) / file.name
        document = load_config(survivor)
        ssh = document.client.sources["b"].ssh
        assert ssh.password == Secret("hunter2") if ssh else survivor.read_text() == file.read_text()
        outcomes.append(bool(ssh))
        document.patch({**LOGIN, f"{A}.port": 1})
        assert sorted(os.listdir(survivor.parent)) == ["lab.toml", "lab.toml.key"]
    assert outcomes == sorted(outcomes) and not outcomes[0] and outcomes[-2]


ADDING = """
import sys
from rpki_supervisor import load_config

document = load_config(sys.argv[1])
print(flush=True)
sys.stdin.read()
for number in range(15):
    document.patch({f"groups.main.sources.{sys.argv[2]}{number}": {"kind": "rtr", "host": "h"}})
"""


def test_processes_that_edit_at_once_lose_nothing(file):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", ADDING, file]
    with subprocess.Popen([*command, "x"], **pipes) as x, subprocess.Popen([*command, "y"], **pipes) as y:
        assert x.stdout.readline() and y.stdout.readline()
        x.stdin.close()
        y.stdin.close()
    assert (x.returncode, y.returncode) == (0, 0)
    assert len(load_config(file).client.sources) == 33


def test_a_secret_from_the_environment_is_saved_as_a_reference_when_it_is_copied(file):
    file.write_text(file.read_text() + f'[{B}.ssh]\nknown_hosts = "hosts"\n')
    variable = "RPKI_SUPERVISOR_groups__main__sources__b__ssh__password"
    document = load_config(file, env={variable: "hunter2"})
    with_source(document, "a", ssh=document.client.sources["b"].ssh).save()
    saved = tomllib.loads(file.read_text())["groups"]["main"]["sources"]
    assert saved["a"]["ssh"]["password"] == {"env": variable} and "password" not in saved["b"]["ssh"]


def test_a_mask_is_not_saved_even_where_validation_is_waived(file):
    changes = {f"{B}.ssh": {"known_hosts": "hosts", "password": "********"}}
    with pytest.raises(ConfigurationError, match="mask"), editing(Inputs.of(file), changes) as edit:
        edit.save()
