import gzip
import io
import json
import pickle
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
        (END - 3600, False),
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
    assert snapshot.view.records.counts() == ({"vrps": 1} if expired else {"vrps": 2, "aspas": 1})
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


def test_skipped_records_are_warned_of_logged_and_counted(archive, caplog):
    assert load_snapshot(archive).skipped == 0
    archive.write_text(json.dumps([LASTING] * 99 + [LASTING | {"asn": "AS"}]))
    with pytest.warns(UserWarning, match=r"old\.json\.gz: skipped 1 malformed") as caught:
        snapshot = load_snapshot(archive)
    assert (len(snapshot.vrps), snapshot.skipped, caught[0].filename) == (1, 1, __file__)
    assert pickle.loads(pickle.dumps(snapshot)).skipped == snapshot.with_changes().skipped == 1
    assert "skipped 1 malformed records: [99]: 'AS'" in caplog.text


@pytest.mark.parametrize("as_of", [date(2020, 1, 1), END - 3601])
def test_an_export_does_not_answer_for_a_time_before_its_date(archive, as_of):
    with pytest.raises(InvalidInputError, match=r"old\.json\.gz: the export is dated 2020-01-01T23:00:00Z"):
        load_snapshot(archive, as_of)


# The second VRP had one ROA in 2018, and has another from 2020.
PERIODS = [(LASTING, 2017, 2030), (EXPIRING, 2018, 2019), (EXPIRING, 2020, 2030)]


def period(start, end):
    return {"notBefore": f"{start}-01-01T00:00:00Z", "notAfter": f"{end}-01-01T00:00:00Z"}


def with_periods(layout):
    if layout == "csv":
        rows = (
            f"x,AS{r['asn']},{r['prefix']},,{a}-01-01 00:00:00,{b}-01-01 00:00:00\n" for r, a, b in PERIODS
        )
        return ("URI,ASN,IP Prefix,Max Length,Not Before,Not After\n" + "".join(rows)).encode()
    roas = [roa | {"expires": None} | period(start, end) for roa, start, end in PERIODS]
    if layout == "jsonext":
        first, *rest = ({"chainValidity": period(start, end)} for _, start, end in PERIODS)
        roas = [LASTING | {"source": [first]}, EXPIRING | {"expires": None, "source": rest}]
    return json.dumps({"roas": roas}).encode()


@pytest.mark.parametrize("layout", ["csv", "jsonext", "extended"])
def test_a_record_counts_only_between_its_not_before_and_its_not_after(layout):
    export = with_periods(layout)
    counted = {year: len(load_snapshot(export, f"{year}-01-01").vrps) for year in range(2017, 2021)}
    assert counted == {2017: 1, 2018: 2, 2019: 1, 2020: 2}
    assert len(load_snapshot(export).vrps) == 2
    with pytest.raises(InvalidInputError, match="no record of the export was valid yet at 2016"):
        load_snapshot(export, "2016-01-01")


def test_keys_and_aspas_do_not_count_before_their_start_either():
    later = {"source": [{"chainValidity": period(2020, 2030)}]}
    key = {"asn": 1, "SKI": "ab" * 20, "routerPublicKey": "MAA"} | later
    aspa = {"customer": 1, "providers": [2]} | later
    export = json.dumps({"roas": [LASTING], "routerKeys": [key], "aspas": [aspa]}).encode()
    assert [load_snapshot(export, f"{year}-01-01").view.records.size for year in (2019, 2020)] == [1, 3]


def test_a_time_at_which_much_of_the_archive_had_not_begun_gets_a_warning():
    roas = [LASTING, *(LASTING | {"asn": n} | period(2020, 2030) for n in range(2, 1003))]
    with pytest.warns(UserWarning, match="1,001 of its records were not valid yet"):
        assert len(load_snapshot(json.dumps(roas).encode(), "2019-01-01").vrps) == 1


def test_an_export_can_be_given_as_bytes_or_as_a_binary_file(archive):
    packed = archive.read_bytes()
    with archive.open("rb") as file, gzip.open(archive) as unpacking:
        forms = [str(archive), [archive], packed, bytearray(packed), io.BytesIO(packed), file, unpacking]
        assert {load_snapshot(form).snapshot_id for form in forms} == {load_snapshot(archive).snapshot_id}
    with pytest.raises(ResourceLimitError, match=r"export 1: .*max_document_bytes"):
        load_snapshot(io.BytesIO(packed), limits=Limits(max_document_bytes=10))
    for wrong, said in (
        (io.StringIO("{}"), "opened with 'rb'"),
        ([], "empty"),
        (7, "not int"),
        ([[]], "not list"),
    ):
        with pytest.raises(InvalidInputError, match=said):
            load_snapshot(wrong)


def test_several_exports_give_their_union(tmp_path):
    for folder, roa, made in ("north", LASTING, END - 9), ("south", EXPIRING, END - 5):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "roas.json").write_text(
            json.dumps({"metadata": {"generated": made}, "roas": [roa]})
        )
    paths = sorted(tmp_path.glob("*/roas.json"))
    snapshot = load_snapshot(tmp_path.glob("*/roas.json"))
    assert (len(snapshot.vrps), snapshot.generated_at) == (2, END - 9)
    assert snapshot.explain("198.51.100.0/24", 2).covering[0].sources == (str(paths[1]),)
    with pytest.raises(InvalidInputError, match=r"south.roas\.json: the export is dated"):
        load_snapshot(paths, END - 7)
    with pytest.raises(InvalidInputError, match="export 3: the document is empty"):
        load_snapshot([*paths, b""])


@pytest.mark.parametrize(("expiring", "warned"), [(1000, False), (1001, True)])
def test_a_time_at_which_much_of_the_archive_had_expired_gets_a_warning(tmp_path, recwarn, expiring, warned):
    path = tmp_path / "old.json"
    path.write_text(json.dumps({"roas": [LASTING, *(EXPIRING | {"asn": n} for n in range(expiring))]}))
    assert len(load_snapshot(path, as_of=END).vrps) == 1
    assert any("records had expired" in str(warning.message) for warning in recwarn) == warned
