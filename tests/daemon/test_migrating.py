"""The examples and tables of the migration guide, against the real StayRTR and our own daemon."""

import json
import re
import shlex
import subprocess
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest
import urllib3

from rpki_supervisor import ClientConfig, JsonSource, Supervisor, load_config
from rpki_supervisor.config.files.tree import field_at
from rpki_supervisor.config.schema.section import settings_of
from rpki_supervisor.testing import RtrCache, wait_for_status
from tests.support.cli import run, write_export
from tests.support.daemons import Served, free_port
from tests.support.peers import Process
from tests.support.programs import need
from tests.support.running import A, B, C

GUIDE = (Path(__file__).parents[2] / "docs/migrating.md").read_text(encoding="utf-8")


def on_loopback(text, ports):
    """An example with free ports in place of its own, and no listener beyond loopback."""
    return re.sub(r"\d{4}", lambda found: str(ports.get(int(found[0]), found[0])), text).replace(
        "0.0.0.0", "127.0.0.1"
    )


def command(start, ports):
    line = re.search(rf"(?:^|`)({start}[^`\n]*)", GUIDE.replace("\\\n", ""), re.MULTILINE)[1]
    return shlex.split(on_loopback(line, ports))[1:]


def exported(url):
    with urllib3.PoolManager(timeout=20) as pool:
        return {roa["prefix"] for roa in pool.request("GET", url).json()["roas"]}


@pytest.fixture
def folder(tmp_path):
    """An export of A, B and C, and SLURM rules that remove B."""
    write_export(tmp_path / "vrps.json", A, B, C)
    filters = {"prefixFilters": [{"prefix": B.prefix}], "bgpsecFilters": []}
    assertions = {"prefixAssertions": [], "bgpsecAssertions": []}
    rules = {"slurmVersion": 1, "validationOutputFilters": filters, "locallyAddedAssertions": assertions}
    (tmp_path / "slurm.json").write_text(json.dumps(rules))
    return tmp_path


def test_both_command_lines_serve_the_same_records(folder, monkeypatch):
    theirs, ours = ({8282: free_port(), 9847: free_port()} for _ in range(2))
    side_by_side = {8282: theirs[8282], 3324: ours[8282]}
    monkeypatch.chdir(folder)
    with (
        Process(need("stayrtr"), *command("stayrtr -cache", theirs)) as stayrtr,
        Served(folder, *command("rpki-supervisor serve --source", ours)[1:]),
    ):
        stayrtr.wait_for("Server started")
        stayrtr.wait_for_port(theirs[8282])
        assert run(*command("rpki-supervisor compare", side_by_side)).out.startswith("They agree")
        for ports in theirs, ours:
            assert exported(f"http://127.0.0.1:{ports[9847]}/rpki.json") == {A.prefix, C.prefix}
        dump = [need("rtrdump"), *command("rtrdump -connect", side_by_side), "-file", "dump.json"]
        subprocess.run(dump, check=True, capture_output=True, timeout=60)
    assert {roa["prefix"] for roa in json.loads(Path("dump.json").read_text())["roas"]} == {
        A.prefix,
        C.prefix,
    }


def test_the_config_that_replaces_rtrtr_merges_filters_and_falls_back(folder):
    def serves(*vrps):
        wait_for_status(router, lambda status: status.counts.get("vrps") == len(vrps), 30)
        assert exported(f"http://127.0.0.1:{ports[8080]}/json") == {vrp.prefix for vrp in vrps}

    assert tomllib.loads(re.search(r"```text\n(.*?)```", GUIDE, re.DOTALL)[1])["targets"]
    with ExitStack() as stack:
        a, b = stack.enter_context(RtrCache([A])), stack.enter_context(RtrCache([B]))
        ports = {3323: a.port, 3325: b.port, 9001: free_port(), 8080: free_port()}
        config = re.search(r"```toml\n(.*?)```", GUIDE, re.DOTALL)[1]
        (folder / "rpki.toml").write_text(on_loopback(config, ports))
        stack.enter_context(Served(folder, *command("rpki-supervisor serve -c", ports)[1:]))
        router = stack.enter_context(Supervisor.start(ClientConfig.of(f"rtr://127.0.0.1:{ports[9001]}")))
        serves(A)
        a.stop(), b.stop()
        serves(A, C)


def test_every_flag_of_stayrtr_is_translated():
    usage = subprocess.run([need("stayrtr"), "-h"], capture_output=True, text=True).stderr
    flags = set(re.findall(r"^  (-\S+)", usage, re.MULTILINE))
    first_cells = " ".join(re.findall(r"^\| (`-.*?) \|", GUIDE, re.MULTILINE))
    assert len(flags) > 30 and flags <= set(re.findall(r"`(-\S+)`", first_cells))


def test_every_setting_that_the_guide_names_exists(tmp_path):
    for path in re.findall(r"`((?:service|slurm|persistence)\.[a-z_.]+)`", GUIDE):
        assert field_at(tuple(path.split("."))), path
    assert set(re.findall(r"`sources\.([a-z_]+)`", GUIDE)) <= set(settings_of(JsonSource))
    (tmp_path / "c.toml").write_text(
        'groups.g = { priority = 1, sources.s = { kind = "json", location = "http://x/" } }'
    )
    values = [f"groups.g.sources.s.{each}" for each in ("max_age=never", "headers.Accept=text/json")]
    source = load_config(tmp_path / "c.toml", assignments=values).client.sources["s"]
    assert source.max_age is None and source.headers["Accept"].reveal() == "text/json"
