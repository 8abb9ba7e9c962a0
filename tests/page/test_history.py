"""What the page plots, and the thread that records it."""

import asyncio
import gc
import threading
import weakref

import httpx
import pytest

from rpki_supervisor import Client, Limits
from rpki_supervisor.service.http import create_app
from rpki_supervisor.service.http.page.history import CHANGES_KEPT, INTERVALS, SPANS, History, Recorder
from tests.support.running import A, B, C, all_healthy, apply, caught_up, many, single, until

DAY = 24 * 3600


class WatchedHistory(History):
    def __init__(self):
        super().__init__()
        self.changed = threading.Condition()

    def begin(self, *state):
        with self.changed:
            super().begin(*state)
            self.changed.notify_all()

    def record(self, event):
        with self.changed:
            super().record(event)
            self.changed.notify_all()


@pytest.fixture
def record(stack, clock):
    """Starts a recorder. Gives the function that waits for its latest point to have some values."""

    def record(supervisor):
        recorder = Recorder(supervisor)
        history = recorder.history = WatchedHistory()
        stack.callback(recorder.close)
        recorder.follow()

        def latest(**wanted):
            with history.changed:
                last = lambda: history.read(clock.wall(), DAY)["points"][-1]  # noqa: E731
                assert history.changed.wait_for(lambda: wanted.items() <= last().items(), 10), last()
                return last()

        return latest

    return record


@pytest.fixture
def synced(cache, start):
    source = cache([A, B])
    sup = start(single(source.source()))
    all_healthy(sup)
    return sup, source


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "rpki-history"]


def test_a_dip_within_one_interval_is_kept(synced, record):
    sup, source = synced
    latest = record(lambda: sup)
    source.update(remove=[B])
    latest(counts={"vrps": 1, "router_keys": 0})
    source.update(add=[B, C])
    point = latest(counts={"vrps": 3, "router_keys": 0})
    assert (point["lowest"]["vrps"], point["added"]["vrps"], point["removed"]["vrps"]) == (1, 2, 1)
    assert not any(point[mark] for mark in ("switched", "outage", "incomplete"))


def test_a_loss_of_data_is_an_outage_and_not_a_withdrawal(synced, record, clock):
    sup, source = synced
    latest = record(lambda: sup)
    source.stop()
    until(sup, "cache", state="degraded")
    clock.advance(7200)
    point = latest(group=None)
    assert (point["outage"], point["counts"], point["removed"]) == (True, {}, {})


def test_it_goes_on_after_falling_behind_and_says_so(synced, record):
    sup, source = synced
    apply(sup, limits=Limits(max_queued_bytes=2000))
    latest = record(lambda: sup)
    source.update(add=many(1000))
    assert latest(incomplete=True)["counts"]["vrps"] == 1002
    source.update(add=[C])
    assert latest(counts={"vrps": 1003, "router_keys": 0})["added"]["vrps"] == 1


def test_it_goes_on_with_the_supervisor_that_replaces_a_closed_one(synced, record, cache, start):
    supervisors = [synced[0]]
    latest = record(lambda: supervisors[-1])
    supervisors.append(start(single(cache([A, B, C]).source())))
    all_healthy(supervisors[-1])
    supervisors[0].close()
    assert latest(incomplete=True)["counts"]["vrps"] == 3


def test_it_pins_no_old_records(synced, record):
    sup, source = synced
    latest, first = record(lambda: sup), weakref.ref(sup.snapshot().view)
    for vrp in many(3):
        source.update(add=[vrp])
        caught_up(sup, "cache", source)
    latest(counts={"vrps": 5, "router_keys": 0})
    gc.collect()
    assert first() is None


def test_its_size_is_bounded_and_a_clock_set_back_keeps_it_in_order(synced):
    sup, source = synced
    with sup.subscribe() as events:
        source.update(add=many(100))
        event = events.get(10)
    history = History()
    for time in [*range(0, 30 * DAY, 3600), 29 * DAY]:
        history.begin(time, {"vrps": 1}, "main")
    for span in SPANS:
        times = [point["time"] for point in history.read(29 * DAY, span)["points"]]
        assert times == sorted(set(times))
        assert len(times) <= INTERVALS + 1
        assert 29 * DAY - span / INTERVALS < times[-1] <= 29 * DAY
    for _ in range(2 * CHANGES_KEPT):
        history.record(event)
    changes = history.read(event.time)["changes"]
    assert [len(change["sample"]) for change in changes] == [3] * CHANGES_KEPT


def test_the_thread_ends_with_the_supervisor_or_the_application(synced):
    sup, _ = synced
    app = create_app(sup)
    (thread,) = threads()
    del app
    gc.collect()
    thread.join(10)
    assert not threads()

    app = create_app(sup)
    (thread,) = threads()
    sup.close()
    thread.join(10)
    assert not threads()
    assert app.state.recorder.history.read(0)["points"]


def test_a_supervisor_that_comes_later_is_followed_from_the_next_request(cache):
    later = {}
    app = create_app(lambda: later["client"])

    async def main():
        async with (
            Client(single(cache([A]).source())) as later["client"],
            httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as http,
        ):
            await later["client"].wait_ready(10)
            await http.get("/healthz")
            assert threads()
            assert (await http.get("/page/history")).json()["points"][-1]["counts"]["vrps"] == 1
            assert (await http.get("/page/history?span=7")).status_code == 400

    asyncio.run(main())
