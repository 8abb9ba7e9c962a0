"""Importing archived exports."""

import functools
import io
import json
import lzma
import random
import sys
import tarfile

import pytest

from rpki_supervisor import (
    Aspa,
    DataUnavailableError,
    InvalidInputError,
    PersistenceError,
    Vrp,
    load_snapshot,
    open_journal,
)
from rpki_supervisor.store.journal import journal_writer as writer
from tests.readers.test_archive import with_periods
from tests.support.cli import write_export
from tests.support.journals import DAY, HOUR, T0, Recording, records_at, verdicts, write_csv
from tests.support.running import A, B, C, many


@pytest.fixture
def journal(tmp_path):
    with open_journal(tmp_path / "journal.db") as opened:
        yield opened


def come_back_exactly(journal, folder, states, at_once, malformed=frozenset()):
    """The names of the files give no hint of their order."""
    order = random.Random(1).sample(states, len(states))
    for start in range(0, len(order), at_once):
        some = enumerate(order[start : start + at_once])
        journal.import_exports([write_export(folder / f"{n}.json", *v, generated=t) for n, (t, v) in some])
    for (time_of, vrps), (following, _) in zip(
        states, [*states[1:], (states[-1][0] + DAY, None)], strict=True
    ):
        assert set(journal.snapshot(time_of).vrps) == vrps - malformed
        assert journal.snapshot(following - 0.5).generated_at == time_of


@pytest.mark.parametrize("at_once", [1, 60])
def test_states_that_are_imported_in_any_order_come_back(journal, tmp_path, monkeypatch, at_once):
    monkeypatch.setattr(writer, "LEAST_REPLAY", 200)
    rng, held, states = random.Random(2), {A}, []
    for step in range(60):
        held = held ^ set(rng.sample([*many(100), B, C], rng.choice([1, 5, 70])))
        states.append((T0 + step * 3 * DAY, held))
    come_back_exactly(journal, tmp_path, states, at_once)
    assert [(part.start, part.end) for part in journal.coverage()] == [(T0, states[-1][0] + DAY)]


@pytest.mark.filterwarnings("ignore:.*malformed records")
def test_a_real_series_comes_back(journal, tmp_path, real_data):
    @functools.cache
    def record(prefix, max_length, asn):
        """A few rows are malformed, such as a prefix with bits past its length. They are still exported."""
        try:
            return Vrp(prefix, max_length, asn), True
        except InvalidInputError:
            return Vrp.unchecked(prefix, max_length, asn, None, None), False

    held, states, malformed = set(), [], set()
    with lzma.open(real_data / "series" / "dn42_series.jsonl.xz") as lines:
        for step in map(json.loads, lines):
            held = held - set(map(tuple, step["removed"])) | set(map(tuple, step["added"]))
            assert len(held) == step["total"]
            states.append((step["time"], {record(*row)[0] for row in held}))
            malformed |= {vrp for vrp, sound in (record(*row) for row in step["added"]) if not sound}
    assert len(states) == 874 and len(malformed) < 30
    come_back_exactly(journal, tmp_path, states, 50, malformed)


def test_the_files_of_one_day_are_united_however_they_arrive(journal, tmp_path):
    def day(anchor, date, *vrps):
        return write_csv(tmp_path / f"{anchor}.tal" / date / "roas.csv", vrps)

    files = [
        day("ripencc", "2026/01/02", A),
        day("apnic", "2026/01/01", C),
        day("ripencc", "2026/01/01", A, B),
    ]
    assert journal.import_exports(files) == (3, 2)
    journal.import_exports(day("apnic", "2026/01/02", C))
    before = journal.changes()
    assert [(set(e.added), set(e.removed)) for e in before] == [({A, B, C}, set()), (set(), {B})]
    assert before[0].sources == ("apnic.tal/2026/01/01/roas.csv", "ripencc.tal/2026/01/01/roas.csv")
    assert journal.import_exports([tmp_path, *files]) == (4, 2)
    assert journal.changes() == before


