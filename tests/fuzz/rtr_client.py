"""What a cache sends, in the state that the first byte picks: whole, cut, and taken PDU by PDU."""

import ipaddress
import struct
from unittest.mock import patch

from rpki_supervisor import Aspa, RouterKey, Vrp
from rpki_supervisor.rtr import framing
from rpki_supervisor.rtr.rtr_client import Close, Failed, Send, Synced
from tests.rtr import wire
from tests.rtr.wire import ASPA, KEY, A, B, C, D

WORDS = [
    *map(wire.record, (A, B, C, ASPA)),
    *map(wire.withdrawal, (A, C, ASPA)),
    *(wire.end(), wire.notify(2), wire.pdu(2, 8), wire.pdu(2, 3, wire.SESSION), wire.error(2)),
]


def seeds():
    delta = wire.response(B, *map(wire.withdrawal, (A, KEY, ASPA)), serial=2)
    yield b"\0" + wire.response(A, C, KEY, ASPA) + wire.notify(2) + delta
    yield b"\0" + wire.response(A, D, version=0)
    yield b"\2" + wire.response(*sorted(wire.many(12), reverse=True), KEY, version=1)
    yield b"\1" + delta
    yield b"\3" + wire.pdu(2, 8) + wire.response(D)
    yield b"\5" + wire.error(0, text=b"no", culprit=wire.serial_query(1))


def client_in(state):
    if not state & 1:
        return wire.opened(check_order=bool(state & 2))
    client = wire.synced(A, KEY, ASPA, check_order=bool(state & 2))
    if state & 4:
        client.disconnected(1)
        client.connected(1)
    else:
        client.refresh(1)
    return client


def outcome(state, data, step):
    client = client_in(state)
    actions = [a for at in range(0, len(data), step) for a in client.received(data[at : at + step], 1)]
    if not actions or not isinstance(actions[-1], Close):
        actions += client.disconnected(1)
    assert isinstance(actions[-1], Close)
    assert all(len(a.data) == int.from_bytes(a.data[4:8]) for a in actions if isinstance(a, Send))
    assert all(a.reason.isprintable() for a in actions if isinstance(a, Failed))
    return [(set(a.records), a.full) for a in actions if isinstance(a, Synced)], actions[-1]


def take(held, pdu):
    """Apply one PDU to a set of records, and fail if it does not fit."""
    kind, body = pdu[1], pdu[8:]
    if kind in (4, 6):
        prefix = f"{ipaddress.ip_address(body[4:-4])}/{body[1]}"
        record, announce = Vrp(prefix, body[2], int.from_bytes(body[-4:])), body[0] & 1
    elif kind == 9:
        record, announce = RouterKey(body[:20], int.from_bytes(body[20:24]), body[24:]), pdu[2] & 1
    elif kind == 11:
        customer, *providers = struct.unpack(f"!{len(body) // 4}I", body)
        old = {r for r in held if isinstance(r, Aspa) and r.customer == customer}
        assert old or pdu[2] & 1
        return held - old | ({Aspa(customer, providers)} if pdu[2] & 1 else set())
    else:
        assert kind in (0, 3, 8, 10)
        return held
    assert (record in held) != announce
    return held ^ {record}


def check(data):
    state, data = sum(data[:1]), data[1:]
    whole = outcome(state, data, len(data) + 1)
    with patch.object(framing, "_SHORT_RUN", 2):  # so that a short input reaches the decoder of long runs
        assert outcome(state, data, 1 + len(data) // (1 + state // 8)) == whole
    held, pdus = {A, KEY, ASPA} if state & 1 else set(), wire.split(data)
    for records, full in whole[0]:
        staged = []
        while (pdu := next(pdus))[1] != 7:
            staged = [] if pdu[1] == 3 else [*staged, pdu]
        held = set() if full else held
        for pdu in staged:
            held = take(held, pdu)
        assert records == held
