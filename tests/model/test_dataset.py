import msgpack
import pytest
from hypothesis import given

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.records import Aspa, RouterKey, Vrp
from rpki_supervisor.model.tables.aspa_table import AspaTable
from rpki_supervisor.model.tables.dataset import Dataset, Delta, Payload
from rpki_supervisor.model.tables.key_table import RouterKeyTable
from tests.support.snapshots import datasets, in_full

VRP = Vrp("192.0.2.0/24", 24, 64496, expires=300)
KEY = RouterKey(bytes(20), 64496, b"key", expires=100)
ASPA = Aspa(64496, [64497], expires=200)


def test_aspas_of_one_customer_are_united_and_as0_gives_way():
    united = AspaTable.union(
        [AspaTable.of([Aspa(1, [0]), Aspa(2, [0])]), AspaTable.of([Aspa(1, [3]), Aspa(1, [2])])]
    )
    assert list(united) == [Aspa(1, [2, 3]), Aspa(2, [0])]


def test_a_repeated_record_lasts_longest_and_a_united_one_shortest():
    assert AspaTable.of([Aspa(1, [2], 10), Aspa(1, [2], 20)]).get(1).expires == 20
    assert AspaTable.of([Aspa(1, [2], 10), Aspa(1, [3], 20)]).get(1).expires == 10


def test_a_provider_that_moves_between_customers_is_a_change():
    old, new = AspaTable.of([Aspa(1, [8, 9]), Aspa(2, [7])]), AspaTable.of([Aspa(1, [8]), Aspa(2, [7, 9])])
    assert old.diff(new) == (new, old)


def test_an_added_aspa_replaces_its_customers_list():
    assert list(AspaTable.of([Aspa(1, [2])]).apply(AspaTable.of([Aspa(1, [3])]), AspaTable.EMPTY)) == [
        Aspa(1, [3])
    ]


def test_keys_differ_by_any_of_their_parts():
    table = RouterKeyTable.of(
        [KEY, KEY, RouterKey(KEY.ski, 1, KEY.key), RouterKey(KEY.ski, KEY.asn, b"other")]
    )
    assert len(table) == 3
    assert KEY in table
    assert ASPA not in table


@given(datasets, datasets)
def test_a_diff_is_the_net_change_and_leads_to_the_newer_set(old, new):
    delta = old.diff(new)
    assert (set(delta.added), set(delta.removed)) == (set(new) - set(old), set(old) - set(new))
    assert set(old.apply(delta)) == set(new)
    assert Delta.from_bytes(delta.to_bytes()) == delta


@given(datasets)
def test_bytes_keep_everything(records):
    assert in_full(Dataset.from_bytes(records.to_bytes())) == in_full(records)


def test_records_of_every_class_expire():
    records = Dataset.of([VRP, KEY, ASPA])
    assert records.expiry_times().tolist() == [100, 200, 300]
    assert records.without_expired(99.9) is records
    assert list(records.without_expired(200)) == [VRP]
    assert records.without_expired(300).counts() == {"vrps": 0, "router_keys": 0, "aspas": 0}


def test_a_payload_supplies_only_the_classes_that_it_names():
    assert Payload(vrps=iter([VRP]), aspas=[]).dataset().counts() == {"vrps": 1, "aspas": 0}
    with pytest.raises(InvalidInputError, match=r"record 1: .* is no Aspa"):
        Payload(aspas=[ASPA, VRP]).dataset()


def test_bytes_of_another_kind_or_a_newer_format_are_refused():
    with pytest.raises(InvalidInputError, match="something else"):
        Dataset.from_bytes(Delta().to_bytes())
    label, version, body = msgpack.unpackb(Dataset().to_bytes())
    with pytest.raises(InvalidInputError, match="has format 2"):
        Dataset.from_bytes(msgpack.packb([label, version + 1, body]))
