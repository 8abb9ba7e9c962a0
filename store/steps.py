"""Encodes the exact step from one set of records to another, for the log of a chain.

Applying a step to the old set gives the new one, including each record's trust anchor and expiry. A `Delta`
is not enough for that, because it ignores both. Each new export moves many expiries, so those are stored as a
compressed patch and not as records that went and came.
"""

import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from rpki_supervisor.model.packing import pack, unpack
from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.tables.dataset import Dataset, Delta
from rpki_supervisor.model.tables.vrp_block import Block
from rpki_supervisor.model.tables.vrp_table import VrpTable


def step_between(old: Dataset, new: Dataset) -> bytes | None:
    """The step from `old` to `new`, or `None` if nothing differs. Both must supply the same classes."""
    added: dict[RecordClass, Any] = {}
    removed: dict[RecordClass, Any] = {}
    patches: list[bytes | None] = [None, None]
    for name, table in new.tables().items():
        if table is old.table(name):
            continue
        if name is RecordClass.VRPS:
            added[name], removed[name], patches = _vrp_step(old.table(name), table)
        else:
            added[name], removed[name] = _small_step(old.table(name), table)
    delta = Delta(Dataset.of_tables(added), Dataset.of_tables(removed))
    return pack("step", [delta.to_plain(), patches]) if delta or any(patches) else None


def after_step(records: Dataset, step: bytes) -> Dataset:
    delta, patches = unpack("step", step)
    records = records.apply(Delta.from_plain(delta))
    if any(patches):
        blocks = map(_patched, records.table(RecordClass.VRPS).blocks, patches)
        records = replace(records, vrps=VrpTable(*blocks))
    return records


def _small_step(old: Any, new: Any) -> tuple[Any, Any]:
    before, after = ({(record, record.expires) for record in table} for table in (old, new))
    return new.of(record for record, _ in after - before), old.of(record for record, _ in before - after)


def _vrp_step(old: VrpTable, new: VrpTable) -> tuple[VrpTable, VrpTable, list[bytes | None]]:
    added, removed = old.diff(new)
    if all(block.ta is None and block.expires is None for block in (*old.blocks, *new.blocks)):
        return added, removed, [None, None]
    reached = old.apply(added, removed)
    if moved := VrpTable(*map(_under_another_ta, reached.blocks, new.blocks)):
        added, removed = VrpTable.union([added, moved]), VrpTable.union([removed, moved])
        reached = old.apply(added, removed)
    return added, removed, list(map(_expiry_patch, reached.blocks, new.blocks))


def _under_another_ta(old: Block, new: Block) -> Block:
    """The VRPs of `new` that have another trust anchor in `old`. Both blocks must hold the same VRPs."""
    codes = {name: code for code, name in enumerate(new.ta_names)}
    recoded = np.array([codes.get(name, -1) for name in old.ta_names], np.int32)
    before = np.zeros(len(old), np.int32) if old.ta is None else recoded.take(old.ta)
    return new.take(np.flatnonzero(before != (0 if new.ta is None else new.ta)))


def _expiry_patch(old: Block, new: Block) -> bytes | None:
    """The gaps between the rows that changed, then their expiries. Both run in stretches, and pack well."""
    rows = np.flatnonzero(old.expiries() != new.expiries())
    if not len(rows):
        return None
    columns = np.concatenate([np.diff(rows, prepend=0), new.expiries().take(rows)])
    return zlib.compress(columns.astype("<u4").tobytes(), 3)


def _patched(block: Block, patch: bytes | None) -> Block:
    if patch is None:
        return block
    gaps, values = np.frombuffer(zlib.decompress(patch), "<u4").reshape(2, -1)
    expires = block.expiries().copy()
    expires[gaps.cumsum(dtype=np.intp)] = values
    return replace(block, expires=expires)
