"""The actor that does all work that grows with the tables, so that the supervisor actor does none."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import assert_never

from rpki_supervisor.actors.base import Actor
from rpki_supervisor.actors.messages import Built, SupervisorMessage
from rpki_supervisor.model.memory import LARGE, return_free_memory
from rpki_supervisor.model.view import View
from rpki_supervisor.state.derivation import Step, derive, standby_groups, view_of
from rpki_supervisor.state.supervisor_state import SupervisorState
from rpki_supervisor.state.table_work import Results, TableWork


@dataclass(frozen=True, slots=True)
class Build:
    """Do the work on the tables that one derivation needs, beyond what is `known`."""

    state: SupervisorState
    step: Step
    known: Results
    with_standby: bool
    """Build the views of the groups that do not answer too."""


@dataclass(frozen=True, slots=True)
class TrimMemory:
    """Nothing is left to build for now, and the views that were replaced have been dropped."""


Job = Build | TrimMemory

_PAUSE_BEFORE_TRIMMING = 0.02
"""Handing memory back holds up other threads for milliseconds, so subscribers get their events first."""


class ViewBuilder(Actor[Job]):
    """It is given one `Build` at a time, and answers each."""

    def __init__(self, report: Callable[[SupervisorMessage], None]) -> None:
        super().__init__()
        self._report = report
        self._bytes_built = 0
        self._wanted = threading.Event()

    def send(self, message: Job) -> None:
        if not isinstance(message, TrimMemory):
            self._wanted.set()
        super().send(message)

    def handle(self, message: Job) -> None:
        if not isinstance(message, TrimMemory):
            self._wanted.clear()
        match message:
            case Build(state, step, known, with_standby):
                work = TableWork(known)
                derived = derive(state, step, work)
                for group in standby_groups(derived) if with_standby else ():
                    view_of(derived, group, work)
                built = {key: result for key, result in work.used.items() if key not in known}
                self._bytes_built += sum(r.value.nbytes for r in built.values() if isinstance(r.value, View))
                self._report(Built(work.used, state.incarnations))
            case TrimMemory():
                if self._bytes_built > LARGE and not self._wanted.wait(_PAUSE_BEFORE_TRIMMING):
                    self._bytes_built = 0
                    return_free_memory()
            case _:
                assert_never(message)
