"""Finding a version, and resuming a session."""

import pytest

from rpki_supervisor.model.session import Session
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.rtr.rtr_client import ClientOptions, Close, Failed, Resume, RtrClient, Send
from tests.rtr.wire import (
    SESSION,
    A,
    B,
    error,
    notify,
    opened,
    pdu,
    refusal,
    reset_query,
    response,
    serial_query,
    synced,
)

AGAIN = Close(reconnect_now=True)
OLD_ASPA = bytes.fromhex("020b0000 00000018 01000002 0000fbf0 0000fbf1 0000fbf2")


def resumed(version=2):
    client = RtrClient(ClientOptions(), resume=Resume(Dataset.of([A]), Session(version, SESSION, 1), 100))
    assert client.connected(0) == [Send(serial_query(1, version))]
    return client


def test_an_answer_in_a_lower_version_is_adopted_and_notifies_before_it_are_ignored():
    client = opened()
    (done,) = client.received(notify(9, version=7) + response(A, version=1), 0)
    assert done.session.version == 1
    assert client.refresh(1) == [Send(serial_query(1, 1))]


@pytest.mark.parametrize(
    ("reply", "lowest", "version"),
    [(error(4, 1), 0, 1), (error(4, 0), 0, 0), (error(4, 2), 0, 1), (error(4, 0), 1, 1), (error(3, 0), 0, 0)],
)
def test_a_refused_version_reconnects_lower_whatever_the_error_names(reply, lowest, version):
    client = opened(min_version=lowest)
    assert client.received(reply, 0) == [AGAIN]
    assert client.connected(0) == [Send(reset_query(version))]


@pytest.mark.parametrize("reply", [None, lambda version: error(4, version)])
def test_stepping_down_ends_in_a_failure_and_starts_over(reply):
    client, seen = resumed(), []
    for _ in range(5):
        actions = (
            client.received(reply(2 - max(0, len(seen) % 4 - 1)), 0) if reply else client.disconnected(0)
        )
        seen.append((actions[-1], client.connected(0)[0].data))
    assert seen[:3] == [(AGAIN, reset_query(version)) for version in (2, 1, 0)]
    assert seen[3][0] == Close(False)


def test_a_version_outside_the_range_is_refused():
    assert refusal(opened(min_version=2).received(response(A, version=1), 0)) == (4, False)
    assert refusal(opened(max_version=1).received(response(A, version=2), 0)) == (4, False)
    assert "no protocol version in common" in opened(max_version=1).received(error(4, 2), 0)[0].reason


def test_a_version_that_was_guessed_is_not_kept():
    client = opened()
    assert client.disconnected(0) == [AGAIN]
    client.connected(0)
    client.received(response(A, version=1), 0)
    assert client.disconnected(1) == [Failed("the cache closed the connection", False), Close(False)]
    assert client.connected(2) == [Send(reset_query(2))]
    client.tick(100)
    assert client.connected(100) == [Send(reset_query(2))]


def test_a_guess_is_checked_once_and_then_believed_while_the_connection_lasts():
    client = opened()
    for now, wakeup in (0, 60), (60, 3660):
        assert client.disconnected(now) == [AGAIN]
        client.connected(now)
        client.received(response(A, version=1), now)
        assert client.next_wakeup == wakeup
        if not now:
            assert client.tick(60) + client.connected(60) == [AGAIN, Send(reset_query(2))]
    assert client.tick(3660) == [Send(serial_query(1, 1))]


def test_a_cache_that_came_back_without_data_is_not_left_in_the_version_that_was_resumed():
    client = resumed(1)
    client.received(error(2, 1), 0)
    assert client.tick(60) == [Send(reset_query(1))]
    client.received(response(A, version=1), 60)
    assert client.tick(120) + client.connected(120) == [AGAIN, Send(reset_query(2))]


def test_the_only_connection_is_not_given_up_for_a_higher_version():
    held = Resume(Dataset.of([A]), Session(1, SESSION, 1), 100)
    client = RtrClient(ClientOptions(), resume=held, reconnects=False)
    client.connected(0)
    client.received(response(version=1), 0)
    assert client.next_wakeup == 3600


def test_a_cache_that_closes_and_is_then_unreachable_is_asked_in_the_highest_version():
    client = opened()
    client.disconnected(0)
    client.unreachable()
    assert client.connected(5) == [Send(reset_query(2))]


def test_something_that_is_no_cache_fails_and_keeps_the_data():
    assert refusal(resumed().received(b"HTTP/1.1 400 Bad Request\r\n\r\n", 0)) == (0, False)


def test_a_lost_connection_discards_the_part_and_resumes_until_the_data_expires():
    client = synced(A)
    client.refresh(1)
    client.received(response(B)[:-1], 1)
    assert client.disconnected(1)[0] == Failed("the cache closed the connection during a response", False)
    assert client.connected(2) == [Send(serial_query(1))]
    assert set(client.received(response(), 2)[0].records) == {A}
    client.disconnected(3)
    assert client.connected(7202) == [Send(reset_query())]


@pytest.mark.parametrize(
    ("version", "reply"),
    [
        (2, error(0)),
        (1, error(0, 1)),
        (2, error(4, 1)),
        (2, response(B, session=9)),
        (2, response(B, version=1)),
        (1, pdu(1, 8)),
    ],
)
def test_a_refused_resume_keeps_the_data_and_loads_in_full_in_the_highest_version(version, reply):
    client = resumed(version)
    assert [action for action in client.received(reply, 0) if not isinstance(action, Send)] == [AGAIN]
    assert client.connected(0) == [Send(reset_query(2))]
    assert client.received(error(0), 0)[-1] == Close(False)


@pytest.mark.parametrize("odd", [OLD_ASPA, bytes.fromhex("020b0000 00000010 0000fbf0 0000fbf1")])
def test_the_old_aspa_layout_falls_back_to_version_1_and_says_so(odd):
    client = opened()
    assert client.received(response(A, odd), 0) == [AGAIN]
    assert client.connected(0) == [Send(reset_query(1))]
    (done,) = client.received(response(A, version=1), 0)
    assert (done.records.aspas, "ASPAs are unavailable" in done.notes[0]) == (None, True)
    client.disconnected(1)
    assert client.connected(2) == [Send(serial_query(1, 1))]


def test_the_old_aspa_layout_costs_only_the_aspas_where_version_1_is_ruled_out():
    (done,) = opened(min_version=2).received(response(A, OLD_ASPA), 0)
    assert (set(done.records), done.records.aspas, "old draft" in done.notes[0]) == ({A}, None, True)
