from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from rpki_supervisor.model.compare import compare
from rpki_supervisor.model.records import Aspa, RecordClass, Vrp
from rpki_supervisor.model.tables.dataset import Dataset
from tests.support.snapshots import datasets


@given(st.lists(datasets, max_size=5))
def test_each_disputed_record_is_listed_once_with_its_holders(listed):
    sources = dict(zip("abcde", listed, strict=False))
    expected, agreed = [], Counter()
    for name in RecordClass:
        held = {
            source: set(data.table(name)) for source, data in sources.items() if name in data.capabilities
        }
        for record in set().union(*held.values()):
            holders = tuple(source for source in held if record in held[source])
            if len(holders) < len(held):
                expected.append((record, holders))
            else:
                agreed[name] += 1
    comparison = compare(sources)
    assert Counter(comparison.records()) == Counter(expected)
    assert Counter(comparison.agreed) == agreed


def test_a_source_is_not_blamed_for_a_class_that_it_cannot_supply():
    common, extra = Vrp("10.0.0.0/8", 8, 1), Vrp("10.0.0.0/8", 9, 1)
    comparison = compare(
        {
            "a": Dataset.of([common, extra, Aspa(1, [2])]),
            "b": Dataset.of([common, Aspa(1, [3])]),
            "old": Dataset.of([common]).only(["vrps"]),
        }
    )
    assert comparison.disputed == {"vrps": 1, "router_keys": 0, "aspas": 2}
    assert [(comparison.only_in(s), comparison.lacking(s)) for s in comparison.counts] == [
        (2, 1),
        (1, 2),
        (0, 1),
    ]
