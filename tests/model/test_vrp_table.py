import pickle
import random
from datetime import datetime, timedelta
from importlib import import_module
from ipaddress import ip_network
from itertools import compress

import msgpack
import numpy as np
import pyarrow
import pytest

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.records import Vrp
from rpki_supervisor.model.tables import vrp_block, vrp_keys, vrp_table
from rpki_supervisor.model.tables.vrp_keys import few_differences
from rpki_supervisor.model.tables.vrp_table import Rows, VrpTable
from tests.support.nested_vrps import NestedVrps
from tests.support.pieces import cut_into_pieces

EMPTY = VrpTable.EMPTY
NOTED = VrpTable.of(
    [
        Vrp("10.0.0.0/8", 8, 1, "arin", 200),
        Vrp("10.0.0.0/16", 24, 2),
        Vrp("11.0.0.0/8", 8, 1, "ripe", 100),
        Vrp("2001:db8::1/128", 128, 1, "ripe", 300),
    ]
)


def notes(table):
    return [(vrp.ta, vrp.expires) for vrp in table]


@pytest.fixture(params=["key by key", "in an overlay", "few changes", "many changes"])
def both_ways(request, monkeypatch):
    if request.param != "key by key":
        monkeypatch.setattr(vrp_table, "MAX_OVERLAY", 10 if request.param == "in an overlay" else -1)
    if request.param == "few changes":
        monkeypatch.setattr(vrp_block, "SMALL_PIECE", 0)
        monkeypatch.setattr(vrp_keys, "few_differences", lambda *given: few_differences(*given[:3]))
    if request.param == "many changes":
        monkeypatch.setattr(vrp_block, "SMALL_PIECE", 0)
        monkeypatch.setattr(vrp_block, "FEW", 0)
        monkeypatch.setattr(vrp_keys, "few_differences", lambda *_: None)


@pytest.mark.usefixtures("both_ways")
def test_tables_behave_as_sorted_sets():
    for seed in range(40):
        rng = random.Random(seed)
        pool = sorted(NestedVrps(rng).vrps(200))
        a, b, c = (set(rng.sample(pool, rng.choice((0, 1, 4, 60, len(pool) - 1)))) for _ in range(3))
        ta, tb, tc = (VrpTable.of(rng.sample(sorted(each) * 2, 2 * len(each))) for each in (a, b, c))
        assert list(ta) == sorted(a) and len(ta) == len(a)
        assert [vrp in ta for vrp in pool] == [vrp in a for vrp in pool]
        assert (ta == tb) == (a == b)
        assert list(VrpTable.union([ta, tb, tc])) == sorted(a | b | c)
        assert list(ta.difference(tb)) == sorted(a - b)
        assert list(ta.intersection(tb)) == sorted(a & b)
        assert list(ta.apply(tb, tc)) == sorted(a - c | b)
        assert [list(side) for side in ta.diff(tb)] == [sorted(b - a), sorted(a - b)]


@pytest.mark.parametrize("seed", range(20))
def test_a_chain_of_small_changes_behaves_as_sets_whenever_it_is_merged(seed, monkeypatch):
    monkeypatch.setattr(vrp_table, "MAX_OVERLAY", 12)
    rng = random.Random(seed)
    pool = sorted(NestedVrps(rng).vrps(120))
    held = set(pool[::2])
    history = [(VrpTable.of(held), held)]
    for _ in range(40):
        added, removed = (set(rng.sample(pool[:20], rng.randrange(4))) for _ in range(2))
        table, held = history[-1]
        table, held = table.apply(VrpTable.of(added), VrpTable.of(removed)), held - removed | added
        history.append((table, held))
        other, theirs = rng.choice(history[-4:])
        assert len(table) == len(held) and [vrp in table for vrp in pool] == [vrp in held for vrp in pool]
        assert (table == other) == (held == theirs)
        assert [set(side) for side in other.diff(table)] == [held - theirs, theirs - held]
        few = set(rng.sample(pool[:20], 5))
        assert set(VrpTable.of(few).difference(table)) == few - held
        assert set(table.intersection(VrpTable.of(few))) == few & held
        inner = rng.choice(pool[:20]).network
        around = [v for v in held if v.network.version == inner.version and v.network.supernet_of(inner)]
        assert list(table.covering(inner)) == sorted(around)
        if rng.random() < 0.2:
            assert list(other) == sorted(theirs)
    assert all(list(table) == sorted(held) for table, held in history)


