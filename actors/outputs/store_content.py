"""Turns a published state into what the store is to hold, and finds the stored sources again at a start.

Stored data may be used only by the source that fetched it. So each source's records are written with a
fingerprint of its settings and of the keys that it trusts. If the file with those keys is edited while the
source runs, the source loses its fingerprint, and the next start loads it from scratch.
"""

from dataclasses import dataclass

from rpki_supervisor.actors.state_publisher import Published
from rpki_supervisor.state.sources.freshness import DocumentDates
from rpki_supervisor.state.stored import stored_groups, stored_pin, stored_records
from rpki_supervisor.state.supervisor_state import SupervisorState
from rpki_supervisor.store.head import StoredState
from rpki_supervisor.store.identity import fingerprint, trust_of
from rpki_supervisor.store.writer import Content


@dataclass
class _Identity:
    incarnation: int
    revision: int
    trust: str | None
    fingerprint: str | None


class Identities:
    """Each source's fingerprint, taken when it starts. It reads files, and may hash slowly."""

    def __init__(self) -> None:
        self._known: dict[str, _Identity] = {}
        self.stored_ids: dict[str, str] = {}
        """For each source that `matching` found, the id that it has in the store."""

    def matching(self, state: SupervisorState, stored: StoredState) -> list[str]:
        """The ids, in the store, of the stored sources that are among those of `state`.

        `ClientConfig.of` makes up one id for a source and its group, and has not always made up the same one.
        Such a source is also found by its endpoint.
        """
        self.stored_ids, by_id = {}, stored.sources
        unnamed = [s for group in stored.groups for s in group.sources if s.id == group.id]
        for id, rules in state.rules.sources.items():
            alike = [by_id[id]] if id in by_id else []
            if state.rules.members.get(id) == frozenset([id]):
                alike += [old for old in unnamed if old.id != id and old.endpoint == rules.endpoint]
            for old in filter(lambda old: old.identity, alike):
                self._known[id] = self._take(state, id, old.identity)
                if self._known[id].fingerprint == old.identity:
                    self.stored_ids[id] = old.id
                    break
        return list(self.stored_ids.values())

    def of(self, state: SupervisorState) -> dict[str, str | None]:
        self._known = {id: self._current(state, id) for id in state.sources}
        return {id: identity.fingerprint for id, identity in self._known.items()}

    def _current(self, state: SupervisorState, id: str) -> _Identity:
        known, incarnation = self._known.get(id), state.sources[id].incarnation
        # A new incarnation without a new revision follows a crash, and keeps its predecessor's data.
        if known is None or (known.incarnation != incarnation and known.revision != state.revision.revision):
            return self._take(state, id, None)
        known.incarnation, known.revision = incarnation, state.revision.revision
        if trust_of(state.bindings.located(state.config.sources[id])) != known.trust:
            # The file was edited in place, and nobody knows under which version the data arrived.
            known.fingerprint = None
        return known

    @staticmethod
    def _take(state: SupervisorState, id: str, like: str | None) -> _Identity:
        source = state.bindings.located(state.config.sources[id])
        trust = trust_of(source)
        text = fingerprint(source, state.bindings.of(id) is not None, trust, like)
        return _Identity(state.sources[id].incarnation, state.revision.revision, trust, text)


def content_of(published: Published, identities: Identities, dates: DocumentDates) -> Content:
    state = published.state
    stored = StoredState(
        str(state.revision),
        published.snapshot.snapshot_id.sequence,
        state.rules.required,
        state.config.clock_tolerance,
        state.rules.guard,
        stored_groups(state, identities.of(state)),
        state.selection.active,
        published.dropped_messages,
        published.failovers,
        stored_pin(state.pin),
    )
    return Content(stored, stored_records(state), state.rules.slurm, dates)
