"""Exchanges, faults, timers and limits, with the client fed by hand."""

import math

import pytest

from rpki_supervisor.model.records import Aspa, RouterKey, Vrp
from rpki_supervisor.model.session import Session, Timers
from rpki_supervisor.rtr.rtr_client import ClientOptions, Close, Failed, Send, Synced
from tests.rtr.wire import (
    ASPA,
    KEY,
    SESSION,
    A,
    B,
    C,
    D,
    end,
    error,
    many,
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


def delta(client, *items, version=2):
    assert client.refresh(1) == [Send(serial_query(1, version))]
    return client.received(response(*items, version=version, serial=2), 1)


def test_reads_bytes_seen_on_the_wire():
    data = """01032166 00000008 01040000 00000014 01181800 c0000200 0000fbf0
        01060000 00000020 01203000 20010db8 00000000 00000000 00000000 0000fbf1
        01072166 00000018 00000001 00000e10 00000258 00001c20"""
    (done,) = opened().received(bytes.fromhex(data), 5)
    assert set(done.records) == {A, C}
    assert (done.session, done.timers, done.deadline) == (Session(1, 0x2166, 1), Timers(), 7205)
    assert (done.full, done.size, done.notes) == (True, 84, ())


@pytest.mark.parametrize(
    ("version", "classes"),
    [(0, {"vrps"}), (1, {"vrps", "router_keys"}), (2, {"vrps", "router_keys", "aspas"})],
)
def test_the_version_says_which_classes_are_supplied(version, classes):
    (done,) = opened().received(response(version=version), 0)
    assert done.records.counts() == dict.fromkeys(classes, 0)


def test_a_delta_changes_every_class():
    other = RouterKey(KEY.ski, KEY.asn, b"other")
    client = synced(A, C, KEY, ASPA, Aspa(1, (2,)))
    changed = Aspa(ASPA.customer, (0,))
    (done,) = delta(client, B, withdrawal(C), D, other, withdrawal(KEY), changed, withdrawal(Aspa(1, (2,))))
    assert set(done.records) == {A, B, D, other, changed}
    assert (done.full, done.session.serial) == (False, 2)


def test_unchanged_tables_are_the_same_objects():
    client = opened()
    (first,) = client.received(response(A, KEY, ASPA), 0)
    (second,) = delta(client, B, withdrawal(B))
    client.refresh(2)
    _, third = client.received(pdu(2, 8) + response(ASPA, KEY, A), 2)
    for name in ("vrps", "router_keys", "aspas"):
        assert getattr(first.records, name) is getattr(second.records, name) is getattr(third.records, name)


@pytest.mark.parametrize("item", [A, C, KEY, ASPA])
def test_a_delta_applies_in_wire_order(item):
    plus, minus = record(item), withdrawal(item)
    assert set(delta(synced(), plus, minus)[0].records) == set()
    assert set(delta(synced(), plus, minus, plus)[0].records) == {item}
    assert set(delta(synced(item), minus, plus)[0].records) == {item}


@pytest.mark.parametrize("item", [A, C])
def test_a_vrp_must_be_announced_and_withdrawn_by_turns(item):
    plus, minus = record(item), withdrawal(item)
    assert refusal(delta(synced(), minus, plus)) == (6, True)
    assert refusal(delta(synced(item), minus, minus)) == (6, True)
    assert refusal(delta(synced(), plus, plus)) == (7, True)
    assert refusal(opened().received(response(plus, plus), 0)) == (7, True)
    assert refusal(opened().received(response(plus, minus), 0)) == (6, True)


@pytest.mark.parametrize("item", [A, C])
def test_a_duplicate_is_named_and_copied_into_the_report(item):
    actions = delta(synced(item, version=1), item, version=1)
    assert refusal(actions) == (7, False)
    assert record(item, 1) in actions[0].data
    assert f"AS{item.asn} was announced twice" in actions[1].reason


def test_a_refused_delta_is_followed_by_a_full_load():
    client = synced(A, version=1)
    delta(client, withdrawal(B, 1), version=1)
    assert client.connected(2) == [Send(reset_query(1))]


def prefix(family, length, max_length, address):
    return pdu(
        2, family, 0, bytes([1, length, max_length, 0]) + address.to_bytes(4 if family == 4 else 16) + u32(1)
    )


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        (prefix(4, 24, 23, 0), 0),
        (prefix(4, 24, 33, 0), 0),
        (prefix(6, 129, 129, 0), 0),
        (prefix(4, 24, 24, 0x80), 0),
        (prefix(4, 0, 0, 1 << 31), 0),
        (prefix(6, 63, 64, 1 << 64), 0),
        (prefix(6, 64, 64, 1 << 63), 0),
        (prefix(6, 32, 64, 1), 0),
        (prefix(6, 127, 128, 1), 0),
        (pdu(2, 4, 0, bytes(24)), 0),
        (pdu(2, 7, SESSION, u32(1)), 0),
        (bytes.fromhex("0204000000000004"), 0),
        (bytes.fromhex("0206000000010000"), 0),
        (pdu(2, 3, SESSION), 0),
        (pdu(2, 8), 0),
        (reset_query(), 0),
        (pdu(2, 5), 5),
        (pdu(2, 255), 5),
        (record(A, 1), 8),
        (notify(1, version=1), 8),
    ],
)
def test_a_bad_pdu_gets_its_code_and_costs_the_data_in_version_2(bad, code):
    assert refusal(delta(synced(), A, bad, B)) == (code, True)


