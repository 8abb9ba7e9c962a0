import shutil
import ssl
from dataclasses import replace
from pathlib import Path

import pytest
import trustme

from rpki_supervisor import (
    Aspa,
    ClientConfig,
    DataUnavailableError,
    JsonSource,
    Limits,
    Payload,
    Persistence,
    RouterKey,
    RtrSource,
    SharedSnapshotClient,
    Slurm,
    Ssh,
    Supervisor,
    Tls,
    Vrp,
)
from rpki_supervisor.store.identity import fingerprint, trust_of
from rpki_supervisor.testing import ManualClock
from tests.support.running import (
    A,
    B,
    C,
    all_healthy,
    apply,
    caught_up,
    config,
    group,
    json_source,
    many,
    poll,
    single,
    until,
    verdict,
    write_export,
)
from tests.support.stores import loaded, table

KEY, ASPA = RouterKey(bytes(20), 64496, b"key"), Aspa(64496, (64497, 64498))
WITHOUT_A = {
    "slurmVersion": 1,
    "validationOutputFilters": {"prefixFilters": [{"asn": A.asn}], "bgpsecFilters": []},
    "locallyAddedAssertions": {"prefixAssertions": [], "bgpsecAssertions": []},
}


def has_data(sup):
    return sup.get_status().ready


def test_with_the_cache_down_a_restart_answers_until_the_original_deadline(start, cache, stored, clock):
    server = cache([A, C], [KEY], [ASPA])
    first = loaded(start(stored(server.source())))
    before = first.get_status()
    first.close()
    server.stop()
    for _ in range(3):
        clock.advance(2000)
        sup = start(stored(server.source()))
        assert list(sup.snapshot().view.records) == [A, C, KEY, ASPA]
        assert sup.get_status().deadline == before.deadline
        sup.close()

    sup = start(stored(server.source()))
    revision = sup.get_status().config_revision
    assert (revision.store_id, revision.revision) == (before.config_revision.store_id, 1)
    assert revision.epoch != before.config_revision.epoch
    clock.advance(1199)
    assert verdict(sup, A) == "valid"
    clock.advance(1)
    with pytest.raises(DataUnavailableError):
        verdict(sup, A)
    sup.close()
    assert not has_data(start(stored(server.source())))


def test_rtr_resumes_with_a_serial_query(start, cache, stored):
    server = cache([A])
    loaded(start(stored(server.source()))).close()
    serial = server.serial
    server.update(add=[B])
    sup = start(stored(server.source()))
    caught_up(sup, "cache", server)
    assert [query.serial for query in server.queries] == [None, serial]
    assert list(sup.snapshot().vrps) == [A, B]


def test_an_expired_session_is_not_resumed(start, cache, stored, clock):
    server = cache([A])
    loaded(start(stored(server.source()))).close()
    clock.advance(7200)
    start(stored(server.source())).wait_ready(10)
    assert [query.serial for query in server.queries] == [None, None]


def test_the_slurm_rules_are_the_hosts_and_not_the_stored(start, cache, stored):
    server, rules = cache([A, B]), Slurm.from_document(WITHOUT_A)
    loaded(start(stored(server.source(), slurm=rules))).close()
    server.stop()
    with start(stored(server.source())) as sup:
        assert list(sup.snapshot().vrps) == [A, B]
    assert list(start(stored(server.source(), slurm=rules)).snapshot().vrps) == [B]


@pytest.mark.parametrize("live", [True, False])
def test_a_removed_source_never_returns(start, cache, stored, live):
    server = cache([A])
    sup = loaded(start(stored(server.source())))
    server.stop()
    if live:
        apply(sup, stored())
    sup.close()
    if not live:
        start(stored()).close()
    assert not has_data(start(stored(server.source())))


