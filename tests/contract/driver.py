"""Random steps, each taken by a real supervisor and by the model. A seed always gives the same steps."""

import random
import tempfile
from collections import Counter, deque
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from rpki_supervisor import (
    ApplyConfig,
    ConfigurationError,
    DataUnavailableError,
    Journal,
    ResourceLimitError,
    ResyncRequired,
    Supervisor,
    open_journal,
)
from rpki_supervisor.actors import messages
from rpki_supervisor.testing import ManualClock
from tests.contract import configs
from tests.contract.checks import Checker
from tests.contract.model import Model
from tests.contract.outside import EXPIRE, IDS, TICK, Cache, Export
from tests.contract.wire import OUTCOMES, PATIENCE, Wire

START = 1_800_000_000


class Report(NamedTuple):
    """The outcome of an attempt: the supervisor's messages, and the call that tells the model."""

    messages: list
    tell_model: partial


class Change(NamedTuple):
    """One that is prepared, and on its way to the supervisor actor."""

    config: dict
    handover: float | None
    future: Future
    commit: messages.Commit


def run(seed, steps, folder):
    """Returns how often each kind of thing happened. A failure names the seed and the last steps."""
    with ExitStack() as stack, mock.patch("random.uniform", lambda low, high: high):
        driver = Driver(random.Random(seed), random.Random(f"pins {seed}"), stack, folder)
        try:
            for _ in range(steps):
                driver.step()
            driver.seen["past moment"] = driver.checker.check_the_past(open_journal(driver.journal.path))
        except BaseException as error:
            error.add_note("\n".join([f"seed {seed}, step {driver.seen['step']}, after:", *driver.history]))
            raise
        return driver.seen


