"""The daemon: a supervisor and its listeners, which follow their config files.

A running supervisor can change its sources, but not its store, and it knows nothing of listeners. The daemon
owns all of them, so a reload can apply every setting, by rebuilding what cannot change while it runs.

- A reload applies all of the files or nothing. It is planned first, so a refused one restarts no listener.
- One lock orders the start, reloads, patches and the close.
"""

import threading
from dataclasses import replace

from rpki_supervisor import Supervisor
from rpki_supervisor._attachment import Attachment
from rpki_supervisor.config.files.document import ConfigDocument
from rpki_supervisor.config.live.live_config import LiveConfig, Target
from rpki_supervisor.config.schema.client import ClientConfig
from rpki_supervisor.config.schema.diff import Change, Effect, diff_config
from rpki_supervisor.config.schema.section import CONSEQUENCES
from rpki_supervisor.model.clock import Clock
from rpki_supervisor.model.concurrency.closing import Closing
from rpki_supervisor.model.ledger import LedgerRecord
from rpki_supervisor.model.revision import ConfigRevision
from rpki_supervisor.service.daemon.components import Components
from rpki_supervisor.state.config_changes import ApplyConfig, ConfigReceipt, check_revision


class Daemon(Closing):
    """Runs from when it is made until `close`. It has files to reload only if made from a `LiveConfig`."""

    def __init__(
        self, config: LiveConfig | ConfigDocument, *, allow_degraded: bool = False, clock: Clock | None = None
    ) -> None:
        """Raises `ConfigurationError`, `TransportError` or `PersistenceError`; then nothing is running."""
        self.live = config if isinstance(config, LiveConfig) else None
        document = config.current if isinstance(config, LiveConfig) else config
        self._lock = threading.RLock() if self.live is None else self.live.lock
        # An admin's patch or reload, which can arrive as soon as its listener is up, waits for this lock.
        with self._lock:
            self.components = Components(
                document.client, document.paths[-1] if document.paths else None, clock
            )
            try:
                if self.live is not None:
                    self.live.attach(self)
                with self.components.listening_by(document.service, allow_degraded=allow_degraded):
                    pass
            except BaseException:
                self.components.close()
                raise

    def attach_files(self, live: LiveConfig) -> Target:
        held = self.components.engine.files
        return held if isinstance(held, Attachment) else _RebuildingAttachment(self.components, live)

    @property
    def supervisor(self) -> Supervisor:
        """The supervisor that is answering now. A reload may replace it."""
        return self.components.supervisor

    def reload(self, handover: float | None = None) -> ConfigReceipt:
        """Read the files again and apply all of them. Blocks. If it raises, the old config runs."""
        return self.components.engine.attached().reload(handover)

    def check(self) -> None:
        """Raises `ClosedError` if the supervisor or a listener's thread has died. Waits for a reload."""
        with self._lock:
            self.components.require_running()
            self.components.engine.publisher.read()

    def close(self) -> None:
        """Stop, after a reload or a save that is under way. Blocks until the store is written."""
        with self._lock:
            self.components.close()


class _RebuildingAttachment(Attachment):
    """A reload rebuilds what no live commit can change. A patch leaves that queued for the next reload."""

    def __init__(self, components: Components, live: LiveConfig) -> None:
        super().__init__(components.engine, live)
        self._components, components.on_new_engine = components, self.join

    def live_part(self, config: ClientConfig) -> ClientConfig:
        running = self.running().config
        fixed = {change.path[0] for change in diff_config(running, config).restart_required}
        return replace(config, **{name: getattr(running, name) for name in fixed}) if fixed else config

    def commit_patch(
        self, document: ConfigDocument, plan: tuple[ApplyConfig, ConfigReceipt]
    ) -> ConfigReceipt:
        """Commit the patch with its watches, which are the one part of `service` that needs no reload."""
        receipt = super().commit_patch(document, plan)
        applied = tuple(change for change in receipt.queued if change.effect is Effect.WATCH)
        if not applied:
            return receipt
        self._components.watches.configure(document.service.watch)
        self.service = replace(self.service, watch=document.service.watch)
        self.write([LedgerRecord(change.path, self.revision, "applied_live") for change in applied])
        queued = self.needing_reload(document)
        return replace(receipt, changed=True, changes=receipt.changes + applied, queued=queued)

    def require_rebuildable(self, document: ConfigDocument) -> None:
        """Refuse nothing, because the daemon can rebuild every component."""

    def needing_reload(self, document: ConfigDocument) -> tuple[Change, ...]:
        changes = {change.path: change for change in super().needing_reload(document)}
        for listener, setting in self._components.renewed():
            if getattr(document.service, listener) is not None:
                path = "service", listener, setting
                changes.setdefault(path, Change(path, Effect.SERVICE, CONSEQUENCES[Effect.SERVICE]))
        return tuple(changes.values())

    def plan(self, document: ConfigDocument, handover: float | None) -> ConfigReceipt:
        receipt = super().plan(document, handover)
        rebuilt, running = self.needing_reload(document), self.running().config
        if rebuilt:
            self._components.check(document.service)
        if diff_config(running, document.client).restart_required:
            staying = tuple(sorted(running.sources.keys() & document.client.sources.keys()))
            receipt = replace(receipt, restarted_source_ids=staying)
        return replace(receipt, changed=receipt.changed or bool(rebuilt), changes=receipt.changes + rebuilt)

    def commit(
        self, document: ConfigDocument, revision: ConfigRevision, handover: float | None
    ) -> ConfigReceipt:
        with self.engine.reserve():
            change = ApplyConfig(document.client, revision, handover=handover)
            check_revision(revision, self.running().revision)
            rebuilt = self.needing_reload(document)
            restarts = any(item.path[0] != "service" for item in rebuilt)
            # No listener is touched for a config that would then be refused.
            planned = self.plan(document, handover) if rebuilt else None
            if restarts:
                self._components.rebuild(document.client, document.service)
            else:
                with self._components.listening_by(document.service):
                    receipt = self.engine.commit_reserved(change)
            self.service = document.service
            if planned is None:
                return receipt
            if not restarts:
                self.write([LedgerRecord(item.path, self.revision, "applied_live") for item in rebuilt])
            published = self.engine.current()
            return replace(
                planned,
                effect=None,
                config_revision=published.state.revision,
                snapshot_id=published.snapshot.snapshot_id,
                leaves_no_data=published.state.active is None,
            )
