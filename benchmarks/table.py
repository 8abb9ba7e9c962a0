"""VRPs or routes as columns, and their verdicts. Shares no code with the product, so that it can judge it."""

import socket
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

VALID, NOT_FOUND, INVALID = 0, 1, 2
Column = NDArray[Any]

_LEADING = np.array([(2**64 - 1) ^ (2 ** (64 - bits) - 1) for bits in range(65)], np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15)


def masks(length: Column | int) -> tuple[Column, Column]:
    """The network bits of the high and the low half of an address."""
    return _LEADING[np.minimum(length, 64)], _LEADING[np.maximum(length, 64) - 64]


@dataclass(frozen=True)
class Table:
    """Addresses are left-aligned in 128 bits. For routes, `asn` is the origin and `max_length` is unused."""

    family: Column
    high: Column
    low: Column
    length: Column
    max_length: Column
    asn: Column

    @classmethod
    def of(cls, triples: Iterable[tuple[str, int, int]]) -> "Table":
        packed: list[bytes] = []
        numbers: list[int] = []
        for prefix, max_length, asn in triples:
            address, _, length = prefix.partition("/")
            family, kind = (6, socket.AF_INET6) if ":" in address else (4, socket.AF_INET)
            packed.append(socket.inet_pton(kind, address).ljust(16, b"\0"))
            numbers += family, int(length), max_length, asn
        high, low = np.frombuffer(b"".join(packed), ">u8").reshape(-1, 2).T.astype(np.uint64)
        families, *others = np.array(numbers, np.int64).reshape(-1, 4).T.copy()
        return cls(families, high, low, *others)

    def columns(self) -> list[Column]:
        return [getattr(self, field.name) for field in fields(self)]

    def __len__(self) -> int:
        return len(self.asn)

    def __getitem__(self, rows: Column | slice) -> "Table":
        return Table(*(column[rows] for column in self.columns()))

    def __add__(self, other: "Table") -> "Table":
        return Table(*map(np.concatenate, zip(self.columns(), other.columns(), strict=True)))

    def __sub__(self, other: "Table") -> "Table":
        return self[~np.isin(self._fingerprints(), other._fingerprints())]

    def _fingerprints(self) -> Column:
        mixed = np.zeros(len(self), np.uint64)
        for column in self.columns():
            mixed = (mixed ^ column.astype(np.uint64)) * _ODD
            mixed ^= mixed >> np.uint64(29)
        return mixed

    def unique(self) -> "Table":
        return self[np.sort(np.unique(self._fingerprints(), return_index=True)[1])]

    def sorted(self) -> "Table":
        return self[np.lexsort((self.length, self.low, self.high, self.family))]

    def shuffled(self, seed: int = 0) -> "Table":
        return self[np.random.default_rng(seed).permutation(len(self))]

    def addresses(self) -> Column:
        """16 bytes a row, in network order."""
        return np.stack([self.high, self.low], axis=1).astype(">u8").view(np.uint8)

    def prefixes(self) -> list[str]:
        packed = self.addresses().tobytes()
        rows = zip(range(0, len(packed), 16), self.family.tolist(), self.length.tolist(), strict=True)
        return [
            f"{socket.inet_ntoa(packed[at : at + 4])}/{length}"
            if family == 4
            else f"{socket.inet_ntop(socket.AF_INET6, packed[at : at + 16])}/{length}"
            for at, family, length in rows
        ]

    def triples(self) -> list[tuple[str, int, int]]:
        return list(zip(self.prefixes(), self.max_length.tolist(), self.asn.tolist(), strict=True))

    def _cut_to(self, length: int) -> Column:
        """A key for the first `length` bits: exact up to 64 of them, a hash beyond."""
        high, low = masks(length)
        low = (self.low & low).byteswap() * _ODD
        return np.asarray((self.high & high) ^ low)


def verdicts(vrps: Table, routes: Table) -> Column:
    """RFC 6811 as one join for each prefix length, giving the codes of RFC 8097."""
    codes = np.full(len(routes), NOT_FOUND, np.uint8)
    order = np.argsort(routes.high)
    routes = routes[order]
    valid = np.zeros(len(routes), bool)
    for kind in np.unique(vrps.family * 256 + vrps.length).tolist():
        family, length = divmod(kind, 256)
        these = vrps[np.flatnonzero((vrps.family == family) & (vrps.length == length))]
        prefixes, prefix_of_vrp = np.unique(these._cut_to(length), return_inverse=True)
        keys = routes._cut_to(length)
        prefix_of_route = np.searchsorted(prefixes, keys) % len(prefixes)
        covered = (prefixes[prefix_of_route] == keys) & (routes.family == family) & (routes.length >= length)
        rows = np.flatnonzero(covered)
        codes[order[rows]] = INVALID
        # The first grant at or after (prefix, origin, route length) matches if any does.
        grants = np.sort((prefix_of_vrp << 40 | these.asn << 8 | these.max_length)[these.asn != 0])
        if len(grants):
            wanted = prefix_of_route[rows] << 40 | routes.asn[rows] << 8 | routes.length[rows]
            found = grants[np.searchsorted(grants, wanted) % len(grants)]
            valid[rows[(found >= wanted) & (found >> 8 == wanted >> 8)]] = True
    codes[order[valid]] = VALID
    return codes
