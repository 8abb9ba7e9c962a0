"""What the status says about the daemon's watches. Times are UTC in Unix seconds."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class RouteFileStatus:
    """One route file of a watch."""

    path: str
    routes: int | None = None
    """The distinct routes of its last good version, or `None` if none has been read."""
    modified_at: float | None = None
    """When that version was written."""
    error: str | None = None
    """Why the file cannot be used as it is now."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WebhookStatus:
    """How the alerts of a watch have fared since the daemon started."""

    queued: int
    delivered: int
    undelivered: int
    """The alerts that were given up."""
    error: str | None
    """Why the last call failed, or `None` if it succeeded."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WatchStatus:
    """One watch of the daemon: its routes, their verdicts, and what it has reported."""

    id: str
    routes: int
    """The distinct routes of all its files."""
    counts: Mapping[str, int]
    """The routes by verdict. It is empty while there is no usable data, and until the first check."""
    expiring: int
    """The valid routes whose last matching VRP expires within 30 minutes."""
    protected: Mapping[str, int]
    """For each source with a hold, the routes that are valid only because of that hold."""
    vrps: int | None
    """The VRPs for its `prefixes` and `asns`, or `None` when `counts` is empty."""
    files: tuple[RouteFileStatus, ...]
    webhook: WebhookStatus | None
    alerts: int
    """The alerts since the daemon started."""
    last_alert: str | None
    """The headline of the latest one."""
    last_alert_at: float | None
    error: str | None
    """Why the watch cannot check its routes, or cannot save what it has reported."""

    def problems(self) -> list[str]:
        """What keeps the watch from doing its job, in one sentence each."""
        found = [f"{file.path} cannot be used: {file.error}" for file in self.files if file.error]
        if self.webhook is not None and self.webhook.error:
            found.append(f"the webhook failed: {self.webhook.error}")
        return [*found, *filter(None, [self.error])]