@pytest.mark.parametrize(
    ("change", "used"),
    [
        ({"host": "localhost"}, False),
        ({"max_version": 1}, False),
        ({"trust_profile_id": "other"}, False),
        ({"tls": Tls()}, False),
        ({"id": "renamed"}, False),
        ({"query_timeout": 5, "check_order": True}, True),
    ],
)
def test_stored_data_needs_the_same_identity(start, cache, stored, change, used):
    server = cache([A])
    loaded(start(stored(server.source()))).close()
    server.stop()
    assert has_data(start(stored(replace(server.source(), **change)))) is used


@pytest.mark.parametrize("edited", ["never", "while stopped", "while running", "and back"])
def test_stored_data_needs_the_same_ca_file_content(start, cache, stored, tmp_path, edited):
    ca, context, file = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), tmp_path / "ca.pem"
    ca.issue_cert("127.0.0.1").configure_cert(context)
    ca.cert_pem.write_to_path(file)
    server = cache([A], ssl_context=context)
    cfg = stored(server.source(tls=Tls(ca_file=file)))
    sup = loaded(start(cfg))
    if edited == "while stopped":
        sup.close()
    if edited != "never":
        trustme.CA().cert_pem.write_to_path(file)
    if edited == "and back":  # data may have arrived under the other one
        sup.flush()
        ca.cert_pem.write_to_path(file)
    sup.close()
    server.stop()
    assert has_data(start(cfg)) is (edited == "never")


def test_the_identity_covers_host_keys_and_credentials_behind_a_salted_slow_hash(tmp_path):
    hosts = tmp_path / "known_hosts"
    hosts.write_text("one")

    def identity(password, like=None):
        source = RtrSource(id="a", host="127.0.0.1", ssh=Ssh(password=password, known_hosts=hosts))
        return fingerprint(source, False, trust_of(source), like)

    first = identity("secret")
    assert first.startswith("scrypt:") and identity("secret") != first
    assert identity("secret", first) == first != identity("other", first)
    hosts.write_text("two")
    assert identity("secret", first) != first


@pytest.mark.parametrize(
    "fields",
    [
        {"location": "http://user:planted@127.0.0.1:{port}/x.json"},
        {"location": "http://127.0.0.1:{port}/x.json?token=planted"},
        {"location": "http://127.0.0.1:{port}/x.json", "headers": {"Authorization": "Bearer planted"}},
    ],
)
def test_no_credential_is_stored_nor_a_quick_hash_of_one(start, cache, stored, path, fields):
    server = cache()
    server.stop()
    sup = start(
        stored(JsonSource(id="j", **{**fields, "location": fields["location"].format(port=server.port)}))
    )
    until(sup, "j", state="failed")
    sup.flush()
    content = path.read_bytes()
    assert b"scrypt:" in content and b"planted" not in content and b"sha256:" not in content


def test_a_provider_needs_a_profile_id():
    source = RtrSource(id="a", host="127.0.0.1", tls=Tls(context_provider=lambda: None))
    assert fingerprint(source, False, "") is None
    assert fingerprint(replace(source, trust_profile_id="v1"), False, "") is not None
    plain = RtrSource(id="a", host="127.0.0.1")
    assert fingerprint(plain, True, "") is None
    named = replace(plain, trust_profile_id="v1")
    assert None is not fingerprint(named, True, "") != fingerprint(named, False, "")


@pytest.mark.parametrize(
    ("before", "after", "used"), [(None, None, False), ("1", "1", True), ("1", "2", False)]
)
def test_an_injected_reader_needs_the_same_profile_id(start, stored, tmp_path, before, after, used):
    class Reader:
        def read(self, data):
            return Payload(vrps=[A])

    source = json_source("j", tmp_path / "x", [], format="custom", reader_profile_id=before)
    loaded(start(stored(source), readers={"j": Reader()})).close()
    (tmp_path / "x").unlink()
    assert has_data(start(stored(replace(source, reader_profile_id=after)), readers={"j": Reader()})) is used


