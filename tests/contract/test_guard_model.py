"""The derivation and the store against the model, with validators that are wrong in every way.

No thread or socket is involved, so this takes many more steps than the test of the actors, and can afford to
take out each rule in turn. All sizes are a tenth of the real ones, including the size from which sets are
compared. RPKI_MODEL_STEPS asks for a longer run, and RPKI_MODEL_SEED for another.
"""

import inspect
import os
import random
import textwrap
from collections import Counter, deque
from copy import deepcopy
from dataclasses import replace
from functools import cache
from math import inf
from types import SimpleNamespace

import pytest

from rpki_supervisor import Aspa, ConfigurationError, Dataset, Vrp
from rpki_supervisor.actors.messages import Accept, EndOfData, JsonLoaded, SourceFailed
from rpki_supervisor.actors.outputs.store_content import Identities, content_of
from rpki_supervisor.actors.state_publisher import Published
from rpki_supervisor.actors.supervisor.pending_updates import PendingUpdates
from rpki_supervisor.actors.supervisor.publishing import numbered_snapshot
from rpki_supervisor.config.schema.diff import diff_config
from rpki_supervisor.model import view
from rpki_supervisor.model.revision import ConfigRevision
from rpki_supervisor.remote.shared_state import adopt, brought_up_to_date, copy_of, nothing_yet, reader_status
from rpki_supervisor.state import derivation, groups, rules, selection, stored, warm_start
from rpki_supervisor.state.bindings import Bindings
from rpki_supervisor.state.derivation import Step, derive, expiries_due
from rpki_supervisor.state.pin import Pin, pinned_view
from rpki_supervisor.state.reporting import status_of
from rpki_supervisor.state.sources import freshness, guard
from rpki_supervisor.state.sources.freshness import Arrival, with_record_expiry
from rpki_supervisor.state.sources.source_data import DocumentDate, DocumentInfo, SourceData
from rpki_supervisor.state.supervisor_state import Candidate, before_start, reconfigured
from rpki_supervisor.state.table_work import TableWork
from rpki_supervisor.store.moments import Moment
from rpki_supervisor.store.writer import StoreWriter
from rpki_supervisor.testing import ManualClock
from tests.contract import configs, model, model_of_source
from tests.contract.checks import check_status, plain
from tests.contract.model import Model, sources_of
from tests.contract.outside import IDS, TICK
from tests.support.stores import MemoryBackend

STEPS = int(os.environ.get("RPKI_MODEL_STEPS", 600))
SEED = int(os.environ.get("RPKI_MODEL_SEED", 0))
STEPS_PER_SEED, START = 50, 1_800_000_000

