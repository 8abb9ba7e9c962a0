import bz2
import csv
import io
import json
import time

import pytest
from hypothesis import given

from rpki_supervisor.model.clock import ManualClock
from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.records import Aspa, RouterKey, Vrp
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.readers.exports.document import read_document
from tests.support.peers import StayRtr, rtrdump
from tests.support.snapshots import datasets, in_full, snapshot_of


def read_back(data):
    document = read_document(data, max_records=10**7, check=lambda: None)
    assert not document.skipped
    return document


@given(datasets)
def test_our_readers_get_everything_back(records):
    snapshot = snapshot_of(records)
    assert in_full(read_back(snapshot.export().encode()).records) == in_full(records)
    if records.vrps:  # a CSV without rows is refused, since it may be truncated
        assert in_full(read_back(snapshot.export("csv").encode()).records) == in_full(records.only(["vrps"]))


def test_the_metadata_gives_the_date_of_the_data_and_the_config():
    text = snapshot_of(
        [], clock=ManualClock(wall=1_767_225_640), deadline=20, generated_at=1_767_225_600
    ).export()
    metadata = json.loads(text)["metadata"]
    assert (metadata["buildtime"], metadata["config_revision"]) == ("2026-01-01T00:00:00Z", "store-epoch-3")
    document = read_back(text.encode())
    assert (document.generated_at, document.valid_until) == (1_767_225_600, 1_767_225_660)


def test_numbers_of_every_width_are_written_rightly_across_chunks():
    edges = [number + step for number in (10**power for power in range(10)) for step in (-1, 0, 1)]
    asns = sorted({*edges, *range(0, 2**32, 214_013)})
    snapshot = snapshot_of([Vrp("100.20.3.0/24", 32, asn) for asn in asns])
    assert len(list(snapshot.export_chunks("csv"))) > 2
    assert json.loads(snapshot.export())["roas"] == [
        {"asn": n, "prefix": "100.20.3.0/24", "maxLength": 32} for n in asns
    ]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=1+1", "'=1+1"),
        (" @x", "' @x"),
        ('a,"b"', 'a,"b"'),
        ("a\r\n\0b", r"a\r\n\x00b"),
        ("Zürich", "Zürich"),
    ],
)
def test_a_trust_anchors_name_stays_text(name, cell):
    snapshot = snapshot_of([Vrp("192.0.2.0/24", 24, 1, name)])
    assert list(csv.reader(io.StringIO(snapshot.export("csv"))))[1:] == [
        ["AS1", "192.0.2.0/24", "24", cell, ""]
    ]
    assert json.loads(snapshot.export())["roas"][0]["ta"] == name


def test_an_unknown_format_is_refused():
    with pytest.raises(InvalidInputError, match='"json" or "csv"'):
        snapshot_of([]).export("xml")


def test_stayrtr_serves_an_export_with_its_age_check_on(tmp_path):
    vrps = [Vrp("192.0.2.0/24", 24, 64496, "test", 4_000_000_000), Vrp("2001:db8::/32", 48, 4_200_000_000)]
    records = [*vrps, RouterKey(bytes(range(20)), 64496, b"0" * 91)]
    (tmp_path / "export.json").write_text(
        snapshot_of([*records, Aspa(1, [2])], generated_at=time.time()).export()
    )
    with StayRtr(tmp_path / "export.json", "-checktime=true") as cache:
        dump = rtrdump(cache.port)
    assert list(read_back(json.dumps(dump).encode()).records) == records


def test_the_global_set_survives_an_export(real_data):
    original = read_back(
        bz2.decompress((real_data / "global/rpki-client_20250720T100145Z.json.bz2").read_bytes())
    )
    records = original.records
    again = read_back(b"".join(snapshot_of(records).export_chunks())).records
    assert again.counts() == {"vrps": 723_524, "router_keys": 2, "aspas": 100}
    assert not Dataset.diff(records, again)
    assert (again.expiry_times() == records.expiry_times()).all()
