"""The soak command runs, and notices what it is there to notice."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.processes import find
from benchmarks.soak import main
from benchmarks.soak_judge import Usage, growth
from rpki_supervisor import DataUnavailableError, Snapshot, Supervisor
from tests.support.peers import needed

TINY = ["--minutes", "0.03", "--scale", "0.001"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the soak run reads /proc")


def test_a_short_run_meets_each_kind_of_trouble():
    command, root = [sys.executable, "-m", "benchmarks.soak", *TINY], Path(__file__).resolve().parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for text in ("caches killed", "caches stalled", "files missing", "replacements", "stayed flat"):
        assert text in done.stdout


def test_a_short_run_of_the_daemon_meets_each_kind_of_trouble(capsys):
    needed(find)("bird")
    main([*TINY, "--daemon"])
    report = capsys.readouterr().out
    for text in ("losses held", "full loads by the router", "caches killed", "reloads", "at the peak"):
        assert text in report


def test_a_wrong_verdict_fails_the_run(monkeypatch, capsys):
    ask = Snapshot.validate_many
    monkeypatch.setattr(
        Snapshot, "validate_many", lambda self, routes, origins: ask(self, routes, origins[::-1])
    )
    assert main(TINY) == 1
    assert "wrong answers" in capsys.readouterr().out


def test_a_failed_query_fails_the_run(monkeypatch, capsys):
    def refuse(*_):
        raise DataUnavailableError("no data")

    monkeypatch.setattr(Supervisor, "validate", refuse)
    assert main(TINY) == 1
    assert "DataUnavailableError" in capsys.readouterr().out


def test_growth_is_told_from_warming_up():
    warming = [Usage(min(n, 10) * 2**25, 12 + n % 2, 9) for n in range(30)]
    leaking = [Usage(2**28 + n * 2**22, 12 + n, 9 + n // 10) for n in range(30)]
    assert not list(growth(warming))
    assert list(growth(leaking)) == ["memory", "threads", "descriptors"]
