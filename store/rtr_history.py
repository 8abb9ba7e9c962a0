"""The RTR server's session in the store, so that routers can resume with a delta after a restart.

The records that routers were last served are stored as a chain of their own. They cannot be derived from the
sources again, because records expire and the config changes while the process is down.

In memory, each earlier serial has its net change to the current set, and all of those change with every
serial. The store holds the change from each serial to the next one instead, which is written only once.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from rpki_supervisor.model.tables.dataset import Dataset, Delta
from rpki_supervisor.rtr.serials import SerialHistory, compose
from rpki_supervisor.store.chains import Chain, extended, load_chains
from rpki_supervisor.store.head import StoredSerials
from rpki_supervisor.store.parts import Read, add_part, decoding, read_part


class WrittenHistory(NamedTuple):
    """A history, and the form in which the store holds it."""

    history: SerialHistory
    stored: StoredSerials


def write_history(
    history: SerialHistory, before: WrittenHistory | None, parts: dict[str, bytes], read: Read
) -> WrittenHistory:
    """Add to `parts` what the store lacks of `history`, given that it holds `before`."""
    chain: Chain = ()
    old_records, known = Dataset(), {}
    if before is not None:
        chain, old_records = before.stored.records, before.history.records
        if before.stored.session_id == history.session_id:
            known = dict(zip(pairwise(before.stored.serials), before.stored.changes, strict=True))
    serials = *history.deltas, history.serial
    changes = tuple(
        known.get(pair) or add_part(parts, _change(history, *pair).to_bytes()) for pair in pairwise(serials)
    )
    chain = extended(chain, old_records, history.records, parts, read)
    return WrittenHistory(
        history,
        StoredSerials(
            history.session_id, history.version_0_ids, serials, changes, chain, history.useful_until
        ),
    )


def _change(history: SerialHistory, serial: int, following: int) -> Delta:
    """The way from `serial` to the current set, and from there back to `following`."""
    if following == history.serial:
        return history.deltas[serial]
    ahead = history.deltas[following]
    return compose(history.deltas[serial], Delta(ahead.removed, ahead.added))


def load_history(stored: StoredSerials, loaded: Mapping[Chain, Dataset], read: Read) -> WrittenHistory:
    """Read the RTR server's session back from the store.

    `loaded` are the chains that have been read already, since the served records are often those of a source.
    """
    deltas: list[Delta] = []
    with decoding():
        for name in reversed(stored.changes):
            change = Delta.from_bytes(read_part(read, name))
            deltas.append(compose(change, deltas[-1]) if deltas else change)
        *earlier, serial = stored.serials
        by_serial = dict(zip(earlier, reversed(deltas), strict=True))
    records = load_chains([stored.records], loaded, read)[stored.records]
    return WrittenHistory(
        SerialHistory(
            stored.session_id, stored.version_0_ids, serial, records, by_serial, stored.useful_until
        ),
        stored,
    )