@pytest.mark.parametrize(
    ("version", "bad", "code"), [(0, pdu(0, 5), 5), (1, pdu(1, 12), 5), (0, record(A, 1), 0)]
)
def test_older_versions_lack_types_and_codes_and_keep_the_data(version, bad, code):
    assert refusal(delta(synced(version=version), bad, version=version)) == (code, False)


def test_zero_fields_and_unknown_flags_are_ignored():
    vrps = many(300)
    noisy = [
        raw[:2] + b"\xff\xff" + raw[4:11] + b"\xff" + raw[12:]
        for raw in (record(v, flags=0xFF) for v in vrps)
    ]
    assert set(opened().received(response(*noisy), 0)[0].records) == set(vrps)


@pytest.mark.parametrize("stray", [record(A), end(), pdu(2, 3, SESSION)])
def test_a_pdu_outside_a_response_is_corrupt_data(stray):
    assert refusal(synced().received(stray, 1)) == (0, True)


@pytest.mark.parametrize("version", [0, 1, 2])
def test_another_session_id_applies_nothing_and_leads_to_a_full_load(version):
    for data in (
        response(B, version=version, session=9),
        pdu(version, 3, SESSION) + record(B, version) + end(version, session=9),
        notify(2, version, session=9),
    ):
        client = synced(A, version=version)
        client.refresh(1)
        assert refusal(client.received(data, 1)) == (0, version >= 1)
        assert client.connected(2) == [Send(reset_query(version))]


def test_cache_reset_loads_in_full_and_may_bring_a_new_session():
    client = synced(A)
    client.refresh(1)
    assert client.received(pdu(2, 8), 1) == [Send(reset_query())]
    (done,) = client.received(response(B, session=9), 1)
    assert (set(done.records), done.session.session_id, done.full) == ({B}, 9, True)


def test_cache_reset_in_reply_to_a_reset_query_does_not_loop():
    assert refusal(opened().received(pdu(2, 8), 0))[0] == 0


def test_a_notify_starts_one_query_and_a_flood_of_them_one_more():
    client = synced(A)
    assert client.received(notify(1), 1) == []
    assert client.received(b"".join(map(notify, range(2, 5000))), 1) == [Send(serial_query(1))]
    _, again = client.received(response(serial=2), 1)
    assert again == Send(serial_query(2))
    (done,) = client.received(notify(0) + response(serial=0), 1)
    assert done.session.serial == 0


def test_a_refresh_during_a_query_follows_it():
    client = opened()
    assert client.refresh(0) == []
    assert client.received(response(), 0)[1] == Send(serial_query(1))


def test_no_data_keeps_the_connection_and_the_data_and_asks_again_in_full():
    client = synced(A)
    client.refresh(1)
    failed = Failed("the cache sent error 2 (No Data Available): wait\\n\\x1b", False)
    assert client.received(error(2, text=b"wait\n\x1b\0"), 1) == [failed]
    assert client.next_wakeup == 61
    assert client.tick(61) == [Send(reset_query())]
    client.received(error(2), 61)
    assert client.received(notify(1), 62) == [Send(reset_query())]


@pytest.mark.parametrize("version", [0, 1, 2])
@pytest.mark.parametrize("code", [0, 1, 3, 4, 5, 8, 10, 12, 13, 200])
def test_an_error_report_is_never_answered_and_flushes_as_its_version_says(version, code):
    failed, close = synced(A, version=version).received(error(code, version), 1)
    assert failed.flush == (version == 2 and code not in (4, 12))
    assert close == Close(False, wait=600 if code in (12, 13) else None)


def test_the_wait_for_a_restarting_cache_ends_before_its_data_expires():
    assert synced(A).received(error(12), 7000)[-1] == Close(False, wait=100)


@pytest.mark.parametrize("body", [b"", u32(9, 0), u32(0, 9), u32(0, 0, 0), u32(2**32 - 1, 0)])
def test_a_malformed_error_report_is_not_answered(body):
    failed, close = synced(A).received(pdu(2, 10, 2, body), 1)
    assert (failed.flush, close) == (True, Close(False))


