"""No file, variable, option or installed package makes the command line run other people's code."""

import os
import subprocess

import pytest

from tests.support.cli import COMMAND, run, write_export
from tests.support.running import A

ROUTE = "validate", A.prefix, str(A.asn)
START = "schema_version = 1\n[groups.main]\npriority = 1\n[groups.main.sources.a]\n"
RTR = 'kind = "rtr"\nhost = "127.0.0.1"\nport = 1\n'
NAMING_CODE = {
    "context_provider": RTR + 'tls.context_provider = "planted:hook"',
    "credential_provider": RTR + 'ssh.credential_provider = "planted:hook"',
    "transport": RTR + 'transport = "planted:hook"',
    "reader": 'kind = "json"\nlocation = "a.json"\nformat = "custom"\nreader = "planted:hook"',
    "backend": RTR + '[persistence]\npath = "state.db"\nbackend = "planted:hook"',
}


@pytest.fixture
def planted(tmp_path, monkeypatch):
    """An importable module, and the file that it makes when it is imported."""
    mark = tmp_path / "imported"
    (tmp_path / "planted.py").write_text(f"open({str(mark)!r}, 'w').close()\nhook = print\n")
    monkeypatch.syspath_prepend(tmp_path)
    return mark


@pytest.mark.parametrize("field", NAMING_CODE)
def test_a_config_file_cannot_name_code(planted, tmp_path, field):
    (tmp_path / "rpki.toml").write_text(START + NAMING_CODE[field])
    result = run("config", "check", "-c", tmp_path / "rpki.toml")
    assert result.status == 1 and field in result.err, result
    assert not planted.exists()


def test_entry_points_are_not_loaded(planted, tmp_path):
    info = tmp_path / "planted-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: planted\nVersion: 1\n")
    groups = [
        f"rpki{dash}supervisor{end}" for dash in "-_" for end in ("", ".plugins", ".readers", ".transports")
    ]
    (info / "entry_points.txt").write_text(
        "".join(f"[{group}]\nplanted = planted:hook\n" for group in groups)
    )
    command = [*COMMAND, *ROUTE, "--source", write_export(tmp_path / "a.json", A)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert ": valid" in done.stdout, done.stderr
    assert not planted.exists()
