"""One response of a cache, kept apart from the live records until its End of Data.

A response is applied whole or not at all, with one exception: a fault in a router key or an ASPA spoils only
its own class of records. Origin validation needs neither class, so it must not be lost with them. A class
is never applied in part, because a missing ASPA or provider changes verdicts.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.errors import InvalidInputError, ResourceLimitError
from rpki_supervisor.model.records import Aspa, RecordClass, RouterKey
from rpki_supervisor.model.tables.aspa_table import AspaTable
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.tables.key_table import RouterKeyTable, key_order
from rpki_supervisor.model.tables.record_table import MAX_KEYS_AND_ASPAS, ObjectCount
from rpki_supervisor.model.tables.vrp_table import Rows, VrpTable
from rpki_supervisor.rtr import prefix_pdus
from rpki_supervisor.rtr.pdu import (
    FIRST_VERSION,
    OLD_ASPA_LAYOUT,
    ErrorCode,
    Pdu,
    PduType,
    ProtocolError,
    has_old_aspa_layout,
    read_aspa,
    read_router_key,
)
from rpki_supervisor.rtr.prefix_pdus import FAMILIES, Bodies, PrefixRun, fault_at

_Table = TypeVar("_Table", VrpTable, RouterKeyTable, AspaTable)

_MISFIT = {
    True: (ErrorCode.DUPLICATE_ANNOUNCEMENT_RECEIVED, "{} was announced twice"),
    False: (ErrorCode.WITHDRAWAL_OF_UNKNOWN_RECORD, "{} was withdrawn without being announced"),
}
"""What is wrong with an announcement (True) or a withdrawal that changes nothing."""


class Response:
    """Collects payload PDUs. `base` is what a delta applies to, and None for a full load.

    A fault in the prefixes raises `ProtocolError`. No method changes `base`.
    """

    def __init__(self, version: int, session_id: int, base: Dataset | None, *, check_order: bool) -> None:
        self.version = version
        self.session_id = session_id
        self.base = base
        self.size = 0
        self.records = 0
        self.spoiled: dict[int, str] = {}
        """By PDU type, why the router keys or the ASPAs of this response cannot be used."""
        self.repaired: str | None = None
        """What was wrong with the first ASPA that could be used after a repair."""
        self._skipped = 0
        self._check_order = check_order
        self._has_v6 = False
        self._positions: dict[int, tuple[Any, ...]] = {}
        self._runs: list[PrefixRun] = []
        held = Dataset() if base is None else base
        self._held_vrps: VrpTable = held.table(RecordClass.VRPS)
        self._held_keys: RouterKeyTable = held.table(RecordClass.ROUTER_KEYS)
        self._held_aspas: AspaTable = held.table(RecordClass.ASPAS)
        self._announced = ObjectCount()
        self._keys: dict[RouterKey, bool] = {}
        self._aspas: dict[int, Aspa | None] = {}

    def add_prefixes(self, run: PrefixRun) -> None:
        self.size += run.size
        self.records += run.records
        self._runs.append(run)
        if self._check_order:
            if not run.grouped or (self._has_v6 and len(run.v4)):
                raise ProtocolError(ErrorCode.ORDERING_ERROR, "an IPv4 Prefix PDU follows an IPv6 one")
            self._has_v6 |= len(run.v6) > 0
            for kind in self._positions:
                self.spoiled.setdefault(kind, f"a prefix PDU follows a {PduType(kind).label} PDU")

    def add(self, pdu: Pdu) -> None:
        """Take a Router Key or an ASPA PDU. Raises `ResourceLimitError` for too many."""
        self.size += len(pdu.raw)
        self.records += 1
        if pdu.type not in self.spoiled:
            try:
                self._add_checked(pdu)
            except (ProtocolError, InvalidInputError) as error:
                self.spoiled[pdu.type] = str(error)
            return
        self._skipped += 1
        if self._skipped > MAX_KEYS_AND_ASPAS:
            raise ResourceLimitError(f"there are more than {MAX_KEYS_AND_ASPAS:,} router keys and ASPAs")

    def _add_checked(self, pdu: Pdu) -> None:
        pdu.check_version(self.version)
        kind = pdu.checked_type()
        if has_old_aspa_layout(pdu):
            raise pdu.fault(ErrorCode.CORRUPT_DATA, OLD_ASPA_LAYOUT)
        if not self._supplies(kind):
            raise pdu.fault(ErrorCode.CORRUPT_DATA, f"a change to {kind.label} records that are not held")
        rank = self._add_key(pdu) if kind is PduType.ROUTER_KEY else self._add_aspa(pdu)
        position = (kind, not pdu.announces, rank)
        if self._check_order and position <= max(self._positions.values(), default=()):
            raise pdu.fault(ErrorCode.ORDERING_ERROR, f"{kind.label} PDU out of order")
        self._positions[kind] = position

    def _add_key(self, pdu: Pdu) -> object:
        key = read_router_key(pdu)
        held = self._keys.get(key, key in self._held_keys)
        if pdu.announces == held or (self.base is None and not pdu.announces):
            code, problem = _MISFIT[pdu.announces]
            raise pdu.fault(code, problem.format(f"the router key {key.ski.hex()} of AS{key.asn}"))
        if pdu.announces:
            self._announced.add(key)
        self._keys[key] = pdu.announces
        return key_order(key)

    def _add_aspa(self, pdu: Pdu) -> object:
        customer, record, repair = read_aspa(pdu)
        self.repaired = self.repaired or repair
        if record is not None:  # it replaces a list from an earlier response, but not one from this
            self._announced.add(record)
            fits = self._aspas.get(customer) is None
        else:
            fits = (
                self.base is not None
                and self._aspas.get(customer, self._held_aspas.get(customer)) is not None
            )
        if not fits:
            code, problem = _MISFIT[pdu.announces]
            raise pdu.fault(code, problem.format(f"the ASPA of AS{customer}"))
        self._aspas[customer] = record
        return customer

    def finish(self, previous: Dataset | None) -> Dataset:
        """The whole new set. A table equal to that of `previous` is that same object."""
        old = Dataset() if previous is None else previous
        keys, aspas = self._new_keys(), self._new_aspas()
        if self.base is not None and (self._keys or self._aspas):  # deltas must not add up past the limit
            ObjectCount().add(*keys, *aspas)
        return Dataset(
            vrps=_reuse(self._new_vrps(), old.vrps),
            router_keys=_reuse(keys, old.router_keys) if self._supplies(PduType.ROUTER_KEY) else None,
            aspas=_reuse(aspas, old.aspas) if self._supplies(PduType.ASPA) else None,
        )

    def _supplies(self, kind: int) -> bool:
        if self.base is not None:
            return (self.base.aspas if kind == PduType.ASPA else self.base.router_keys) is not None
        return self.version >= FIRST_VERSION[kind] and kind not in self.spoiled

    def _new_keys(self) -> RouterKeyTable:
        if not self._keys:
            return self._held_keys
        return RouterKeyTable.of(
            key for key, held in (dict.fromkeys(self._held_keys, True) | self._keys).items() if held
        )

    def _new_aspas(self) -> AspaTable:
        if not self._aspas:
            return self._held_aspas
        held = [self._held_aspas.get(customer) for customer in self._aspas]
        return self._held_aspas.apply(
            AspaTable.of(record for record in self._aspas.values() if record is not None),
            AspaTable.of(record for record in held if record is not None),
        )

    def _new_vrps(self) -> VrpTable:
        held = self._held_vrps
        if not self._runs:
            return held
        families = [self._family(family) for family in FAMILIES]
        self._runs.clear()
        return _load(families, self.version) if self.base is None else _apply(families, held, self.version)

    def _family(self, family: int) -> "_Family":
        raw = prefix_pdus.joined_bodies(self._runs, family)
        pdus = _Family(*prefix_pdus.read_bodies(raw, family, self.version))
        if self._check_order:
            prefix_pdus.check_order(*pdus, self.version)
        return pdus


def _reuse(new: _Table, old: _Table | None) -> _Table:
    return old if old is not None and (new is old or new == old) else new


class _Family(NamedTuple):
    """The prefix PDUs of one family, in wire order."""

    bodies: Bodies
    rows: Rows
    announces: NDArray[np.bool_]

    def take(self, indices: NDArray[np.intp]) -> Rows:
        return Rows(*(column[indices] for column in self.rows))

    def misfit(self, row: int, version: int) -> ProtocolError:
        return fault_at(self.bodies, row, version, *_MISFIT[bool(self.announces[row])])

    def first_and_last(self, version: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Each record's first and last PDU. Raises unless they announce and withdraw by turns."""
        keys = prefix_pdus.sort_keys(self.rows)
        order = keys.argsort(kind="stable")
        keys, announces = keys[order], self.announces[order]
        repeats = keys[1:] == keys[:-1]
        idle = order[1:][repeats & (announces[1:] == announces[:-1])]
        if len(idle):
            raise self.misfit(int(idle.min()), version)
        edges = np.ones(len(order) + 1, np.bool_)
        edges[1:-1] = ~repeats
        return order[edges[:-1]], order[edges[1:]]


