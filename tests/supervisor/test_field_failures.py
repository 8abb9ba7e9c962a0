"""Situations from the public bug reports of other RPKI software, put to a whole supervisor."""

import json
import os
import socket
import stat
from contextlib import suppress
from types import SimpleNamespace

import pytest

from rpki_supervisor import (
    Aspa,
    ConfigurationError,
    DataUnavailableError,
    JsonSource,
    LiveConfig,
    Slurm,
    Vrp,
    Watcher,
)
from rpki_supervisor.testing import wait_for_status
from tests.rtr.wire import Follower, response
from tests.support.http import serving
from tests.support.running import (
    A,
    B,
    C,
    all_healthy,
    apply,
    caught_up,
    json_source,
    many,
    poll,
    single,
    until,
    verdict,
    write_export,
)
from tests.support.web import WebServer

SOURCE = '[groups.main]\npriority = 1\n[groups.main.sources.a]\nkind = "rtr"\nhost = "127.0.0.1"\nport = {}\n'


def rules(filters=(), assertions=()):
    return {
        "slurmVersion": 1,
        "validationOutputFilters": {"prefixFilters": list(filters), "bgpsecFilters": []},
        "locallyAddedAssertions": {"prefixAssertions": list(assertions), "bgpsecAssertions": []},
    }


def row(vrp, **other):
    return {"prefix": vrp.prefix, "maxLength": vrp.max_length, "asn": vrp.asn} | other


@pytest.mark.parametrize("later", ["expired", "deleted", "the same"])
def test_no_later_read_lengthens_the_life_of_held_data(start, clock, tmp_path, later):
    """GoRTR 81."""
    now = clock.wall()
    path = write_export(tmp_path / "a.json", [A], generated=now)
    sup = start(single(json_source("a", path, max_age=1000)))
    all_healthy(sup)
    if later == "deleted":
        path.unlink()
    elif later == "expired":
        path.write_text(json.dumps({"metadata": {"generated": now + 1, "valid": now + 2}, "roas": [row(B)]}))
    for step in (500, 499):
        clock.advance(step)
        wait_for_status(sup, lambda s: (s.sources["a"].next_try or 0) > clock.wall())
        assert set(sup.snapshot().vrps) == {A}
    clock.advance(1)
    with pytest.raises(DataUnavailableError):
        verdict(sup, A)


def test_an_export_without_any_time_is_dated_by_its_first_fetch(start, stack, clock):
    """GoRTR 79."""
    body = json.dumps({"roas": [row(A)]}).encode()
    web = stack.enter_context(WebServer(lambda request: request.answer(body)))
    first, sup = clock.wall(), start(single(JsonSource(id="a", location=web.url)))
    all_healthy(sup)
    clock.advance(100)
    apply(sup, single(JsonSource(id="a", location=web.url, max_age=500)))
    status = all_healthy(sup).sources["a"]
    assert (status.time_basis, status.generated_at, status.deadline) == ("first-fetched", first, first + 500)


def test_an_as_number_is_read_however_it_is_written(start, tmp_path):
    """RTRTR 20."""
    rows = [row(A), row(B, asn=f"AS{B.asn}"), row(C, asn=str(C.asn))]
    (tmp_path / "a.json").write_text(json.dumps({"roas": rows}))
    sup = start(single(json_source("a", tmp_path / "a.json")))
    assert all_healthy(sup).sources["a"].skipped == 0 and set(sup.snapshot().vrps) == {A, B, C}


@pytest.mark.parametrize("member", [{}, {"aspas": [{"client": 64496, "upstreams": [64497]}]}])
def test_aspas_that_stop_arriving_are_missed_and_not_taken_as_none(start, tmp_path, member):
    """openbgpd-portable 71."""
    path, roas = tmp_path / "a.json", [row(vrp) for vrp in many(200)]
    path.write_text(json.dumps({"roas": roas, "aspas": [{"customer_asid": 64496, "providers": [64497]}]}))
    sup = start(single(json_source("a", path)))
    assert all_healthy(sup).sources["a"].counts == {"vrps": 200, "aspas": 1}
    with sup.subscribe() as events:
        path.write_text(json.dumps({"roas": roas, **member}))
        assert poll(sup, "a").counts == {"vrps": 200}
        assert events.get(5).revalidate == {"aspas"}
    with pytest.raises(DataUnavailableError, match="ASPA"):
        sup.verify_path([64497, 64496], role="customer")


@pytest.mark.parametrize(
    "spoilt", [None, "", '{"slurmVersion": 1,', json.dumps(rules([], [{"prefix": "10.0.0.1/8", "asn": 1}]))]
)
def test_broken_local_rules_stop_a_start_but_neither_the_old_rules_nor_updates(
    start, cache, tmp_path, spoilt
):
    """Routinator 328, RTRTR 127."""
    a, file, local, errors = cache([A]), tmp_path / "rpki.toml", tmp_path / "local.json", []
    local.write_text(json.dumps(rules([{"asn": A.asn}])))
    file.write_text(SOURCE.format(a.port) + '[slurm]\nfiles = ["local.json"]\n')
    live = LiveConfig(file, env={})
    sup = start(live.current.client)
    watcher = Watcher(live.attach(sup), settle=0, on_error=errors.append)
    all_healthy(sup)
    local.unlink() if spoilt is None else local.write_text(spoilt)
    assert not watcher.poll() and not watcher.poll() and "local.json" in str(errors[0])
    a.update(add=[B])
    caught_up(sup, "a", a)
    assert set(sup.snapshot().vrps) == {B} and sup.get_status().pending_reload
    for allow_degraded in (False, True):
        with pytest.raises(ConfigurationError, match=r"local\.json"):
            LiveConfig(file, env={}, allow_degraded=allow_degraded)


