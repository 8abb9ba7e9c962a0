"""No fault in an ASPA or a router key costs origin validation."""

import pytest

from rpki_supervisor import Aspa, ClientConfig, DataUnavailableError, Supervisor
from rpki_supervisor.rtr.rtr_client import Close, Send
from rpki_supervisor.testing import RtrCache
from tests.rtr.wire import (
    ASPA,
    KEY,
    A,
    B,
    notify,
    opened,
    pdu,
    record,
    refusal,
    reset_query,
    response,
    serial_query,
    synced,
    u32,
    withdrawal,
)

FAULTS = {
    "no provider": ("aspas", pdu(2, 11, 256, u32(1))),
    "ASPA of an odd length": ("aspas", pdu(2, 11, 256, bytes(9))),
    "ASPA announced twice": ("aspas", record(Aspa(1, [2])) * 2),
    "unknown ASPA withdrawn": ("aspas", withdrawal(Aspa(1, [2]))),
    "ASPA withdrawn twice": ("aspas", withdrawal(ASPA) * 2),
    "ASPA of another version": ("aspas", record(Aspa(1, [2]), version=1)),
    "empty key": ("router_keys", pdu(2, 9, 256, bytes(24))),
    "key announced twice": ("router_keys", record(KEY)),
    "key withdrawn twice": ("router_keys", withdrawal(KEY) * 2),
}


@pytest.mark.parametrize(
    ("listed", "meant", "word"),
    [((0, 2), (2,), "AS0"), ((3, 2), (2, 3), "order"), ((2, 2), (2,), "twice"), ((0, 0), (0,), "twice")],
)
def test_a_provider_list_with_one_meaning_is_repaired_and_noted(listed, meant, word):
    client = opened(check_order=True)
    (done,) = client.received(response(A, pdu(2, 11, 256, u32(1, *listed))), 0)
    assert set(done.records) == {A, Aspa(1, meant)} and word in done.notes[0]
    assert client.refresh(1) == [Send(serial_query(1))]
    assert client.received(response(B, serial=2), 1)[0].notes == done.notes


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_delta_is_replaced_by_a_full_load_which_costs_at_most_that_class(fault):
    lost, bad = FAULTS[fault]
    client = synced(A, KEY, ASPA)
    client.refresh(1)
    assert client.received(response(bad, B, serial=2), 1) == [Send(reset_query())]
    (done,) = client.received(response(A, KEY, ASPA, bad, B, serial=2), 1)
    assert set(done.records) == {A, B, KEY if lost == "aspas" else ASPA}
    assert getattr(done.records, lost) is None and "are unavailable" in done.notes[0]


def test_a_lost_class_stays_lost_through_deltas_and_is_tried_again_when_it_changes_or_at_a_poll():
    faulty = response(A, FAULTS["no provider"][1])
    client = opened()
    client.received(faulty, 0)
    assert client.received(notify(2), 1) == [Send(serial_query(1))]
    (done,) = client.received(response(B, serial=2), 1)
    assert (set(done.records), done.records.aspas, len(done.notes)) == ({A, B}, None, 1)

    assert client.tick(3601) == [Send(reset_query())]
    client.received(faulty, 3601)
    assert client.received(notify(2) + response(ASPA, serial=2), 3602)[-1] == Send(reset_query())
    (done,) = client.received(response(A, ASPA, serial=2), 3602)
    assert (set(done.records), done.notes) == ({A, ASPA}, ())
    assert client.refresh(3603) == [Send(serial_query(2))]


@pytest.mark.parametrize(("version", "item"), [(0, KEY), (1, ASPA)])
def test_a_record_that_the_version_lacks_is_left_out(version, item):
    (done,) = opened().received(response(A, item, version=version), 0)
    assert set(done.records) == {A} and "does not exist in version" in done.notes[0]


@pytest.mark.parametrize(("kind", "version"), [(11, 1), (9, 0)])
def test_a_pdu_too_long_to_be_skipped_leads_to_a_version_without_its_type(kind, version):
    too_long = bytes([2, kind, 1, 0]) + u32(70_000)
    client = opened()
    assert client.received(response(A, too_long), 0) == [Close(reconnect_now=True)]
    assert client.connected(0) == [Send(reset_query(version))]
    assert refusal(opened(min_version=2).received(response(A, too_long), 0)) == (0, False)


@pytest.mark.parametrize("item", [KEY, ASPA])
def test_a_record_outside_a_response_flushes_nothing(item):
    assert refusal(synced(A).received(record(item), 1)) == (0, False)


@pytest.mark.parametrize("providers", [(0, 64501), ()])
def test_a_supervisor_validates_origins_whatever_the_aspa(providers):
    with RtrCache([A]) as cache:
        cache.reply_with(response(A, pdu(2, 11, 256, u32(64500, *providers))))
        with Supervisor.start(ClientConfig.of(cache.url)) as sup:
            sup.wait_ready(20)
            (source,) = sup.get_status().sources.values()
            assert sup.validate(A.prefix, A.asn).value == "valid"
            assert source.healthy and "AS64500" in source.notes[0] and cache.connections == 1
            if providers:
                assert sup.verify_path([64501, 64500], role="customer").value == "valid"
            else:
                with pytest.raises(DataUnavailableError):
                    sup.verify_path([64501, 64500], role="customer")
