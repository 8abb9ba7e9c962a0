"""The cache's end, without sockets."""

import math
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpki_supervisor.model.records import Aspa, RouterKey, Vrp
from rpki_supervisor.model.session import Timers
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.rtr.router_session import RouterSession
from rpki_supervisor.rtr.serials import EncodedSerial
from tests.rtr.wire import (
    ASPA,
    KEY,
    SESSION,
    A,
    B,
    C,
    D,
    error,
    many,
    notify,
    opened,
    pdu,
    record,
    reset_query,
    response,
    serial_query,
    split,
    withdrawal,
)


def editions(*sets, serial=1, keep=64, deadline=math.inf, max_version=2):
    edition = EncodedSerial.blank(max_version, SESSION, serial)
    for records in sets:
        edition = edition.successor(None if records is None else Dataset.of(records), deadline, keep=keep)
    return edition


def ask(edition, query, session=None, now=0):
    """The bytes of the reply, and whether the connection ends."""
    session = session or RouterSession()
    session.feed(query)
    reply = session.next_reply(edition, Timers(), now)
    return b"".join(reply.parts), reply.close is not None


def code_of(answer):
    data, closed = answer
    assert data[1] == 10
    return data[0], int.from_bytes(data[2:4]), closed


@pytest.mark.parametrize("version", [0, 1, 2])
def test_each_version_gets_its_own_classes_and_session_id(version):
    expected = response(B, A, D, C, *[KEY, ASPA][:version], version=version, session=SESSION - 2 + version)
    assert ask(editions([A, B, C, D, KEY, ASPA]), reset_query(version)) == (expected, False)


def test_a_delta_is_the_net_change_with_all_of_both_kinds():
    moved, gone = Aspa(ASPA.customer, (1,)), Aspa(7, (8,))
    edition = editions([A, C, KEY, ASPA, gone], [D], [B, D, moved], [B, KEY, moved])
    expected = response(B, withdrawal(A), withdrawal(C), moved, withdrawal(gone), serial=4)
    assert ask(edition, serial_query(1)) == (expected, False)
    assert ask(edition, serial_query(4)) == (response(serial=4), False)


def test_an_aspa_withdrawn_and_restored_is_an_empty_delta():
    assert ask(editions([ASPA], [], [ASPA]), serial_query(1))[0] == response(serial=3)


def test_a_provider_that_moves_to_another_customer_is_a_change():
    after = [Aspa(1, (5,)), Aspa(2, (6, 7))]
    assert ask(editions([Aspa(1, (5, 6)), Aspa(2, (7,))], after), serial_query(1))[0] == response(
        *after, serial=2
    )


POOL = [
    *(A, B, C, D, KEY, RouterKey(KEY.ski, 1, b"k"), Aspa(1, (2,)), Aspa(1, (3,)), Aspa(2, (0,))),
    *(Vrp("0.0.0.0/0", 32, 0), Vrp("0.0.0.0/8", 8, 0), Vrp("0.0.0.0/8", 32, 256), Vrp("::/0", 0, 0)),
]


@given(st.lists(st.sets(st.sampled_from(POOL)), min_size=2, max_size=6))
def test_from_every_serial_the_old_set_and_the_smallest_delta_give_the_current_set(sets):
    current = editions(*sets, serial=2**32 - 2)
    for count in range(1, len(sets)):
        old, client = editions(*sets[:count], serial=2**32 - 2), opened(check_order=True)
        client.received(ask(old, reset_query())[0], 0)
        data, _ = ask(current, client.refresh(0)[0].data)
        (done,) = client.received(data, 0)
        assert (set(done.records), done.full) == (set(Dataset.of(sets[-1])), False)
        changed = set(old.records) ^ set(done.records)
        assert len(list(split(data))) - 2 == len({getattr(item, "customer", item) for item in changed})


def test_equal_records_keep_their_serial_and_routers_share_one_encoding():
    first = editions([A, C])
    second = first.successor(Dataset.of([C, A]), math.inf, keep=1)
    assert second.serial == first.serial
    assert second.payload(1, None) is first.payload(1, None)


def test_a_new_session_does_not_repeat_session_id_and_serial():
    assert len({EncodedSerial.blank(2).session(2) for _ in range(2000)}) == 2000


def test_a_forgotten_serial_or_a_foreign_session_gets_cache_reset():
    edition = editions([A], [B], [C], [D], keep=2)
    assert list(edition.steps) == [2, 3]
    for query in (serial_query(1), serial_query(5), serial_query(3, session=9), serial_query(4, version=1)):
        assert ask(edition, query) == (pdu(query[0], 8), False)


