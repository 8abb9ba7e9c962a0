"""Every way to ask gives the same answers, result types and errors."""

import asyncio
import ipaddress
import json
import pickle
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from rpki_supervisor import (
    Aspa,
    Client,
    ClosedError,
    DataUnavailableError,
    InvalidInputError,
    Paths,
    PathValidity,
    Persistence,
    RemoteClient,
    RouterKey,
    Routes,
    SharedSnapshotClient,
    Snapshot,
    Status,
    Supervisor,
    Validity,
    Verdicts,
    Vrp,
)
from tests.supervisor.conftest import cache, clock, stack  # noqa: F401
from tests.support.http import serving
from tests.support.running import A, B, C, apply, caught_up, group, single, until

# ruff: noqa: F811

KINDS = ["Supervisor", "Client", "SharedSnapshotClient", "RemoteClient"]
LIVE = pytest.mark.parametrize("kind", ["Supervisor", "Client", "RemoteClient"])
KEY = RouterKey(bytes(20), 64496, b"0" * 91)
ASPAS = [Aspa(64496, [64497]), Aspa(64497, [0])]
ROUTES = [
    ("192.0.2.0/24", 64496, "valid"),
    (" 192.0.2.77/24", "as64496", "valid"),
    (ipaddress.ip_network("2001:db8:1::/48"), np.uint32(64498), "valid"),
    ("192.0.2.1", 64496, "invalid"),
    ("192.0.2.0/24", None, "invalid"),
    ("192.0.2.0/24", float("nan"), "invalid"),
    ("192.0.2.0/24", "{64496,64497}", "invalid"),
    ("2001:db8::1/128", 2**32 - 1, "invalid"),
    ("::/0", 0, "not-found"),
]
PATHS = [
    ("64497 64496", "customer", None, "valid"),
    ([64497, 64497, np.int64(64496)], "PEER", "AS64497", "valid"),
    ("(65001 65002) 64497 64496", "customer", None, "valid"),
    ("64499 64496", "customer", None, "invalid"),
    ("64499 64496", "provider", None, "valid"),
    ("64497 64496", "customer", 64499, "invalid"),
    ("64497 64496", "route-server", 64499, "valid"),
    ([64497, {64496, 1}], "customer", None, "invalid"),
    ([], "customer", None, "invalid"),
    ("64501 64500", "customer", None, "unknown"),
]


@contextmanager
def opened(kind, config, clock):
    """`ask` is what is tested. `sup` is the supervisor behind it, and `settle` lets `ask` catch up."""
    if kind == "Client":
        with asyncio.Runner() as loop:
            client = loop.run(Client(config, clock=clock).start())
            try:
                yield SimpleNamespace(
                    ask=client,
                    sup=client.supervisor,
                    wait_ready=lambda *args, **options: loop.run(client.wait_ready(*args, **options)),
                    settle=lambda: None,
                    close=lambda: loop.run(client.aclose()),
                )
            finally:
                loop.run(client.aclose())
        return

    def around(ask, settle=lambda: None):
        return SimpleNamespace(ask=ask, sup=sup, wait_ready=ask.wait_ready, settle=settle, close=ask.close)

    with Supervisor.start(config, clock=clock) as sup:
        if kind == "Supervisor":
            yield around(sup)
        elif kind == "RemoteClient":
            with serving(sup) as api, RemoteClient(api.url, clock=clock) as remote:
                yield around(remote)
        else:
            with SharedSnapshotClient(config.persistence.path, clock=clock) as shared:
                yield around(shared, lambda: (sup.flush(), shared.refresh()))


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def over(kind, stack, clock, tmp_path):
    def open_over(*sources):
        store = Persistence(path=tmp_path / "state.db") if kind == "SharedSnapshotClient" else None
        it = stack.enter_context(opened(kind, single(*sources, persistence=store), clock))
        if sources:
            it.sup.wait_ready(10)
        it.settle()
        return it

    return open_over


@pytest.fixture
def upstream(cache):
    return cache([A, B, C], [KEY], ASPAS)


@pytest.fixture
def it(over, upstream):
    return over(upstream.source("a"))


