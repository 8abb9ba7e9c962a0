"""Config files attached to a supervisor: how their versions are committed, and what status says of them.

Saved is not the same as applied. A file can change without being loaded, a loaded version can be refused,
and a patch can save a setting that takes effect only at the next reload. `Attachment` hears of each of these
from its `LiveConfig`, and records them in the ledger and in the status.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

from rpki_supervisor.actors.engine import Engine, PendingChange
from rpki_supervisor.config.files.document import ConfigDocument
from rpki_supervisor.config.live.live_config import LiveConfig
from rpki_supervisor.config.schema.client import ClientConfig
from rpki_supervisor.config.schema.diff import Change, diff_config, diff_service
from rpki_supervisor.model.errors import ConfigurationError, Problem, RpkiError
from rpki_supervisor.model.ledger import RELOAD_REQUIRED, SCOPE_UNAVAILABLE, LedgerRecord, LeftOff
from rpki_supervisor.model.revision import ConfigRevision
from rpki_supervisor.model.status import Status
from rpki_supervisor.state.config_changes import ApplyConfig, ApplySaved, ConfigReceipt, PatchConfig
from rpki_supervisor.state.supervisor_state import SupervisorState

log = logging.getLogger(__name__)

_Plan = tuple[ApplyConfig, ConfigReceipt]


class Attachment:
    """The `Target` of a `LiveConfig`, for a supervisor that nothing can rebuild. The daemon extends it."""

    def __init__(self, engine: Engine, live: LiveConfig) -> None:
        self.live = live
        self.service = live.current.service
        """The listeners that are taken to be running."""
        self._behind = False
        self._queued: tuple[Change, ...] = ()
        self._compared: tuple[ClientConfig, ClientConfig, bool] | None = None
        self.join(engine)

    def join(self, engine: Engine) -> None:
        self.engine, engine.files = engine, self

    def running(self) -> SupervisorState:
        return self.engine.publisher.read().state

    def commit(
        self, document: ConfigDocument, revision: ConfigRevision, handover: float | None
    ) -> ConfigReceipt:
        change = ApplyConfig(document.client, revision, handover=handover)
        return self.engine.submit(change, has_callbacks=False).result()

    def live_part(self, config: ClientConfig) -> ClientConfig:
        """The part of a patched config to commit. It is all of it, so a patch that needs a restart fails."""
        return config

    def reserve(self) -> AbstractContextManager[None]:
        return self.engine.reserve()

    def plan_patch(self, document: ConfigDocument, handover: float | None, *, saves: bool) -> _Plan:
        kind = ApplySaved if saves else ApplyConfig
        change = kind(self.live_part(document.client), self.running().revision, handover=handover)
        return change, self.engine.plan(change)

    def commit_patch(self, document: ConfigDocument, plan: _Plan) -> ConfigReceipt:
        change, planned = plan
        try:
            receipt = self.engine.commit_reserved(change)
        except Exception as error:
            published = self.engine.publisher.last
            if published.state.revision == change.expected_revision:
                raise
            log.error("revision %s is committed, though %s followed", published.state.revision, type(error))
            receipt = replace(planned, effect=None, snapshot_id=published.snapshot.snapshot_id)
        return replace(receipt, queued=self.needing_reload(document))

    def patch(self, patch: PatchConfig, pending: PendingChange) -> None:
        """Save and commit `patch`, and answer `pending`. It can be cancelled only until the save begins."""
        try:
            terms = patch.expected_revision, patch.handover
            outcome = self.live.commit_patch(patch.changes, *terms, on_save=pending.claim_or_raise).receipt
        except BaseException as error:
            outcome = error
        pending.claim()
        pending.answer(outcome)

    def reload(self, handover: float | None) -> ConfigReceipt:
        """Apply all that the files say, or nothing. This is what an admin's `reload` asks for."""
        receipt: ConfigReceipt = self.live.commit_reload((), handover, self.require_rebuildable).receipt
        return receipt

    def look(self) -> None:
        self.live.changed()

    def plan_reload(self, handover: float | None) -> ConfigReceipt:
        document = self.live.preview()
        self.require_rebuildable(document)
        return self.plan(document, handover)

    def plan(self, document: ConfigDocument, handover: float | None) -> ConfigReceipt:
        change = ApplyConfig(self.live_part(document.client), self.running().revision, handover=handover)
        return self.engine.plan(change)

    def require_rebuildable(self, document: ConfigDocument) -> None:
        if changes := self.needing_reload(document):
            why = "needs a restart: an embedded supervisor cannot rebuild itself or its host's listeners"
            raise ConfigurationError.of([Problem(c.path, why) for c in changes], code="restart_required")

    def needing_reload(self, document: ConfigDocument) -> tuple[Change, ...]:
        """What `document` changes that no live commit can apply."""
        fixed = diff_config(self.engine.publisher.last.state.config, document.client).restart_required
        return (*fixed, *diff_service(self.service, document.service))

    def fell_behind(self) -> None:
        if not self._behind:
            self._behind = True
            self.write([LedgerRecord((), self.revision, "queued_for_reload", SCOPE_UNAVAILABLE)])

    def refused(self, document: ConfigDocument | None, error: Exception) -> None:
        records = [LedgerRecord((), self.revision, "rejected", SCOPE_UNAVAILABLE)]
        if document is not None:
            code = error.code if isinstance(error, RpkiError) else RpkiError.code
            live = diff_config(self.engine.publisher.last.state.config, document.client).changes
            paths = [change.path for change in (*live, *self.needing_reload(document))]
            records = [LedgerRecord(path, self.revision, "rejected", code) for path in paths]
        self._behind = True
        self.write(records, ending=_is_of_unloaded_files)

    def caught_up(self, *, loaded: bool) -> None:
        if not (loaded or self._behind):
            return
        self._behind, self._queued = False, self.needing_reload(self.live.current)
        paths = dict.fromkeys(change.path for change in self._queued)

        def is_over(record: LedgerRecord) -> bool:
            withdrawn = record.state == "queued_for_reload" and record.path not in paths
            return withdrawn or _is_of_unloaded_files(record)

        queued = [LedgerRecord(path, self.revision, "queued_for_reload", RELOAD_REQUIRED) for path in paths]
        self.write(queued, ending=is_over)

    @property
    def revision(self) -> int:
        return self.engine.publisher.last.state.revision.revision

    def write(
        self, records: list[LedgerRecord], ending: Callable[[LedgerRecord], bool] | None = None
    ) -> None:
        self.engine.ledger.write(records, ending=ending)
        self.engine.publisher.notify()

    def annotate(self, status: Status) -> Status:
        document = self.live.current
        off = tuple(LeftOff(part.path, tuple(map(str, part.problems))) for part in document.disabled)
        return replace(
            status,
            pending_reload=self._behind or bool(self._queued),
            differs_from_files=self._behind or self._differs(document.client),
            left_off=off + status.left_off,
        )

    def _differs(self, saved: ClientConfig) -> bool:
        running, last = self.engine.publisher.last.state.config, self._compared
        if last is None or last[0] is not running or last[1] is not saved:
            last = self._compared = running, saved, running != saved
        return last[2]


def _is_of_unloaded_files(record: LedgerRecord) -> bool:
    return record.state == "rejected" or not record.path
