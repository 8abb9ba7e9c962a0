import json
from email.utils import parsedate_to_datetime

import pytest

from rpki_supervisor import (
    DataUnavailableError,
    JsonSource,
    Limits,
    Persistence,
    SnapshotGone,
    Supervisor,
    Vrp,
)
from rpki_supervisor.model.text.times import utc_text
from rpki_supervisor.testing import ManualClock, wait_for_status
from tests.support.http import refusal
from tests.support.peers import Process, rtrdump, triples
from tests.support.programs import free_port, need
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
from tests.support.stores import loaded

EXPORT = "/api/v1/export.json"


def vrps_of(page):
    return [Vrp(**record) for record in page["records"]]


@pytest.mark.parametrize("query", [{}, {"source": "a"}])
def test_pages_read_across_a_config_change_all_come_from_one_snapshot(api, sup, upstream, cache, query):
    upstream.set(vrps=[*many(25), A])
    caught_up(sup, "a", upstream)
    pages = [api.json("/api/v1/vrps", limit=10, asn="AS65000", **query)]
    apply(sup, groups=(group("main", 1, cache([B]).source("b")),))
    sup.wait_ready(10)
    while pages[-1]["next"]:
        pages.append(api.json("/api/v1/vrps" + pages[-1]["next"]))
    assert [vrp for page in pages for vrp in vrps_of(page)] == many(25)
    assert {(page["snapshot_id"], page["total"]) for page in pages} == {(pages[0]["snapshot_id"], 25)}
    assert vrps_of(api.json("/api/v1/vrps")) == [B]


def test_records_are_filtered_by_asn_and_prefix(api):
    assert vrps_of(api.json("/api/v1/vrps", prefix="2001::/16")) == [C]
    assert vrps_of(api.json("/api/v1/vrps", prefix="0.0.0.0/0", asn=B.asn)) == [B]
    aspas = api.json("/api/v1/aspas", asn=64496)["records"]
    assert aspas == [{"customer": 64496, "providers": [64497], "expires": None}]
    assert [key["ski"] for key in api.json("/api/v1/router-keys", asn=64496)["records"]] == ["00" * 20]
    assert api.json("/api/v1/router-keys", asn=1)["total"] == 0


def test_a_token_answers_while_it_is_retained_and_is_then_gone(api, sup, upstream):
    apply(sup, limits=Limits(max_retained_snapshots=1))
    ref = api.json("/api/v1/snapshot")
    assert (ref["config_revision"]["revision"], ref["counts"]["vrps"]) == (2, 3)
    upstream.update(remove=[A])
    caught_up(sup, "a", upstream)
    asked = {"prefix": A.prefix, "origin": A.asn, "snapshot": ref["snapshot_id"]}
    assert api.json("/api/v1/validate", **asked) == {"verdict": "valid", "snapshot_id": ref["snapshot_id"]}
    metadata = api.json(EXPORT, snapshot=ref["snapshot_id"])["metadata"]
    assert (metadata["vrps"], metadata["buildtime"]) == (3, utc_text(ref["generated_at"]))
    api.json("/api/v1/snapshot")
    assert refusal(api.get("/api/v1/validate", **asked)) == (410, "snapshot_gone")


@pytest.mark.parametrize("path", [EXPORT, "/api/v1/export.csv", "/api/v1/vrps"])
def test_the_etag_holds_until_an_update_a_renewal_a_config_change_or_expiry(api, sup, upstream, clock, path):
    def again():
        return api.get(path, {"if-none-match": f'"other", W/{held.headers["etag"]}'})

    def renew():
        updates = sup.get_status().sources["a"].updates
        clock.advance(3600)
        until(sup, "a", updates=updates + 1)

    apply(sup, limits=Limits(max_retained_seconds=86400))  # so that the last token outlasts its data
    held = api.get(path)
    for change in (
        lambda: (upstream.update(remove=[A]), caught_up(sup, "a", upstream)),
        renew,
        lambda: apply(sup, startup_timeout=5),
    ):
        clock.advance(1)
        assert (again().status, api.get(path).data) == (304, held.data)
        change()
        held = again()
        assert held.status == 200
    token = api.json("/api/v1/snapshot")["snapshot_id"]
    upstream.stop()
    until(sup, "a", state="degraded")
    clock.advance(7200)
    assert again().status == api.get(path, {"if-none-match": "*"}, snapshot=token).status == 503


