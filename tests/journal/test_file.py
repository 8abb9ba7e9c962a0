"""The journal's file: what it gives back, what it refuses to say, and how it stays within its bounds."""

import random
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pandas
import polars
import pyarrow
import pytest

from rpki_supervisor import (
    Aspa,
    DataUnavailableError,
    InvalidInputError,
    JournalReason,
    PersistenceError,
    Reason,
    RouterKey,
    Vrp,
    open_journal,
)
from rpki_supervisor.store.journal import chunks
from rpki_supervisor.store.journal import journal_writer as writer
from tests.support.journals import DAY, HOUR, T0, Recording, records_at, verdicts
from tests.support.running import A, B, C, many

KEY, ASPA = RouterKey(bytes(20), 64496, b"0" * 91), Aspa(64496, [64500])
AROUND = Vrp("192.0.0.0/16", 16, 64511)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.db"


@pytest.fixture
def night(path):
    """A route that turns invalid, an outage, a stop, and a start with other records."""
    with Recording(path) as recording:
        recording.start(T0)
        recording.publish(T0 + 1, [A, B, AROUND, KEY, ASPA])
        recording.publish(T0 + 100, [B, AROUND, KEY, Aspa(64496, [64501])], Reason.EXPIRED, sources=("b",))
        recording.publish(T0 + 200, None, Reason.EXPIRED)
        recording.publish(T0 + 300, [A, B, C, AROUND])
        recording.stop(T0 + 400)
        recording.start(T0 + 1000, [B, C])
        recording.writer.record([], T0 + 1100)
    return open_journal(path)


def pool():
    v4 = [Vrp(f"10.{n}.0.0/{16 + 8 * (n % 2)}", 24, 1 + n % 3, ta=f"ta{n % 3}") for n in range(60)]
    v6 = [Vrp(f"2001:db8:0:{n:x}::/64", 128, 1 + n % 2) for n in range(30)]
    wide = [Vrp("0.0.0.0/0", 0, 0), Vrp("10.0.0.0/8", 24, 2), Vrp("2001:db8::/32", 64, 1)]
    return [*v4, *v6, *wide, Vrp("2001:db8::1/128", 128, 2), Vrp("10.0.0.1/32", 32, 1)]


ROUTES = [
    ("10.3.0.0/24", 1),
    ("10.0.0.1/32", 1),
    ("2001:db8::1/128", 2),
    ("2001:db8:0:5::/64", 2),
    ("::/0", 1),
]


@pytest.mark.parametrize("seed", range(3))
def test_every_moment_and_every_timeline_agree_with_what_was_published(path, monkeypatch, seed):
    monkeypatch.setattr(writer, "LEAST_REPLAY", 300)
    monkeypatch.setattr(chunks, "_ROWS_IN_A_CHUNK", 70)
    rng, vrps, held, states = random.Random(seed), pool(), set(), []
    with Recording(path) as recording:
        updates = [recording.update(T0, None, JournalReason.STARTED)]
        for step in range(1, 90):
            held ^= set(rng.sample(vrps, rng.choice([1, 3, 80])))
            extras = [Aspa(1, [rng.randint(2, 4)]), *[KEY][: rng.randint(0, 1)]]
            state = None if rng.random() < 0.1 else {*held, *extras}
            states.append((T0 + step * 10, state))
            updates.append(recording.update(*states[-1]))
            if rng.random() < 0.3:
                recording.writer.record(updates, T0 + step * 10)
                updates = []
        recording.writer.record(updates, T0 + 900)
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT count(*) FROM entries WHERE checkpoint").fetchone()[0] > 3
    journal = open_journal(path)
    since = T0 + rng.randrange(10, 800, 5)
    timelines = {route: (journal.timeline(*route), journal.timeline(*route, since=since)) for route in ROUTES}
    for time, state in states:
        snapshot = journal.snapshot(time + 5)
        assert set(snapshot.view.records) == (state or set())
        if state:
            assert {(v, v.ta) for v in snapshot.vrps} == {(v, v.ta) for v in state if isinstance(v, Vrp)}
        for route, both in timelines.items():
            for timeline in both[: 1 + (time + 5 >= since)]:
                (period,) = [p for p in timeline if p.start <= time + 5 < p.end]
                assert period.verdict is (state and snapshot.validate(*route))
    replayed, known = set(), dict(states)
    for entry in journal.changes(since=T0 + 1):
        replayed = replayed - set(entry.removed) | set(entry.added)
        assert known[entry.time] in (None, replayed)


