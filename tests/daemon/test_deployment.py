"""The files with which the daemon is deployed, and its side of the watchdog."""

import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from rpki_supervisor import ClosedError, LiveConfig
from rpki_supervisor.service.daemon.daemon import Daemon
from tests.support.daemons import Served
from tests.support.programs import need

ROOT = Path(__file__).parents[2]


def test_the_systemd_unit_is_confined():
    command = [
        need("systemd-analyze"),
        "security",
        "--offline=true",
        ROOT / "examples/rpki-supervisor.service",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert float(re.search(r"Overall exposure level for \S+: ([0-9.]+)", done.stdout)[1]) < 2.5
    assert "Unknown" not in done.stderr and "Failed to parse" not in done.stderr


def test_the_daemon_reports_to_the_watchdog(tmp_path, file, monkeypatch):
    monkeypatch.setenv("WATCHDOG_USEC", "180000000")
    with Served(tmp_path, "-c", file) as served:
        assert served.manager.recv(100) == b"WATCHDOG=1"


def test_a_daemon_whose_http_server_has_ended_does_not_pass_for_alive(file):
    file.write_text(file.read_text() + '[service.http]\nlisten = ["127.0.0.1:0"]\n')
    with Daemon(LiveConfig(file, env={})) as daemon:
        daemon.check()
        daemon.components._listeners["http"].server.close()
        with pytest.raises(ClosedError, match="the HTTP server has failed"):
            daemon.check()


def test_the_image_is_built_from_every_folder_of_the_package():
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    assert {f"!{folder}" for folder in folders.values()} <= set((ROOT / ".dockerignore").read_text().split())
