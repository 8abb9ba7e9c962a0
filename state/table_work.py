"""Remembered results of the work that grows with the tables.

The supervisor actor must never do such work, or a failover would queue behind it. Yet the derivation of a
snapshot should be written once, as ordinary code. So the derivation asks a `TableWork` for every costly
result. The supervisor actor's instance raises `NotBuilt` when it does not have one. The builder then runs
the same derivation with an instance that may build, and hands the results back. Readers of the store and
the command line always use an instance that may build.

A result is remembered under its function and its arguments, and tables count by identity. The arguments
must therefore never include the present time, or the second run would not find what the first has built.
"""

from collections.abc import Callable, Hashable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.tables.record_table import RecordTable
from rpki_supervisor.model.tables.vrp_table import VrpTable

T = TypeVar("T")


class NotBuilt(Exception):
    """The derivation needs a result that the builder has yet to make."""


class Result(NamedTuple):
    function: Callable[..., Any]
    owner: str | None
    arguments: tuple[Any, ...]
    """They are kept so that the tables stay alive, and with that their `id` stays unique."""
    value: Any


Results = Mapping[Hashable, Result]
"""The oldest result comes first."""

NO_RESULTS: Results = MappingProxyType({})


class TableWork:
    """One thread uses an instance for a few derivations, and then takes its results on to the next."""

    def __init__(self, known: Results = NO_RESULTS, *, may_build: bool = True) -> None:
        self._known, self._may_build = known, may_build
        self._missed: set[tuple[Callable[..., Any], str | None]] = set()
        self.used: dict[Hashable, Result] = {}
        """The results that were asked for, whether they were known or built."""

    def of(self, function: Callable[..., T], *arguments: Any, **extras: Any) -> T:
        """The value of `function(*arguments, **extras)`. A change of `extras` alone builds nothing."""
        return self._value(function, None, arguments, lambda: function(*arguments, **extras))

    def following(self, owner: str, function: Callable[..., T], *arguments: Any) -> T:
        """The value of `function(*arguments, earlier)`, for a function that can start from earlier results.

        `earlier` lists the function's results, newest first, with those made for `owner` ahead of the rest.
        """

        def build() -> T:
            earlier = [r for r in reversed({**self._known, **self.used}.values()) if r.function is function]
            earlier.sort(key=lambda result: result.owner != owner)
            return function(*arguments, [result.value for result in earlier])

        return self._value(function, owner, arguments, build)

    def worth_keeping(self) -> Results:
        """The results that were used, and those from which a missing one will be built."""
        bases = {k: r for k, r in self._known.items() if r.owner and (r.function, r.owner) in self._missed}
        return bases | self.used

    def _value(
        self,
        function: Callable[..., T],
        owner: str | None,
        arguments: tuple[Any, ...],
        build: Callable[[], T],
    ) -> T:
        key = (function, _key(arguments))
        result = self.used.get(key) or self._known.get(key)
        if result is None:
            if not self._may_build:
                self._missed.add((function, owner))
                raise NotBuilt
            result = Result(function, owner, arguments, build())
        self.used[key] = result
        value: T = result.value
        return value


def _key(argument: Any) -> Any:
    if isinstance(argument, Dataset):
        argument = argument.vrps, argument.router_keys, argument.aspas
    if isinstance(argument, tuple):
        return tuple(map(_key, argument))
    return id(argument) if isinstance(argument, VrpTable | RecordTable) else argument