def test_work_on_a_small_change_leaves_a_large_table_uncopied():
    old = VrpTable.of(Vrp("10.0.0.0/8", 8, asn) for asn in range(1000))
    added, removed = VrpTable.of([Vrp("::/0", 0, 1)]), old.page(3, 4)
    new = VrpTable.union([old, added]).difference(removed)
    assert old.diff(new) == (added, removed) and new != old and len(new) == 1000
    assert removed.difference(new) is removed and new.intersection(added) == new.covering("::1") == added
    assert new.without_expired(5) is new and not len(new.expiry_times()) and new.nbytes == old.nbytes
    assert new.has_overlay and len(list(new)) == 1000 and not new.has_overlay


def test_selections_agree_with_a_scan():
    for seed in range(10):
        rng = random.Random(seed)
        listed = sorted(NestedVrps(rng).vrps(100))
        table, networks = VrpTable.of(listed), [vrp.network for vrp in listed]
        assert list(table.for_asn("AS64496")) == [vrp for vrp in listed if vrp.asn == 64496]
        for outer in rng.sample(networks, 10):
            inside = [net.version == outer.version and net.subnet_of(outer) for net in networks]
            assert list(table.within(outer)) == [
                vrp for vrp, keep in zip(listed, inside, strict=True) if keep
            ]
            around = [net.version == outer.version and net.supernet_of(outer) for net in networks]
            assert list(table.covering(outer)) == list(compress(listed, around))
            start, stop = rng.randrange(120), rng.randrange(120)
            assert list(table.page(start, stop)) == listed[start:stop]


@pytest.mark.parametrize("piece", [1, 2, 7, 500])
def test_rows_come_in_any_order_and_byte_order_and_lose_their_duplicates(piece, monkeypatch):
    table = VrpTable.of(NestedVrps(random.Random(5)).vrps(300) | set(NOTED))

    cut_into_pieces(monkeypatch, piece, contended=True)

    def scrambled(rows):
        order = np.random.default_rng(0).permutation(np.arange(len(rows.asn)).repeat(2))
        return Rows(*(column[order].astype(column.dtype.newbyteorder()) for column in rows))

    assert VrpTable.from_rows(scrambled(table.rows(4)), scrambled(table.rows(6))) == table


def test_what_changes_nothing_gives_the_same_table():
    twin = VrpTable.of(list(NOTED))
    assert VrpTable.union([NOTED]) is VrpTable.union([NOTED, twin]) is VrpTable.union([EMPTY, NOTED]) is NOTED
    assert NOTED.apply(EMPTY, EMPTY) is NOTED.without_expired(99) is NOTED
    assert hash(twin) == hash(NOTED)


def test_a_table_cannot_be_changed_through_its_rows():
    with pytest.raises(ValueError, match="read-only"):
        NOTED.rows(4).asn[0] = 5


def test_of_duplicates_the_last_to_expire_is_kept():
    def kept(*expiries):
        return notes(VrpTable.of(Vrp("10.0.0.0/8", 8, 1, f"ta{end}", end) for end in expiries))

    assert kept(5, 9, 7) == [("ta9", 9)]
    assert kept(5, None, 7) == [("taNone", None)]


def test_a_record_is_expired_from_its_own_second_on():
    assert NOTED.expiry_times().tolist() == [100, 200, 300]
    assert [len(NOTED.without_expired(utc)) for utc in (-1, 99.9, 100, 299.9, 300, np.inf)] == [
        4,
        4,
        3,
        2,
        1,
        1,
    ]


