import json
import logging
import os
import queue
import sys
import time

import pytest

from rpki_supervisor import (
    ClientConfig,
    ConfigurationConflictError,
    ConfigurationError,
    LiveConfig,
    ResourceLimitError,
    Rule,
    SharedSnapshotClient,
    Slurm,
    Supervisor,
    Vrp,
    Watcher,
)
from rpki_supervisor.config.files import loaded_config
from rpki_supervisor.testing import RtrCache

PORT = "groups.main.sources.a.port"


def edit(file, old="3323", new="3324"):
    file.write_text(file.read_text().replace(old, new))


def port(live):
    return live.current.client.sources["a"].port


@pytest.fixture
def errors():
    return []


@pytest.fixture
def watcher(file, errors):
    return Watcher(LiveConfig(file), settle=0, on_error=errors.append)


def test_unchanged_changed_broken_repaired(file, watcher, errors):
    first = watcher.live.current
    os.utime(file, (1, 1))
    assert not watcher.poll()
    edit(file)
    assert watcher.poll() and not watcher.poll()
    edit(file, "3324", '"x"')
    assert not watcher.poll() and not watcher.poll()
    assert port(watcher.live) == 3324 and len(errors) == 2 and PORT in str(errors[0])
    edit(file, '"x"', "3325")
    assert watcher.poll() and port(watcher.live) == 3325
    assert first.client.sources["a"].port == 3323


