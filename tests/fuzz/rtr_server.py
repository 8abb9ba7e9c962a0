"""What a router sends: every reply is whole PDUs, however the input is cut, and leads to the current set."""

import math

from rpki_supervisor.model.session import Timers
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.rtr.router_session import RouterSession
from rpki_supervisor.rtr.serials import EncodedSerial
from tests.fuzz.rtr_client import take
from tests.rtr import wire
from tests.rtr.wire import ASPA, KEY, A, B, C

SETS = {1: {A, B}, 2: {A, C, KEY, ASPA}}
FIRST = EncodedSerial.blank(2, wire.SESSION, 1).successor(Dataset.of(SETS[1]), math.inf, keep=1)
EDITION = FIRST.successor(Dataset.of(SETS[2]), math.inf, keep=1)
WORDS = [wire.reset_query(), wire.serial_query(1), wire.error(1), wire.notify(1), wire.record(A)]


def seeds():
    for version in range(3):
        session = EDITION.session(version).session_id
        yield wire.reset_query(version) + wire.serial_query(1, version, session)
    yield wire.serial_query(9) + wire.error(1, text=b"bye", culprit=wire.record(A))


def replies(data, step):
    session = RouterSession()
    for at in range(0, len(data), step):
        session.feed(data[at : at + step])
        while reply := session.next_reply(EDITION, Timers(), 0):
            yield reply.query, b"".join(reply.parts), reply.close is not None
            if reply.close is not None:
                assert reply.close.isprintable()
                return


def check(data):
    whole = list(replies(data, len(data) + 1))
    assert [(query, sent[:4]) for query, sent, _ in replies(data, 3)] == [(q, s[:4]) for q, s, _ in whole]
    for query, sent, closed in whole:
        pdus = list(wire.split(sent))
        assert all(len(pdu) == int.from_bytes(pdu[4:8]) < 2**16 for pdu in pdus)
        if closed:
            assert [pdu[1] for pdu in pdus] in ([], [10])
        elif query.version > 2:
            assert [pdu[:4] for pdu in pdus] == [wire.error(4)[:4]]
        elif pdus[0][1] != 8:
            assert pdus[-1][1] == 7 and {pdu[0] for pdu in pdus} == {query.version}
            unknown = set([KEY, ASPA][query.version :])
            held = set() if query.reset else SETS[query.serial] - unknown
            for pdu in pdus[1:-1]:
                held = take(held, pdu)
            assert held == SETS[2] - unknown
