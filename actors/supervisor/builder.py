"""The actor that does all work that grows with the tables, so that the supervisor actor does none."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import assert_never

from rpki_supervisor.actors.base import Actor
from rpki_supervisor.actors.messages import Built, Pruned, SupervisorMessage
from rpki_supervisor.actors.supervisor.views import ViewSpec, related
from rpki_supervisor.model.freshness import pruned
from rpki_supervisor.model.memory import LARGE, return_free_memory
from rpki_supervisor.model.source_state import SourceData
from rpki_supervisor.model.view import View, build_view


@dataclass(frozen=True, slots=True)
class Build:
    recipes: tuple[ViewSpec, ...]
    known: tuple[tuple[ViewSpec, View], ...]
    """The views that exist, oldest first."""


@dataclass(frozen=True, slots=True)
class Prune:
    source_id: str
    incarnation: int
    data: SourceData
    now: float


@dataclass(frozen=True, slots=True)
class TrimMemory:
    """Nothing is left to build for now, and the views that were replaced have been dropped."""


Job = Build | Prune | TrimMemory

_PAUSE_BEFORE_TRIMMING = 0.02
"""Handing memory back holds up other threads for milliseconds, so subscribers get their events first."""


class ViewBuilder(Actor[Job]):
    """It is given one `Build` or `Prune` at a time, and answers each."""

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
            case Build(recipes, known):
                views = list(known)
                for recipe in recipes:
                    view = build_view(recipe.inputs, recipe.slurm, related(recipe, views))
                    self._bytes_built += view.nbytes
                    views.append((recipe, view))
                self._report(Built(tuple(views[len(known) :])))
            case Prune(source_id, incarnation, data, now):
                self._report(Pruned(source_id, incarnation, data, pruned(data, now)))
            case TrimMemory():
                if self._bytes_built > LARGE and not self._wanted.wait(_PAUSE_BEFORE_TRIMMING):
                    self._bytes_built = 0
                    return_free_memory()
            case _:
                assert_never(message)
