"""A group's view: the union of its sources' records, then SLURM, with the indexes that queries need."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import is_
from typing import Any

from rpki_supervisor.model.errors import ConfigurationError, InvalidInputError
from rpki_supervisor.model.packing import checking, expect
from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.slurm.rules import Slurm
from rpki_supervisor.model.tables.aspa_table import AspaTable
from rpki_supervisor.model.tables.dataset import TABLE_TYPES, Dataset, Delta
from rpki_supervisor.model.tables.vrp_block import Block
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.validate.aspa_index import AspaIndex
from rpki_supervisor.model.validate.rov import VrpIndex


@dataclass(frozen=True, eq=False, repr=False)
class View:
    """Made by `build_view`. The index of a class that is not supplied is that of an empty table."""

    records: Dataset
    inputs: Sequence[Dataset]
    slurm: Slurm | None
    vrp_index: VrpIndex
    aspa_index: AspaIndex
    derived: bool = True
    """Whether `records` is just what `inputs` and `slurm` give, so that the next view may start from it."""

    @property
    def nbytes(self) -> int:
        """The records and the indexes, whether or not another view shares them; not the inputs."""
        return self.records.nbytes + self.vrp_index.nbytes + self.aspa_index.nbytes

    def with_records(self, records: Dataset) -> "View":
        """Other records in place of the union. Inputs and rules stay, to tell where a record comes from."""
        return View(records, self.inputs, self.slurm, *_indexes(records, [self]), derived=False)

    def to_plain(self) -> list[Any]:
        """Lists, numbers and bytes. Inputs are written as their small differences from the records."""
        inputs = [[sorted(map(str, i.capabilities)), self.records.diff(i).to_plain()] for i in self.inputs]
        return [self.records.to_plain(), inputs, self.slurm and self.slurm.to_document()]

    @staticmethod
    def from_plain(plain: object) -> "View":
        """The inverse of `to_plain`, for untrusted input. Raises `InvalidInputError`."""
        with checking("view"):
            own, differences, rules = expect(plain, list)
            records = Dataset.from_plain(own)
            steps = [(Delta.from_plain(d), set(map(RecordClass, c))) for c, d in expect(differences, list)]
            try:
                slurm = None if rules is None else Slurm.from_document(rules)
            except ConfigurationError as error:
                raise InvalidInputError(f"the snapshot's SLURM rules are damaged: {error}") from None
        return View(records, _ReceivedInputs(records, steps), slurm, *_indexes(records, []), derived=False)


class _ReceivedInputs(Sequence[Dataset]):
    """Inputs known by their differences from the records. Only `explain` needs them, so they wait for it."""

    def __init__(self, records: Dataset, steps: list[tuple[Delta, set[RecordClass]]]) -> None:
        self._records = records
        self._steps = steps

    @cached_property
    def _built(self) -> tuple[Dataset, ...]:
        return tuple(self._records.apply(delta).only(classes) for delta, classes in self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, at: Any) -> Any:
        return self._built[at]


NO_VIEW = View(Dataset(), (), None, VrpIndex(VrpTable.EMPTY), AspaIndex(AspaTable.EMPTY))


def build_view(inputs: Sequence[Dataset], slurm: Slurm | None, known: Sequence[View] = ()) -> View:
    """The view of `inputs`. A class that no input supplies stays `None`, whatever SLURM asserts.

    `known` are views that exist, the group's previous one first. They save work and memory, never
    change the result, and are not kept. A VRP has the `ta` and `expires` of the first input that holds
    it and states such things at all; a local assertion has neither.
    """
    alike = [view for view in known if view.derived and view.slurm == slurm]
    tables = {}
    for name in RecordClass:
        if supplied := _supplied(inputs, name):
            tables[name] = _merged(name, supplied, slurm, alike)
    if RecordClass.VRPS in tables:
        existing = _supplied([*inputs, *(view.records for view in known)], RecordClass.VRPS)
        tables[RecordClass.VRPS] = _shared(tables[RecordClass.VRPS], existing)
    records = Dataset.of_tables(tables)
    return View(records, tuple(inputs), slurm, *_indexes(records, known))


def _supplied(inputs: Iterable[Dataset], name: RecordClass) -> list[Any]:
    return [table for records in inputs if (table := getattr(records, name)) is not None]


def _same_objects(ours: Sequence[object], theirs: Sequence[object]) -> bool:
    return len(ours) == len(theirs) and all(map(is_, ours, theirs))


def _merged(name: RecordClass, tables: list[Any], slurm: Slurm | None, alike: list[View]) -> Any:
    for view in alike:
        if _same_objects(tables, _supplied(view.inputs, name)):
            return getattr(view.records, name)
    if name is RecordClass.VRPS:
        if alike and (slurm or len(tables) > 1) and (followed := _followed(alike[0], tables)) is not None:
            return followed
        annotated, bare = _by_annotation(tables)
        tables = annotated + bare
    union = TABLE_TYPES[name].union(tables)
    return union if slurm is None else slurm.apply(name, union, alike[0].records.vrps if alike else None)


def _is_annotated(block: Block) -> bool:
    return block.ta is not None or block.expires is not None


def _by_annotation(tables: list[VrpTable]) -> tuple[list[VrpTable], list[VrpTable]]:
    """The tables that state `ta` or `expires`, and those that do not."""
    annotated = [table for table in tables if any(map(_is_annotated, table.blocks))]
    return annotated, [table for table in tables if not any(map(_is_annotated, table.blocks))]


def _followed(previous: View, tables: list[VrpTable]) -> VrpTable | None:
    """The VRPs of the next view, by looking only at what its inputs changed; `None` if that cannot be done.

    It cannot when an input with `ta` or `expires` changed, since those change outside any delta.
    """
    was_annotated, was_bare = _by_annotation(_supplied(previous.inputs, RecordClass.VRPS))
    annotated, bare = _by_annotation(tables)
    if (
        previous.records.vrps is None
        or len(bare) != len(was_bare)
        or not _same_objects(annotated, was_annotated)
    ):
        return None
    deltas = list(map(VrpTable.diff, was_bare, bare))
    added = VrpTable.union(added for added, _ in deltas)
    removed = VrpTable.union(removed for _, removed in deltas)
    for table in tables:
        removed = removed.difference(table)
    if previous.slurm is not None:
        added = added.difference(previous.slurm.filtered_vrps(added))
        removed = removed.difference(previous.slurm.assertions.table(RecordClass.VRPS))
    return previous.records.vrps.apply(added, removed)


def _shared(table: VrpTable, existing: list[VrpTable]) -> VrpTable:
    """`table` in memory that is held anyway, where that is equal; `ta` and `expires` stay its own."""
    existing = sorted(existing, key=lambda other: other != table)
    blocks = tuple(
        _shared_block(block, [other.block(block.family) for other in existing]) for block in table.blocks
    )
    return next((other for other in (*existing, table) if other.blocks == blocks), VrpTable(*blocks))


def _shared_block(block: Block, existing: list[Block]) -> Block:
    twin = next((other for other in existing if other.data == block.data), block)
    if not _is_annotated(block) and not _is_annotated(twin):
        return twin
    return block if twin.data is block.data else replace(block, data=twin.data)


def _indexes(records: Dataset, known: Sequence[View]) -> tuple[VrpIndex, AspaIndex]:
    views = [NO_VIEW, *known]
    vrps, aspas = records.table(RecordClass.VRPS), records.table(RecordClass.ASPAS)
    nearest = [v.vrp_index for v in views if v.vrp_index.table == vrps] or [
        v.vrp_index for v in known if v.records.vrps
    ]
    vrp_index = next((index for index in nearest if index.table is vrps), None)
    aspa_index = next((v.aspa_index for v in views if v.records.table(RecordClass.ASPAS) == aspas), None)
    return vrp_index or VrpIndex(vrps, nearest[0] if nearest else None), aspa_index or AspaIndex(aspas)