@pytest.mark.parametrize(
    "form", [{"asn": A.asn}, {"prefix": "192.0.0.0/16"}, {"prefix": A.prefix, "asn": A.asn}]
)
def test_every_form_of_filter_applies_on_every_output(start, cache, stack, form):
    """Routinator 423."""
    a = cache([B])
    sup = start(single(a.source("a"), slurm=Slurm.from_document(rules([form]))))
    all_healthy(sup)
    router = stack.enter_context(Follower(sup.serve_rtr("127.0.0.1:0").addresses[0][1]))
    router.next()
    with sup.subscribe() as events:
        a.update(add=[A, C])
        assert list(events.get(5).added) == [C]
    assert set(router.next().records.vrps) == {B, C}
    assert verdict(sup, A) == sup.validate_many([A.prefix], [A.asn])[0].value == "not-found"
    api = stack.enter_context(serving(sup))
    texts = [sup.snapshot().export(format) for format in ("json", "csv")]
    for text in (*texts, api.get("/api/v1/vrps").data.decode()):
        assert B.prefix in text and A.prefix not in text


@pytest.mark.parametrize("setting", ['host = "not a host"', "host = 7", 'hots = "127.0.0.1"', ""])
def test_no_other_source_stands_in_for_an_invalid_one(start, tmp_path, setting):
    """BGPalerter 1005."""
    file = tmp_path / "rpki.toml"
    file.write_text(SOURCE.format(3323).replace('host = "127.0.0.1"', setting))
    with pytest.raises(ConfigurationError, match=r"sources\.a\.ho"):
        LiveConfig(file, env={})
    assert not LiveConfig(file, env={}, allow_degraded=True).current.client.sources


def test_nothing_of_a_response_from_another_session_is_applied(start, cache):
    """RTRlib 334."""
    a = cache([A], max_version=1, session_id=7)
    sup = start(single(a.source("a")))
    all_healthy(sup)
    a.reply_with(response(B, version=1, serial=2, session=8))
    sup.refresh()
    until(sup, "a", activity="waiting")
    assert sup.get_status().sources["a"].updates == 1
    sup.refresh()
    until(sup, "a", state="healthy")
    assert a.queries[-1].reset and set(sup.snapshot().vrps) == {A}


def test_a_router_gets_each_record_once_whatever_the_sources_and_their_history(start, cache, stack, clock):
    """RTRTR 72, Routinator 747, rpki-rs 349. Our client fails on a duplicate or an unknown withdrawal."""
    marks = [Vrp(f"10.{n}.0.0/16", 16, 1) for n in range(4)]
    a, b = cache([A, B], aspas=[Aspa(1, [2])]), cache([A, B], aspas=[Aspa(1, [2])])
    asserted = Slurm.from_document(rules([], [{"prefix": A.prefix, "asn": A.asn}]))
    sup = start(single(a.source("a"), b.source("b"), slurm=asserted))
    all_healthy(sup)
    server = sup.serve_rtr("127.0.0.1:0")
    router = stack.enter_context(Follower(server.addresses[0][1]))
    assert set(router.next().records) == {A, B, Aspa(1, [2])}
    steps = [(a, [], [3]), (b, [C], [3]), (a, [A, B, C], [2]), (b, [A, B, C], [2])]
    for (upstream, vrps, providers), mark in zip(steps, marks, strict=True):
        upstream.set([*vrps, mark], aspas=[Aspa(1, providers)])
        caught_up(sup, "a" if upstream is a else "b", upstream)
        clock.advance(60)  # the least time between two notifies
        assert set(router.next().records) == {*sup.snapshot().vrps, *sup.snapshot().aspas}
    assert len(server.routers) == 1


def connections_of(port):
    """Whether keep-alive is on, for each connected socket of this process with an end at `port`."""
    found = []
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                continue
            with socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as sock:
                if ("127.0.0.1", port) in (sock.getsockname(), sock.getpeername()):
                    found.append(bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)))
    return found


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="cannot list the open sockets")
@pytest.mark.parametrize("injected", [False, True])
def test_both_ends_of_an_idle_session_send_keep_alives(start, cache, injected):
    """Routinator 320."""
    a = cache([A])
    factory = SimpleNamespace(connect=lambda _, timeout: socket.create_connection((a.host, a.port), timeout))
    all_healthy(start(single(a.source("a")), transports={"a": factory} if injected else None))
    found = connections_of(a.port)
    assert len(found) >= 2 and all(found)
