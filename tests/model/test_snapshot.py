import json
import pickle
import time
from contextlib import suppress
from pathlib import Path

import msgpack
import pytest

from rpki_supervisor.model.clock import ManualClock
from rpki_supervisor.model.errors import DataUnavailableError, InvalidInputError
from rpki_supervisor.model.queries import Queries
from rpki_supervisor.model.records import Aspa, RouterKey, Vrp
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.slurm.slurm_rules import Slurm
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.tables.dataset import Dataset, Delta
from rpki_supervisor.model.validate.explain import Explanation
from rpki_supervisor.model.validate.verdicts import PathValidity, Validity
from tests.support.snapshots import SNAPSHOT_ID, in_full, snapshot_of

WIDE = Vrp("192.0.0.0/16", 20, 64496, "arin", 2_000_000_000)
NARROW = Vrp("192.0.2.0/24", 24, 64497)
LOCAL = Vrp("192.0.2.0/24", 25, 64498)
AS0 = Vrp("2001:db8::/32", 128, 0)
RECORDS = [WIDE, NARROW, AS0, RouterKey(bytes(20), 64496, b"key"), Aspa(64496, [64497])]

ORIGIN_QUERIES = [
    lambda s: s.validate("192.0.2.0/24", 64497),
    lambda s: s.explain("192.0.2.0/24", 64497),
    lambda s: s.validate_many(["192.0.2.0/24"], [64497]),
]
PATH_QUERIES = [
    lambda s: s.verify_path("64497 64496", role="peer"),
    lambda s: s.explain_path("64497 64496", role="peer"),
    lambda s: s.verify_paths(["64497 64496"], role="peer"),
]
OTHER_READS = [
    lambda s: s.vrps,
    lambda s: s.router_keys,
    lambda s: s.aspas,
    lambda s: s.export(),
    lambda s: s.export_chunks("csv"),
    lambda s: s.with_changes(add=LOCAL),
]


def mixed(**options):
    return snapshot_of(RECORDS, Dataset.of([NARROW]).only(["vrps"]), slurm=Slurm([LOCAL]), **options)


@pytest.mark.parametrize("ask", ORIGIN_QUERIES + PATH_QUERIES + OTHER_READS)
def test_without_data_or_past_the_deadline_nothing_answers(ask):
    with pytest.raises(DataUnavailableError, match="a is still connecting"):
        ask(snapshot_of(why_empty="a is still connecting"))
    clock = ManualClock()
    snapshot = snapshot_of(RECORDS, deadline=60, clock=clock)
    clock.advance(59)
    ask(snapshot)
    clock.advance(1)
    with pytest.raises(DataUnavailableError, match="past its deadline"):
        ask(snapshot)


@pytest.mark.parametrize("ask", PATH_QUERIES)
def test_a_class_that_is_not_supplied_is_not_unknown(ask):
    with pytest.raises(DataUnavailableError, match=r"no usable ASPAs.*only VRPs"):
        ask(snapshot_of(Dataset.of(RECORDS).only(["vrps"])))


def test_an_empty_set_that_was_delivered_answers():
    assert snapshot_of([]).validate("192.0.2.0/24", 1) is Validity.NOT_FOUND
    assert list(snapshot_of([]).verify_paths(["2 1"], "peer")) == [PathValidity.UNKNOWN]


@pytest.mark.parametrize("ask", ORIGIN_QUERIES + PATH_QUERIES)
def test_a_query_that_meets_a_deadline_is_answered_by_the_successor(ask):
    class Handing(Queries):
        def __init__(self, *snapshots):
            self.left = list(snapshots)

        def snapshot(self):
            return self.left.pop(0) if len(self.left) > 1 else self.left[0]

    expired, fresh = snapshot_of([], deadline=0, clock=ManualClock()), snapshot_of(RECORDS)
    assert repr(ask(Handing(expired, fresh))) == repr(ask(fresh))
    with pytest.raises(DataUnavailableError):
        ask(Handing(expired))


def test_an_explanation_names_each_covering_vrp_and_where_it_comes_from():
    why = mixed().explain("192.0.2.77/24", "AS64498")
    assert (why.prefix, why.origin, why.verdict) == ("192.0.2.0/24", 64498, Validity.VALID)
    assert why.snapshot_id.config_revision.revision == 3
    assert {item.vrp: (item.sources, item.local, item.matches) for item in why.covering} == {
        WIDE: (("a",), False, False),
        NARROW: (("a", "b"), False, False),
        LOCAL: ((), True, True),
    }
    assert repr(Explanation.from_dict(json.loads(json.dumps(why.to_dict())))) == repr(why)


@pytest.mark.parametrize(
    ("prefix", "origin", "verdict", "reason"),
    [
        ("198.51.100.0/24", 1, "not-found", "no VRP covers"),
        ("192.0.2.0/25", 64498, "valid", "192.0.2.0/24-25 AS64498, a local assertion"),
        ("192.0.3.0/24", 64496, "invalid", "/24 is longer than the max length of /20"),
        ("192.0.3.0/24", 1, "invalid", "no covering VRP authorises AS1"),
        ("192.0.2.0/24", None, "invalid", "AS_SET"),
        ("2001:db8::/48", 0, "invalid", "only AS0"),
    ],
)
def test_the_reason_says_what_is_wrong(prefix, origin, verdict, reason):
    why = mixed().explain(prefix, origin)
    assert why.verdict.value == verdict
    assert reason in why.reason


