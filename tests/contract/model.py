"""What a supervisor should answer, in plain sets and dicts. It imports nothing of the product.

A config is a dict, shaped like the file. A VRP is `(prefix, max_length, asn)` and an ASPA is a set of
`(customer, provider)` pairs. Data maps each class that it supplies to `{record: when it expires}`.
"""

from dataclasses import dataclass, field, replace
from functools import cache
from ipaddress import ip_network
from math import inf

DAY, GRACE, LARGE = 86400, 600, 1000
RETUNED = {"connect_timeout", "query_timeout", "request_timeout", "poll_interval", "check_order"}


@dataclass
class Source:
    """One incarnation. It counts as not healthy from its start until it has loaded."""

    settings: dict
    unhealthy_since: float | None
    data: dict | None = None
    expiries: tuple = ()
    deadline: float = inf
    stale_at: float = inf
    generated: float = -inf
    edition: int | None = None
    """Tells one document from another."""
    inherited: bool = False
    failed: bool = False
    last_count: int = 0
    """Outlasts the data: an empty set is no more credible once the large one has expired."""
    had: dict = field(default_factory=dict)
    """Until when it last had each number of VRPs."""

    def healthy(self, now):
        if self.data is None or self.failed or now >= self.stale_at:
            return False
        if not self.last_count and not self.settings["allow_empty"]:
            return False
        peak = max((count for count, until in self.had.items() if now < until + DAY), default=0)
        return peak < LARGE or self.last_count >= 0.75 * peak

    def hold(self, data, now):
        if self.data is not None:
            self.had[self.last_count] = max(min(now, self.deadline), self.had.get(self.last_count, -inf))
        self.data = data
        self.expiries = tuple({at for held in (data or {}).values() for at in held.values()})
        if data is not None:
            self.last_count = len(data["vrps"])

    def judge(self, now):
        if now >= self.deadline:
            self.hold(None, now)
        if self.healthy(now):
            self.unhealthy_since = None
        elif self.unhealthy_since is None:
            self.unhealthy_since = now

    def moments(self):
        if self.data is not None:
            yield from (self.deadline, self.stale_at, *self.expiries)
            yield from (until + DAY for count, until in self.had.items() if count >= LARGE)
            yield inf if self.unhealthy_since is None else self.unhealthy_since + GRACE


@dataclass
class Group:
    start_window_ends: float
    has_synced: bool = False
    healthy_since: float | None = None


