"""A journal that was written in format 1 opens whole in every later release. The file is never made again."""

import shutil
from pathlib import Path

import pytest

from rpki_supervisor import Aspa, RouterKey, open_journal
from tests.support.journals import DAY, HOUR, T0, Recording, records_at, verdicts
from tests.support.running import A, B, C, many

KEY = RouterKey(bytes(range(20)), 64496, b"0" * 91)
ARCHIVED = T0 - 2 * DAY
SETS = {
    ARCHIVED: {A},
    ARCHIVED + 3 * HOUR: {A, B},
    T0: set(),
    T0 + 1: {A, C, KEY, Aspa(64496, [64500])},
    T0 + 100: {A, C, KEY, Aspa(64496, [64501]), *many(300)},
    T0 + 300: {C, Aspa(64496, [64501]), *many(300)},
}


@pytest.fixture
def journal(tmp_path):
    return open_journal(shutil.copy(Path(__file__).with_name("format-1.db"), tmp_path))


def test_all_that_it_holds_comes_back(journal):
    assert {moment: records_at(journal, moment) for moment in SETS} == SETS
    # The first VRP was added by the archive, which names no trust anchor.
    assert [vrp.ta for vrp in journal.snapshot(T0 + 1).vrps] == [None, "apnic"]
    assert [(entry.reason, entry.sources, entry.group, entry.serial) for entry in journal.changes()] == [
        ("archive", ("ripencc.tal/2025/12/30/roas.csv",), None, None),
        ("started", (), None, 1),
        ("data_changed", ("a",), "main", 2),
        ("failover", ("b",), "main", 3),
        ("expired", ("a",), "main", 4),
        ("stopped", (), "main", 5),
    ]
    timeline = [(-2 * DAY, "valid"), (-DAY, None), (1, "valid"), (200, "not-found")]
    assert verdicts(journal.timeline(A.prefix, A.asn)) == timeline


def test_recording_goes_on_in_it(journal):
    with Recording(journal.path) as recording:
        recording.start(T0 + DAY, [B])
    assert {moment: records_at(journal, moment) for moment in [*SETS, T0 + DAY]} == SETS | {T0 + DAY: {B}}