def test_files_of_one_trust_anchor_each_are_one_moment_though_they_state_other_times(journal, tmp_path):
    for anchor, vrp, made in ("apnic", A, T0 + 50), ("arin", B, T0 + 10):
        (folder := tmp_path / f"{anchor}.tal/2026/01/01").mkdir(parents=True)
        write_export(folder / "output.json", vrp, generated=made)
    journal.import_exports(tmp_path)
    assert [(entry.time, set(entry.added)) for entry in journal.changes()] == [(T0 + 50, {A, B})]


def test_the_last_archive_answers_for_a_day(journal, tmp_path):
    journal.import_exports([write_csv(tmp_path / "vrps_20260101T0600Z.csv", [A])])
    assert journal.snapshot(T0 + 30 * HOUR).generated_at == T0 + 6 * HOUR
    for moment in T0 + 6 * HOUR - 1, T0 + 30 * HOUR + 1:
        with pytest.raises(DataUnavailableError, match="nearest moment"):
            journal.snapshot(moment)


def test_the_stated_time_comes_before_that_of_the_path(journal, tmp_path):
    journal.import_exports([write_export(tmp_path / "2020-05-05.json", A, generated=T0)])
    assert [entry.time for entry in journal.changes()] == [T0]


def test_a_vrp_does_not_count_before_its_own_start(journal, tmp_path):
    late = {B: "2026-01-01 03:00:00", C: "2026-01-01 05:00:00"}
    first = write_csv(tmp_path / "a" / "2026-01-01.csv", [A, B, C], late)
    journal.import_exports([first, write_csv(tmp_path / "2026-01-02.csv", [A, B, C], late)])
    for moment in T0, T0 + 3 * HOUR - 1, T0 + 3 * HOUR, T0 + 6 * HOUR:
        assert records_at(journal, moment) == set(load_snapshot(first, as_of=moment).vrps)
    assert verdicts(journal.timeline(B.prefix, B.asn)) == [(0, "not-found"), (3 * HOUR, "valid")]
    journal.import_exports([write_csv(tmp_path / "b" / "2026-01-01.csv", [B])])
    assert records_at(journal, T0) == {A, B}


def test_bad_files_are_refused_by_name_and_the_others_imported(journal, tmp_path):
    cut = tmp_path / "apnic.tal/2026/01/02/roas.csv"
    write_csv(cut, []), write_csv(tmp_path / "arin.tal/2026/01/02/roas.csv", [B])
    write_csv(tmp_path / "arin.tal/2026/01/01/roas.csv", [A]), write_csv(tmp_path / "undated.csv", [C])
    with pytest.raises(InvalidInputError, match="4 of 5 files") as refusal:
        journal.import_exports([tmp_path, tmp_path / "absent.csv"])
    for words in "undated.csv: it states no time", "absent.csv", f"it is incomplete without {cut}":
        assert words in str(refusal.value)
    assert [(entry.time, set(entry.added)) for entry in journal.changes()] == [(T0, {A})]


