"""The views that exist, each under the recipe that it was built from."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from rpki_supervisor.actors.supervisor.world import SupervisorState
from rpki_supervisor.model.selection import GroupState
from rpki_supervisor.model.slurm.rules import Slurm
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.view import NO_VIEW, View

_BATCH_RECORDS = 100_000
"""Small views are built together: each answer of the builder costs a pass over all sources."""


@dataclass(frozen=True, slots=True)
class ViewSpec:
    """Recipes of the same table objects and equal rules are equal, so a renewal needs no new view."""

    tables: tuple[tuple[int, int, int], ...]
    slurm: Slurm | None
    inputs: tuple[Dataset, ...] = field(compare=False)
    """Keeps the tables alive, and so their ids unique."""
    group: str = field(compare=False)
    incarnations: frozenset[int] = field(compare=False)


def recipe_of(group: str, standing: GroupState, slurm: Slurm | None) -> ViewSpec:
    inputs = tuple(member.data.records.only(member.classes) for member in standing.members)
    tables = tuple((id(records.vrps), id(records.router_keys), id(records.aspas)) for records in inputs)
    return ViewSpec(
        tables, slurm, inputs, group, frozenset(member.incarnation for member in standing.members)
    )


def recipes_of(world: SupervisorState) -> Iterator[ViewSpec]:
    """One for each usable group, the active one's first."""
    groups = sorted(world.selection.groups.items(), key=lambda item: item[0] != world.selection.active)
    return (recipe_of(id, standing, world.config.slurm) for id, standing in groups if standing.usable)


class Views:
    """The supervisor actor's own."""

    def __init__(self) -> None:
        self._views: dict[ViewSpec, View] = {}

    def add(self, recipe: ViewSpec, view: View) -> None:
        self._views[recipe] = view

    def of(self, world: SupervisorState) -> tuple[View, ...]:
        """The views of `world` that are built."""
        return tuple(self._views[recipe] for recipe in recipes_of(world) if recipe in self._views)

    def active(self, world: SupervisorState) -> View | None:
        """The view that answers in `world`; None if it is not built yet."""
        return NO_VIEW if world.active is None else self._views.get(next(recipes_of(world)))

    def complete(self, world: SupervisorState) -> bool:
        return all(recipe in self._views for recipe in recipes_of(world))

    def plan(self, worlds: Iterable[SupervisorState]) -> tuple[ViewSpec, ...]:
        """The first recipes of `worlds` that are not built. Views that none of them needs are dropped."""
        wanted = [recipe for world in worlds for recipe in recipes_of(world)]
        missing = [recipe for recipe in wanted if recipe not in self._views]
        # A group's last view stays until its successor exists, which is then built from it.
        unfinished = {recipe.group for recipe in missing}
        last = {recipe.group: recipe for recipe in self._views if recipe.group in unfinished}
        kept = {*wanted, *last.values()}
        self._views = {recipe: view for recipe, view in self._views.items() if recipe in kept}
        return tuple(_batch(dict.fromkeys(missing)))

    def known(self) -> tuple[tuple[ViewSpec, View], ...]:
        """Oldest first."""
        return tuple(self._views.items())


def _batch(recipes: Iterable[ViewSpec]) -> Iterator[ViewSpec]:
    records = 0
    for number, recipe in enumerate(recipes):
        records += sum(dataset.size for dataset in recipe.inputs)
        if number and records > _BATCH_RECORDS:
            return
        yield recipe


def related(recipe: ViewSpec, known: Sequence[tuple[ViewSpec, View]]) -> list[View]:
    """All of `known`, the newest of the recipe's own group first."""
    newest_first = reversed(known)
    return [view for _, view in sorted(newest_first, key=lambda item: item[0].group != recipe.group)]
