"""What a change of ROAs would do, for the `check` command, the HTTP API and the status page alike.

A ROA is read here as people write it, so all three take the same input and refuse it in the same words.
Nothing is changed or kept.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.records import Vrp, vrp_of_roa
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.tables.dataset import Delta
from rpki_supervisor.model.validate.watch import RouteChanges, WatchedRoutes


class TypedRoa(NamedTuple):
    """A ROA as it was given, before it is checked."""

    prefix: str
    asn: int | str
    max_length: int | None = None


class Supposition:
    """A snapshot, and the same snapshot without some ROAs and with others.

    Without a max length, a ROA allows only its own prefix. If there is no such ROA to remove, those for the
    same prefix and AS are meant. Raises `InvalidInputError`, or `DataUnavailableError` without VRPs.
    """

    def __init__(self, before: Snapshot, add: Sequence[TypedRoa], remove: Sequence[TypedRoa]) -> None:
        self.before, self._vrps = before, before.vrps
        self.added = _each(add, "add", lambda roa: [vrp_of_roa(*roa)])
        self.removed = _each(remove, "remove", self._present)
        self.after = before.with_changes(self.added, self.removed)

    def effect_on(self, watched: WatchedRoutes) -> RouteChanges:
        """The routes whose verdict would change."""
        return watched.between(self.before.view, self.after.view, self._delta)

    @cached_property
    def _delta(self) -> Delta:
        return self.before.diff(self.after)

    def _present(self, roa: TypedRoa) -> list[Vrp]:
        wanted = vrp_of_roa(*roa)
        if wanted in self._vrps:
            return [wanted]
        covering = self._vrps.covering(wanted.prefix)
        others = [vrp for vrp in covering if (vrp.prefix, vrp.asn) == (wanted.prefix, wanted.asn)]
        if others and roa.max_length is None:
            return others
        instead = f" with that max length, only {', '.join(map(str, others))}" if others else " to remove"
        raise InvalidInputError(f"there is no ROA for {wanted.prefix} and AS{wanted.asn}{instead}")


def _each(roas: Sequence[TypedRoa], verb: str, vrps_of: Callable[[TypedRoa], Iterable[Vrp]]) -> list[Vrp]:
    vrps: list[Vrp] = []
    for row, roa in enumerate(roas):
        try:
            vrps += vrps_of(roa)
        except InvalidInputError as error:
            place = f" (number {row + 1} of the {len(roas):,} ROAs to {verb})" if len(roas) > 1 else ""
            raise InvalidInputError(f"{error}{place}") from None
    return vrps
