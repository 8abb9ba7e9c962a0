"""A writer that is killed leaves a journal that opens, is right, and says which moments it lacks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rpki_supervisor import DataUnavailableError, open_journal
from tests.journal.killed_writer import records_of
from tests.support.journals import T0, records_at


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the writers are forked")
def test_after_a_kill(tmp_path):
    journal, half_done = open_journal(tmp_path / "journal.db"), 0
    command = [sys.executable, "-m", "tests.journal.killed_writer", journal.path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as killer:
        for first in range(0, 300 * int(os.environ.get("RPKI_TEST_KILLS", "6")), 300):
            print(first, file=killer.stdin, flush=True)
            reported = int(killer.stdout.readline())
            half_done += os.path.exists(journal.path + "-journal")
            coverage = journal.coverage() if os.path.exists(journal.path) else []
            last = round(coverage[-1].end - T0) if coverage else -1
            assert last in (reported, reported + 1) if reported >= 0 else last <= first
            assert [part.ending for part in coverage[:-1]] == ["killed"] * len(coverage[:-1])
            for part in coverage[:1] + coverage[-2:]:
                for moment in {part.start, (part.start + part.end) // 2, part.end}:
                    assert records_at(journal, moment) == set(records_of(round(moment - T0)))
                with pytest.raises(DataUnavailableError, match="nearest moment"):
                    journal.snapshot(part.end + 0.5)
    print(f"{half_done} writers were killed inside a transaction")