def test_a_moment_that_is_not_covered_is_refused_with_the_nearest_ones(night):
    for moment, words in {
        T0 - 1: "begins later; the nearest moment that it has is 2026-01-01T00:00:00Z",
        T0 + 401: "was stopped; .* 2026-01-01T00:06:40Z and 2026-01-01T00:16:40Z",
        T0 + 1101: "nothing later yet; .* 2026-01-01T00:18:20Z",
    }.items():
        with pytest.raises(DataUnavailableError, match=words):
            night.snapshot(moment)
    assert records_at(night, T0 + 400) == {A, B, C, AROUND}
    assert records_at(night, None) == records_at(night, T0 + 1000) == {B, C}


def test_a_moment_without_data_gives_a_snapshot_that_says_so(night):
    with pytest.raises(DataUnavailableError, match="had none at 2026-01-01T00:04:10Z"):
        night.snapshot(T0 + 250).validate(A.prefix, A.asn)


def test_the_time_of_an_entry_finds_it_in_any_form(path):
    with Recording(path) as recording:
        recording.start(T0, [A])
        recording.publish(T0 + 0.1234564, [B])
        recording.stop(T0 + 1)
    journal = open_journal(path)
    entry = journal.changes()[1]
    for moment in entry, entry.time, datetime.fromtimestamp(entry.time, UTC), "2026-01-01T00:00:00.124Z":
        assert records_at(journal, moment) == {B}
    assert records_at(journal, "2026-01-01T00:00:00.123Z") == {A}
    assert journal.snapshot(entry).snapshot_id == entry.snapshot_id


def test_a_timeline_names_the_vrps_the_source_and_the_cause(night):
    timeline = night.timeline(A.prefix, A.asn)
    assert verdicts(timeline) == [
        (0, None), (1, "valid"), (100, "invalid"), (200, None),
        (300, "valid"), (400, None), (1000, "not-found")
    ]  # fmt: skip
    dropped = timeline[2]
    assert (dropped.reason, dropped.sources, dropped.end) == (Reason.EXPIRED, ("b",), T0 + 200)
    assert (dropped.added, dropped.removed, dropped.vrps) == ((), (A,), (AROUND,))
    assert timeline[4].added == (A,) and timeline[5].note == "the supervisor was stopped"


def test_a_timeline_is_cut_to_the_question_and_shows_what_is_not_covered(night):
    def between(since, until):
        return verdicts(night.timeline(A.prefix, A.asn, T0 + since, T0 + until))

    assert between(50, 150) == [(50, "valid"), (100, "invalid")]
    assert between(100, 150) == [(100, "invalid")]
    assert between(-50, 50) == [(-50, None), (1, "valid")]
    assert between(500, 600) == [(500, None)]
    assert between(1050, 2000) == [(1050, "not-found"), (1100, None)]
    assert night.timeline(A.prefix, A.asn, T0 + 100)[0].removed == (A,)
    with pytest.raises(InvalidInputError, match="is after until"):
        between(2, 1)


def test_changes_are_chosen_by_time_prefix_and_as(night):
    def listed(**question):
        return [(e.time - T0, set(e.added), set(e.removed)) for e in night.changes(**question)]

    assert [e.reason for e in night.changes(since=T0 + 200, until=T0 + 400)] == [
        "expired",
        "data_changed",
        "stopped",
    ]
    assert listed(prefix="192.0.2.128/25", until=T0 + 100) == [(1, {A, AROUND}, set()), (100, set(), {A})]
    assert listed(prefix="2001::/16") == [(300, {C}, set())]
    assert listed(prefix="192.0.0.0/8", asn=AROUND.asn) == [(1, {AROUND}, set()), (1000, set(), {AROUND})]
    assert listed(asn="AS64501", until=T0 + 200) == [(100, {Aspa(64496, [64501])}, set())]
    assert listed(asn=64496, until=T0 + 1) == [(1, {A, KEY, ASPA}, set())]
    assert listed(prefix="203.0.113.0/24") == [] == night.changes(since=T0 + 2000)
    assert listed(last=1) == listed()[-1:] and listed(prefix=A.prefix, last=2) == listed(prefix=A.prefix)[-2:]