POOL = [(f"10.{n >> 8}.{n & 255}.0/24", 24, 0 if n % 37 == 5 else 65000 + n % 7) for n in range(2000)]
AS0 = [(f"172.16.{n}.0/24", 32, 0) for n in range(15)]
MISTAKE = [(f"172.17.{n}.0/24", 24, 64999) for n in range(20)]
ASPAS = [(customer, provider) for customer in (64496, 64497, 64498) for provider in (64510, 64511)]
FAULTS = (
    *("none",) * 5,
    *("stuck", "stuck", "down", "adds AS0", "adds a mistake", "is late", "is late"),
    *(("loses", size) for size in (1, 5, 5, 10, 20, 25, 60, 120, 2000)),
)
GUARDS = [guard | {"max_loss": guard["max_loss"] // 10} for guard in configs.GUARDS]
_vrp = cache(Vrp)


@pytest.fixture(autouse=True)
def at_a_tenth(monkeypatch):
    for module in (rules, guard, groups, derivation, freshness):
        monkeypatch.setattr(module, "LARGE_SET", 100)
    for module in (model, model_of_source):
        monkeypatch.setattr(module, "LARGE", 100)


class Driver:
    """One supervisor's pure parts, fed by validators that follow one changing RPKI, each in its own way."""

    def __init__(self, rng):
        self.rng, self.clock, self.seen, self.history = rng, ManualClock(START), Counter(), deque(maxlen=40)
        self.truth, self.unused, self.aspas = POOL[:200], iter(POOL[200:]), ASPAS[:4]
        self.faults, self.sent = {id: rng.choice((*FAULTS, *["none"] * 20)) for id in IDS}, {}
        self.backend, self.reader, self.copy, self.compared = MemoryBackend(), nothing_yet(""), None, {}
        self.writer, self.results = StoreWriter(self.backend, "store", pytest.fail), {}
        self.model = Model(self._first_config(), START)
        self._start()
        self.sync_all()

    def _first_config(self):
        rng, config = self.rng, configs.first(random.Random(0)) | {"groups": {}}
        config["guard"] = rng.choice(GUARDS[:1] + GUARDS)
        layout = rng.choice(("a", "a b", "a b", "a b", "a b c", "ab c", "ab", "abc d", "abc", "abe c"))
        for priority, ids in enumerate(layout.split()):
            sources = {id: _settings(rng, id) for id in ids}
            group = {"priority": priority, "failback_delay": 60, "partial": False, "sources": sources}
            if priority and rng.random() < 0.3:
                group["partial"], self.faults[ids[0]] = True, ("loses", 120)
            config["groups"][f"g{priority}"] = group | {"quorum": 2 if ids == "abc" else 1}
        return config

    def _real(self, config):
        caches = [SimpleNamespace(server=SimpleNamespace(host="127.0.0.1", port=port)) for port in (1, 2)]
        exports = {(id, n): SimpleNamespace(path=f"/{id}{n}.json") for id in IDS for n in (0, 1)}
        return configs.real(config, self.rng, caches, exports)[0]

    def _commit(self, config, handover=None):
        state, diff = self.state, diff_config(self.state.config, config)
        lists = diff.changes, diff.added, diff.removed, diff.replaced
        candidate = Candidate(config, Bindings(), state.revision, state.revision.next(), *lists, handover)
        return reconfigured(state, candidate, 1 + max(state.incarnations, default=0), Step.at(self.clock))

    def _start(self):
        config = self._real(self.model.config)
        self.state = before_start(config, ConfigRevision("store", f"e{self.seen['restart']}", 1))
        self.state, step = self._commit(config)
        self.updates, self.identities = PendingUpdates({}), Identities()
        self.writer.open(lambda found: self.identities.matching(self.state, found))
        if (holds := self.writer.holds).head is not None:
            found, moment = self.identities.stored_ids, Moment.of(self.clock)
            self.state = warm_start.warmed(self.state, holds.head, found, holds.records, moment)
        self._settle(step)

    def _settle(self, step=None):
        """What the supervisor actor does, with all work on the tables done at once."""
        work = TableWork(self.results)
        while True:
            self.state = derive(self.state, step or Step.at(self.clock), work)
            self.updates.published() if step and (step.updates or step.accepted) else None
            if step is None:
                self.updates.stage(expiries_due(self.state, self.clock.now()))
                if (step := self.updates.staged_step(Step.at(self.clock))) is None:
                    break
            else:
                step = None
        self.results = work.used

    def note(self, what, *details):
        self.seen[what] += 1
        self.history.append(" ".join(map(str, (f"{self.model.now - START}s", what, *details))))

    def check(self):
        snapshot = numbered_snapshot(self.state, 1, self.clock)
        self._check("supervisor", status_of(self.state, snapshot, self.clock), snapshot)
        self.seen.update(kind for kind, _ in self.model.incidents())
        self.seen["hold"] += bool(snapshot.held)

    def _check(self, who, status, snapshot):
        check_status(status, self.model)
        expected = self.model.view()
        if self.compared.get(who) != (snapshot.view, expected):
            self.compared[who] = snapshot.view, expected
            assert snapshot.capabilities == expected.keys()
            assert plain(snapshot.view.records) == {kind: held for kind, held in expected.items() if held}

    def _report(self, report):
        source = self.updates.take(
            report, self.state.sources[report.source_id], self.state.config, self.clock.now()
        )
        self.state = self.state.with_source(report.source_id, source)
        self._settle()

    def _data_of(self, id):
        fault, now = self.faults[id], self.model.now
        if fault == "stuck" and id in self.sent:
            return self.sent[id]
        vrps = (
            self.truth[:2] + MISTAKE[:1]
            if id == "e"
            else self.truth[fault[1] * (fault[0] == "loses") :]
            if isinstance(fault, tuple)
            else self.truth
        )
        vrps = dict.fromkeys(vrps + {"adds AS0": AS0, "adds a mistake": MISTAKE}.get(fault, []), inf)
        if self.model.sources[id].settings["kind"] == "json" and self.rng.random() < 0.15:
            soon = now - now % TICK + 20 * TICK + 3 * IDS.index(id) + 3
            vrps |= dict.fromkeys(list(vrps)[: self.rng.choice((2, 20))], soon)
        return {"vrps": vrps, "aspas": dict.fromkeys(self.aspas[isinstance(fault, tuple) * 2 :], inf)}

    def sync(self, id=None):
        id = id or self.rng.choice(sorted(self.model.sources))
        model, now, source = self.model, self.clock.now(), self.state.sources[id]
        self.note("sync", id, self.faults[id])
        if self.faults[id] == "down":
            self._report(SourceFailed(id, source.incarnation, "down"))
            model.failed(id)
            return self.check()
        data = self.sent[id] = self._data_of(id)
        vrps = [_vrp(*vrp) if at == inf else Vrp(*vrp, expires=at) for vrp, at in data["vrps"].items()]
        records = Dataset.of([*vrps, *(Aspa(c, [p]) for c, p in data["aspas"])]).only(data)
        if model.sources[id].settings["kind"] == "rtr":
            expire = self.rng.choice((7200, 7200, 7200, 2400))
            self._report(EndOfData(id, source.incarnation, SourceData(records, now, now + expire)))
            model.synced(id, data, model.now, model.now + expire)
        else:
            generated = max(
                model.now
                - model.now % TICK
                - (self.rng.choice((4000, 5000, 8000)) if self.faults[id] == "is late" else 0),
                model.sources[id].generated,
            )
            info = DocumentInfo(DocumentDate("", generated, "stated"), "", "", 0, START)
            self._report(
                JsonLoaded(
                    id, source.incarnation, with_record_expiry(Arrival(records, info, 0, ()), model.now)
                )
            )
            model.read(id, data, generated, model.now, None)
        return self.check()

    def sync_all(self):
        for id in self.rng.sample(sorted(self.model.sources), len(self.model.sources)):
            self.sync(id)

    def change_rpki(self):
        adding, gone = self.rng.choice(
            ((1, 0),) * 5 + ((1, 1), (0, 1), (0, 4), (0, 15), (6, 0), (30, 0), (15, 15))
        )
        gone = gone if len(self.truth) > 170 else 0
        self.truth = self.truth[gone:] + [next(self.unused) for _ in range(adding)]
        self.aspas = (
            [pair for pair in ASPAS if self.rng.random() < 0.7] if self.rng.random() < 0.2 else self.aspas
        )
        self.note("rpki", f"+{adding} -{gone}")
        self.sync_all() if self.rng.random() < 0.7 else self.sync()

    def change_fault(self):
        id = self.rng.choice(sorted(self.model.sources))
        self.faults[id] = self.rng.choice(FAULTS)
        self.sync(id)

    def pass_time(self, ticks=None, with_reader=False):
        model, ticks = self.model, ticks or self.rng.choice((1, 3, 20, 40, 60, 90, 90, 170, 200))
        end = model.now - model.now % TICK + TICK * ticks
        while model.now < end:
            moment = min(model.next_moment(), end)
            self.clock.advance(moment - model.now)
            model.advance(moment)
            self._settle()
            self.note("time")
            self.check()
            if with_reader:
                self.reader = brought_up_to_date(self.reader, self.clock)
                self._check("reader", reader_status(self.reader, None, self.clock), self.reader.snapshot)
        self.sync_all() if self.rng.random() < 0.7 else None

    def pass_ordinary_hours(self):
        """One validator may get stuck, and many ROAs may be revoked, while the RPKI slowly grows."""
        id = self.rng.choice(sorted(self.model.sources))
        self.faults[id] = self.rng.choice(("stuck", "stuck", "none"))
        if len(self.truth) > 190 and self.rng.random() < 0.5:
            self.truth = self.truth[60:]
        for _ in range(3):
            self.truth = [*self.truth, next(self.unused)]
            self.sync_all()
            self.pass_time(ticks=130)

    def come_back_late(self):
        """A validator is down for a while, and then serves an export from the time when it went down."""
        id = self.rng.choice(sorted(self.model.sources))
        for self.faults[id], ticks in (("down", 200), ("is late", 5)):
            self.sync_all()
            self.pass_time(ticks)

    def accept(self):
        id = self.rng.choice(sorted(self.model.sources))
        self.note("accept", id)
        self.updates.accept(Accept(id, self.clock.now(), SimpleNamespace(set=lambda: None)))
        self._settle()
        self.model.accept(id)

    def pin(self, duration):
        """Restarts and readers of the store have to follow it."""
        if self.model.set_pin(self.model.now, duration):
            self.note("pin", duration)
            now, old = self.clock.now(), numbered_snapshot(self.state, 1, self.clock)
            pin = Pin(pinned_view(old.view), now + duration, "the test", self.clock.wall(), None, old.group)
            self.state = replace(self.state, pin=pin)
            self._settle()

    def reconfigure(self):
        rng, config = self.rng, deepcopy(self.model.config)
        group = rng.choice(list(config["groups"].values()))
        source = rng.choice(list(group["sources"].values()))
        match edit := rng.choice(
            ("quorum", "partial", "guard", "priority", "supplement", "place", "allow_empty")
        ):
            case "quorum":
                group["quorum"] = rng.randint(1, len(group["sources"]))
            case "partial":
                group["partial"] ^= True
            case "guard":
                config["guard"] = rng.choice(GUARDS)
            case "priority":
                group["priority"] = max(other["priority"] for other in config["groups"].values()) + 1
            case "supplement":
                source["supplement"] = not source["supplement"] and rng.random() < 0.3
            case _:
                source[edit] = type(source[edit])(not source[edit])
        try:
            real = self._real(config)
        except ConfigurationError:
            return
        if config != self.model.config and not self.model.refusal(config, self.model.revision):
            handover = rng.choice((None, None, 1000))
            self.note("reconfigure", edit, handover, sources_of(config).keys())
            self.state, step = self._commit(real, handover)
            self._settle(step)
            self.model.commit(config, handover)
            self._write()

    def _write(self):
        published = Published(self.state, numbered_snapshot(self.state, 1, self.clock))
        self.writer.write(content_of(published, self.identities, {}), Moment.of(self.clock))

    def restart(self):
        self.note("restart")
        self._write()
        self.writer.close()
        self._start()
        self.model.restart()

    def read_the_store(self):
        """The reader answers as the writer does, and goes on doing so while time passes without a write."""
        self.note("reader")
        self._write()
        self.copy = copy_of(self.backend.read, self.copy)
        self.reader = adopt(self.copy, self.reader, self.clock)
        self._check("reader", reader_status(self.reader, None, self.clock), self.reader.snapshot)
        self.pass_time(with_reader=True)


def _settings(rng, id):
    common = {"place": 0, "allow_empty": False, "supplement": None}
    if id != "e" and rng.random() < 0.6:
        return common | {"kind": "rtr"}
    max_age, stale_after = (None, None) if id == "e" else (86400, 7200)
    return common | {"kind": "json", "max_age": max_age, "stale_after": stale_after, "ignore_expiry": False}


_STEPS = {
    Driver.sync: 6,
    Driver.change_rpki: 20,
    Driver.change_fault: 16,
    Driver.pass_time: 16,
    Driver.pass_ordinary_hours: 2,
    Driver.come_back_late: 1,
    Driver.accept: 3,
    Driver.reconfigure: 5,
    Driver.restart: 3,
    Driver.read_the_store: 4,
}


def run(seed, steps=STEPS_PER_SEED):
    driver, operator = Driver(random.Random(seed)), random.Random(f"pins {seed}")
    try:
        for _ in range(steps):
            driver.rng.choices(list(_STEPS), list(_STEPS.values()))[0](driver)
            if operator.random() < 0.02:
                driver.pin(operator.choice((20, 300)) * TICK)
            driver.check()
    except BaseException as error:
        error.add_note("\n".join([f"seed {seed}, with {driver.model.config}, after:", *driver.history]))
        raise
    return driver.seen


@pytest.mark.timeout(120 + STEPS // 5)
def test_the_derivation_does_what_the_model_does():
    seen = sum((run(seed) for seed in range(SEED, SEED + STEPS // STEPS_PER_SEED)), Counter())
    print(dict(seen))
    assert {"loss", "hold", "collapse", "short", "frozen", "accept", "restart", "reader"} <= seen.keys()


# Each rule is taken out by an edit of its source. The seed is the one that notices soonest.
RULES = {
    "a drop is a loss": (0, guard.reviewed, "if not hour or not", "if True or not"),
    "withdrawals are held": (0, guard.reviewed, "to_hold = withdrawn if", "to_hold = NOTHING if"),
    "a held record keeps its deadline": (
        1,
        guard.reviewed,
        "to_hold, old.confirmed_until,",
        "to_hold, at + WEEK,",
    ),
    "a held record keeps its expiry": (0, guard.reviewed, "added, utc_offset)", "added, None)"),
    "new records are not held": (0, guard.reviewed, "minus(removed, history.new.after(at))", "removed"),
    "new records raise no highest count": (
        1,
        guard.reviewed,
        "history.established(left_at)",
        "history.count",
    ),
    "records that return are not new": (10, guard._remembering, "history.withdrawn.after(now)", "NOTHING"),
    "expiry confirms nothing": (35, guard.reviewed, "removed if utc_offset is None", "removed if True"),
    "AS0 is not counted": (0, guard.reviewed, "count_without_as0(added.vrps)", "len(added.vrps)"),
    "a collapse is refused": (0, guard.is_collapse, "highest / 2", "0"),
    "accept ends a loss": (0, guard.accepted, "without_loss(history, ACCEPTED)", "history"),
    "accept applies a collapse": (0, derivation._accepted, "if refused is None or", "if True or"),
    "recovery ends a loss": (
        0,
        derivation._aged,
        "not rules.guard.is_loss(history.count, loss.highest)",
        "False",
    ),
    "a hold ends": (2, derivation._aged, "elif loss.held.size and", "elif False and"),
    "another source confirms a loss": (0, derivation._compared, "other != id and any(taken_back)", "False"),
    "a loss outlasts its hold": (1, derivation._compared, "for table in covering", "for table in ()"),
    "and a failure of the spare": (31, derivation._compared, "until > loss.since", "until == math.inf"),
    "a retraction confirms a loss": (19, guard.confirms, "[withdrawn, retracted]", "[withdrawn]"),
    "a handover keeps the history": (
        47,
        derivation._updated,
        "elif source.from_elsewhere",
        "elif source.inherited",
    ),
    "a source can be frozen": (1, guard.is_left_behind, "missed < MISSED_ADDITIONS", "True"),
    "a group can be short": (1, selection._compared, "if group.partial or", "if True or"),
    "a partial group is not short": (3, selection._compared, "if group.partial or", "if"),
    "nor is one that is level with a third": (2, selection._compared, "is_level = True", "pass"),
    "nor is one that another has outgrown": (
        1,
        selection._compared,
        "level_at.setdefault(id, other.served)",
        "pass",
    ),
    "accept counts as level": (7, selection._compared, "if is_accepted", "if False"),
    "a stale or frozen group makes none short": (
        3,
        groups.group_state,
        "if voters[id].is_current(now)",
        "",
    ),
    "a suspect group yields only to a full one": (19, selection.select, "states[active].suspect", "False"),
    "or to a preferred one": (14, selection.select, "id in preferred or", ""),
    "a failback waits for current data": (6, selection.select, "math.inf if too_old else", ""),
    "healthy sources are level with the view": (
        3,
        groups.group_state,
        "guard.falls_short(own, count)",
        "False",
    ),
    "a needed source stays": (3, groups.group_state, "not guard.falls_short(kept, had)", "True"),
    "a supplement has no vote": (4, rules._group_rules, "source.id in supplements", "False"),
    "a record needs a quorum": (1, view._elected, "if quorum == 1", "if True"),
    "the quorum is never lowered": (1, groups._with_quorum, "count >= quorum", "count"),
    "a loss is stored": (1, stored._restored_history, "loss=loss", "loss=None"),
    "being level is stored": (1, stored.restored_group, "level_at=group.level_at", "level_at={}"),
}


def without_rule(rule):
    """The function, and its code with the rule taken out."""
    _, function, old, new = RULES[rule]
    source, scope = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(old) == 1
    exec(source.replace(old, new), function.__globals__, scope)
    return function, scope[function.__name__].__code__


@pytest.mark.parametrize("rule", RULES)
def test_it_notices_when_a_rule_is_taken_out(rule, monkeypatch):
    function, code = without_rule(rule)
    monkeypatch.setattr(function, "__code__", code)
    with pytest.raises(AssertionError) as failure:
        for seed in range(RULES[rule][0], RULES[rule][0] + 200):
            run(seed)
    assert failure.traceback[-1].name in ("check_status", "_check")