def test_routes_in_every_form_get_their_verdict_alone_explained_and_in_batches(it):
    prefixes, origins, labels = map(list, zip(*ROUTES, strict=True))
    for prefix, origin, label in ROUTES:
        assert it.ask.validate(prefix, origin) is it.ask.explain(prefix, origin).verdict is Validity(label)
    for batch in (prefixes, origins), (Routes.parse(prefixes, origins),):
        found = it.ask.validate_many(*batch)
        assert (type(found), found.kind, found.labels()) == (Verdicts, Validity, labels)
        assert found.snapshot_id == it.ask.snapshot().snapshot_id
    assert len(it.ask.validate_many([], [])) == len(it.ask.verify_paths([], "peer")) == 0


def test_paths_in_every_form_get_their_verdict_alone_explained_and_in_batches(it):
    paths, roles, neighbors, labels = map(list, zip(*PATHS, strict=True))
    for *question, label in PATHS:
        assert it.ask.verify_path(*question) is PathValidity(label)
        assert it.ask.explain_path(*question) == it.ask.snapshot().explain_path(*question)
    for column in paths, Paths.parse(paths):
        found = it.ask.verify_paths(column, roles, neighbors)
        assert (found.kind, found.labels()) == (PathValidity, labels)


def test_an_explanation_names_the_vrps_their_sources_and_the_revision(it):
    found = it.ask.explain("192.0.2.0/25", 64496)
    assert found == it.ask.snapshot().explain("192.0.2.0/25", 64496)
    assert (found.vrps, found.covering[0].sources, found.covering[0].length_fits) == ((A,), ("a",), False)
    assert found.snapshot_id.config_revision == it.sup.get_config().revision


BAD = [
    lambda q: q.validate("192.0.2.0/33", 1),
    lambda q: q.validate("192.0.2.0/24", "none"),
    lambda q: q.validate(7, 1),
    lambda q: q.explain("192.0.2.0/24", 2**32),
    lambda q: q.validate_many([A.prefix, "x&y"], [1, 2]),
    lambda q: q.validate_many([A.prefix], [1, 2]),
    lambda q: q.validate_many([A.prefix], [1], errors="ignore"),
    lambda q: q.verify_path("1 x", "peer"),
    lambda q: q.verify_path("1", "friend"),
    lambda q: q.explain_path("1", "peer", "x"),
    lambda q: q.verify_paths(["1", "2"], ["peer", "friend"]),
]


def test_bad_input_raises_the_same_error_with_the_same_row(it):
    for ask in BAD:
        with pytest.raises(InvalidInputError) as expected:
            ask(it.sup.snapshot())
        with pytest.raises(InvalidInputError) as got:
            ask(it.ask)
        assert (str(got.value), got.value.row) == (str(expected.value), expected.value.row)


def test_marked_rows_leave_the_rest_answered(it):
    routes = it.ask.validate_many(["x", A.prefix, B.prefix, B.prefix], [1, A.asn, -5, 1], errors="mark")
    assert (routes.labels(), list(routes.errors)) == (["error", "valid", "error", "invalid"], [0, 2])
    paths = it.ask.verify_paths(
        ["x", "64497 64496", "1", "1"], ["peer", "peer", "y", "peer"], [1, None, 1, "z"], errors="mark"
    )
    assert (paths.labels(), list(paths.errors)) == (["error", "valid", "error", "error"], [0, 2, 3])


ROUTE_QUERIES = [
    lambda q: q.validate(A.prefix, A.asn),
    lambda q: q.explain(A.prefix, A.asn),
    lambda q: q.validate_many([A.prefix], [A.asn]),
    lambda q: q.validate_many([], []),
    lambda q: q.snapshot().vrps,
]
PATH_QUERIES = [
    lambda q: q.verify_path("1 2", "peer"),
    lambda q: q.explain_path("1 2", "peer"),
    lambda q: q.verify_paths(["1 2"], "peer"),
    lambda q: q.snapshot().aspas,
]


def all_raise(error, asker, queries):
    for ask in queries:
        with pytest.raises(error):
            ask(asker)


def test_without_data_nothing_is_answered(over):
    it = over()
    all_raise(DataUnavailableError, it.ask, ROUTE_QUERIES + PATH_QUERIES)
    assert (it.ask.get_status().ready, it.ask.snapshot().capabilities) == (False, frozenset())
    with pytest.raises(TimeoutError, match=r"after 0\.01 s"):
        it.wait_ready(0.01)


def test_a_class_that_is_not_supplied_is_unavailable_and_not_unknown(over, cache):
    it = over(cache([A], max_version=1).source("a"))
    assert it.wait_ready(10).ready and it.ask.validate(A.prefix, A.asn) is Validity.VALID
    all_raise(DataUnavailableError, it.ask, PATH_QUERIES)
    with pytest.raises(TimeoutError):
        it.wait_ready(0, required=["aspas"])