class Model:
    def __init__(self, config, now):
        self.now, self.revision, self.active = now, 0, None
        self.config, self.sources, self.groups = {"groups": {}}, {}, {}
        self.commit(config)

    def refusal(self, config, expected_revision):
        """The code of the error that this change gets, if any."""
        if expected_revision != self.revision:
            return "configuration_conflict"
        if config["clock_tolerance"] != self.config["clock_tolerance"]:
            return "restart_required"
        if len(sources_of(config)) > config["max_sources"]:
            return "resource_limit"
        return None

    def commit(self, config, handover=None):
        """Returns the ids of the added, the removed and the restarted sources, or None for a no-op."""
        if config == self.config:
            return None
        old, new = self.sources, sources_of(config)
        restarted = {id for id in new if id in old and _identity(new[id]) != _identity(old[id].settings)}
        self.sources = {}
        for id, settings in new.items():
            if id in old and id not in restarted:
                self.sources[id] = replace(old[id], settings=settings)
            elif id in old and handover and old[id].data is not None:
                deadline = min(old[id].deadline, self.now + handover)
                self.sources[id] = replace(
                    old[id], settings=settings, inherited=True, deadline=deadline, generated=-inf
                )
            else:
                self.sources[id] = Source(settings, unhealthy_since=self.now)
        before, after = self.config["groups"], config["groups"]
        reordered = any(before[id]["priority"] != after[id]["priority"] for id in before.keys() & after)
        window = self.now + config["startup_timeout"]
        self.groups = {id: self.groups.get(id) or Group(window) for id in after}
        self.config, self.revision = config, self.revision + 1
        self._settle(at_once=reordered)
        return sorted(new.keys() - old), sorted(old.keys() - new), sorted(restarted)

    def synced(self, id, data, deadline):
        """End of Data."""
        self._take(self.sources[id], data, deadline)

    def read(self, id, data, generated, read_at, edition):
        """A whole document."""
        source = self.sources[id]
        settings = source.settings
        if settings["ignore_expiry"]:
            lasting = {kind: dict.fromkeys(held, inf) for kind, held in data.items()}
            return self._take(source, lasting, inf, inf, generated, edition)
        if generated > self.now + self.config["clock_tolerance"] or generated < source.generated:
            return self.failed(id)
        expiries = sorted(at for held in data.values() for at in held.values())
        tolerated = max(LARGE, len(expiries) // 10)
        deadline = min([generated + (settings["max_age"] or inf), *expiries[tolerated : tolerated + 1]])
        if deadline <= self.now:
            return self.failed(id)
        stale_at = generated + (settings["stale_after"] or inf)
        return self._take(source, _unexpired(data, read_at), deadline, stale_at, generated, edition)

    def read_again(self, id, edition):
        """The document that it held when the poll began. That renews nothing."""
        self.sources[id].failed &= self.sources[id].edition != edition
        self._settle()

    def failed(self, id, flush=False):
        source = self.sources[id]
        source.failed = True
        if flush and not source.inherited:
            source.hold(None, self.now)
        self._settle()

    def advance(self, now):
        self.now = now
        self._settle()

    def next_moment(self):
        """When time alone may next change something."""
        moments = [at for source in self.sources.values() for at in source.moments()]
        moments += [self._failback_at(id) for id in self.groups]
        return min((at for at in moments if at > self.now), default=inf)

    def view(self):
        """The records that answer, by class. Empty if there is no usable data."""
        if self.active is None:
            return {}
        members = [source for source in self._members(self.active) if source.data is not None]
        covered = _classes(source for source in members if source.unhealthy_since is None)
        view = {}
        for source in members:
            aside = source.unhealthy_since is not None and self.now >= source.unhealthy_since + GRACE
            for kind, held in source.data.items():
                if not (aside and kind in covered):
                    view.setdefault(kind, set()).update(held)
        if self.config["slurm"] and "vrps" in view:
            filtered_asns, asserted = self.config["slurm"]
            view["vrps"] = {vrp for vrp in view["vrps"] if vrp[2] not in filtered_asns} | set(asserted)
        return view

    def usable(self, id):
        return self.config["required"] <= _classes(self._members(id))

    def healthy(self, id):
        return self.config["required"] <= _classes(s for s in self._members(id) if s.healthy(self.now))

    def _take(self, source, data, deadline, stale_at=inf, generated=-inf, edition=None):
        vanished = source.last_count >= LARGE and not data["vrps"] and not source.inherited
        source.failed = vanished and not source.settings["allow_empty"]
        if not source.failed:
            if source.inherited:
                source.data, source.inherited, source.had = None, False, {}
            source.hold(data, self.now)
            source.deadline, source.stale_at = deadline, stale_at
            source.generated, source.edition = generated, edition
        self._settle()

    def _members(self, id):
        return [self.sources[member] for member in self.config["groups"][id]["sources"]]

    def _failback_at(self, id):
        since = self.groups[id].healthy_since
        return inf if since is None else since + self.config["groups"][id]["failback_delay"]

    def _settle(self, at_once=False):
        self._judge(at_once)
        for source in self.sources.values():
            if any(self.now >= at for at in source.expiries):
                source.hold(_unexpired(source.data, self.now), self.now)
                self._judge(at_once=False)

    def _judge(self, at_once):
        for source in self.sources.values():
            source.judge(self.now)
        for id, group in self.groups.items():
            if not self.healthy(id):
                group.healthy_since = None
            elif group.healthy_since is None:
                first = not group.has_synced and self.now <= group.start_window_ends
                group.healthy_since, group.has_synced = -inf if first else self.now, True
        self.active = self._choose(at_once)

    def _choose(self, at_once):
        ranked = sorted(self.groups, key=lambda id: self.config["groups"][id]["priority"])
        healthy = [id for id in ranked if self.healthy(id)]
        if self.active in healthy and not at_once:
            return next(id for id in healthy if id == self.active or self.now >= self._failback_at(id))
        usable = [id for id in ranked if self.usable(id)]
        return next(iter(healthy or [id for id in usable if id == self.active] or usable), None)


def sources_of(config):
    return {id: source for group in config["groups"].values() for id, source in group["sources"].items()}


def verdict(vrps, prefix, origin):
    """Origin validation, straight from RFC 6811."""
    supernets = _supernets(prefix)
    covering = [vrp for vrp in vrps if vrp[0] in supernets]
    length = int(prefix.partition("/")[2])
    if any(length <= max_length and asn == origin != 0 for _, max_length, asn in covering):
        return "valid"
    return "invalid" if covering else "not-found"


@cache
def _supernets(prefix):
    network = ip_network(prefix)
    return {str(network.supernet(new_prefix=length)) for length in range(network.prefixlen + 1)}


def _identity(settings):
    return {name: value for name, value in settings.items() if name not in RETUNED}


def _classes(sources):
    return {kind for source in sources for kind in source.data or ()}


def _unexpired(data, now):
    return {kind: {record: at for record, at in held.items() if now < at} for kind, held in data.items()}
