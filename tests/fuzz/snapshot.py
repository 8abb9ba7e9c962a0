"""The serialised snapshot: refused, or one that answers as its own records say and can be written again."""

import json

from rpki_supervisor import Aspa, InvalidInputError, RouterKey, Slurm, Snapshot, Vrp
from rpki_supervisor.model.tables.dataset import Dataset
from tests.fuzz import naive
from tests.rtr.wire import ASPA, A, B, C, D
from tests.support.snapshots import in_full, snapshot_of

WORDS = [
    b"\xc0",
    b"\xc3",
    b"\x90",
    b"\x80",
    b"\xa0",
    b"\xc4\0",
    b"\xcf" + b"\xff" * 8,
    b"\xcb\x7f\xe0" + bytes(6),
]


def seeds():
    dated = [Vrp("10.0.0.0/8", 9, 1, "a", 1800000000), RouterKey(bytes(20), 1, b"k", 9), Aspa(1, [2], 9)]
    yield snapshot_of([A, B, C, D, ASPA]).to_bytes()
    yield snapshot_of(dated, [A], group="main", generated_at=1.7e9, deadline=1e9).to_bytes()
    yield snapshot_of(Dataset.of([A]).only(["vrps"]), slurm=Slurm([C])).to_bytes()


def check(data):
    try:
        snapshot = Snapshot.from_bytes(data)
    except InvalidInputError:
        return
    records = snapshot.view.records
    assert in_full(Snapshot.from_bytes(snapshot.to_bytes()).view.records) == in_full(records)
    records.without_expired(1.9e9)
    repr((snapshot, snapshot.config_revision))
    if snapshot.expired or not snapshot.capabilities:
        return
    json.loads(snapshot.export())
    vrps = naive.vrps_of(records.vrps)
    for network, max_length, asn in vrps:
        assert naive.vrp(str(network), max_length, asn)
        verdict = snapshot.explain(network, asn).verdict
        assert verdict.value == ("valid" if asn else "invalid")
        assert snapshot.validate(network, asn) is verdict
    for aspa in records.aspas or ():
        path = [aspa.providers[0], aspa.customer]
        assert snapshot.verify_paths([path], "customer")[0] is snapshot.verify_path(path, "customer")
