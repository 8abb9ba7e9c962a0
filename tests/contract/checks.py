"""Where a supervisor, its journal and a subscriber to it must agree with the model."""

from bisect import bisect_right
from functools import cache

from rpki_supervisor import DataUnavailableError
from tests.contract.model import verdict
from tests.contract.outside import ROUTES
from tests.contract.wire import PATIENCE


def plain(dataset):
    """Records in the model's terms. A class without any is left out."""
    found = {
        "vrps": {(vrp.prefix, vrp.max_length, vrp.asn) for vrp in dataset.vrps or ()},
        "router_keys": {(key.ski, key.asn, key.key) for key in dataset.router_keys or ()},
        "aspas": {(aspa.customer, provider) for aspa in dataset.aspas or () for provider in aspa.providers},
    }
    return {kind: records for kind, records in found.items() if records}


def answer(answerer, prefix, origin):
    try:
        return answerer.validate(prefix, origin).value
    except DataUnavailableError:
        return None


def check_status(status, model):
    now = model.now
    assert {id: (source.usable, source.healthy, source.held) for id, source in status.sources.items()} == {
        id: (source.has_data(now), source.healthy, source.held(now)) for id, source in model.sources.items()
    }
    assert {incident.key for incident in status.incidents} == model.incidents()
    assert {id: (group.usable, group.healthy, group.count) for id, group in status.groups.items()} == {
        id: (group.usable, group.healthy, group.served) for id, group in model.groups.items()
    }
    assert status.active_group == model.active
    assert (status.pinned_until, status.ready) == (model.pin and model.pin.until, bool(model.view()))
    assert not (status.healthy and model.pin)


def _check_records(snapshot, view):
    assert snapshot.capabilities == view.keys()
    assert plain(snapshot.view.records) == {kind: records for kind, records in view.items() if records}


class Checker:
    def __init__(self, sup, model):
        self._sup, self._model = sup, model
        self._view = self._records = self._expected = self._verdicts = None
        self._views = {}
        """What the model had, by the sequence of the snapshot that was current then."""
        self.subscribe()

    def subscribe(self):
        self.subscription = self._sup.subscribe()
        first = self.subscription.snapshot
        self._replayed, self._at, self._classes = (
            plain(first.view.records),
            first.snapshot_id,
            first.capabilities,
        )

    def check(self):
        sup, model, view = self._sup, self._model, self._model.view()
        status, snapshot = sup.get_status(), sup.snapshot()
        assert status.config_revision.revision == snapshot.config_revision.revision == model.revision
        check_status(status, model)
        assert snapshot.group == model.served_at(model.now)[1]
        assert snapshot.capabilities == view.keys()
        if snapshot.view is not self._view:
            self._view, self._records = snapshot.view, plain(snapshot.view.records)
        assert self._records == {kind: records for kind, records in view.items() if records}
        if view != self._expected:
            self._expected = view
            self._verdicts = [verdict(view["vrps"], *route) if "vrps" in view else None for route in ROUTES]
        assert [answer(sup, *route) for route in ROUTES] == self._verdicts
        self._views[snapshot.snapshot_id.sequence] = {kind: set(records) for kind, records in view.items()}
        self._replay_up_to(snapshot)
        assert {kind: records for kind, records in self._replayed.items() if records} == self._records

    def check_the_past(self, journal):
        """The journal has what the model had: at every moment, and after every step within one moment."""
        self._sup.flush()
        model, moments = self._model, sorted({*self._model.past, self._model.now})
        assert [(part.start, part.end) for part in journal.coverage()] == [(moments[0], model.now)]
        for moment in [*moments, *(moment - 0.001 for moment in moments[1:])]:
            view, group = model.served_at(moment)
            snapshot = journal.snapshot(moment)
            _check_records(snapshot, view)
            assert snapshot.group == group
        entries = list(journal.changes())
        sequences = [entry.snapshot_id.sequence for entry in entries]
        snapshot_after = cache(lambda at: journal.snapshot(entries[at]))
        for sequence, view in self._views.items():
            _check_records(snapshot_after(bisect_right(sequences, sequence) - 1), view)
        for route in ROUTES:
            periods = journal.timeline(*route)
            for moment in moments:
                found, (view, _) = (
                    [p.verdict for p in periods if p.start <= moment][-1],
                    model.served_at(moment),
                )
                expected = verdict(view["vrps"], *route) if "vrps" in view else None
                assert (None if found is None else found.value) == expected
        return len(moments)

    def _replay_up_to(self, snapshot):
        while self._at != snapshot.snapshot_id:
            event = self.subscription.get(PATIENCE)
            assert event.previous_snapshot_id == self._at
            step = event.config_revision.revision - event.previous_revision.revision
            assert step == (event.reason == "configuration_changed")
            assert event.revalidate == event.capabilities ^ self._classes
            assert set(event.added).isdisjoint(event.removed)
            for kind, records in plain(event.removed).items():
                assert records <= self._replayed[kind]
                self._replayed[kind] -= records
            for kind, records in plain(event.added).items():
                assert records.isdisjoint(self._replayed.setdefault(kind, set()))
                self._replayed[kind] |= records
            self._at, self._classes = event.snapshot_id, event.capabilities
        assert self._classes == snapshot.capabilities