@pytest.mark.parametrize("frame", [pandas.DataFrame, polars.DataFrame, pyarrow.table])
def test_changes_and_timelines_become_data_frames(night, frame):
    changes = pyarrow.table(frame(night.changes(since=T0 + 100, until=T0 + 300).columns())).to_pylist()
    assert [(row["time"].minute, row["action"], row["prefix"], row["reason"]) for row in changes] == [
        (1, "removed", A.prefix, "expired"),
        (5, "added", A.prefix, "data_changed"),
        (5, "added", C.prefix, "data_changed"),
    ]
    periods = pyarrow.table(frame(night.timeline(A.prefix, A.asn).columns())).to_pylist()
    assert (periods[2]["verdict"], periods[2]["removed"]) == ("invalid", str(A))
    assert len(frame(night.changes(since=T0 + DAY).columns())) == 0


def test_a_restart_with_the_same_records_takes_no_space(path):
    with Recording(path) as recording:
        recording.start(T0, many(20_000))
        size = path.stat().st_size
        for number in range(1, 4):
            recording.start(T0 + number * 10)
            recording.publish(T0 + number * 10 + 1, many(20_000))
    assert path.stat().st_size <= size + 4096
    assert [part.ending for part in open_journal(path).coverage()] == ["killed"] * 3 + ["open"]


def test_keep_drops_the_oldest_and_what_stays_is_exact(path):
    with Recording(path) as recording:
        recording.start(T0, many(1))
        for day in range(1, 31):
            recording.publish(T0 + day * DAY, many(day + 1))
            assert recording.writer.trim(9.5 * DAY, 2**30)
    journal = open_journal(path)
    assert [records_at(journal, T0 + day * DAY) for day in (20.5, 21, 30)] == [
        set(many(n)) for n in (21, 22, 31)
    ]
    with pytest.raises(DataUnavailableError, match="begins later"):
        journal.snapshot(T0 + 20.4 * DAY)
    assert journal.changes()[0].reason is JournalReason.OLDEST
    assert verdicts(journal.timeline("10.0.0.0/24", 65000)) == [(20.5 * DAY, "valid")]


def test_a_start_with_a_date_far_ahead_drops_nothing(path):
    with Recording(path) as recording:
        recording.start(T0, [A])
        recording.stop(T0 + HOUR)
        recording.start(T0 + 4000 * DAY, [B])
        recording.writer.trim(90 * DAY, 2**30)
        assert records_at(open_journal(path), T0) == {A}
        recording.writer.record([], T0 + 4000 * DAY + HOUR)
        recording.writer.trim(90 * DAY, 2**30)
    assert [part.start for part in open_journal(path).coverage()] == [T0 + 4000 * DAY]


def test_max_bytes_bounds_the_file(path):
    rng, states = random.Random(1), []
    with Recording(path) as recording:
        recording.start(T0)
        for step in range(1, 60):
            states.append({Vrp(v.prefix, 24, rng.getrandbits(31)) for v in many(500)})
            recording.publish(T0 + step, states[-1])
            assert recording.writer.trim(DAY, 150_000) and path.stat().st_size <= 150_000
        journal = open_journal(path)
        kept = journal.changes()
        assert 5 < len(kept) < 40
        assert [records_at(journal, entry.time) for entry in kept] == states[-len(kept) :]
        assert not recording.writer.trim(DAY, 1000)
    assert records_at(journal, None) == states[-1]


def test_what_is_no_journal_of_ours_is_refused_and_left_alone(night, path, tmp_path):
    def changed(name, statement):
        (copy := tmp_path / name).write_bytes(path.read_bytes())
        with closing(sqlite3.connect(copy, isolation_level=None)) as db:
            db.execute(statement)
        return copy

    (text := tmp_path / "vrps.json").write_text("{}" * 100)
    for file, words in {
        changed("newer", "PRAGMA user_version = 2"): "has format 2 and this release knows format 1",
        changed("other", "PRAGMA application_id = 7"): "another program's",
        text: "damaged",
    }.items():
        before = file.read_bytes()
        with pytest.raises(PersistenceError, match=words):
            open_journal(file)
        assert file.read_bytes() == before
    with pytest.raises(PersistenceError, match=r"absent\.db cannot be read: No such file"):
        open_journal(tmp_path / "absent.db").snapshot(T0)
    for name, statement in {
        "checksum": "UPDATE chunks SET data = zeroblob(length(data)) WHERE family = 4",
        "missing": "DELETE FROM chunks WHERE family = 4",
    }.items():
        with pytest.raises(PersistenceError, match=f"damaged.*{name}"):
            open_journal(changed(name, statement)).snapshot(T0 + 50)
