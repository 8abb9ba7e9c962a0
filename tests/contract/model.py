"""What a supervisor should answer, in plain sets and dicts. It imports nothing of the product.

A config is a dict, shaped like the file. A VRP is `(prefix, max_length, asn)` and an ASPA is a set of
`(customer, provider)` pairs. Data maps each class that it supplies to `{record: when it expires}`.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache
from ipaddress import ip_network
from math import inf
from typing import NamedTuple

from tests.contract.model_of_source import HOUR, LARGE, WEEK, Past, Source, counted, unexpired

GRACE = 600
RETUNED = {
    "connect_timeout",
    "query_timeout",
    "request_timeout",
    "poll_interval",
    "check_order",
    "supplement",
}
FRESHNESS = {"max_age", "stale_after", "ignore_expiry", "allow_empty"}


@dataclass
class Group:
    start_window_ends: float
    has_synced: bool = False
    healthy_since: float | None = None
    left_out: set = field(default_factory=set)
    measured_against: dict = field(default_factory=dict)
    """For each group that it has been level with, the count that it must stay near."""
    view: dict = field(default_factory=dict)
    usable: bool = False
    healthy: bool = False
    suspect: bool = False
    short: bool = False
    count: int | None = None
    served: int = 0
    established: int = 0
    current: int = 0
    date: float | None = None


class Pin(NamedTuple):
    view: dict
    group: str | None
    until: float


class Model:
    def __init__(self, config, now):
        self.now, self.revision, self.active = now, 0, None
        self.config, self.sources, self.groups = {"groups": {}}, {}, {}
        self.pin, self.past = None, {}
        """For each moment at which time stood still, the last view and group that answered then."""
        self.commit(config)

    def refusal(self, config, expected_revision):
        """The code of the error that this change gets, if any."""
        if expected_revision != self.revision:
            return "configuration_conflict"
        if config["clock_tolerance"] != self.config["clock_tolerance"]:
            return "restart_required"
        for id in supplements_of(self.config) & sources_of(config).keys() - supplements_of(config):
            old, new = self.sources[id].settings, sources_of(config)[id]
            is_same = (old["kind"], old["place"]) == (new["kind"], new["place"]) or _is_hand_kept(new)
            if is_same and new["supplement"] is None:
                return "invalid_configuration"
        for id, new in sources_of(config).items():
            was_bound = id in self.sources and self.sources[id].settings.get("transport") is not None
            if was_bound and new.get("trust_profile_id") and new["transport"] is None:
                return "invalid_configuration"
        if len(sources_of(config)) > config["max_sources"]:
            return "resource_limit"
        return None

    def commit(self, config, handover=None):
        """Returns the ids of the added, the removed and the restarted sources, or None for a no-op."""
        if config == self.config:
            return None
        old, new = self.sources, sources_of(config)

        def differing(ignored):
            return {
                id
                for id in new.keys() & old
                if _without(new[id], ignored) != _without(old[id].settings, ignored)
            }

        restarted, others = differing(RETUNED), differing(RETUNED | FRESHNESS)
        self.sources = {}
        for id, settings in new.items():
            is_another = id in others or (id in old and old[id].from_elsewhere)
            if id in old and id not in restarted:
                self.sources[id] = replace(old[id], settings=settings)
            elif id in old and handover and old[id].has_data(self.now):
                deadline = min(old[id].deadline, self.now + handover)
                self.sources[id] = replace(old[id], settings=settings, inherited=True, deadline=deadline)
                self.sources[id].from_elsewhere = is_another
            else:
                self.sources[id] = Source(settings, unhealthy_since=self.now)
                if id in old and not is_another:
                    self.sources[id].past = Past(
                        week=[(self.now + WEEK, old[id].highest_of_the_week(self.now))]
                    )
        before, after = _members_of(self.config), _members_of(config)
        priorities = [
            {id: c["groups"][id]["priority"] for id in before.keys() & after} for c in (self.config, config)
        ]
        window = self.now + config["startup_timeout"]
        self.groups = {id: self.groups.get(id) or Group(window) for id in after}
        self._forget_levels(kept={id for id in after if (after[id] & before.get(id, after[id])) - others})
        self.config, self.revision = config, self.revision + 1
        self._settle(at_once=before != after or priorities[0] != priorities[1])
        return sorted(new.keys() - old), sorted(old.keys() - new), sorted(restarted)

    def restart(self):
        """With a store, and with sources whose identity can be stored."""
        self.revision, restored = 1, {id for id, source in self.sources.items() if not source.inherited}
        for id, source in self.sources.items():
            if id not in restored:
                self.sources[id] = Source(source.settings, unhealthy_since=self.now)
            elif not source.has_data(self.now):
                source.generated = -inf
            source.past.refused = None
        kept = {id for id, members in _members_of(self.config).items() if members & restored}
        for id, old in self.groups.items():
            self.groups[id] = Group(self.now + self.config["startup_timeout"])
            if id in kept:
                self.groups[id].left_out, self.groups[id].measured_against = (
                    old.left_out,
                    old.measured_against,
                )
        self._forget_levels(kept)
        self.active = self.active if self.active in kept else None
        self._settle()

    def synced(self, id, data, received, deadline):
        """End of Data."""
        self._take(id, {"data": data, "deadline": deadline, "stale_at": inf, "generated": received})

    def read(self, id, data, generated, read_at, edition):
        """A whole document."""
        source, settings = self.sources[id], self.sources[id].settings
        if settings["ignore_expiry"]:
            data, deadline, stale_at = (
                {kind: dict.fromkeys(held, inf) for kind, held in data.items()},
                inf,
                inf,
            )
        else:
            is_behind = generated < source.generated and not source.inherited
            if generated > self.now + self.config["clock_tolerance"] or is_behind:
                return self.failed(id)
            expiries = sorted(at for held in data.values() for at in held.values())
            tolerated = max(LARGE, len(expiries) // 10)
            deadline = min([generated + (settings["max_age"] or inf), *expiries[tolerated : tolerated + 1]])
            if deadline <= self.now:
                return self.failed(id)
            data, stale_at = unexpired(data, read_at), generated + (settings["stale_after"] or inf)
        update = {"data": data, "deadline": deadline, "stale_at": stale_at, "generated": generated}
        return self._take(id, update | {"edition": edition})

    def read_again(self, id, edition):
        """The document that it held when the poll began. That renews nothing."""
        source = self.sources[id]
        if source.edition == edition:
            source.failed = False
            self._settle()
            if source.past.collapsed_from or source.past.accepted_count is not None:
                self._take(id, {"data": source.data})

    def failed(self, id, flush=False):
        source = self.sources[id]
        source.failed = True
        if flush and not source.inherited:
            source.deadline = min(source.deadline, self.now)
        self._settle()

    def accept(self, id):
        if refused := self.sources[id].accept(self.now):
            self.sources[id].take(refused, self.now, self.config["guard"], id in supplements_of(self.config))
        self._settle(accepted=id)

    def served_at(self, moment):
        """The view and the group that answered at a moment since the start."""
        if moment < self.now:
            return self.past[max(at for at in self.past if at <= moment)]
        return self.view(), self.active if self.pin is None else self.pin.group

    def set_pin(self, moment, duration):
        """Returns whether the set of that moment can be pinned."""
        view, group = self.served_at(moment)
        if can := self.config["required"] <= view.keys():
            self.pin = Pin(view, group, self.now + duration)
        return can

    def advance(self, now):
        view, group = self.served_at(self.now)
        self.past[self.now] = {kind: frozenset(records) for kind, records in view.items()}, group
        self.now = now
        if self.pin and self.pin.until <= now:
            self.pin = None
        self._settle()

    def next_moment(self):
        """When time alone may next change something."""
        moments = [at for source in self.sources.values() for at in source.moments(self.config["guard"])]
        moments += [s.unhealthy_since + GRACE for s in self.sources.values() if s.unhealthy_since is not None]
        moments += [self._failback_at(id) for id in self.groups]
        moments += [self.pin.until] if self.pin else []
        return min((at for at in moments if at > self.now), default=inf)

    def view(self):
        """The records that answer, by class. Empty if there is no usable data."""
        if self.pin:
            return self.pin.view
        view = {} if self.active is None else dict(self.groups[self.active].view)
        if self.config["slurm"] and "vrps" in view:
            filtered_asns, asserted = self.config["slurm"]
            view["vrps"] = {vrp for vrp in view["vrps"] if vrp[2] not in filtered_asns} | set(asserted)
        return view

    def incidents(self):
        found = {("short", id) for id, group in self.groups.items() if group.short}
        for id, source in self.sources.items():
            states = {
                "loss": source.past.loss,
                "collapse": source.past.collapsed_from,
                "frozen": source.frozen,
            }
            found |= {(kind, id) for kind, applies in states.items() if applies}
        return found

    def _take(self, id, update):
        self.sources[id].take(update, self.now, self.config["guard"], id in supplements_of(self.config))
        self._settle()

    def _forget_levels(self, kept):
        for id, group in self.groups.items():
            group.measured_against = {o: n for o, n in group.measured_against.items() if {id, o} <= kept}

    def _settle(self, at_once=False, accepted=None):
        self._judge(at_once, accepted)
        self._judge()
        due = [id for id, source in self.sources.items() if source.has_expired_records(self.now)]
        for id in due:
            self.sources[id].expire(self.now, self.config["guard"], id in supplements_of(self.config))
        for _ in range(2 * bool(due)):
            self._judge()

    def _judge(self, at_once=False, accepted=None):
        self._judge_sources()
        for id in self.groups:
            self._judge_group(id)
        for id, group in self.groups.items():
            self._compare(id, accepted in self.config["groups"][id]["sources"])
            if not group.healthy:
                group.healthy_since = None
            elif group.healthy_since is None:
                group.healthy_since = self.now
        starting = {
            id for id, g in self.groups.items() if not g.has_synced and self.now <= g.start_window_ends
        }
        self.active = self._choose(self.groups.keys() if at_once else starting)
        for id, group in self.groups.items():
            voters = [self.sources[s] for s in _members_of(self.config)[id] - supplements_of(self.config)]
            is_loading = any(s.data is None and not s.failed and not s.past.collapsed_from for s in voters)
            group.has_synced |= group.healthy and not is_loading

    def _falls_short(self, count, of):
        return of >= LARGE and of - count > self.config["guard"]["max_shortfall"] * of

    def _are_level(self, *counts):
        return max(counts) >= LARGE and not self._falls_short(min(counts), max(counts))

    def _judge_sources(self):
        now, guard, supplements = self.now, self.config["guard"], supplements_of(self.config)
        for id, source in self.sources.items():
            source.age(now, guard, id in supplements)
        voters = {id: source for id, source in self.sources.items() if id not in supplements}
        large = LARGE * (1 - guard["max_shortfall"])
        loaded = {id: s for id, s in voters.items() if s.has_data(now) and s.data["vrps"]}
        compared = {id: source for id, source in loaded.items() if source.count >= large}
        for id, source in compared.items():
            source.level_with |= {
                o for o in compared if o != id and self._are_level(source.count, compared[o].count)
            }
        for id, source in self.sources.items():
            peers = [compared[o] for o in source.level_with & compared.keys() if id in compared[o].level_with]
            source.frozen = id in compared and any(source.is_left_behind_by(peer, now) for peer in peers)
            witnesses = [o.past.withdrawn | o.past.retracted for o in voters.values() if o is not source]
            if source.past.loss and any(source.past.loss.is_mostly_in(withdrawn) for withdrawn in witnesses):
                source.past.end_loss()
            source.judge(now)
        current = [(s.unhealthy_since, s.data["vrps"]) for s in loaded.values() if s.is_current(now)]
        for source in self.sources.values():
            loss = source.past.loss
            covering = loss and [vrps for since, vrps in current if since is None or since > loss.since]
            if loss and now >= loss.since + guard["hold"] and not any(map(loss.is_mostly_in, covering)):
                source.past.end_loss()
                source.judge(now)

    def _judge_group(self, id):
        now, group, settings = self.now, self.groups[id], self.config["groups"][id]
        quorum, supplements = settings["quorum"], supplements_of(self.config)
        members = {id: self.sources[id] for id in settings["sources"]}
        voters = {id: source for id, source in members.items() if id not in supplements and source.supplies}
        left = sum(source.count for source in voters.values())
        had = max((members[id].count for id in members.keys() - supplements - voters.keys()), default=0)
        are_files = all(source.settings["kind"] == "json" for source in voters.values())
        if are_files and not settings["partial"] and left < LARGE <= had and left < had / 2:
            voters = {}
        healthy = {id for id, source in voters.items() if source.healthy}

        def classes(ids):
            votes = Counter(kind for id in ids for kind in voters[id].supplies)
            return {kind for kind in votes if votes[kind] >= quorum}

        def vrps(ids, held=True):
            tables = (voters[id].supplies.get("vrps", ()) if held else voters[id].data["vrps"] for id in ids)
            return _elected(tables, quorum)

        def can_be_spared(id):
            own = voters[id].supplies.get("vrps", set())
            kept, had = counted(vrps(healthy) & own), counted(vrps({*healthy, id}) & own)
            are_all_there = members.keys() - supplements <= healthy | group.left_out
            stays_out = id in group.left_out and are_all_there and kept >= had / 2
            return stays_out or not self._falls_short(kept, had)

        overdue = {
            id for id in voters.keys() - healthy if now >= voters[id].leaves_at(GRACE) and classes(healthy)
        }
        group.left_out = {id for id in overdue if can_be_spared(id)}

        def in_view(kind):
            away = group.left_out if kind in classes(healthy) else ()
            return {
                id
                for id in voters
                if kind in voters[id].supplies and kind in classes(voters) and id not in away
            }

        group.view = {
            k: _elected([voters[id].supplies[k] for id in in_view(k)], quorum) for k in classes(voters)
        }
        for id in members.keys() & supplements:
            for kind, records in members[id].supplies.items():
                if kind != "vrps" or kind in group.view:
                    group.view[kind] = group.view.get(kind, set()) | records

        counting = in_view("vrps")
        count = counted(vrps(counting, held=False))

        def suffice(ids):
            own = counted(vrps(ids & counting, held=False))
            return self.config["required"] <= classes(ids) and not self._falls_short(own, count)

        group.usable = self.config["required"] <= classes(voters)
        group.healthy = suffice(healthy)
        group.suspect = not group.healthy and suffice(
            {id for id in voters if voters[id].is_only_suspect(now)}
        )
        group.count = count if group.usable and counting else None
        group.served = counted(vrps(counting))
        group.established = group.served - sum(voters[id].past.new_count(now) for id in counting)
        group.current = counted(vrps({id for id in counting if voters[id].is_current(now)}))
        shown = {id for kind in group.view for id in in_view(kind)} | (members.keys() & supplements)
        dated = [members[id] for id in shown & healthy if not _is_ageless(members[id].settings)]
        group.date = min((source.generated for source in dated), default=None)

    def _compare(self, id, is_accepted):
        group, others = self.groups[id], {o: g for o, g in self.groups.items() if o != id}
        group.short = False
        if group.count is None:
            return
        measures = dict.fromkeys(others, group.served) if is_accepted else group.measured_against
        others = {id: other for id, other in others.items() if other.count is not None}
        level = {id for id, other in others.items() if self._are_level(group.served, other.served)}
        for other in others.keys() & {*level, *measures}:
            measure = max(measures.get(other, others[other].served), group.established)
            measures[other] = min(measure, others[other].served)
        group.measured_against = measures
        expected = [min(other.current, measures.get(id, inf)) for id, other in others.items()]
        if not level and not self.config["groups"][id]["partial"]:
            group.short = any(self._falls_short(group.served, count) for count in expected)
        group.healthy, group.suspect = group.healthy and not group.short, group.suspect and not group.short

    def _failback_at(self, id):
        since = self.groups[id].healthy_since
        return inf if since is None else since + self.config["groups"][id]["failback_delay"]

    def _choose(self, need_not_wait):
        ranked = sorted(self.groups, key=lambda id: self.config["groups"][id]["priority"])
        healthy, active = [id for id in ranked if self.groups[id].healthy], self.groups.get(self.active)

        def takes_over(id):
            date = self.groups[id].date
            is_old = None not in (date, active.date) and active.date - date > HOUR
            return (
                id == self.active or id in need_not_wait or (self.now >= self._failback_at(id) and not is_old)
            )

        if self.active in healthy:
            return next(filter(takes_over, healthy))
        if active and active.suspect:
            preferred = ranked[: ranked.index(self.active)]
            least = (active.count or 0) - self.config["guard"]["max_loss"]
            healthy = [id for id in healthy if id in preferred or (self.groups[id].count or 0) >= least]
        usable = [id for id in ranked if self.groups[id].usable and not self.groups[id].short]
        return next(iter(healthy or [id for id in usable if id == self.active] or usable), None)


def supplements_of(config):
    found = set()
    for group in config["groups"].values():
        sources = group["sources"]
        beside_validator = any(not _is_hand_kept(s) and not s["supplement"] for s in sources.values())
        defaults = {id: beside_validator and _is_hand_kept(source) for id, source in sources.items()}
        found |= {
            id for id, s in sources.items() if (defaults[id] if s["supplement"] is None else s["supplement"])
        }
    return found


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


def _without(settings, names):
    return {name: value for name, value in settings.items() if name not in names}


def _members_of(config):
    return {id: set(group["sources"]) for id, group in config["groups"].items()}


def _is_hand_kept(settings):
    return settings["kind"] == "json" and settings["max_age"] is None


def _is_ageless(settings):
    return _is_hand_kept(settings) or settings.get("ignore_expiry")


def _elected(tables, quorum):
    if quorum == 1:
        return set().union(*tables)
    votes = Counter(record for table in tables for record in set(table))
    return {record for record, count in votes.items() if count >= quorum}
