"""One running watch, which ties together its route files, its tracker, its webhook and its saved state.

A restart should neither repeat an alert nor lose one. So what has been reported and what is still to be
delivered are saved together. If saving fails, the watch goes on and its status says so.
"""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rpki_supervisor.config.schema.watch_settings import WatchService
from rpki_supervisor.model.clock import Clock
from rpki_supervisor.model.errors import PersistenceError
from rpki_supervisor.model.validate.verdicts import Validity
from rpki_supervisor.model.validate.watch_results import RouteFileStatus, WatchStatus
from rpki_supervisor.service.watches import saved
from rpki_supervisor.service.watches.alerts import alert_of
from rpki_supervisor.service.watches.route_files import LoadedRoutes, RouteFiles
from rpki_supervisor.service.watches.saved import Saved
from rpki_supervisor.service.watches.tracker import Observation, Reported, Tracker
from rpki_supervisor.service.watches.vrp_selector import VrpSelector

if TYPE_CHECKING:
    from rpki_supervisor.service.watches.webhook import Webhook

log = logging.getLogger(__name__)


class Watch:
    """`status` is for any thread, and `files` and `loaded` for the one that reads route files.

    `save` is for one thread at a time. The other methods are called under the lock of `Watches`.
    """

    def __init__(
        self, service: WatchService, place: Path | None, clock: Clock, wake: Callable[[], None]
    ) -> None:
        """Take up where the last run left off. Blocks on the disk."""
        self.service, self._clock, self._wake = service, clock, wake
        self._place, self._saved = place, None
        try:
            self._saved = None if place is None else saved.load(place, service.id)
        except PersistenceError as error:
            log.warning("watch %s starts afresh, and may repeat alerts: %s", service.id, error)
        start = self._saved or Saved(Reported(), ())
        self._first_cause: str | None = "start" if self._saved is None else "restart"
        self.tracker = Tracker(start.reported)
        self.files = RouteFiles(start.reported.routes)
        self.loaded: LoadedRoutes | None = None
        self.webhook: Webhook | None = None
        self.check_error: str | None = None
        self.protected: Mapping[str, int] = {}
        self.counted: object = None
        """What `protected` was last counted for."""
        self._save_error: str | None = None
        self._checked: LoadedRoutes | None = None
        self._alerts = 0
        self._last_alert: tuple[str | None, float | None] = None, None
        self.configure(service, start.queued)

    def configure(self, service: WatchService, queued: tuple[bytes, ...] = ()) -> None:
        self.service, self._filter = service, VrpSelector(service.prefixes, service.asns)
        if service.webhook is None:
            self.close_webhook(0)
            self.webhook = None
        elif self.webhook is not None:
            self.webhook.retune(service)
        else:
            from rpki_supervisor.service.watches.webhook import Webhook

            self.webhook = Webhook(service, queued, self._clock, self._wake)

    def check(
        self, observed: Observation, cause: str | None, protected: Callable[[LoadedRoutes], Mapping[str, int]]
    ) -> None:
        """Send one alert if anything has changed. `cause` is `None` if nothing new has been published."""
        if (loaded := self.loaded) is None:
            return
        found = self.tracker.advance(loaded, self._filter, observed)
        cause = self._first_cause or cause or ("time" if loaded is self._checked else "route_file")
        self._checked, self._first_cause = loaded, None
        if not found:
            return
        id, holds = self.service.id, self.protected
        if any(incident.held for incident in found.began):
            holds = self.protected = protected(loaded)
        alert = alert_of(
            id, found, observed.snapshot, cause, observed.utc, _counts(self.tracker.reported), holds
        )
        if self.webhook is not None:
            self.webhook.put(alert.to_json())
        self._alerts, self._last_alert = self._alerts + 1, (alert.headline, observed.utc)
        log.log(logging.WARNING if alert.is_warning else logging.INFO, "%s", alert.log_line())

    def unchecked_routes(self) -> int:
        """The number of its routes if they have been read since the last check, and otherwise 0."""
        return 0 if self.loaded is None or self.loaded is self._checked else len(self.loaded.watched.routes)

    def to_save(self) -> Saved | None:
        """What has been reported together with what is still to be delivered, if there is anything yet."""
        if self._saved is None and self._checked is None:
            return None
        return Saved(self.tracker.reported, () if self.webhook is None else self.webhook.queued())

    def save(self, place: Path | None, state: Saved | None) -> int:
        """Write what has changed, and return the number of routes written. Blocks on the disk.

        After a failure the watch goes on, and the next call tries again.
        """
        if place is None or state is None:
            return 0
        old, routes = self._saved if place == self._place else None, state.reported.routes
        try:
            saved.save(place, self.service.id, state, old)
        except PersistenceError as error:
            problem = f"a restart may repeat alerts, because they cannot be noted in {error}"
            if problem != self._save_error:
                log.warning("watch %s: %s", self.service.id, problem)
            self._save_error = problem
        else:
            self._place, self._saved, self._save_error = place, state, None
        return 0 if old is not None and old.reported.routes is routes else len(routes)

    def close_webhook(self, patience: float) -> None:
        if self.webhook is not None:
            self.webhook.close(patience)
            if left := len(self.webhook.queued()):
                log.warning("watch %s: its webhook stops with %d alerts undelivered", self.service.id, left)

    def status(self) -> WatchStatus:
        loaded, reported, webhook = self.loaded, self.tracker.reported, self.webhook
        counts = {} if self._checked is None else _counts(reported)
        unread = tuple(RouteFileStatus(path=str(path)) for path in self.service.routes)
        headline, time = self._last_alert
        return WatchStatus(
            id=self.service.id,
            routes=len(reported.routes) if counts else 0 if loaded is None else len(loaded.watched.routes),
            counts=counts,
            expiring=len(reported.expiring) if counts else 0,
            protected=self.protected,
            vrps=len(reported.vrps) if counts else None,
            files=unread if loaded is None else loaded.files,
            webhook=None if webhook is None else webhook.status(),
            alerts=self._alerts,
            last_alert=headline,
            last_alert_at=time,
            error=self.check_error or self._save_error,
        )


def _counts(reported: Reported) -> dict[str, int]:
    verdicts = Validity if reported.has_data else ()
    return {verdict.value: int(np.count_nonzero(reported.codes == verdict.code)) for verdict in verdicts}