class Driver:
    def __init__(self, rng, operator, stack, folder):
        """`operator` decides on pins, so that those leave the other steps of a seed as they are."""
        self.operator, self.journal = operator, Journal(Path(tempfile.mkdtemp(dir=folder)) / "journal.db")
        self.rng, self.clock = rng, ManualClock(START)
        self.seen, self.history = Counter(), deque(maxlen=40)
        self.caches = [Cache(rng, stack) for _ in range(configs.CACHES)]
        self.exports = {
            (id, n): Export(rng, folder / f"{id}{n}.json", id, START)
            for id in IDS
            for n in range(configs.FILES)
        }
        self.under_way = {id: deque() for id in IDS}
        self.retired, self.lagging, self.change, self.chatter = [], set(), None, {}
        config = configs.first(rng)
        self.model = Model(config | {"groups": {}}, START)
        self.sup = stack.enter_context(Supervisor.start(self._real(self.model.config)[0], clock=self.clock))
        self.wire, self.checker = Wire(self.sup, self.clock), Checker(self.sup, self.model)
        self._propose(config, self.model.revision, None)
        self.commit()
        self._follow_up()

    def step(self):
        self.seen["step"] += 1
        self.rng.choices(list(_STEPS), list(_STEPS.values()))[0](self)
        self._follow_up()
        if self.operator.random() < (0.1 if self.model.pin else 0.02):
            self.operator.choice((self.pin, self.unpin, self.unpin) if self.model.pin else (self.pin,))()
            self.checker.check()

    def pin(self):
        model, duration = self.model, self.operator.choice((1, 10, 100, 5000)) * TICK
        as_of = self.operator.choice((None, *[self.operator.randint(START, int(model.now))] * 2))
        if model.set_pin(model.now if as_of is None else as_of, duration):
            self.note("pin" if as_of is None else "pin of the past", as_of, duration)
            self.sup.pin(as_of, duration)
        else:
            self.note("nothing to pin")
            with pytest.raises(DataUnavailableError):
                self.sup.pin(as_of, duration)

    def unpin(self):
        self.note("unpin")
        self.sup.unpin()
        self.model.pin = None

    def note(self, what, *details):
        self.seen[what] += 1
        self.history.append(" ".join(map(str, (f"{self.model.now - START}s", what, *details))))

    def reconfigure(self):
        rng, revision = self.rng, self.model.revision
        expected = revision + (rng.choice((-1, 1)) if rng.random() < 0.08 else 0)
        self._propose(configs.edited(rng, self.model.config), expected, rng.choice((None, None, 40, 1000)))
        if rng.random() < 0.85:
            self.commit()

    def commit(self):
        if self.change is not None:
            self.wire.send(self.change.commit)
            self._committed()

    def cancel(self):
        """The candidate still reaches the supervisor actor."""
        if self.change is not None:
            self.note("cancelled")
            assert self.change.future.cancel()
            self.wire.send(self.change.commit)
            self.change = None

    def commit_slowly(self):
        """While a change waits for its views, a cache fails or delivers. It may then be cancelled."""
        self.rng.choice((self.change_data, self.change_data, self.hang_up))()
        self._collect()
        config = configs.edited(self.rng, self.model.config) | {"slurm": self.rng.choice(configs.SLURMS)}
        self._propose(config, self.model.revision, None)
        if self.change is None:
            return
        usual, self.wire.holding = self.wire.holding, (*self.wire.holding, messages.Built)
        self.wire.send(self.change.commit)
        self.wire.flush()
        waits, data = self._still_waits(), None
        if waits:
            self.note("waited for views")
            data = self._deliver_during_change()
        self.wire.holding = usual
        if waits and self.rng.random() < 0.3 and self._still_waits():
            self.note("cancelled")
            assert self.change.future.cancel()
            self.change = None
        for built in self.wire.take(messages.Built):
            self.wire.send(built)
        gone = self._committed() if self.change else ()
        if data is not None and data.tell_model.args[0] not in gone:
            data.tell_model()

    def _still_waits(self):
        """A failure can end the wait, by leaving the change with no view to build."""
        return not self.change.future.running() and not self.change.future.done()

    def _deliver_during_change(self):
        """A failure counts at once. Data is held until after the change, and is returned."""
        ids = [id for id, queue in self.under_way.items() if queue and self._settings(id)["kind"] == "rtr"]
        if not ids:
            return None
        report = self.under_way[self.rng.choice(ids)].popleft()
        message = report.messages[0]
        if isinstance(message, messages.EndOfData) and not message.data.records.vrps:
            self.under_way[message.source_id].appendleft(report)
            return None
        self.note("report during a change", message.source_id, type(message).__name__)
        self.wire.send(message)
        self.wire.flush()
        if isinstance(message, messages.EndOfData):
            return report
        return report.tell_model()

    def change_data(self):
        if (id := self._any_source()) is None:
            return
        place = self._place(id)
        if isinstance(place, Export):
            place.change(self.rng, self.model.now)
            self._refresh([id])
        else:
            was_up, serial, connected = place.up, place.server.serial, self._connected_to(place)
            place.change(self.rng)
            if was_up and place.server.serial != serial:
                self.wire.await_outcomes(connected)
            else:
                self._refresh(connected)
        self.note("new data", id, {kind: len(held) for kind, held in place.data.items()})

    def go_down(self):
        if (id := self._any_source()) is not None:
            self.note("down", id)
            self._place(id).go_down()
            self._refresh([id] if self.rng.random() < 0.8 else [])

    def come_up(self):
        for id in self.model.sources:
            if not (place := self._place(id)).up:
                self.note("up", id)
                place.come_up()
                self._refresh(self._connected_to(place) if isinstance(place, Cache) else [id])
                return

    def hang_up(self):
        cache = self.rng.choice(self.caches)
        connected = self._connected_to(cache)
        flush = self.rng.random() < 0.4 and all(self._settings(id)["max_version"] == 2 for id in connected)
        if connected:
            self.note("shutdown" if flush else "hang-up", *connected)
            (cache.announce_shutdown if flush else cache.server.drop_connections)()
            self.wire.await_outcomes(connected)
            self._collect(cut_off=connected, flush=flush)

    def refresh(self):
        self.note("refresh")
        self._refresh(list(self.model.sources))

    def accept(self):
        ids = sorted({id for _, id in self.model.incidents()} & self.model.sources.keys()) or [
            self._any_source()
        ]
        if (id := self.rng.choice(ids)) is not None:
            self.note("accept", id)
            self.sup.accept(id)
            self.model.accept(id)

    def crash(self):
        if (id := self._any_source()) is not None:
            self.note("crash", id)
            self._retire(id)
            self.wire.source_actor(id).stop()
            self.wire.flush()
            self.model.failed(id)

    def lag(self):
        """From now on, the reports of these sources arrive only one by one."""
        self.lagging = {id for id in IDS if self.rng.random() < 0.3}

    def deliver_late(self):
        if ids := [id for id, queue in self.under_way.items() if queue]:
            self.note("late report")
            self._deliver(self.rng.choice(ids))

    def deliver_retired(self):
        if self.retired:
            batch = self.retired.pop(self.rng.randrange(len(self.retired)))
            reused = batch[0].source_id in self.model.sources
            self.note("retired report, id in use" if reused else "retired report", batch[0].source_id)
            dropped = self.sup.get_status().dropped_messages
            for message in batch:
                self.wire.send(message)
            self.wire.settle()
            self.checker.check()
            assert self.sup.get_status().dropped_messages == dropped + len(batch)

    def pass_time(self):
        """It stops wherever the model expects something to fall due, and one tick before."""
        model, ticks = (
            self.model,
            self.rng.choices((1, 3, 10, 30, 100, 400, 4400), (30, 30, 15, 12, 6, 2, 1))[0],
        )
        end = model.now + ticks * TICK
        while model.now < end:
            due = min(model.next_moment(), end)
            before = due - due % TICK - TICK
            moment = before if model.now < before and due < end else due
            self.clock.advance(moment - model.now)
            active, pin = model.active, model.pin
            model.advance(moment)
            self.seen["pin ran out"] += pin is not model.pin
            self.note("time" if model.active == active else "time changed the group")
            self._follow_up()

    def _follow_up(self):
        """Let the sources finish, then deliver what is not lagging, in an order that keeps each one's."""
        self._collect()
        self.checker.check()
        self.seen.update(kind for kind, _ in self.model.incidents())
        while ids := [id for id, queue in self.under_way.items() if queue and self._is_prompt(id)]:
            self._deliver(self.rng.choice(ids))
            self.checker.check()

    def _is_prompt(self, id):
        return id not in self.lagging or len(self.under_way[id]) > 3

    def _deliver(self, id):
        report, active = self.under_way[id].popleft(), self.model.active
        for message in report.messages:
            self.wire.send(message)
        self.wire.settle()
        report.tell_model()
        self.note(report.tell_model.func.__name__, id, "->", self.model.active)
        self.seen["report changed the group"] += self.model.active != active

    def _collect(self, cut_off=(), flush=False):
        self.wire.come_to_rest()
        self.chatter = {id: list(last.values()) for id, last in self.wire.chatter.items()}
        reports = {}
        for message in self.wire.take(OUTCOMES):
            # A notify that crosses a refresh makes for two queries, with the same outcome.
            key = message.source_id, type(message)
            if key not in reports:
                reports[key] = Report([], self._truth(message, message.source_id in cut_off, flush))
                self.under_way[message.source_id].append(reports[key])
            reports[key].messages.append(message)

    def _truth(self, message, cut_off, flush):
        """The model is told what the cache or file really holds, never what the message says."""
        id, model = message.source_id, self.model
        place = self._place(id)
        assert isinstance(message, messages.SourceFailed) == (cut_off or not place.up), message
        if cut_off or not place.up:
            return partial(model.failed, id, flush)
        if isinstance(place, Cache):
            version = self._settings(id)["max_version"]
            return partial(model.synced, id, place.data_for(version), model.now, model.now + EXPIRE[version])
        if isinstance(message, messages.JsonUnchanged):
            return partial(model.read_again, id, place.edition)
        return partial(model.read, id, place.data, place.generated, model.now, place.edition)

    def _propose(self, config, expected, handover):
        try:
            real, transports = self._real(config)
        except ConfigurationError as error:
            assert "no group can supply" in str(error) or "quorum" in str(error)
            return self.note("cannot be met")
        revision = replace(self.sup.get_config().revision, revision=expected)
        message = ApplyConfig(real, revision, transports=transports, handover=handover)
        if self.change is not None:
            with pytest.raises(ResourceLimitError):
                self.sup.ask(message, block=False)
            return self.note("slot taken")
        future = self.sup.ask(message, block=False)
        commit, refusal = self.wire.await_commit(future), self.model.refusal(config, expected)
        if refusal is not None:
            if commit is not None:
                self.wire.send(commit)
            assert getattr(future.exception(PATIENCE), "code", None) == refusal
            return self.note(refusal)
        if config == self.model.config:
            assert commit is None
            assert (future.result().changed, future.result().snapshot_id) == (
                False,
                self.sup.snapshot().snapshot_id,
            )
            return self.note("no-op")
        assert commit is not None, future.exception()
        self.change = Change(config, handover, future, commit)
        return self.note("prepared")

    def _committed(self):
        """Returns the ids of the sources that it retired."""
        (config, handover, future, _), self.change, model = self.change, None, self.model
        receipt, queue_shape = future.result(PATIENCE), model.config["max_queued_events"]
        assert not future.cancel()
        added, removed, restarted = model.commit(config, handover)
        self.note("committed", *(".".join(change.path) for change in receipt.changes), f"handover={handover}")
        self.seen.update(f"effect {change.effect.name}" for change in receipt.changes)
        self.seen["handover"] += any(model.sources[id].inherited for id in restarted)
        assert (receipt.config_revision.revision, receipt.leaves_no_data) == (
            model.revision,
            model.active is None,
        )
        assert receipt.added_source_ids == tuple(added)
        assert receipt.removed_source_ids == tuple(removed)
        assert receipt.restarted_source_ids == tuple(restarted)
        for id in removed + restarted:
            self._retire(id)
        if config["max_queued_events"] != queue_shape:
            with pytest.raises(ResyncRequired):
                self.checker.subscription.get(PATIENCE)
            self.checker.subscribe()
        return removed + restarted

    def _retire(self, id):
        batch = [message for report in self.under_way[id] for message in report.messages]
        self.under_way[id].clear()
        self.retired = [*self.retired[-5:], batch + self.chatter[id]]

    def _real(self, config):
        real, transports = configs.real(config, self.rng, self.caches, self.exports)
        return replace(real, journal=self.journal), transports

    def _any_source(self):
        return self.rng.choice(sorted(self.model.sources) or [None])

    def _settings(self, id):
        return self.model.sources[id].settings

    def _place(self, id):
        settings = self._settings(id)
        return (
            self.caches[settings["place"]]
            if settings["kind"] == "rtr"
            else self.exports[id, settings["place"]]
        )

    def _connected_to(self, cache):
        sources = self.sup.get_status().sources
        return [id for id in sorted(sources) if self._place(id) is cache and sources[id].next_try is None]

    def _refresh(self, ids):
        for id in ids:
            self.sup.refresh(id)
        self.wire.await_outcomes(ids)


_STEPS = {
    Driver.reconfigure: 20,
    Driver.commit: 5,
    Driver.cancel: 3,
    Driver.commit_slowly: 5,
    Driver.change_data: 20,
    Driver.go_down: 5,
    Driver.come_up: 7,
    Driver.hang_up: 4,
    Driver.refresh: 3,
    Driver.crash: 1,
    Driver.accept: 2,
    Driver.lag: 3,
    Driver.deliver_late: 6,
    Driver.deliver_retired: 4,
    Driver.pass_time: 18,
}
