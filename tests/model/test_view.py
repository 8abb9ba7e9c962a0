import gc
import ipaddress
import random
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rpki_supervisor.model.records import Aspa, Vrp
from rpki_supervisor.model.slurm.slurm_document import AspaFilter, KeyFilter, PrefixFilter
from rpki_supervisor.model.slurm.slurm_rules import Slurm
from rpki_supervisor.model.tables import vrp_table
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.validate import rov
from rpki_supervisor.model.view import NO_VIEW, Voting, build_view
from tests.support.nested_vrps import NestedVrps
from tests.support.snapshots import PREFIXES, asns, aspas, bare_vrps, datasets, in_full, prefixes

prefix_filters = st.builds(PrefixFilter, prefixes, st.none() | asns) | st.builds(
    PrefixFilter, st.none(), asns
)
other_rules = aspas | st.builds(AspaFilter, st.integers(1, 3)) | st.builds(KeyFilter, st.none(), asns)
rule_lists = st.none() | st.lists(prefix_filters | bare_vrps | other_rules, max_size=5)
from_rtr = st.lists(bare_vrps, max_size=10).map(lambda vrps: Dataset(VrpTable.of(vrps)))


def many(count, **annotations):
    return [Vrp(f"10.{n // 256}.{n % 256}.0/24", 24, 64496, **annotations) for n in range(count)]


def is_filtered(vrp, rule):
    around = ipaddress.ip_network(rule.prefix or vrp.prefix)
    return (
        around.version == vrp.network.version
        and vrp.network.subnet_of(around)
        and rule.asn in (None, vrp.asn)
    )


def naive_vrps(inputs, rules):
    filters = [rule for rule in rules if isinstance(rule, PrefixFilter)]
    union = {vrp for records in inputs for vrp in records.vrps or ()}
    kept = {vrp for vrp in union if not any(is_filtered(vrp, rule) for rule in filters)}
    return kept | {rule for rule in rules if isinstance(rule, Vrp)}


@settings(max_examples=120)
@given(
    st.lists(from_rtr | datasets, min_size=1, max_size=3),
    rule_lists,
    st.lists(st.tuples(st.integers(0, 3), from_rtr | from_rtr | datasets), min_size=1, max_size=4),
)
def test_a_view_built_step_by_step_is_the_plain_union_then_slurm(inputs, rules, steps):
    slurm = None if rules is None else Slurm(rules)
    view = build_view(inputs, slurm)
    for at, records in steps:
        inputs = [*inputs[:at], records, *inputs[at + 1 :]]
        view, plain = build_view(inputs, slurm, [view]), build_view(inputs, slurm)
        assert in_full(view.records) == in_full(plain.records)
        assert view.records.capabilities == frozenset().union(*(i.capabilities for i in inputs))
        if view.records.vrps is not None:
            assert set(view.records.vrps) == naive_vrps(inputs, rules or ())
        for prefix in PREFIXES:
            assert repr(view.vrp_index.covering(prefix)) == repr(plain.vrp_index.covering(prefix))


@pytest.mark.parametrize("quorum", [1, 2, 3])
@pytest.mark.parametrize("seed", range(6))
def test_views_over_overlays_give_the_verdicts_of_a_plain_count(seed, quorum, monkeypatch):
    monkeypatch.setattr(vrp_table, "MAX_OVERLAY", 12)
    monkeypatch.setattr(rov, "_DEFERRED_FROM", 0)
    rng = random.Random(seed)
    pool = sorted(NestedVrps(rng).vrps(100))
    held = [set(pool[:60]) for _ in range(3)]
    tables, view = [VrpTable.of(each) for each in held], NO_VIEW
    for _ in range(30):
        at, added, removed = rng.randrange(3), *(set(rng.sample(pool[50:70], 2)) for _ in range(2))
        held[at] = held[at] - removed | added
        tables[at] = tables[at].apply(VrpTable.of(added), VrpTable.of(removed))
        view = build_view(list(map(Dataset, tables)), None, [view], Voting(quorum), deferred=True)
        elected = {vrp for vrp in pool if sum(vrp in each for each in held) >= quorum}
        plain = rov.VrpIndex(VrpTable.of(elected))
        if rng.random() < 0.3:
            view.vrp_index.build()
        assert len(view.records.vrps) == len(elected)
        for vrp in pool[50:70]:
            assert (vrp in view.records.vrps) == (vrp in elected)
            assert view.vrp_index.validate(vrp.prefix, vrp.asn) is plain.validate(vrp.prefix, vrp.asn)
    assert set(view.records.vrps) == elected


