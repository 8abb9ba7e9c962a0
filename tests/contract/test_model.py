"""The real actors against the model. RPKI_MODEL_STEPS asks for a longer run, RPKI_MODEL_SEED for another."""

import os
from collections import Counter

import pytest

from rpki_supervisor.actors.outputs import recorder
from rpki_supervisor.actors.reconfigure import preparation
from rpki_supervisor.actors.supervisor import supervisor_actor as supervisor
from rpki_supervisor.state import groups
from tests.contract.driver import run
from tests.contract.wire import OUTCOMES

STEPS = int(os.environ.get("RPKI_MODEL_STEPS", 1200))
SEED = int(os.environ.get("RPKI_MODEL_SEED", 0))
STEPS_PER_SEED = 400

_EFFECTS = [
    "ADD",
    "REMOVE",
    "REGROUP",
    "REPLACE",
    "FRESHNESS",
    "RETUNE",
    "DEFAULTS",
    "TIMEOUTS",
    "LIMITS",
    "SLURM",
]
WORTH_SEEING = {
    *(f"effect {name}" for name in _EFFECTS),
    *("no-op", "configuration_conflict", "restart_required", "resource_limit", "slot taken", "cancelled"),
    *("handover", "report during a change", "late report", "retired report", "retired report, id in use"),
    *("shutdown", "crash", "time changed the group", "report changed the group"),
    *("accept", "loss", "collapse", "short"),
    *("pin", "pin of the past", "unpin", "past moment"),
}


@pytest.mark.timeout(120 + STEPS // 10)
def test_the_actors_do_what_the_model_does(tmp_path):
    seen = Counter()
    for seed, done in enumerate(range(0, STEPS, STEPS_PER_SEED), SEED):
        seen += run(seed, min(STEPS_PER_SEED, STEPS - done), tmp_path)
    print(dict(sorted(seen.items())))
    if SEED == 0 and STEPS >= 1200:
        assert not WORTH_SEEING - set(seen)


def test_a_seed_gives_the_same_run(tmp_path):
    assert run(3, 100, tmp_path) == run(3, 100, tmp_path)


def disagreement(tmp_path):
    """The names of the functions on the way to the first failed check."""
    with pytest.raises(AssertionError) as failure:
        for seed in range(5):
            run(seed, STEPS_PER_SEED, tmp_path)
    return [entry.name for entry in failure.traceback]


def test_it_notices_when_incarnations_are_not_checked(tmp_path, monkeypatch):
    is_current = supervisor.SupervisorActor._is_current

    def goes_by_id_alone(self, message):
        if is_current(self, message):
            return True
        let_in = isinstance(message, OUTCOMES) and message.source_id in self._state.sources
        self._dropped += let_in  # so that a wrong state gives it away, and not the count
        return let_in

    monkeypatch.setattr(supervisor.SupervisorActor, "_is_current", goes_by_id_alone)
    assert " deliver_retired check" in " ".join(disagreement(tmp_path))


def test_it_notices_when_revisions_are_not_checked(tmp_path, monkeypatch):
    for module in (preparation, supervisor):
        monkeypatch.setattr(module, "check_revision", lambda expected, current: None)
    assert disagreement(tmp_path)[-2:] == ["reconfigure", "_propose"]


def test_it_notices_when_the_journal_misses_a_change(tmp_path, monkeypatch):
    update_of = recorder.update_of

    def without_changes_of_group_alone(step):
        update = update_of(step)
        return update if update and (update.entry.delta or step.reason != "failover") else None

    monkeypatch.setattr(recorder, "update_of", without_changes_of_group_alone)
    assert "check_the_past" in disagreement(tmp_path)


def test_it_notices_another_rule_of_health(tmp_path, monkeypatch):
    """`test_guard_model.py` takes out each of the guard's rules."""
    monkeypatch.setattr(groups, "UNION_GRACE", 0)
    assert {"check", "check_status"} >= {disagreement(tmp_path)[-1]}
