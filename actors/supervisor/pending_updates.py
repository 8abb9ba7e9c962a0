"""What the sources have reported and the supervisor has not published yet."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from rpki_supervisor.actors.messages import (
    EndOfData,
    JsonLoaded,
    JsonUnchanged,
    Pruned,
    SourceActivity,
    SourceFailed,
    SourceReport,
)
from rpki_supervisor.config.schema.client import ClientConfig, JsonSource
from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.freshness import judge
from rpki_supervisor.model.source_state import (
    SIGHTINGS_KEPT,
    DocumentDate,
    SourceData,
    SourceState,
    is_wipe,
    with_data,
    with_failure,
    with_pruned,
    with_success,
)


class PendingUpdates:
    """Up to three states per source, from the oldest data to the newest.

    `live` is what may be published now. New data needs its views first: it waits in `held`, where
    later data replaces it, and moves to `staged` when their building begins, so that a stream of
    updates cannot keep the builder from finishing. All other news changes all three at once, which
    is why a failover never waits for a build.
    """

    def __init__(self, live: dict[str, SourceState], sightings: dict[str, DocumentDate]) -> None:
        self.live = live
        self.staged: dict[str, SourceState] = {}
        self.held: dict[str, SourceState] = {}
        self.sightings = sightings
        """The last document of each source id and location, kept past the source's removal."""

    def newest(self, source_id: str) -> SourceState:
        return self.held.get(source_id) or self.staged.get(source_id) or self.live[source_id]

    def all_data(self) -> Iterator[tuple[str, SourceData]]:
        for layer in (self.live, self.staged, self.held):
            yield from ((id, state.data) for id, state in layer.items() if state.data is not None)

    def change(self, source_id: str, step: Callable[[SourceState], SourceState]) -> None:
        for layer in (self.live, self.staged, self.held):
            if source_id in layer:
                layer[source_id] = step(layer[source_id])

    def stage(self) -> None:
        if not self.staged:
            self.staged, self.held = self.held, {}

    def promote(self) -> None:
        self.live.update(self.staged)
        self.staged = {}

    def discard(self, source_ids: Iterable[str]) -> int:
        """Drop the unpublished data of retired sources. Returns the number of updates dropped."""
        return sum(layer.pop(id, None) is not None for id in source_ids for layer in (self.staged, self.held))

    def take(self, news: SourceReport, config: ClientConfig, now: float) -> None:
        """Take in a report of a current incarnation."""
        id = news.source_id
        match news:
            case SourceActivity(activity=activity, next_try=next_try, revision=revision):
                self.change(
                    id, lambda s: replace(s, activity=activity, next_try=next_try, acknowledged=revision)
                )
            case SourceFailed(reason=reason, flush=flush):
                self.change(id, lambda s: with_failure(s, reason, now, flush=flush))
            case JsonUnchanged(served_digest=digest):
                self.change(id, lambda s: with_success(s, now) if _served(s) == digest else s)
            case Pruned(before=before, after=after):
                if self.newest(id).data is before:
                    self.held[id] = with_pruned(self.newest(id), after, now)
            case EndOfData() | JsonLoaded():
                try:
                    self.held[id] = with_data(self.newest(id), self._admitted(news, config, now), now)
                except InvalidInputError as refusal:
                    self.take(SourceFailed(id, news.incarnation, str(refusal)), config, now)

    def _admitted(self, news: EndOfData | JsonLoaded, config: ClientConfig, now: float) -> SourceData:
        """The update's data, or `InvalidInputError` with the reason why the old data stays."""
        state, source = self.newest(news.source_id), config.sources[news.source_id]
        records = news.data.records if isinstance(news, EndOfData) else news.arrival.records
        if records.size > config.limits.max_records:
            raise InvalidInputError(f"{records.size:,} records are more than limits.max_records")
        if is_wipe(state, records):
            raise InvalidInputError("the update would withdraw every VRP; allow_empty accepts that")
        if isinstance(news, EndOfData):
            return news.data

        assert isinstance(source, JsonSource)
        held = None if state.inherited else state.data
        digest = news.arrival.info.generation.digest
        earlier = (self.sightings.get(name) for name in (source.id, source.endpoint))
        data = judge(
            news.arrival,
            source,
            held=held,
            seen=next((seen for seen in earlier if seen is not None and seen.digest == digest), None),
            tolerance=config.clock_tolerance,
            now=now,
        )
        assert data.document is not None
        for name in (source.id, source.endpoint):
            self.sightings.pop(name, None)
            self.sightings[name] = data.document.generation
        while len(self.sightings) > SIGHTINGS_KEPT:
            del self.sightings[next(iter(self.sightings))]
        return data


def _served(state: SourceState) -> str | None:
    return None if state.data is None or state.data.document is None else state.data.document.served_digest