def test_handover_data_reaches_readers_but_is_not_stored_as_the_successors(start, cache, stored, follow):
    old, new = cache([A]), cache([B])
    new.stop()
    sup = loaded(start(stored(old.source())))
    apply(sup, stored(new.source()), handover=600)
    sup.close()
    assert verdict(follow(), A) == "valid"
    assert not has_data(start(stored(new.source())))


@pytest.mark.parametrize(
    ("before", "after", "left"),
    [
        ({"max_age": 1000}, {"max_age": 300}, 200),
        ({"max_age": 1000}, {"max_age": 5000}, 900),
        ({"max_age": 1000}, {"ignore_expiry": True}, 900),
        ({"max_age": None}, {"max_age": 300}, 200),
        ({"max_age": 1000}, {"max_age": 100}, None),
        ({"ignore_expiry": True}, {}, None),
    ],
)
def test_present_freshness_settings_only_shorten(start, stored, tmp_path, clock, before, after, left):
    file = write_export(tmp_path / "x.json", [A], generated=clock.wall())
    loaded(start(stored(json_source("j", file, **before)))).close()
    file.unlink()
    clock.advance(100)
    assert start(stored(json_source("j", file, **after))).get_status().deadline == (
        left and clock.wall() + left
    )


def test_under_new_settings_the_document_is_judged_again_by_its_own_time(start, stored, tmp_path, clock):
    generated = clock.wall()
    file = write_export(tmp_path / "x.json", [A], generated=generated)
    loaded(start(stored(json_source("j", file, max_age=1000)))).close()
    clock.advance(100)
    assert (
        loaded(start(stored(json_source("j", file, max_age=5000)))).get_status().deadline == generated + 5000
    )


def test_what_only_a_laxer_config_admitted_is_not_used(start, cache, stored):
    empty, two = cache([]), cache([A, B])
    loaded(start(stored(empty.source("e", allow_empty=True), two.source("t")))).close()
    empty.stop(), two.stop()
    assert not has_data(start(stored(empty.source("e"), two.source("t"), limits=Limits(max_records=1))))


def test_records_go_on_expiring(start, stored, tmp_path, clock):
    now = int(clock.wall())
    vrps = [replace(A, expires=now + 100), replace(B, expires=now + 500), C]
    file = write_export(tmp_path / "x.json", vrps, generated=now)
    loaded(start(stored(json_source("j", file)))).close()
    file.unlink()
    clock.advance(200)
    sup = start(stored(json_source("j", file)))
    assert list(sup.snapshot().vrps) == [B, C]
    clock.advance(300)
    assert list(sup.snapshot().vrps) == [C]


def test_the_same_bytes_are_not_renewed_by_a_restart_that_cannot_use_the_data(start, stored, tmp_path, clock):
    file = write_export(tmp_path / "x.json", [A], modified=clock.wall())
    deadline = clock.wall() + 1000
    loaded(start(stored(json_source("j", file, max_age=1000)))).close()
    start(stored()).close()
    clock.advance(600)
    write_export(file, [A], modified=clock.wall())
    with loaded(start(stored(json_source("j", file, max_age=1000, format="json")))) as sup:
        assert sup.get_status().deadline == deadline
    clock.advance(400)
    write_export(file, [A], modified=clock.wall())
    sup = start(stored(json_source("j", file, max_age=1000, format="json")))
    assert "has expired" in until(sup, "j", errors=1).last_error and not has_data(sup)


def test_an_older_document_is_still_refused_after_a_restart(start, stored, tmp_path, clock):
    file = write_export(tmp_path / "x.json", [A], generated=clock.wall())
    loaded(start(stored(json_source("j", file)))).close()
    sup = start(stored(json_source("j", file)))
    until(sup, "j", activity="idle")
    write_export(file, [B], generated=clock.wall() - 50)
    assert "before the one that we hold" in poll(sup, "j").last_error


