"""A source's records in the store: a base, as sorted columns, and a short log of steps from it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from rpki_supervisor.model.packing import unpack
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.tables.vrp_plain import unchecked_block
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.store.parts import Read, add_part, decoding, read_part, size_of
from rpki_supervisor.store.steps import after_step, step_between

Chain = tuple[str, ...]
"""Names of parts, the base first."""

MOST_STEPS = 4
"""Each costs a start one copy of the table."""
_LOG_SHARE = 8
"""The log stays under this fraction of the base."""
_FOLD_SHARE = 32
"""A log that folds into less than this fraction of the base is not worth a new base."""


def load_chains(chains: Iterable[Chain], held: Mapping[Chain, Dataset], read: Read) -> dict[Chain, Dataset]:
    """The records of each chain. Only what goes beyond a chain in `held` is read."""
    loaded: dict[Chain, Dataset] = {}
    for chain in sorted(chains, key=len):
        known = {**held, **loaded}
        done = next((n for n in range(len(chain), 0, -1) if chain[:n] in known), 0)
        with decoding():
            records = known[chain[:done]] if done else _base(read_part(read, chain[0]))
            for name in chain[done or 1 :]:
                records = after_step(records, read_part(read, name))
        loaded[chain] = records
    return loaded


def _base(value: bytes) -> Dataset:
    """As `Dataset.from_bytes`, which would look at every row for what the checksum has shown."""
    vrps, *others = unpack("data set", value)
    records = Dataset.from_plain([None, *others])
    if vrps is None:
        return records
    return replace(records, vrps=VrpTable(unchecked_block(4, vrps["ipv4"]), unchecked_block(6, vrps["ipv6"])))


def extended(chain: Chain, old: Dataset, new: Dataset, parts: dict[str, bytes], read: Read) -> Chain:
    """The chain of `new`, given that of `old`, which may be empty. What it needs is added to `parts`."""
    if chain and old.capabilities == new.capabilities:
        step = step_between(old, new)
        if step is None:
            return chain
        base, log = chain[0], chain[1:]
        if len(log) < MOST_STEPS and sum(map(size_of, log)) + len(step) <= size_of(base) / _LOG_SHARE:
            return (*chain, add_part(parts, step))
        if len(step) <= size_of(base) / _FOLD_SHARE:
            # Reading the base back now and then is cheaper than a second table in memory for each source.
            folded = step_between(load_chains([(base,)], {}, read)[(base,)], new)
            if folded is None:
                return (base,)
            if len(folded) <= size_of(base) / _FOLD_SHARE:
                return base, add_part(parts, folded)
    return (add_part(parts, new.to_bytes()),)