def _load(families: list[_Family], version: int) -> VrpTable:
    for family in families:
        if (withdrawal := family.announces.tobytes().find(0)) >= 0:
            raise family.misfit(withdrawal, version)
    table = VrpTable.from_rows(*(family.rows for family in families))
    if len(table) < sum(len(family.bodies) for family in families):
        for family in families:
            family.first_and_last(version)  # names the duplicate
    return table


def _apply(families: list[_Family], held: VrpTable, version: int) -> VrpTable:
    """A record's first PDU says whether it must be held now, and its last whether it is held after."""
    spans = [(family, *family.first_and_last(version)) for family in families]
    net = {}
    for announce in (True, False):
        opening = VrpTable.from_rows(
            *(f.take(first[f.announces[first] == announce]) for f, first, _ in spans)
        )
        misfits = opening.intersection(held) if announce else opening.difference(held)
        if len(misfits):
            code, problem = _MISFIT[announce]
            ends = (misfits.page(0, 1), VrpTable.EMPTY)
            (pdu,) = prefix_pdus.encode_prefixes(
                *(ends if announce else ends[::-1]), versions=range(version, version + 1)
            )
            raise ProtocolError(code, problem.format(next(iter(misfits))), bytes(pdu))
        lasting = [
            f.take(first[(f.announces[first] == announce) & (f.announces[last] == announce)])
            for f, first, last in spans
        ]
        undone = sum(len(rows.asn) for rows in lasting) < len(opening)
        net[announce] = VrpTable.from_rows(*lasting) if undone else opening
    return held.apply(net[True], net[False]) if len(net[True]) or len(net[False]) else held