def test_a_new_document_puts_only_new_and_filtered_records_through_slurm(monkeypatch):
    slurm = Slurm([PrefixFilter("10.1.0.0/16", None)])
    view = build_view([Dataset.of(many(1000, ta="old"))], slurm)
    sizes, filtered = [], slurm.filtered_vrps
    monkeypatch.setattr(slurm, "filtered_vrps", lambda table: sizes.append(len(table)) or filtered(table))
    after = build_view([Dataset.of(many(1020, ta="new"))], slurm, [view]).records.vrps
    assert (sizes, len(after), {vrp.ta for vrp in after}) == ([256 + 20], 1020 - 256, {"new"})


def test_a_small_change_puts_only_the_new_records_through_slurm(monkeypatch):
    slurm = Slurm([PrefixFilter("10.1.0.0/16", None)])
    inputs = [Dataset.of(many(1000 + extra)) for extra in range(3)]
    view = build_view(inputs, slurm)
    sizes, filtered = [], slurm.filtered_vrps
    monkeypatch.setattr(slurm, "filtered_vrps", lambda table: sizes.append(len(table)) or filtered(table))
    after = build_view([Dataset.of(many(1020)), *inputs[1:]], slurm, [view])
    assert (sizes, len(after.records.vrps)) == ([20], 1020 - 256)


def test_a_view_with_other_rules_or_with_made_up_records_is_not_followed():
    inputs = [Dataset.of(many(3)), Dataset.of(many(2))]
    filtered = build_view(inputs, Slurm([PrefixFilter(None, 64496)]))
    made_up = build_view(inputs, None).with_records(Dataset.of([]))
    assert len(build_view(inputs, None, [filtered, made_up]).records.vrps) == 3


def test_equal_data_is_shared():
    a, b, c = (Dataset.of([*many(count), Aspa(1, [2])]) for count in (99, 100, 100))
    view = build_view([a, b, c], None)
    assert view.records.vrps is b.vrps
    assert view.records.aspas is a.aspas
    again = build_view([a, b, c], None, [view])
    assert again.vrp_index is view.vrp_index
    assert again.aspa_index is view.aspa_index


def test_a_renewed_export_shows_its_own_trust_anchors_and_expiries():
    rtr = Dataset.of(many(3))
    view = build_view([rtr, Dataset.of(many(3, ta="old", expires=100))], None)
    renewed = build_view([rtr, Dataset.of(many(3, ta="new", expires=200))], None, [view])
    shown = [*renewed.records.vrps, *renewed.vrp_index.covering("10.0.0.0/24")]
    assert {(vrp.ta, vrp.expires) for vrp in shown} == {("new", 200)}
    assert renewed.records.vrps.block(4).data is rtr.vrps.block(4).data
    assert {vrp.expires for vrp in build_view([rtr], None, [renewed]).records.vrps} == {None}


def test_slurm_alone_is_no_data():
    slurm = Slurm([*many(1), Aspa(1, [2])])
    assert not build_view([], slurm, [NO_VIEW]).records.capabilities
    assert build_view([Dataset(VrpTable.EMPTY)], slurm).records.counts() == {"vrps": 1}


def test_a_view_does_not_keep_the_one_before_alive():
    view = build_view([Dataset.of(many(5)), Dataset.of(many(4))], None)
    gone = [weakref.ref(part) for part in (view, view.vrp_index, view.records.vrps)]
    view = build_view([Dataset.of(many(6)), view.inputs[1]], None, [view])
    gc.collect()
    assert [ref() for ref in gone] == [None] * 3


def test_an_assertion_stays_when_the_sources_withdraw_an_equal_record():
    slurm = Slurm(many(1))
    view = build_view([Dataset.of(many(2))], slurm)
    assert list(build_view([Dataset.of([])], slurm, [view]).records) == many(1)