def test_a_change_that_keeps_size_and_time_is_seen(file, watcher):
    before = file.stat()
    edit(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert watcher.poll()


def test_an_editor_may_write_and_rename(file, watcher, errors):
    text = file.read_text()
    file.rename(file.with_suffix(".old"))
    assert not watcher.poll() and "cannot be read" in str(errors[0])
    file.with_suffix(".tmp").write_text(text.partition("# The last resort")[0])
    file.with_suffix(".tmp").rename(file)
    assert watcher.poll() and list(watcher.live.current.client.sources) == ["a", "b"]


def test_a_file_caught_half_written_at_any_byte_changes_nothing(file, watcher):
    data, before = file.read_bytes(), watcher.live.current
    with file.open("wb", buffering=0) as writer:
        for byte in data:
            assert not watcher.poll()
            writer.write(bytes([byte]))
    assert not watcher.poll() and watcher.live.current is before


def test_a_file_that_is_still_growing_is_left_alone(file, monkeypatch):
    watcher, text = Watcher(LiveConfig(file)), file.read_text().replace("3323", "3324")
    file.write_text(text.partition("# Rack 2")[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: file.write_text(text))
    assert not watcher.poll()
    assert watcher.poll() and len(watcher.live.current.client.sources) == 3


def test_deleting_the_end_of_a_file_counts_at_the_second_poll(file, watcher):
    file.write_text(file.read_text().partition("# The last resort")[0])
    assert [watcher.poll(), watcher.poll()] == [False, True]


@pytest.mark.parametrize("text", ["", "schema_version = 1", "[groups.main]\npriority = 1"])
def test_having_no_sources_must_be_written_out(file, text):
    live = LiveConfig(file)
    file.write_text(text)
    with pytest.raises(ConfigurationError):
        live.reload()
    file.write_text("groups = {}")
    assert live.reload().client == ClientConfig()


def test_a_swapped_link_is_followed_and_paths_stay(file, tmp_path):
    for version in ("3323", "3324"):
        (tmp_path / version).mkdir()
        (tmp_path / version / "c.toml").write_text(file.read_text().replace("3323", version))
    (tmp_path / "..data").symlink_to("3323")
    (tmp_path / "c.toml").symlink_to("..data/c.toml")
    live = LiveConfig(tmp_path / "c.toml")
    before = live.current.client.sources["c"]
    (tmp_path / "..new").symlink_to("3324")
    (tmp_path / "..new").replace(tmp_path / "..data")
    assert Watcher(live, settle=0).poll() and port(live) == 3324
    assert live.current.client.sources["c"] == before


def test_overridden_files_are_tracked_and_the_environment_waits_for_reload(file):
    variable = "RPKI_SUPERVISOR_" + PORT.replace(".", "__")
    env = {variable: "1"}
    live = LiveConfig(file, env=env)
    env[variable] = "2"
    assert not live.changed()
    edit(file)
    assert Watcher(live, settle=0).poll() and port(live) == 1
    live.reload()
    assert port(live) == 2


def test_an_edit_during_the_first_load_shows_at_the_next_poll(file, monkeypatch):
    merged = loaded_config.Merged
    monkeypatch.setattr(loaded_config, "Merged", lambda layers: edit(file) or merged(layers))
    live = LiveConfig(file)
    assert port(live) == 3323 and live.changed()


def test_slurm_and_secret_files_are_tracked(file, tmp_path, errors):
    rules, password = tmp_path / "local.json", tmp_path / "pw"
    rules.write_text(json.dumps(Slurm().to_document()))
    password.write_text("one")
    ssh = {"known_hosts": "k", "password": {"file": "pw"}}
    live = LiveConfig(file)
    live.patch({"slurm.files": ["local.json"], "groups.main.sources.a.ssh": ssh})
    watcher = Watcher(live, settle=0, on_error=errors.append)
    assert not watcher.poll()
    password.write_text("two")
    assert watcher.poll() and live.current.client.sources["a"].ssh.password.reveal() == "two"
    wanted = Slurm([Vrp("10.0.0.0/8", 8, 1)])
    rules.write_text(json.dumps(wanted.to_document()))
    assert watcher.poll()
    rules.unlink()
    assert not watcher.poll() and errors and live.current.client.slurm == wanted


def test_an_edited_slurm_comment_reaches_explanations_and_the_store(tmp_path):
    rules, file, vrp = tmp_path / "local.json", tmp_path / "with-slurm.toml", Vrp("10.0.0.0/8", 8, 1)
    rules.write_text(json.dumps(Slurm([vrp], comments={vrp: "ticket 1"}).to_document()))
    with RtrCache([Vrp("192.0.2.0/24", 24, 64496)]) as cache:
        file.write_text(
            f'slurm.files = ["local.json"]\npersistence.path = "state.db"\n[groups.g]\npriority = 1\n'
            f'sources.a = {{kind = "rtr", host = "{cache.host}", port = {cache.port}}}\n'
        )
        live = LiveConfig(file)
        with Supervisor.start(live.current.client) as sup:
            live.attach(sup)
            sup.wait_ready()
            sup.flush()
            edit(rules, "ticket 1", "ticket 2")
            assert live.reload_if_changed()
            sup.flush()
            with SharedSnapshotClient(tmp_path / "state.db") as reader:
                for asked in sup, reader:
                    assert asked.explain("10.0.0.0/8", 1).covering[0].rules[0].comment == "ticket 2"
            assert cache.connections == 1


def test_a_rule_refuses_and_the_next_poll_tries_again(file):
    live = LiveConfig(file, rules=[Rule("keep a spare", lambda doc: len(doc.client.groups) > 1, "groups")])
    edit(file)
    with pytest.raises(ConfigurationError, match=r"no\nodd \(the rule raised KeyError\)"):
        live.reload(rules=[Rule("no", lambda doc: False), Rule("odd", lambda doc: {}["x"])])
    assert port(live) == 3323 and live.changed()
    with pytest.raises(ConfigurationError, match="groups: keep a spare"):
        live.patch({"groups.spare": None})


def test_callbacks_run_after_the_swap_and_undo_nothing(file, errors):
    live = LiveConfig(file)
    watcher = Watcher(live, settle=0, on_change=lambda doc: {}[port(live)], on_error=errors.append)
    edit(file)
    assert watcher.poll() and port(live) == 3324 and errors[0].args == (3324,)
    watcher.stop()
    edit(file, "3324", "3325")
    assert not watcher.poll() and port(live) == 3324


def test_a_broken_file_is_logged_once(file, caplog):
    watcher = Watcher(LiveConfig(file), settle=0)
    edit(file, "3323", "0")
    assert not watcher.poll() and not watcher.poll()
    assert [record.levelno for record in caplog.records] == [logging.ERROR]


def test_a_degraded_start_does_not_let_a_later_mistake_take_a_source_down(file):
    edit(file, "port =", "prot =")
    live = LiveConfig(file, allow_degraded=True)
    edit(file, "127.0.0.2", "127.0.0.3")
    assert len(live.reload().disabled) == 1
    edit(file, "# max_version", "max_vresion")
    with pytest.raises(ConfigurationError, match="max_vresion"):
        live.reload()
    edit(file, "max_vresion", "max_version")
    edit(file, "prot =", "port =")
    assert not live.reload().disabled


@pytest.fixture
def running(tmp_path):
    """A supervisor on one cache, attached to its file."""
    with RtrCache([Vrp("192.0.2.0/24", 24, 64496)]) as cache:
        file = tmp_path / "running.toml"
        source = f'sources.a = {{ kind = "rtr", host = "127.0.0.1", port = {cache.port} }}'
        file.write_text(f"startup_timeout = 30\n[groups.main]\npriority = 1\n{source}\n")
        live = LiveConfig(file)
        with Supervisor.start(live.current.client) as supervisor:
            yield file, live.attach(supervisor), supervisor


def test_one_line_makes_a_supervisor_follow_its_file(running):
    file, live, supervisor = running
    loaded, receipts = queue.Queue(), []
    with live.watch(supervisor, interval=0.01, settle=0, on_change=loaded.put, on_commit=receipts.append):
        edit(file, "timeout = 30", "timeout = 31")
        assert loaded.get(timeout=10).client == supervisor.get_config().config
    assert supervisor.get_config().config.startup_timeout == 31 and receipts[0].changed


def test_an_edit_from_before_the_attachment_is_not_lost(running):
    file, _, supervisor = running
    edit(file, "timeout = 30", "timeout = 31")
    assert Watcher(LiveConfig(file).attach(supervisor), settle=0).poll()
    assert supervisor.get_config().config.startup_timeout == 31


def test_an_edit_that_meets_a_conflict_or_a_busy_commit_is_applied_at_the_next_poll(
    running, errors, monkeypatch
):
    file, live, supervisor = running
    watcher = Watcher(live, settle=0, on_error=errors.append)
    edit(file, "timeout = 30", "timeout = 31")

    def overtaken(layers, merged=loaded_config.Merged):
        supervisor.apply_config(ClientConfig(), expected_revision=supervisor.get_config().revision)
        return merged(layers)

    with monkeypatch.context() as patched:
        patched.setattr(loaded_config, "Merged", overtaken)
        assert not watcher.poll()
    with supervisor.engine.reserve():
        assert not watcher.poll() and live.current.client.startup_timeout == 30
    assert list(map(type, errors)) == [ConfigurationConflictError, ResourceLimitError]
    assert watcher.poll() and supervisor.get_config().config.startup_timeout == 31


def test_a_patch_is_saved_and_applied_or_neither(running):
    file, live, supervisor = running
    revision = supervisor.get_config().revision
    live.patch({"startup_timeout": 31}, expected_revision=revision)
    text = file.read_text()
    assert "= 31" in text and supervisor.get_config().config.startup_timeout == 31 and not live.changed()
    with pytest.raises(ConfigurationConflictError):
        live.patch({"startup_timeout": 32}, expected_revision=revision)
    with pytest.raises(ConfigurationError) as caught:
        live.patch({"clock_tolerance": 1})
    assert caught.value.code == "restart_required"
    assert file.read_text() == text and os.listdir(file.parent) == [file.name]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who has a file open")
def test_a_writer_that_stalls_where_the_file_is_valid_removes_nothing(file, watcher, errors):
    head, mark, tail = file.read_text().replace("3323", "3324").partition("# Rack 2")
    live, before = watcher.live, watcher.live.current
    with file.open("w") as writer:
        print(head, end="", file=writer, flush=True)
        assert not any(watcher.poll() for _ in range(3)) and "still being written" in str(errors[0])
        for attempt in live.reload, live.preview, lambda: live.patch({"startup_timeout": 1}):
            with pytest.raises(ConfigurationError, match="still being written"):
                attempt()
        assert live.current is before
        writer.write(mark + tail)
    assert watcher.poll() and port(live) == 3324 and len(live.current.client.sources) == 3


def test_a_file_that_was_open_for_writing_all_along_may_lose_a_source(file):
    with file.open("a"):
        live = LiveConfig(file)
        file.write_text(file.read_text().partition("# The last resort")[0])
        assert len(live.reload().client.sources) == 2


def test_a_patch_does_not_make_a_cut_off_file_take_effect(file):
    live = LiveConfig(file)
    file.write_text(half := file.read_text().partition("# Rack 1")[0])
    with pytest.raises(ConfigurationError, match="lost all its sources"):
        live.patch({"startup_timeout": 1})
    assert file.read_text() == half
    repair = {"groups.main.sources.d": {"kind": "rtr", "host": "127.0.0.1"}}
    assert list(live.patch(repair).client.sources) == ["d"]
    assert not live.patch({"groups.main.sources.d": None}).client.sources


def test_an_edit_that_names_an_idle_pipe_is_refused_and_holds_nothing_up(file, watcher, errors):
    os.mkfifo(file.with_name("pw"))
    edit(file, "# max_version = 1", 'ssh = { known_hosts = "hosts", password = { file = "pw" } }')
    assert not watcher.poll() and "ssh.password: should not be empty" in str(errors[0])


def test_a_poll_raises_nothing_even_if_on_error_does(file, caplog):
    watcher = Watcher(LiveConfig(file), settle=0, on_error=lambda error: 1 / 0)
    edit(file, "3323", '"x"')
    assert not watcher.poll() and "ZeroDivisionError" in caplog.text
