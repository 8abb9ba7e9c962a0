"""What the tables of router keys and of ASPAs share.

These records number thousands, so they stay Python objects in a dictionary. A table never changes, holds
one record for each key, and has the same set operations as `VrpTable`, so a `Dataset` treats all three alike.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.errors import ResourceLimitError
from rpki_supervisor.model.packing import checking, expect
from rpki_supervisor.model.records import Aspa, RouterKey

R = TypeVar("R", RouterKey, Aspa)

MAX_KEYS_AND_ASPAS = 250_000
MAX_LISTED_PROVIDERS = 2_500_000


class ObjectCount:
    """Limits how many router keys and ASPAs one source may send.

    Each takes many times the memory of a VRP, so memory would run out before `max_records` is reached.
    """

    def __init__(self) -> None:
        self._records = self._providers = 0

    def add(self, *records: RouterKey | Aspa) -> None:
        """Raises `ResourceLimitError`."""
        self._records += len(records)
        self._providers += sum(len(record.providers) for record in records if isinstance(record, Aspa))
        if self._records > MAX_KEYS_AND_ASPAS:
            raise ResourceLimitError(f"there are more than {MAX_KEYS_AND_ASPAS:,} router keys and ASPAs")
        if self._providers > MAX_LISTED_PROVIDERS:
            raise ResourceLimitError(f"the ASPAs list more than {MAX_LISTED_PROVIDERS:,} providers")


def longer_lived(first: R, second: R) -> R:
    """Of two equal records, the one that expires last."""
    return second if (second.expires or math.inf) > (first.expires or math.inf) else first


class RecordTable(ABC, Generic[R]):
    """An immutable set with one record per key, iterated in the order of the keys."""

    def __init__(self, by_key: dict[Any, R]) -> None:
        self._by_key: dict[Any, R] = by_key

    @staticmethod
    @abstractmethod
    def _key(record: R) -> Hashable: ...

    @staticmethod
    @abstractmethod
    def _merge(first: R, second: R) -> R: ...

    @staticmethod
    @abstractmethod
    def _size(record: R) -> int: ...

    @staticmethod
    @abstractmethod
    def _to_row(record: R) -> list[Any]: ...

    @staticmethod
    @abstractmethod
    def _from_row(row: list[Any]) -> R: ...

    @classmethod
    def of(cls, records: Iterable[R]) -> Self:
        """A table of `records`; those with the same key are merged."""
        return records if isinstance(records, cls) else cls(cls._merged({}, records))

    @classmethod
    def _merged(cls, by_key: dict[Any, R], records: Iterable[R]) -> dict[Any, R]:
        rivals: dict[Any, list[R]] = {}
        for record in records:
            key = cls._key(record)
            held = by_key.setdefault(key, record)
            if held is not record:
                rivals.setdefault(key, [held]).append(record)
        by_key.update((key, cls._merge_all(listed)) for key, listed in rivals.items())
        return by_key

    @classmethod
    def _merge_all(cls, records: list[R]) -> R:
        """Merge by halves. One at a time, a growing list of providers would be copied for each record."""
        if len(records) == 1:
            return records[0]
        half = (len(records) + 1) // 2
        return cls._merge(cls._merge_all(records[:half]), cls._merge_all(records[half:]))

    @classmethod
    def union(cls, tables: Iterable[Self]) -> Self:
        """All records of `tables`. It is the first table itself if the others change nothing in it."""
        first, *others = [table for table in tables if table] or [cls({})]
        rest: Iterable[Any] = (
            record for table in others if table is not first for record in table._by_key.values()
        )
        merged = cls._merged(dict(first._by_key), rest)
        same = all(record is first._by_key.get(key) for key, record in merged.items())
        return first if same else cls(merged)

    def difference(self, other: Self) -> Self:
        theirs = other._by_key
        return type(self)(
            {k: r for k, r in self._by_key.items() if (held := theirs.get(k)) is not r and held != r}
        )

    def diff(self, newer: Self) -> tuple[Self, Self]:
        """The records added and those removed on the way to `newer`."""
        if newer is self:
            return type(self)({}), type(self)({})
        return newer.difference(self), self.difference(newer)

    def apply(self, added: Self, removed: Self) -> Self:
        """Take out the keys of `removed`, then put in `added`, each in place of a record with its key."""
        if not added and not removed:
            return self
        by_key = dict(self._by_key)
        for key in removed._by_key:
            by_key.pop(key, None)
        return type(self)(by_key | added._by_key)

    def expiry_times(self) -> NDArray[np.int64]:
        """The stated expiries, sorted."""
        return self._expiry_times

    @cached_property
    def _expiry_times(self) -> NDArray[np.int64]:
        times = np.array(sorted(r.expires for r in self._by_key.values() if r.expires), np.int64)
        times.flags.writeable = False
        return times

    def without_expired(self, utc: float) -> Self:
        if not len(self._expiry_times) or self._expiry_times[0] > utc:
            return self
        return type(self)({key: r for key, r in self._by_key.items() if not r.expires or r.expires > utc})

    @cached_property
    def nbytes(self) -> int:
        """An estimate of the memory held."""
        return sum(map(self._size, self._by_key.values()))

    def to_plain(self) -> list[list[Any]]:
        return [self._to_row(record) for record in self]

    @classmethod
    def from_plain(cls, rows: object) -> Self:
        """The inverse of `to_plain`, for untrusted input. Raises `InvalidInputError`."""
        with checking("table"):
            return cls.of(cls._from_row(expect(row, list)) for row in expect(rows, list))

    def __len__(self) -> int:
        return len(self._by_key)

    def __iter__(self) -> Iterator[R]:
        return map(self._by_key.__getitem__, sorted(self._by_key))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        return self is other or self._by_key == other._by_key

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,}>"
