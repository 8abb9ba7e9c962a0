"""A supervisor's status as Prometheus metrics.

Each scrape reads one status, and nothing runs between scrapes. A metric that alerts depend on keeps a value
when the data is gone, because an alert on a series that has vanished would stop firing.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any, get_args

from prometheus_client import Metric
from prometheus_client.registry import Collector

from rpki_supervisor._supervisor_base import SupervisorBase
from rpki_supervisor.config.schema.client import ClientConfig
from rpki_supervisor.model.errors import ClosedError, TransportError
from rpki_supervisor.model.status import SourceCondition, SourceStatus, Status
from rpki_supervisor.service.http.disagreement import LastingDisagreement, data_by_source

Samples = Iterable[tuple[Mapping[str, Any], float | None]]

_OF_EACH_SOURCE: tuple[tuple[str, str, Callable[[SourceStatus], float | None]], ...] = (
    ("healthy", "1 if the source is healthy.", lambda s: s.healthy),
    ("age_seconds", "Since its last End of Data, or since its document was generated.", lambda s: s.age),
    ("time_left_seconds", "Until its data expires.", lambda s: _time_left(s.time_left, s.usable)),
    ("skipped_records", "Malformed records in its document.", lambda s: s.skipped),
    ("held_records", "Records that it has withdrawn, and that are still served.", lambda s: s.held),
    ("updates_total", "Complete updates.", lambda s: s.updates),
    ("errors_total", "Failed attempts.", lambda s: s.errors),
    (
        "large_withdrawals_total",
        "Updates that took 1,000 VRPs and 1% or more.",
        lambda s: s.large_withdrawals,
    ),
)


class SupervisorCollector(Collector):
    """Reads the status at each scrape, and runs no thread. Made by `metrics_collector`."""

    def __init__(
        self, supervisor: Callable[[], SupervisorBase], lag: float, labels: Mapping[str, str]
    ) -> None:
        self._supervisor, self._lag, self._labels = supervisor, lag, dict(labels)
        self._disagreement = LastingDisagreement(lag)

    def describe(self) -> list[Metric]:
        """Describe no metric, so that the collector can be registered before its `Client` is opened."""
        return []

    def collect(self) -> list[Metric]:
        try:
            engine = self._supervisor().engine
            status, state, now = engine.status(), engine.current(), engine.clock.now()
            config = self._supervisor().get_config().config
        except ClosedError:  # the host's other metrics must still be scraped
            return [self._metric(*row) for row in _life(up=False, ready=False, healthy=False)]
        lasting = self._disagreement.look(data_by_source(state, now), now)
        rows = [
            *_overall(status),
            *_operation(status),
            *_groups(status),
            *_sources(status),
            *_watches(status),
            *_disputes(lasting, self._lag),
        ]
        rows += _client_certificates(config)
        return [self._metric(*row) for row in rows]

    def _metric(self, name: str, text: str, samples: Samples) -> Metric:
        name = f"rpki_supervisor_{name}"
        metric = Metric(name.removesuffix("_total"), text, "counter" if name.endswith("_total") else "gauge")
        for labels, value in samples:
            if value is not None:
                metric.add_sample(name, self._labels | {k: str(v) for k, v in labels.items()}, float(value))
        return metric


Rows = Iterator[tuple[str, str, Samples]]


def _time_left(seconds: float | None, usable: bool) -> float:
    """Give a number even without data, so that an alert on it keeps firing."""
    return 0 if not usable else math.inf if seconds is None else max(seconds, 0)


def _life(*, up: bool, ready: bool, healthy: bool) -> Rows:
    yield "up", "1 while the supervisor runs.", [({}, up)]
    yield "ready", "1 while queries are answered.", [({}, ready)]
    yield "healthy", "1 while the active group is healthy, and there is no pin.", [({}, healthy)]


def _overall(status: Status) -> Rows:
    yield from _life(up=True, ready=status.ready, healthy=status.healthy)
    left = None if status.deadline is None else status.deadline - status.time
    current, persisted = status.config_revision, status.persisted_revision
    stored = None if persisted is None else persisted.revision
    yield "records", "Records that answer.", [({"class": name}, n) for name, n in status.counts.items()]
    yield "time_left_seconds", "Until the snapshot expires.", [({}, _time_left(left, status.ready))]
    yield "config_revision", "The revision in effect.", [({}, current.revision)]
    yield "persisted_revision", "The newest revision of this start that is stored.", [({}, stored)]
    yield "store_healthy", "0 while the store cannot be opened or written.", [({}, not status.store_error)]
    yield "journal_healthy", "0 while the journal cannot be written.", [({}, not status.journal_error)]
    pinned = status.pinned_until is not None
    yield "pinned", "1 while a pin decides what is served.", [({}, pinned)]
    yield "pin_time_left_seconds", "Until the pin ends.", [({}, _time_left(left, True) if pinned else None)]
    yield "failovers_total", "Changes of the active group, failbacks included.", [({}, status.failovers)]
    yield "dropped_messages_total", "Late messages of retired sources.", [({}, status.dropped_messages)]
    yield "retiring_workers", "Threads told to end that have not.", [({}, len(status.retiring_workers))]
    yield from _routers(status)


def _routers(status: Status) -> Rows:
    """A router is named by its address alone, because its port changes with each connection."""
    yield "routers", "Routers connected to the RTR server.", [({}, len(status.routers))]
    if servers := status.rtr_servers:
        up, refused = not any(each.problem for each in servers), sum(each.refused for each in servers)
        yield "rtr_up", "0 while the RTR server is down, or cannot serve the newest data.", [({}, up)]
        yield "rtr_refused_total", "Connections turned away by the allow list or a limit.", [({}, refused)]
    worst = {router.host: router.lag for router in sorted(status.routers, key=lambda router: router.lag)}
    lags = [({"router": host}, lag) for host, lag in worst.items()]
    yield "router_lag_seconds", "For how long the router has lacked our newest data.", lags


def _operation(status: Status) -> Rows:
    """What an operator has to attend to: the release, the config files and the certificates."""
    refused = any(record.state == "rejected" for record in status.ledger.of_daemon().records)
    expiries = [({"listener": name}, utc) for name, utc in status.certificate_expiry.items()]
    yield "build_info", "1, labelled with the release.", [({"version": _version()}, 1)]
    yield "reload_refused", "1 while the config files are ones that were refused.", [({}, refused)]
    yield "reload_pending", "1 while the files say what is not in effect.", [({}, status.pending_reload)]
    yield (
        "left_off_parts",
        "Sources and listeners that a degraded start left off.",
        [({}, len(status.left_off))],
    )
    yield "certificate_expiry_timestamp_seconds", "When the listener's certificate expires.", expiries


@cache
def _version() -> str:
    return metadata.version("rpki-supervisor")


def _client_certificates(config: ClientConfig) -> Rows:
    """A source reads its certificate at each connection, so the file is what counts."""
    expiries = []
    for id, source in config.sources.items():
        if source.tls is not None and source.tls.cert_file is not None:
            from rpki_supervisor.transports.certificates import certificate_expiry

            with suppress(TransportError):  # the source's own status reports an unreadable file
                expiries.append(({"source": id}, certificate_expiry(source.tls.cert_file)))
    yield "source_certificate_expiry_timestamp_seconds", "When its client certificate expires.", expiries


def _groups(status: Status) -> Rows:
    groups = [({"group": id}, group) for id, group in status.groups.items()]
    yield "group_active", "1 if the group answers.", [(at, g.id == status.active_group) for at, g in groups]
    yield "group_usable", "1 if the group could answer.", [(at, g.usable) for at, g in groups]
    yield "group_healthy", "1 if the group is healthy.", [(at, g.healthy) for at, g in groups]
    yield (
        "group_vrps",
        "Its VRPs before SLURM, without AS0 and supplements.",
        [(at, g.count) for at, g in groups],
    )
    yield from _incidents(status)


def _incidents(status: Status) -> Rows:
    """Every possible incident has a sample, so that an alert can tell "none" from "not scraped"."""
    found = {incident.key: incident for incident in status.incidents}
    possible = [(("short", id), {"kind": "short", "group": id, "source": ""}) for id in status.groups] + [
        ((kind, id), {"kind": kind, "group": source.group, "source": id})
        for id, source in status.sources.items()
        for kind in ("loss", "collapse", "frozen")
    ]
    active = [(at, found[key]) for key, at in possible if key in found]
    by_anchor = [
        (at | {"trust_anchor": name}, n) for at, i in active for name, n in i.breakdown.trust_anchors.items()
    ]
    yield (
        "incident",
        "1 while the guard distrusts the source or group.",
        [(at, key in found) for key, at in possible],
    )
    yield "incident_missing_vrps", "The VRPs that it lacks.", [(at, i.size) for at, i in active]
    yield "incident_trust_anchor_missing_vrps", "The VRPs that it lacks of one trust anchor.", by_anchor
    yield (
        "incident_end_timestamp_seconds",
        "When its hold, or its old data, ends.",
        [(at, i.ends_at) for at, i in active],
    )


def _sources(status: Status) -> Rows:
    sources = [({"source": id, "group": s.group}, s) for id, s in status.sources.items()]
    states = [(at | {"state": x}, s.state == x) for at, s in sources for x in get_args(SourceCondition)]
    counts = [(at | {"class": name}, n) for at, s in sources for name, n in s.counts.items()]
    yield "source_state", "1 for the state that the source is in.", states
    yield "source_records", "Its unexpired records, before SLURM.", counts
    anchors = [(at | {"trust_anchor": name}, n) for at, s in sources for name, n in s.trust_anchors.items()]
    yield "source_trust_anchor_vrps", "Its VRPs of one trust anchor, if it names them.", anchors
    for name, text, read in _OF_EACH_SOURCE:
        yield f"source_{name}", text, [(at, read(source)) for at, source in sources]


def _watches(status: Status) -> Rows:
    watches = [({"watch": id}, watch) for id, watch in status.watches.items()]
    verdicts = [(at | {"verdict": name}, n) for at, w in watches for name, n in w.counts.items()]
    held = [(at | {"source": id}, n) for at, w in watches for id, n in w.protected.items()]
    hooks = [(at, w.webhook) for at, w in watches if w.webhook is not None]
    yield "watch_routes", "Watched routes by verdict. Absent without data.", verdicts
    yield "watch_expiring_routes", "Valid for under 30 more minutes.", [(at, w.expiring) for at, w in watches]
    yield "watch_protected_routes", "Valid only because of the source's hold.", held
    yield (
        "watch_healthy",
        "0 while a file or the webhook fails.",
        [(at, not w.problems()) for at, w in watches],
    )
    yield "watch_alerts_total", "Alerts of the watch.", [(at, w.alerts) for at, w in watches]
    yield "webhook_queued", "Alerts that wait for the webhook.", [(at, h.queued) for at, h in hooks]
    yield "webhook_delivered_total", "Alerts that the webhook took.", [(at, h.delivered) for at, h in hooks]
    yield "webhook_undelivered_total", "Alerts that were given up.", [(at, h.undelivered) for at, h in hooks]


def _disputes(lasting: Mapping[tuple[str | None, Any], int], lag: float) -> Rows:
    anywhere = [({"class": name}, n) for (id, name), n in lasting.items() if id is None]
    each = [({"source": id, "class": name}, n) for (id, name), n in lasting.items() if id is not None]
    yield "disputed_records", f"Records on which the sources have differed for over {lag:g} s.", anywhere
    yield "source_lacking_records", f"Records of other sources that it has lacked for over {lag:g} s.", each
