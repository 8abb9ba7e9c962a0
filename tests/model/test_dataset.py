import msgpack
import numpy as np
import pytest
from hypothesis import given

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.records import Aspa, RouterKey, Vrp
from rpki_supervisor.model.tables.aspa_table import AspaTable
from rpki_supervisor.model.tables.dataset import Dataset, Delta, Payload
from rpki_supervisor.model.tables.key_table import RouterKeyTable
from rpki_supervisor.model.tables.vrp_table import VrpTable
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


@pytest.mark.parametrize("asn", [513, "513", "AS513", " as513 ", 513.0, np.uint32(513), "AS0.513"], ids=repr)
def test_every_look_up_takes_an_as_number_as_validate_does(asn):
    key, vrp = RouterKey(KEY.ski, 513, KEY.key), Vrp("10.0.0.0/8", 8, 513)
    data = Dataset.of([Aspa(513, [7]), Aspa(9, [513, 7]), Aspa(8, [513]), key, KEY, vrp])
    assert data.aspas.get(asn) == Aspa(513, [7])
    assert asn in data.aspas and asn not in AspaTable.EMPTY
    assert data.aspas.customers_of(asn) == (8, 9)
    assert list(data.router_keys.for_asn(asn)) == [key]
    assert list(data.vrps.for_asn(asn)) == [vrp]
    assert key in data and Aspa(513, [7]) in data and Aspa(513, [8]) not in data and vrp not in data.aspas


@pytest.mark.parametrize("bad", ["ASx", None, -1, 2**32, True, 1.5, "10.0.0.0/8", [513]], ids=repr)
def test_no_look_up_answers_for_what_is_no_as_number(bad):
    aspas, keys, vrps = AspaTable.of([Aspa(1, [2])]), RouterKeyTable.EMPTY, VrpTable.EMPTY
    for look_up in (aspas.get, aspas.customers_of, aspas.__contains__, keys.for_asn, vrps.for_asn):
        with pytest.raises(InvalidInputError, match="is not an AS number"):
            look_up(bad)


@pytest.mark.parametrize("item", ["10.0.0.0/8", 513, "AS513", ("10.0.0.0/8", 8, 513)], ids=repr)
def test_in_does_not_say_no_to_what_is_no_record(item):
    data = Dataset.of([Vrp("10.0.0.0/8", 8, 513), RouterKey(KEY.ski, 513, KEY.key)])
    for container in (data, data.vrps, data.router_keys):
        with pytest.raises(InvalidInputError, match="`in` takes a record"):
            assert item in container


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
