"""The examples of embedding run as they stand."""

import json
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

from rpki_supervisor.testing import RtrCache
from tests.support.running import A

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, *arguments, stdin=""):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name, *arguments], input=stdin, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_route_filter():
    with RtrCache([A]) as cache:
        done = run("embed_in_a_service.py", cache.url, stdin="192.0.2.0/24 64496\nnonsense\n192.0.2.0/24 1\n")
    assert done.stdout == "accept 192.0.2.0/24 64496\nreject 192.0.2.0/24 1\n" and "nonsense" in done.stderr


def test_the_admin_retries_after_a_conflict():
    before, conflict, *rest = run("change_sources.py").stdout.splitlines()
    assert before == "before: invalid" and conflict.startswith("conflict:")
    assert rest == ["revision 3 restarted cache", "after: valid"]


def test_the_fastapi_lifespan(monkeypatch):
    with RtrCache([A]) as cache:
        monkeypatch.setenv("SOURCES", cache.url)
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            "--app-dir",
            EXAMPLES,
            "--port",
            "0",
            "fastapi_lifespan:app",
        ]
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
        ) as server:
            try:
                url = next(line for line in server.stderr if "running on" in line).split()[4]
                with urlopen(f"{url}/route?prefix={A.prefix}&origin=AS{A.asn}", timeout=10) as reply:
                    assert json.load(reply) == {"state": "valid"}
            finally:
                server.terminate()
            assert "shutdown complete" in server.stderr.read()