def test_an_export_has_the_date_of_its_oldest_source_that_ages(start, cache, serve, clock, tmp_path):
    made = clock.wall() - 5000
    dated = json_source("dated", write_export(tmp_path / "dated.json", [B], generated=made))
    by_hand = json_source("hand", write_export(tmp_path / "h.json", [C], 9), max_age=None, stale_after=None)
    sup = start(single(cache([A]).source("a"), dated, by_hand))
    all_healthy(sup)
    api = serve(sup)
    metadata = api.json(EXPORT)["metadata"]
    assert (metadata["buildtime"], metadata["vrps"]) == (utc_text(made), 3)
    assert metadata["config_revision"] == str(sup.get_config().revision)
    assert api.json(EXPORT, source="a")["metadata"]["buildtime"] == utc_text(clock.wall())
    assert api.json(EXPORT, source="hand")["metadata"]["buildtime"] == utc_text(9)
    assert parsedate_to_datetime(api.get("/api/v1/export.csv").headers["last-modified"]).timestamp() == made


@pytest.mark.parametrize(
    ("path", "format"),
    [
        ("/json", "json"),
        ("/rpki.json", "json"),
        *((f"/api/v1/export.{f}", f) for f in ("csv", "bird", "openbgpd")),
    ],
)
def test_each_export_is_served_with_its_config_revision(start, cache, serve, path, format):
    sup = start(single(cache([A, C]).source("a")))
    all_healthy(sup)
    api = serve(sup)
    reply = api.get(path)
    assert reply.data.decode() == sup.snapshot().export(format)
    again = api.get(path, {"if-none-match": reply.headers["etag"]})
    assert again.status == 304
    assert (
        reply.headers["config-revision"] == again.headers["config-revision"] == str(sup.get_config().revision)
    )


def test_a_newer_document_with_the_same_vrps_gives_a_new_export(start, serve, clock, tmp_path):
    def write(age):
        vrp = Vrp(A.prefix, 24, A.asn, expires=int(clock.wall()) + 1000 - age)
        return write_export(tmp_path / "vrps.json", [vrp], generated=clock.wall() - age)

    sup = start(single(json_source("file", write(500), max_age=None)))
    sup.wait_ready(10)
    api = serve(sup)
    etag = api.get(EXPORT).headers["etag"]
    write(0)
    poll(sup, "file")
    export = api.get(EXPORT, {"if-none-match": etag}).json()
    assert export["metadata"]["buildtime"] == utc_text(clock.wall())
    assert export["roas"][0]["expires"] == clock.wall() + 1000


@pytest.mark.parametrize("format", ["json", "csv"])
def test_a_supervisor_downstream_sees_the_true_age(api, start, clock, format):
    clock.advance(1000)
    downstream = start(single(JsonSource(id="up", location=f"{api.url}/api/v1/export.{format}")))
    assert downstream.wait_ready(10).sources["up"].age == 1000
    assert list(downstream.snapshot().vrps) == [A, B, C]


def test_a_supervisor_downstream_drops_the_data_by_our_deadline(api, sup, upstream, start, clock):
    downstream = start(single(JsonSource(id="up", location=api.url + EXPORT)))
    downstream.wait_ready(10)
    upstream.stop(), api.server.close()
    clock.advance(sup.snapshot().deadline - clock.now() - 1)
    assert verdict(downstream, A) == "valid"
    clock.advance(1)
    with pytest.raises(DataUnavailableError):
        verdict(downstream, A)


def test_a_supervisor_downstream_polls_before_our_deadline_whatever_its_interval(api, sup, start, clock):
    downstream = start(single(JsonSource(id="up", location=api.url + EXPORT, poll_interval=86400)))
    all_healthy(downstream)
    clock.advance(1), sup.refresh()
    until(sup, "a", activity="idle", updates=2)
    clock.advance(3599)
    assert until(downstream, "up", updates=2).healthy


@pytest.fixture
def failed_over(start, upstream, clock, tmp_path):
    """The exports of one supervisor from before and after a failover to data that is an hour older."""
    older = write_export(tmp_path / "older.json", [B], generated=clock.wall() - 3600)
    sup = start(config(group("main", 1, upstream.source("a")), group("spare", 2, json_source("b", older))))
    all_healthy(sup)
    before = sup.snapshot().export()
    upstream.stop()
    until(sup, "a", state="degraded")
    return before, sup.snapshot().export()


def test_a_supervisor_downstream_follows_a_failover_to_older_data(failed_over, start, tmp_path):
    (before, after), path = failed_over, tmp_path / "export.json"
    path.write_text(before)
    downstream = start(single(json_source("up", path)))
    all_healthy(downstream)
    path.write_text(after)
    source = poll(downstream, "up")
    assert (source.healthy, source.age, list(downstream.snapshot().vrps)) == (True, 3600, [B])