def test_answers_end_at_the_deadline_as_does_a_held_snapshot(it, upstream, clock):
    held = it.ask.snapshot()
    upstream.stop()
    until(it.sup, "a", state="degraded")
    clock.advance(7199)
    assert it.ask.validate(A.prefix, A.asn) is held.validate(A.prefix, A.asn) is Validity.VALID
    clock.advance(1)
    all_raise(DataUnavailableError, it.ask, ROUTE_QUERIES + PATH_QUERIES)
    all_raise(DataUnavailableError, held, ROUTE_QUERIES[:-1])


def test_a_snapshot_has_all_records_and_keeps_them_through_updates_and_closing(it, upstream):
    held = it.ask.snapshot()
    assert type(held) is Snapshot and it.ask.snapshot() is held
    assert (list(held.vrps), list(held.router_keys), list(held.aspas)) == ([A, B, C], [KEY], ASPAS)
    upstream.update(remove=[A])
    caught_up(it.sup, "a", upstream)
    it.settle()
    assert it.ask.validate(A.prefix, A.asn) is Validity.NOT_FOUND
    assert list(held.diff(it.ask.snapshot()).removed.vrps) == [A]
    it.close()
    all_raise(ClosedError, it.ask, [*ROUTE_QUERIES, *PATH_QUERIES, lambda q: q.get_status()])
    assert pickle.loads(pickle.dumps(held)).validate(A.prefix, A.asn) is Validity.VALID
    assert held.with_changes(remove=A).validate(A.prefix, A.asn) is Validity.NOT_FOUND


def test_an_export_is_dated_by_its_data(it, clock):
    synced = clock.wall()
    before = json.loads(it.ask.snapshot().export())["metadata"]["buildtime"]
    clock.advance(100)
    assert it.ask.snapshot().generated_at == synced
    assert json.loads(it.ask.snapshot().export())["metadata"]["buildtime"] == before


def test_status_and_answers_follow_a_config_change(it, cache):
    receipt = apply(it.sup, groups=(group("main", 1, cache([B]).source("b")),))
    it.sup.wait_ready(10)
    it.settle()
    status = it.wait_ready(10)
    assert (type(status), status.config_revision) == (Status, receipt.config_revision)
    assert (list(status.sources), status.sources["b"].counts["vrps"]) == (["b"], 1)
    found = it.ask.validate_many([A.prefix, B.prefix], [A.asn, B.asn])
    assert found.labels() == ["not-found", "valid"]
    assert found.snapshot_id.config_revision == receipt.config_revision


@pytest.mark.parametrize("kind", ["SharedSnapshotClient", "RemoteClient"])
def test_readers_in_other_processes_cannot_change_the_config(it):
    assert not {"ask", "apply_config", "plan_config", "get_config"} & set(dir(it.ask))


@LIVE
def test_one_source_can_be_awaited_and_looked_at_alone(over, cache):
    it = over(cache([A]).source("a"), cache([B]).source("b"))
    assert it.wait_ready(10, source="b").sources["b"].usable
    assert list(it.ask.snapshot(source="b").vrps) == [B]
    for ask in (lambda: it.ask.snapshot(source="c")), (lambda: it.wait_ready(10, source="c")):
        with pytest.raises(InvalidInputError, match="there is no source 'c'"):
            ask()


@LIVE
def test_a_watch_gives_verdicts_then_changes_then_the_loss_of_data(it, upstream):
    other = Vrp(A.prefix, 24, 1)
    with it.ask.watch_routes([B.prefix, A.prefix], [B.asn, A.asn]) as watch:
        first = watch.get(10)
        assert (first.cause, [c.after.value for c in first]) == ("initial", ["valid", "valid"])
        with pytest.raises(TimeoutError):
            watch.get(0.01)
        upstream.update(add=[other], remove=[A])
        event = watch.get(10)
        [change] = event
        assert (event.cause, change.row, change.after.value) == ("data", 1, "invalid")
        assert (change.added, change.removed) == ((other,), (A,))
        apply(it.sup, groups=())
        lost = next(watch)
        assert (lost.cause, lost.has_data, [c.after for c in lost]) == ("config", False, [None, None])
    assert list(watch) == []
    with pytest.raises(InvalidInputError, match="row 0"):
        it.ask.watch_routes(["x"], [1])