def test_the_history_keeps_a_serial_that_a_router_holds_through_many_changes():
    edition = editions([A])
    ask(edition, reset_query())
    for vrp in many(10):
        edition = edition.successor(Dataset.of([vrp]), math.inf, keep=3)
    assert list(edition.steps) == [1, 9, 10]


def test_the_history_is_bounded_in_records(monkeypatch):
    monkeypatch.setattr("rpki_supervisor.rtr.serials._LEAST_HISTORY_RECORDS", 45)
    assert list(editions(*(many(10, start) for start in range(0, 50, 10))).steps) == [3, 4]


def test_an_aspa_that_fits_no_pdu_is_left_out_whole():
    largest = Aspa(1, range(1, 16381))
    assert ask(editions([largest, Aspa(2, range(1, 16382))]), reset_query())[0] == response(largest)


def test_without_usable_data_the_answer_is_no_data_and_the_history_survives():
    no_vrps = editions([A]).successor(Dataset(aspas=Dataset.of([ASPA]).aspas), math.inf, keep=1)
    for edition in (editions(), editions([A], None), editions([A], deadline=0), no_vrps):
        for query in (reset_query(), serial_query(1)):
            assert code_of(ask(edition, query)) == (2, 2, False)
    assert ask(editions([A], None, [A, B]), serial_query(1))[0] == response(B, serial=2)
    assert ask(editions([]), reset_query())[0] == response()


@pytest.mark.parametrize(
    ("left", "timers"), [(9000, (3600, 600, 7200)), (2000.9, (1000, 600, 2000)), (1, (30, 13, 600))]
)
def test_the_expire_interval_follows_the_deadline(left, timers):
    data, _ = ask(editions([A], deadline=10_000), reset_query(), now=10_000 - left)
    assert struct.unpack("!III", data[-12:]) == timers


def test_a_higher_version_is_refused_naming_our_highest():
    assert code_of(ask(editions([A], max_version=1), reset_query(2))) == (1, 4, False)
    assert code_of(ask(editions([A]), serial_query(1, version=9))) == (2, 4, False)
    assert code_of(ask(editions([A]), pdu(9, 77))) == (2, 4, True)


@pytest.mark.parametrize("refused", [reset_query(2), serial_query(1)])
def test_a_router_may_ask_again_in_a_lower_version_on_the_same_connection(refused):
    edition, session = editions([A], max_version=1), RouterSession()
    ask(edition, refused, session)
    assert ask(edition, reset_query(1), session) == (response(A, version=1), False)


def test_held_queries_are_answered_later_and_cannot_pile_up():
    edition, session = editions([A]), RouterSession()
    session.feed(reset_query())
    assert session.next_reply(edition, Timers(), 0, hold=True) is None
    assert (session.waiting, session.expecting, session.notify_at(edition, 0)) == (True, False, math.inf)
    assert ask(edition, b"", session) == (response(A), False) and not session.waiting
    session.feed(reset_query() * 10_000)
    assert "too many" in session.next_reply(edition, Timers(), 0, hold=True).close


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        (reset_query(1), 8),
        (record(A), 3),
        (notify(1), 3),
        (pdu(2, 77), 5),
        (pdu(2, 1, SESSION), 0),
        (serial_query(1, session=9), 0),
        (b"GET / HTTP/1.1\r\n", 0),
    ],
)
def test_a_fault_in_an_open_session_gets_its_code(bad, code):
    edition, session = editions([A]), RouterSession()
    ask(edition, reset_query(), session)
    assert code_of(ask(edition, bad, session)) == (2, code, True)


@pytest.mark.parametrize("report", [error(7), error(4, version=9), pdu(2, 10)])
def test_an_error_report_is_not_answered(report):
    assert ask(editions([A]), report) == (b"", True)


@given(
    st.lists(st.sampled_from([reset_query(), serial_query(1), pdu(0, 2), b"\2\1\0\0\0\0\0"]) | st.binary())
)
def test_any_bytes_from_a_router_have_one_outcome(pieces):
    edition = editions([A])

    def replies(chunks):
        session, seen = RouterSession(), []
        for chunk in chunks:
            session.feed(chunk)
            while reply := session.next_reply(edition, Timers(), 0):
                seen.append(b"".join(reply.parts))
                if reply.close:
                    return seen
        return seen

    data = b"".join(pieces)
    assert replies([data]) == replies(bytes([byte]) for byte in data)
