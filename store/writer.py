"""Writes a state to the store, and remembers what is there so that the next write is small.

Each write is one transaction, which adds the new parts, replaces the head that names them, and drops the
parts that nothing names any more. Before it, the writer checks that the head is still the one that it wrote,
so a store that was deleted or replaced is written again in full. A damaged store is set aside, and a new one
is begun.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from rpki_supervisor.model.slurm.slurm_rules import Slurm
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.rtr.serials import SerialHistory
from rpki_supervisor.store.backend import MOST_DATED_NAMES, DamagedStoreError, StoreBackend
from rpki_supervisor.store.chains import Chain, extended, load_chains
from rpki_supervisor.store.head import (
    HEAD,
    PIN_CHAIN,
    Head,
    StoredDates,
    StoredState,
    decode_head,
    encode_dates,
    encode_head,
    encode_slurm,
    load_dates,
)
from rpki_supervisor.store.moments import Moment
from rpki_supervisor.store.parts import add_part
from rpki_supervisor.store.rtr_history import WrittenHistory, load_history, write_history

_DATE_STEP = 1.0
"""A date that was set by more than this is written down, even if nothing else has changed."""


@dataclass(frozen=True)
class Content:
    state: StoredState
    records: Mapping[str, Dataset]
    slurm: Slurm | None
    document_dates: StoredDates
    rtr: SerialHistory | None = None


@dataclass
class StoreContents:
    """What the store is known to hold, undamaged."""

    head: Head | None = None
    encoded: bytes | None = None
    names: set[str] = field(default_factory=set)
    records: dict[str, Dataset] = field(default_factory=dict)
    slurm: Slurm | None = None
    document_dates: StoredDates = field(default_factory=dict)
    rtr: WrittenHistory | None = None


class StoreWriter:
    """One thread at a time may use it. Calls block, raise what the backend raises, and can be retried."""

    def __init__(self, backend: StoreBackend, store_id: str, warn: Callable[[str], None]) -> None:
        self._backend, self._warn = backend, warn
        self._is_open = False
        self.store_id = store_id
        """The id of the store that was found, or else the id that a new store gets."""
        self.holds = StoreContents()

    def open(self, wanted: Callable[[StoredState], Iterable[str]]) -> None:
        """Become the writer, and load into `holds` the head and the records of the `wanted` sources."""
        self._become_writer()
        self._despite_damage(lambda: self._load(wanted))

    def write(self, content: Content, at: Moment, *, always: bool = False) -> None:
        """Write `content` in one transaction. If the store holds it already, write only with `always`."""
        self._become_writer()
        self._despite_damage(lambda: self._write(content, at, always))

    def close(self) -> None:
        self.holds = StoreContents()
        if self._is_open:
            self._is_open = False
            self._backend.close()

    def _become_writer(self) -> None:
        if not self._is_open:
            self._backend.open()
            self._is_open = True

    def _despite_damage(self, work: Callable[[], None]) -> None:
        try:
            work()
        except DamagedStoreError as damage:
            self.holds = StoreContents()
            self._warn(f"was damaged ({damage}), and is set aside as {self._backend.set_aside()}")
            work()

    def _load(self, wanted: Callable[[StoredState], Iterable[str]]) -> None:
        read = self._backend.read
        encoded = read([HEAD]).get(HEAD)
        if encoded is None:
            self.holds = StoreContents()
            return
        head = decode_head(encoded)
        ids = set(wanted(head.state))
        chains = {
            name: chain
            for name, chain in head.chains.items()
            if name.partition("/")[0] in ids or name == PIN_CHAIN
        }
        loaded = load_chains(chains.values(), {}, read)
        self.holds = StoreContents(
            head,
            encoded,
            {head.document_dates}.union(*chains.values(), head.rtr.part_names if head.rtr else ()),
            {id: loaded[chain] for id, chain in chains.items()},
            document_dates=load_dates(read, head.document_dates),
            rtr=None if head.rtr is None else load_history(head.rtr, loaded, read),
        )
        self.store_id = head.store_id

    def _write(self, content: Content, at: Moment, always: bool) -> None:
        if self._backend.read([HEAD]).get(HEAD) != self.holds.encoded:
            # It was deleted or replaced, or was not ours at the start: none of its records count.
            self._load(lambda state: ())
        holds, parts = self.holds, dict[str, bytes]()
        old = holds.head
        older = [item for item in holds.document_dates.items() if item[0] not in content.document_dates]
        document_dates = dict([*older, *content.document_dates.items()][-MOST_DATED_NAMES:])
        if content.slurm is None:
            slurm = None
        elif old is not None and content.slurm == holds.slurm:
            slurm = old.slurm
        else:
            slurm = add_part(parts, encode_slurm(content.slurm))
        chains = {id: self._chain(id, records, parts) for id, records in content.records.items()}
        dates = add_part(parts, encode_dates(document_dates))
        rtr = (
            None if content.rtr is None else write_history(content.rtr, holds.rtr, parts, self._backend.read)
        )
        head = Head(
            self.store_id, at, content.state, chains, slurm, dates, None if rtr is None else rtr.stored
        )

        values = {name: value for name, value in parts.items() if name not in holds.names}
        if old is not None and holds.encoded is not None and not (always or values) and _same(old, head):
            head, encoded = old, holds.encoded
        else:
            encoded = values[HEAD] = encode_head(head)
            self._backend.write(values, head.part_names - values.keys())
        self.holds = StoreContents(
            head, encoded, head.part_names, dict(content.records), content.slurm, document_dates, rtr
        )

    def _chain(self, name: str, records: Dataset, parts: dict[str, bytes]) -> Chain:
        head, old = self.holds.head, self.holds.records.get(name)
        chain = () if head is None or old is None else head.chains[name]
        return extended(chain, Dataset() if old is None else old, records, parts, self._backend.read)


def _same(old: Head, new: Head) -> bool:
    same_content = (old.state, old.chains, old.part_names) == (new.state, new.chains, new.part_names)
    return (
        same_content
        and old.rtr == new.rtr
        and abs(old.written.utc_offset - new.written.utc_offset) <= _DATE_STEP
    )