def test_a_supervisor_downstream_still_follows_it_after_a_restart(failed_over, start, tmp_path):
    (before, after), path = failed_over, tmp_path / "export.json"
    path.write_text(before)
    stored = single(
        json_source("up", path), persistence=Persistence(tmp_path / "state.db"), cleanup_timeout=20
    )
    loaded(start(stored)).close()
    path.write_text(after)
    downstream = start(stored)
    wait_for_status(downstream, lambda status: list(downstream.snapshot().vrps) == [B])
    assert downstream.get_status().sources["up"].errors == 0


@pytest.mark.parametrize("name", ["{revision}.1", "another-start-1.999"])
def test_an_older_export_that_is_no_successor_waits_until_the_held_one_has_expired(
    failed_over, start, clock, tmp_path, name
):
    (before, after), path = failed_over, tmp_path / "export.json"
    path.write_text(before)
    downstream = start(single(json_source("up", path)))
    all_healthy(downstream)
    metadata = json.loads(after)["metadata"]
    path.write_text(after.replace(metadata["snapshot_id"], name.format(revision=metadata["config_revision"])))
    assert "before the one that we hold" in poll(downstream, "up").last_error
    clock.advance(7200)
    until(downstream, "up", updates=2)
    assert list(downstream.snapshot().vrps) == [B]


def test_the_id_in_an_answer_is_a_token_after_the_next_update_too(api, sup, upstream, connect):
    def answer_then_update(vrp):
        name = remote.explain(A.prefix, A.asn).snapshot_id
        upstream.update(remove=[vrp])
        caught_up(sup, "a", upstream)
        return name

    remote = connect(api.url)
    first, second = answer_then_update(A), answer_then_update(B)
    assert api.json("/api/v1/vrps", snapshot=first)["total"] == 3
    upstream.update(add=many(1))
    answer_then_update(C), remote.validate(A.prefix, A.asn)
    # Only the one that was asked for by name stays, so that answering does not fill the memory.
    assert list(remote.snapshot(snapshot_id=first).vrps) == [A, B, C]
    with pytest.raises(SnapshotGone):
        remote.snapshot(snapshot_id=second)
    assert list(remote.snapshot().vrps) == many(1)


def test_answers_do_not_evict_a_token_that_was_asked_for(api, sup, upstream):
    apply(sup, limits=Limits(max_retained_snapshots=1))
    token = api.json("/api/v1/snapshot")["snapshot_id"]
    upstream.update(remove=[A])
    caught_up(sup, "a", upstream)
    assert api.json("/api/v1/validate", prefix=A.prefix, origin=A.asn)["verdict"] == "not-found"
    assert api.json("/api/v1/vrps", snapshot=token)["total"] == 3


def test_an_export_is_compressed_only_for_those_who_ask(api):
    plain, packed = (api.get(EXPORT, {"accept-encoding": offer}) for offer in ("gzip;q=0", "br, gzip;q=0.5"))
    assert (plain.headers.get("content-encoding"), packed.headers["content-encoding"]) == (None, "gzip")
    assert plain.data == packed.data and plain.headers["etag"] != packed.headers["etag"]
    assert len(json.loads(plain.data)["roas"]) == 3


def stayrtr(url, port):
    options = ["-cache", url, "-bind", f"127.0.0.1:{port}", "-metrics.addr", "", "-refresh", 1]
    return Process(need("stayrtr"), *options, "-checktime=true")


def test_stayrtr_takes_the_export_as_its_source_and_follows_it(api, sup, upstream):
    port = free_port()
    with stayrtr(api.url + EXPORT, port) as peer:
        peer.wait_for("Server started")
        peer.wait_for_port(port)
        assert set(triples(rtrdump(port))) == {(v.prefix, v.max_length, v.asn) for v in (A, B, C)}
        since = peer.mark()
        upstream.update(remove=[A, C])
        peer.wait_for("new serial", since=since, timeout=20)
        assert set(triples(rtrdump(port))) == {(B.prefix, 24, B.asn)}


def test_stayrtr_can_tell_that_old_data_is_old(serve, stack, tmp_path):
    path = write_export(tmp_path / "old.json", [A], generated=ManualClock().wall() - 2 * 86400)
    sup = stack.enter_context(Supervisor.start(single(json_source("old", path, ignore_expiry=True))))
    sup.wait_ready(10)
    with stayrtr(serve(sup).url + EXPORT, free_port()) as peer:
        peer.wait_for("older than 24 hours", timeout=10)