@pytest.mark.parametrize(("code", "retry", "query"), [(12, 30, serial_query(1)), (13, 600, reset_query())])
def test_restart_keeps_the_session_and_retry_interval_and_shutdown_neither(code, retry, query):
    client = opened()
    client.received(response(A, timers=(100, 30, 900)) + error(code), 0)
    assert (client.retry_interval, client.connected(1)) == (retry, [Send(query)])


def test_polls_at_the_refresh_interval_and_only_end_of_data_renews():
    client = synced(A)
    assert (client.next_wakeup, client.tick(3599)) == (3600, [])
    assert client.tick(3600) == [Send(serial_query(1))]
    assert client.received(response(), 3601)[0].deadline == 10801
    client.received(notify(1), 10000)
    assert client.tick(10801) == [Send(reset_query())]


@pytest.mark.parametrize(
    ("sent", "used", "notes"),
    [
        ((0, 0, 0), (1, 1, 600), 3),
        ((2**31,) * 3, (86400, 7200, 172800), 3),
        ((900, 5, 600), (300, 5, 600), 1),
    ],
)
def test_odd_timers_are_clamped_and_noted(sent, used, notes):
    (done,) = opened().received(response(timers=sent), 0)
    assert (done.timers, len(done.notes), done.deadline) == (Timers(*used), notes, used[2])


def test_a_slow_response_lives_while_it_progresses_but_not_for_ever():
    client = opened(query_timeout=10)
    client.received(pdu(2, 3, SESSION), 0)
    for now, vrp in zip(range(9, 300, 9), many(40), strict=False):
        assert client.tick(now) == client.received(record(vrp), now) == []
    assert (client.response_records, client.next_wakeup) == (33, 300)
    assert "took over 300 s" in client.tick(300)[0].reason
    assert (client.next_wakeup, client.response_bytes) == (math.inf, 0)


def test_notifies_are_no_progress_and_a_query_keeps_its_options():
    client = opened(query_timeout=10)
    client.options = ClientOptions(query_timeout=99)
    client.received(pdu(2, 3, SESSION), 0)
    client.received(notify(7), 9)
    failed, close = client.tick(10)
    assert ("query_timeout" in failed.reason, failed.flush, close) == (True, False, Close(False))
    client.connected(20)
    assert client.next_wakeup == 119


@pytest.mark.parametrize("limit", [{"max_records": 10_000}, {"max_response_bytes": 200_000}])
@pytest.mark.parametrize("chunk", [record(A) * 1000, (record(A) + record(C)) * 500])
def test_an_endless_response_is_refused_at_the_limit_and_the_data_stays(limit, chunk):
    client = synced(B, **limit)
    client.refresh(1)
    client.received(pdu(2, 3, SESSION), 1)
    failed, close = [action for _ in range(11) for action in client.received(chunk, 1)]
    assert (next(iter(limit)) in failed.reason, failed.flush, close) == (True, False, Close(False))


def test_the_record_limit_is_on_the_resulting_set():
    assert isinstance(delta(synced(A, B, max_records=2), withdrawal(A), withdrawal(B), C, D)[0], Synced)
    assert "max_records" in delta(synced(A, B, max_records=2), C)[0].reason


SAME = [
    Vrp("10.0.0.0/8", 24, 2),
    Vrp("10.0.0.0/8", 24, 1),
    Vrp("10.0.0.0/16", 16, 9),
    Vrp("10.0.0.0/8", 16, 9),
]
KEYS = [RouterKey(KEY.ski, 2, b"z"), RouterKey(KEY.ski, 1, b"aa"), RouterKey(KEY.ski, 2, b"aa")]
GONE = [Vrp("9.0.0.0/8", 8, 0), Vrp("9.0.0.0/8", 8, 256), Vrp("::/0", 0, 0), KEY, Aspa(1, (2,))]
IN_ORDER = [
    *(B, A, *SAME, *map(withdrawal, GONE[:2])),
    *(D, C, withdrawal(GONE[2])),
    *(*KEYS, withdrawal(KEY)),
    *(Aspa(5, (6,)), ASPA, withdrawal(GONE[4])),
]


def checking_order():
    client = synced(*GONE)
    client.options = ClientOptions(check_order=True)
    return client


def test_the_order_check_accepts_the_one_order_and_is_off_by_default():
    assert isinstance(delta(checking_order(), *IN_ORDER)[0], Synced)
    for n in range(len(IN_ORDER) - 1):
        swapped = [*IN_ORDER[:n], IN_ORDER[n + 1], IN_ORDER[n], *IN_ORDER[n + 2 :]]
        actions = delta(checking_order(), *swapped)
        if IN_ORDER[n + 1] in IN_ORDER[: IN_ORDER.index(KEYS[0])]:
            assert refusal(actions) == (11, True), n
        else:  # a key or an ASPA is out of place, which costs the delta but not the VRPs
            assert actions == [Send(reset_query())], n
        assert isinstance(delta(synced(*GONE), *swapped)[0], Synced)