def tarball(path, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def test_the_export_inside_a_tarball_is_found(journal, tmp_path):
    export = {
        "metadata": {"buildtime": "2026-01-01T00:10:00Z"},
        "roas": [{"prefix": A.prefix, "maxLength": 24, "asn": A.asn}],
        "aspas": [{"customer_asid": 1, "providers": [2]}],
    }
    data = {"rpki-x/data/example.net/a.roa": b"0", "rpki-x/data/example.net/b.json": b"?"}
    as_csv = {"rpki-x/output/rpki-client.csv": write_csv(tmp_path / "x.csv", [B]).read_bytes()}
    as_json = {"rpki-x/output/rpki-client.json": json.dumps(export).encode()}
    first = tarball(tmp_path / "rpki-20260101T000500Z.tgz", data | as_csv | as_json)
    journal.import_exports([first, tarball(tmp_path / "rpki-20260101T010000Z.tgz", data | as_csv)])
    assert records_at(journal, T0 + 600) == {A, Aspa(1, [2])}
    assert records_at(journal, T0 + HOUR) == {B}
    assert journal.snapshot(T0 + HOUR).capabilities == {"vrps"}
    (cut := tmp_path / "rpki-20260102T000000Z.tgz").write_bytes(first.read_bytes()[:150])
    with pytest.raises(InvalidInputError, match=r"(?s)20260102T000000Z\.tgz.*has no export"):
        journal.import_exports([cut, tarball(tmp_path / "rpki-20260103T000000Z.tgz", data)])


def test_archives_fill_in_around_a_recording_and_never_replace_it(journal, tmp_path):
    def archive(hour, *vrps):
        return write_export(tmp_path / f"{hour}.json", *vrps, generated=T0 + hour * HOUR)

    with Recording(journal.path) as recording:
        recording.start(T0 + 10 * HOUR)
        recording.publish(T0 + 11 * HOUR, [A])
        recording.stop(T0 + 12 * HOUR)
        with pytest.raises(PersistenceError, match="is writing to it already"):
            journal.import_exports([archive(1, B)])
    with pytest.warns(UserWarning, match=r"11\.5\.json: left out"):
        assert journal.import_exports([archive(1, B), archive(11.5, C), archive(14, A, C)]) == (3, 2)
    assert [records_at(journal, T0 + hour * HOUR) for hour in (9, 10, 11.5, 15)] == [{B}, set(), {A}, {A, C}]
    with pytest.raises(DataUnavailableError, match="was stopped"):
        journal.snapshot(T0 + 13 * HOUR)
    assert not journal.changes(since=T0 + 10 * HOUR)[0].delta


@pytest.mark.parametrize("seed", range(6))
def test_trust_anchors_that_state_their_times_are_one_moment_though_each_is_imported_alone(
    journal, tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(writer, "LEAST_REPLAY", 10)
    rng, files, days = random.Random(seed), [], {}
    for day in range(3):
        times, held = rng.sample(range(T0 + day * DAY, T0 + day * DAY + HOUR), 3), rng.sample(many(5), 3)
        days[max(times)] = set(held)
        for anchor, vrp, made in zip(("apnic", "arin", "lacnic"), held, times, strict=True):
            (folder := tmp_path / f"{anchor}.tal/2026/01/0{day + 1}").mkdir(parents=True)
            files.append(write_export(folder / "output.json", vrp, generated=made))
    for file in rng.sample(files * 2, 18):
        journal.import_exports(file)
    assert {entry.time: records_at(journal, entry.time) for entry in journal.changes()} == days
    assert [(part.start, part.end) for part in journal.coverage()] == [(min(days), max(days) + DAY)]


@pytest.mark.parametrize("layout", ["csv", "jsonext", "extended"])
def test_every_format_that_states_a_start_is_held_to_it(journal, tmp_path, layout):
    (file := tmp_path / "2017-06-01").write_bytes(with_periods(layout))
    journal.import_exports([file, write_csv(tmp_path / "2018-06-01.csv", [C])])
    assert [len(journal.snapshot(day).vrps) for day in ("2017-12-31", "2018-01-01")] == [1, 2]


def test_a_row_that_has_expired_neither_hides_nor_hastens_its_successor(journal, tmp_path):
    (file := tmp_path / "2019-06-01.csv").write_bytes(with_periods("csv"))
    journal.import_exports([file, write_csv(tmp_path / "2020-06-01.csv", [C])])
    assert [len(journal.snapshot(day).vrps) for day in ("2019-12-31", "2020-01-01")] == [1, 2]


def test_of_two_starts_the_earlier_counts(journal, tmp_path):
    for name, late in ("a", {A: "2026-01-01 03:00", B: "2026-01-01 01:00"}), ("b", {A: "2026-01-01 02:00"}):
        journal.import_exports(write_csv(tmp_path / name / "2026-01-01.csv", [*late, C], late))
    assert [records_at(journal, T0 + hour * HOUR) for hour in range(3)] == [{C}, {B, C}, {A, B, C}]


@pytest.mark.skipif(sys.platform == "win32", reason="it needs symbolic links")
def test_a_folder_that_is_a_link_is_not_passed_over(journal, tmp_path):
    write_csv(tmp_path / "archive/arin.tal/2026/01/01/roas.csv", [A])
    write_csv(tmp_path / "other-disk/2026/01/01/roas.csv", [B])
    (tmp_path / "archive/apnic.tal").symlink_to(tmp_path / "other-disk")
    (tmp_path / "archive/loop").symlink_to(tmp_path / "archive")
    assert journal.import_exports(tmp_path / "archive") == (2, 1)
    assert records_at(journal, T0) == {A, B}