def test_what_if_leaves_the_original_alone_and_has_its_own_name():
    before = mixed(deadline=60, clock=ManualClock())
    new = Vrp("192.0.2.0/24", 24, 64499)
    after = before.with_changes(add=[new, Aspa(64496, [1])], remove=[NARROW])
    assert [s.validate("192.0.2.0/24", 64497).value for s in (before, after)] == ["valid", "invalid"]
    assert after.verify_paths(["1 64496", "64497 64496"], "peer").labels() == ["valid", "invalid"]
    assert before.diff(after) == Delta(Dataset.of([new, Aspa(64496, [1])]), Dataset.of([NARROW, RECORDS[-1]]))
    assert (after.deadline, after.config_revision) == (60, before.config_revision)
    ids = {s.snapshot_id for s in (before, after, before.with_changes(add=new), after.with_changes(add=new))}
    assert len(set(map(SnapshotId.parse, ids))) == 4


def test_removing_a_record_that_is_not_there_is_an_error():
    with pytest.raises(InvalidInputError, match=r"cannot remove 192\.0\.2\.0/24-25 AS64497"):
        mixed().with_changes(remove=[Vrp("192.0.2.0/24", 25, 64497)])


def test_a_diff_does_not_read_a_missing_class_as_withdrawn():
    assert not snapshot_of(RECORDS).diff(snapshot_of(Dataset.of(RECORDS).only(["vrps"])))
    with pytest.raises(DataUnavailableError):
        snapshot_of(RECORDS).diff(snapshot_of())


@pytest.mark.parametrize(
    "copy", [lambda s: Snapshot.from_bytes(s.to_bytes()), lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copy_gives_the_same_answers(copy):
    original = mixed(group="main").with_changes(add=Vrp("192.0.2.0/24", 24, 5))
    received = copy(copy(original))
    assert in_full(received.view.records) == in_full(original.view.records)
    assert received.explain("192.0.2.0/24", 1) == original.explain("192.0.2.0/24", 1)
    assert (received.snapshot_id, received.group, received.expires_at) == (original.snapshot_id, "main", None)
    assert not copy(snapshot_of()).capabilities


def test_the_deadline_travels_as_utc():
    data = snapshot_of(RECORDS, deadline=60, clock=ManualClock(wall=1000)).to_bytes()
    clock = ManualClock(wall=1050)
    received = Snapshot.from_bytes(data, clock)
    assert (received.expires_at, received.expired) == (1060, False)
    clock.advance(10)
    assert received.expired
    hour_ago = ManualClock(wall=time.time() - 3600)
    for deadline, expired in (60, True), (7200, False):
        assert (
            pickle.loads(pickle.dumps(snapshot_of([], deadline=deadline, clock=hour_ago))).expired is expired
        )


def damaged(value):
    """Copies of a tree of lists and maps, each with one node replaced."""
    yield from (None, -1, 1.5, float("nan"), True, "x", b"x", [], [[]], {})
    if isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], bad, *value[at + 1 :]] for bad in damaged(item))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: bad} for bad in damaged(item))


def test_damaged_bytes_are_refused_or_make_a_working_snapshot():
    data = mixed(deadline=60, clock=ManualClock(wall=0)).to_bytes()
    for bad in [b"\x91" * 100_000, data + b"\0", *(data[:end] for end in range(len(data)))]:
        with pytest.raises(InvalidInputError):
            Snapshot.from_bytes(bad)
    for tree in damaged(msgpack.unpackb(data)):
        try:
            snapshot = Snapshot.from_bytes(msgpack.packb(tree), ManualClock(wall=0))
        except InvalidInputError:
            continue
        assert snapshot.snapshot_id == SNAPSHOT_ID
        for ask in ORIGIN_QUERIES + PATH_QUERIES + OTHER_READS:
            with suppress(DataUnavailableError):
                ask(snapshot)


def test_a_snapshot_that_release_0_1_0_pickled_still_loads():
    """The fixture was written by that release, and is never made again."""
    snapshot = pickle.loads(Path(__file__).with_name("snapshot-1.pickle").read_bytes())
    assert [(str(vrp), vrp.ta, vrp.expires) for vrp in snapshot.vrps] == [
        ("192.0.2.0/24-24 AS64496", "ripe", 1900000000),
        ("198.51.100.0/24-24 AS64498", None, None),
        ("2001:db8::/32-48 AS64497", None, None),
    ]
    assert list(snapshot.aspas) == [Aspa(64496, [64500, 64501])]
    assert list(snapshot.router_keys) == [RouterKey(b"\x01" * 20, 64496, b"key")]
    assert snapshot.validate("203.0.113.0/24", 64499).value == "not-found"  # its SLURM filters this one
    assert snapshot.explain("198.51.100.0/24", 64498).covering[0].local
    assert snapshot.explain("192.0.2.0/24", 64496).covering[0].sources == ("archive",)
