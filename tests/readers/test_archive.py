import gzip
import json
import threading
from datetime import date, datetime, timedelta, timezone

import numpy as np
import pytest

from rpki_supervisor._archive import load_snapshot
from rpki_supervisor.config.schema.client import Limits
from rpki_supervisor.model.errors import (
    DataUnavailableError,
    InvalidInputError,
    ResourceLimitError,
    TransportError,
)

END = 1577923200  # 2020-01-02
LASTING = {"prefix": "192.0.2.0/24", "maxLength": 24, "asn": 1}
EXPIRING = {"prefix": "198.51.100.0/24", "maxLength": 24, "asn": 2, "expires": END}


@pytest.fixture
def archive(tmp_path):
    aspa = {"customer_asid": 1, "providers": [2], "expires": END}
    document = {"metadata": {"generated": END - 3600}, "roas": [LASTING, EXPIRING], "aspas": [aspa]}
    path = tmp_path / "old.json.gz"
    path.write_bytes(gzip.compress(json.dumps(document).encode()))
    return path


def test_an_old_export_answers_whole_with_no_deadline_and_no_thread(archive, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("a thread was started"))
    snapshot = load_snapshot(archive)
    assert (snapshot.validate("198.51.100.0/24", 2).value, snapshot.expires_at) == ("valid", None)
    with pytest.raises(DataUnavailableError):
        len(snapshot.router_keys)


@pytest.mark.parametrize(
    ("as_of", "expired"),
    [
        (date(2020, 1, 1), False),
        (date(2020, 1, 2), True),
        (np.int64(END), True),
        (END - 1, False),
        (END, True),
        (str(END), True),
        ("2020-01-01T23:59:59Z", False),
        ("2020-01-02", True),
        ("20200102", True),
        ("2020-01-02T00:30:00+01:00", False),
        (datetime(2020, 1, 2), True),
        (datetime(2020, 1, 2, tzinfo=timezone(timedelta(hours=1))), False),
    ],
)
def test_as_of_drops_what_had_expired_by_then(archive, as_of, expired):
    snapshot = load_snapshot(archive, as_of)
    assert (len(snapshot.vrps), len(snapshot.aspas)) == ((1, 0) if expired else (2, 1))
    assert (snapshot.snapshot_id != load_snapshot(archive).snapshot_id) == expired


@pytest.mark.parametrize("as_of", ["01/02/2020", "2020", END * 1000, float("nan"), True])
def test_an_unclear_as_of_is_refused(archive, as_of):
    with pytest.raises(InvalidInputError, match="not a time"):
        load_snapshot(archive, as_of)


def test_errors_name_the_file_or_the_limit(archive):
    with pytest.raises(ResourceLimitError, match="max_records"):
        load_snapshot(archive, limits=Limits(max_records=2))
    archive.write_bytes(archive.read_bytes()[:-1])
    with pytest.raises(InvalidInputError, match=r"old\.json\.gz: .*truncated"):
        load_snapshot(archive)
    archive.unlink()
    with pytest.raises(TransportError, match=r"old\.json\.gz"):
        load_snapshot(archive)


def test_skipped_records_are_logged(archive, caplog):
    archive.write_text(json.dumps([LASTING] * 99 + [LASTING | {"asn": "AS"}]))
    assert len(load_snapshot(archive).vrps) == 1
    assert "skipped 1 malformed records: [99]: 'AS'" in caplog.text


@pytest.mark.parametrize(("expiring", "warned"), [(1000, False), (1001, True)])
def test_a_time_at_which_much_of_the_archive_had_expired_gets_a_warning(tmp_path, recwarn, expiring, warned):
    path = tmp_path / "old.json"
    path.write_text(json.dumps({"roas": [LASTING, *(EXPIRING | {"asn": n} for n in range(expiring))]}))
    assert len(load_snapshot(path, as_of=END).vrps) == 1
    assert any("records had expired" in str(warning.message) for warning in recwarn) == warned
