"""The actor that does all work that grows with the tables, so that the supervisor actor does none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import assert_never

from rpki_supervisor.actors.base import Actor
from rpki_supervisor.actors.messages import Built, News, Pruned
from rpki_supervisor.actors.views import Recipe
from rpki_supervisor.model.freshness import pruned
from rpki_supervisor.model.source_state import SourceData
from rpki_supervisor.model.view import View, build_view


@dataclass(frozen=True, slots=True)
class Build:
    recipe: Recipe
    known: tuple[View, ...]


@dataclass(frozen=True, slots=True)
class Prune:
    source_id: str
    incarnation: int
    data: SourceData
    now: float


class ViewBuilder(Actor[Build | Prune]):
    """It is given one job at a time, and answers each."""

    def __init__(self, report: Callable[[News], None]) -> None:
        super().__init__()
        self._report = report

    def handle(self, message: Build | Prune) -> None:
        match message:
            case Build(recipe, known):
                self._report(Built(recipe, build_view(recipe.inputs, recipe.slurm, known)))
            case Prune(source_id, incarnation, data, now):
                self._report(Pruned(source_id, incarnation, data, pruned(data, now)))
            case _:
                assert_never(message)
