"""Snapshots made without a supervisor, and records that often collide."""

from hypothesis import strategies as st

from rpki_supervisor.model.records import Aspa, RouterKey, Vrp
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.view import build_view

SNAPSHOT_ID = SnapshotId("store-epoch-3.7")

PREFIXES = [
    *("0.0.0.0/0", "10.0.0.0/8", "10.0.0.0/16", "10.1.0.0/16", "10.1.2.0/24", "255.255.255.255/32"),
    *("::/0", "2001:db8::/32", "2001:db8::/80", "2001:db8:0:0:1::/80", "2001:db8::1/128"),
]


def _vrp(prefix, loose, asn, ta=None, expires=None):
    longest = 128 if ":" in prefix else 32
    return Vrp(prefix, longest if loose else int(prefix.partition("/")[2]), asn, ta, expires)


prefixes = st.sampled_from(PREFIXES)
asns = st.sampled_from([0, 1, 2**32 - 1])
expiries = st.sampled_from([None, 1_700_000_000, 1_800_000_000, 4_000_000_000])
bare_vrps = st.builds(_vrp, prefixes, st.booleans(), asns)
vrps = st.builds(_vrp, prefixes, st.booleans(), asns, st.sampled_from([None, "arin", "ripe"]), expiries)
keys = st.builds(RouterKey, st.sampled_from([bytes(20), b"k" * 20]), asns, st.just(b"0\xff\xfe"), expiries)
aspas = st.builds(Aspa, st.integers(1, 3), st.lists(st.integers(4, 6), max_size=2), expiries)
datasets = st.builds(
    lambda records, classes: Dataset.of(records).only(classes),
    st.builds(list.__add__, st.lists(vrps, max_size=8), st.lists(keys | aspas, max_size=4)),
    st.sampled_from([("vrps", "router_keys", "aspas")] * 3 + [("vrps",), ("aspas",)]),
)


def snapshot_of(*sources, slurm=None, **options):
    """Each source is a `Dataset` or a list of records. They are named "a", "b" and so on."""
    inputs = [source if isinstance(source, Dataset) else Dataset.of(source) for source in sources]
    ids = tuple("abcdefgh"[: len(inputs)])
    return Snapshot(build_view(inputs, slurm), SNAPSHOT_ID, source_ids=ids, **options)


def in_full(records):
    """Everything about a `Dataset`, `ta` and `expires` included, in a form that compares."""
    return {name: [repr(record) for record in table] for name, table in records.tables().items()}
