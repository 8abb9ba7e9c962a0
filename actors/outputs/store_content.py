"""A published state as the content of a store."""

from dataclasses import dataclass

from rpki_supervisor.actors.outputs.warm_start import freshness_of
from rpki_supervisor.actors.state_publisher import Published
from rpki_supervisor.actors.supervisor.world import SupervisorState
from rpki_supervisor.config.schema.client import Source
from rpki_supervisor.model.source_state import DocumentDate, SourceState
from rpki_supervisor.store.head import State, StoredGroup, StoredSource, stored_data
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

    def matching(self, world: SupervisorState, stored: State) -> list[str]:
        """The sources of `world` that are the ones in the store."""
        earlier = {id: source.identity for id, source in stored.sources.items() if source.identity}
        ids = [id for id in world.sources if id in earlier]
        self._known = {id: self._take(world, id, earlier[id]) for id in ids}
        return [id for id in ids if self._known[id].fingerprint == earlier[id]]

    def of(self, world: SupervisorState) -> dict[str, str | None]:
        self._known = {id: self._current(world, id) for id in world.sources}
        return {id: identity.fingerprint for id, identity in self._known.items()}

    def _current(self, world: SupervisorState, id: str) -> _Identity:
        known, incarnation = self._known.get(id), world.sources[id].incarnation
        # A new incarnation without a new revision follows a crash, and keeps its predecessor's data.
        if known is None or (known.incarnation != incarnation and known.revision != world.revision.revision):
            return self._take(world, id, None)
        known.incarnation, known.revision = incarnation, world.revision.revision
        if trust_of(world.bindings.located(world.config.sources[id])) != known.trust:
            # The file was edited in place, and nobody knows under which version the data arrived.
            known.fingerprint = None
        return known

    @staticmethod
    def _take(world: SupervisorState, id: str, like: str | None) -> _Identity:
        source = world.bindings.located(world.config.sources[id])
        trust = trust_of(source)
        text = fingerprint(source, world.bindings.of(id) is not None, trust, like)
        return _Identity(world.sources[id].incarnation, world.revision.revision, trust, text)


def content_of(published: Published, identities: Identities, sightings: dict[str, DocumentDate]) -> Content:
    world = published.world
    config, fingerprints, standings = world.config, identities.of(world), world.selection.groups
    groups = tuple(
        StoredGroup(
            group.id,
            group.priority,
            group.failback_delay,
            tuple(_stored(s, world.sources[s.id], fingerprints[s.id]) for s in group.sources),
            standings[group.id].healthy_since,
            standings[group.id].start_window,
        )
        for group in sorted(config.groups, key=lambda group: group.priority)
    )
    state = State(
        str(world.revision),
        published.snapshot.snapshot_id.sequence,
        config.required,
        config.clock_tolerance,
        groups,
        world.selection.active,
        published.dropped_messages,
        published.failovers,
    )
    records = {id: source.data.records for id, source in world.sources.items() if source.data is not None}
    return Content(state, records, config.slurm, sightings)


def _stored(source: Source, state: SourceState, identity: str | None) -> StoredSource:
    return StoredSource(
        id=source.id,
        kind=source.kind,
        endpoint=source.endpoint,
        identity=None if state.inherited else identity,
        freshness=freshness_of(source),
        incarnation=state.incarnation,
        allow_empty=state.allow_empty,
        data=None if state.data is None else stored_data(state.data),
        inherited=state.inherited,
        failed=state.failed,
        last_error=state.last_error,
        last_error_at=state.last_error_at,
        peaks=state.peaks,
        health=(state.troubled_since, state.healthy_from, state.healthy_until),
        counters=(state.updates, state.errors, state.large_withdrawals),
    )