def test_a_date_set_back_renews_nothing(start, cache, stored, tmp_path, clock):
    server, file = cache([A]), write_export(tmp_path / "x.json", [B], generated=clock.wall() - 5000)
    cfg = stored(server.source(), json_source("j", file, max_age=10000))
    loaded(start(cfg)).close()
    server.stop()
    clock.advance(3000)
    clock.set_wall(clock.wall() - 4000)
    for _ in range(2):
        with start(cfg) as sup:
            assert until(sup, "j", activity="idle").time_left == 2000
            assert sup.get_status().sources["cache"].time_left == 4200
    clock.advance(4200)
    sup = start(cfg)
    assert until(sup, "j", activity="idle").state == "expired" and not has_data(sup)


@pytest.mark.parametrize(("moved", "left"), [(1000, 6200), (-100, 7200), (-1000, 0)])
def test_after_a_reboot_only_the_date_tells_the_age(start, cache, stored, clock, moved, left):
    server = cache([A])
    clock.advance(12345)
    loaded(start(stored(server.source()))).close()
    server.stop()
    with Supervisor.start(stored(server.source()), clock=ManualClock(clock.wall() + moved)) as sup:
        assert (sup.get_status().sources["cache"].time_left, has_data(sup)) == (left, left > 0)


@pytest.mark.parametrize("shrinks", ["before", "after"])
def test_a_restart_does_not_hide_a_shrunken_set(start, cache, path, shrinks):
    main, spare = cache(table(2000)), cache(table(2000))
    groups = group("main", 1, main.source("m")), group("spare", 2, spare.source("s"))
    cfg = config(*groups, persistence=Persistence(path), cleanup_timeout=20)
    sup = loaded(start(cfg))
    if shrinks == "after":
        sup.close()
    main.set(vrps=table(1000))
    if shrinks == "before":
        caught_up(sup, "m", main)
        sup.close()
    sup = start(cfg)
    assert caught_up(sup, "m", main).held == 1000
    assert sup.get_status().active_group == "spare"


def test_a_store_of_format_1_is_read(path):
    """The file is never made again: each later release has to read it as it is."""
    shutil.copy(Path(__file__).with_name("format-1.db"), path)
    clock = ManualClock(1_800_000_100)
    with SharedSnapshotClient(path, clock=clock) as reader:
        records = list(reader.snapshot().view.records)
        assert records == [*many(1000), B, C, KEY, ASPA]
        assert (records[1001].ta, records[1001].expires) == ("test", 1_800_050_000)
        assert reader.get_status().sources["export"].deadline == 1_800_086_400

    class Down:
        def connect(self, source, timeout):
            raise ConnectionRefusedError

    source = RtrSource(id="cache", host="127.0.0.1", port=3323, trust_profile_id="fixture")
    cfg = single(source, persistence=Persistence(path, mode="required"))
    with Supervisor.start(cfg, transports={"cache": Down()}, clock=clock) as sup:
        assert list(sup.snapshot().view.records) == [*many(1000), A, B, KEY, ASPA]
        status = sup.get_status()
        assert (status.deadline, status.sources["cache"].session) == (1_800_007_200, 7)
        assert verdict(sup, Vrp("192.0.2.0/24", 24, 1)) == "invalid"


def test_data_that_was_stored_under_the_ids_of_release_0_1_0_is_found(start, cache, path, tmp_path):
    """That release named a location after its host or file alone, and numbered those that clashed."""
    a, b, export = cache([A]), cache([B]), write_export(tmp_path / "vrps.json", [C])
    settings = {"persistence": Persistence(path), "cleanup_timeout": 20}
    old = ClientConfig.of(
        a.source("127.0.0.1"), b.source("127.0.0.1-2"), JsonSource("vrps.json", export), **settings
    )
    first = start(old)
    all_healthy(first)
    first.close()
    a.stop(), b.stop(), export.unlink()

    new = ClientConfig.of(b.url, export, a.url, **settings)
    assert not new.sources.keys() & old.sources.keys()
    sup = start(new)
    assert [list(sup.snapshot(id).vrps) for id in new.sources] == [[B], [C], [A]]