@pytest.mark.usefixtures("both_ways")
def test_trust_anchors_and_expiries_stay_with_their_records():
    added = VrpTable.of([Vrp("9.0.0.0/8", 8, 1, "ripe", 7), Vrp("12.0.0.0/8", 8, 1, "lacnic")])
    changed = NOTED.apply(added, NOTED.page(0, 1))
    assert notes(changed) == [("ripe", 7), (None, None), ("ripe", 100), ("lacnic", None), ("ripe", 300)]
    plain = VrpTable.of([Vrp("1.0.0.0/8", 8, 1)])
    assert (
        notes(VrpTable.union([plain, NOTED]))
        == notes(VrpTable.union([NOTED, plain]))
        == [(None, None), *notes(NOTED)]
    )


def test_there_may_be_more_trust_anchors_than_a_byte_counts():
    vrps = [Vrp("10.0.0.0/8", 8, asn, f"ta{asn}") for asn in range(400)]
    table = VrpTable.union([VrpTable.of(vrps[:200]), VrpTable.of(vrps[200:])])
    assert notes(VrpTable.from_plain(table.to_plain())) == notes(vrps)


@pytest.mark.parametrize("table", [EMPTY, NOTED])
def test_a_table_survives_pickling_and_serialising(table):
    stored = VrpTable.from_plain(msgpack.unpackb(msgpack.packb(table.to_plain())))
    for copy in (pickle.loads(pickle.dumps(table)), stored):
        assert copy == table and notes(copy) == notes(table)


@pytest.mark.parametrize(
    ("field", "damage", "cause"),
    [
        ("keys", lambda keys: None, "no keys"),
        ("keys", lambda keys: keys[:-1], "cut short"),
        ("keys", lambda keys: keys[10:] + keys[:10], "out of order"),
        ("keys", lambda keys: keys[:10] * 3, "out of order"),
        ("keys", lambda keys: keys[:-1] + b"\x21", "out of range"),
        ("keys", lambda keys: keys[:-1] + b"\x07", "out of range"),
        ("keys", lambda keys: keys[:-7] + b"\x01" + keys[-6:], "past its length"),
        ("ta", lambda ta: b"\x09" * 3, "trust anchors"),
        ("ta_names", lambda names: [5], "trust anchors"),
        ("expires", lambda expires: expires[4:], "differ in length"),
    ],
)
def test_damaged_columns_are_refused(field, damage, cause):
    columns = NOTED.to_plain()
    columns["ipv4"][field] = damage(columns["ipv4"][field])
    with pytest.raises(InvalidInputError, match=cause):
        VrpTable.from_plain(columns)


def test_only_vrps_make_a_table():
    with pytest.raises(InvalidInputError, match="not a Vrp"):
        VrpTable.of([("10.0.0.0/8", 8, 1)])


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
@pytest.mark.parametrize(
    "table", [NOTED, NOTED.page(1, 4), VrpTable.of([Vrp("::/0", 0, 2**32 - 1)]), EMPTY], ids=repr
)
def test_columns_become_a_data_frame(library, table):
    make = pyarrow.table if library == "pyarrow" else import_module(library).DataFrame
    assert pyarrow.table(make(table.columns())).to_pylist() == [
        {
            "prefix": vrp.prefix,
            "family": ip_network(vrp.prefix).version,
            "length": ip_network(vrp.prefix).prefixlen,
            "max_length": vrp.max_length,
            "asn": vrp.asn,
            "ta": vrp.ta,
            "expires": vrp.expires and datetime(1970, 1, 1) + timedelta(seconds=vrp.expires),
        }
        for vrp in table
    ]


@pytest.mark.parametrize("annotated", [False, True])
def test_a_large_table_gives_back_its_records_whole(annotated, monkeypatch):
    monkeypatch.setattr(vrp_block, "_RECORDS_AT_ONCE", 120)
    extras = [(None, None), ("ripe", 2_000_000_000), ("arin", None)] if annotated else [(None, None)] * 3
    vrps = [Vrp(f"10.0.{n}.0/24", 24 + n % 9, 2**32 - 1 - n, *extras[n % 3]) for n in range(250)]
    vrps += [Vrp(f"2001:db8:{n:x}::/48", 48 + n % 81, n, *extras[n % 3]) for n in range(250)]
    assert list(map(repr, VrpTable.of(vrps))) == list(map(repr, vrps))
