import json
import subprocess
import sys
from pathlib import Path

import pytest

from rpki_supervisor.model.records import Vrp
from tests.support.snapshots import snapshot_of


def test_worker_processes_validate_partitions_against_one_snapshot(tmp_path):
    pytest.importorskip("distributed")
    (tmp_path / "vrps.json").write_text(snapshot_of([Vrp("192.0.2.0/24", 24, 64496)]).export())
    rows = 'prefix,origin\n192.0.2.0/24,AS64496\n192.0.2.0/24,"{1,2}"\n'
    rows += "192.0.2.0/25,64496\n2001:db8::/32,1\nx,1\n"
    for part in range(4):
        (tmp_path / f"routes-{part}.csv").write_text(rows)
    example = Path(__file__).parents[2] / "examples/dask_validate.py"
    done = subprocess.run(
        [sys.executable, example, "vrps.json", "routes-*.csv"], cwd=tmp_path, capture_output=True, timeout=100
    )
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout) == {"valid": 4, "invalid": 8, "not-found": 4, "error": 4}
