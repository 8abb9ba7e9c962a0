"""One source in the model: its data, and what the guard makes of its past."""

from dataclasses import dataclass, field
from ipaddress import ip_network
from math import inf

HOUR, DAY, WEEK, LARGE = 3600, 86400, 7 * 86400, 1000


def counted(vrps):
    return sum(asn != 0 for _, _, asn in vrps)


def unexpired(data, now):
    return {kind: {record: at for record, at in held.items() if now < at} for kind, held in data.items()}


def _units(data):
    """What comes and goes as a whole, as an ASPA does. Each unit has its class, records and expiry."""
    units = {
        record: (kind, {record}, at) for kind in data.keys() - {"aspas"} for record, at in data[kind].items()
    }
    for pair, at in data.get("aspas", {}).items():
        units.setdefault(pair[0], ("aspas", set(), at))[1].add(pair)
    return units


def _is_loss(count, highest, guard):
    return highest >= LARGE and highest - count >= min(guard["max_loss"], highest / 10)


def _with_peak(peaks, count, left_at, span):
    """A lower count that follows within a sixtieth of the span is not remembered by itself."""
    higher = [peak for peak in peaks if peak[1] > count]
    return (
        higher
        if higher and left_at + span < higher[-1][0] + span / 60
        else [*higher, (left_at + span, count)]
    )


@dataclass
class Loss:
    since: float
    highest: int
    lost: set = field(default_factory=set)
    held: dict = field(default_factory=dict)
    """Units, each with the time at which it is let go in place of its expiry."""

    def is_mostly_in(self, vrps):
        return 2 * sum(vrp in vrps for vrp in self.lost) > len(self.lost)


@dataclass
class Past:
    hour: list = field(default_factory=list)
    week: list = field(default_factory=list)
    changed_at: float | None = None
    accepted_count: int | None = None
    new: dict = field(default_factory=dict)
    withdrawn: dict = field(default_factory=dict)
    expired: dict = field(default_factory=dict)
    retracted: dict = field(default_factory=dict)
    additions: list = field(default_factory=list)
    loss: Loss | None = None
    collapsed_from: int = 0
    collapsed_to: int = 0
    refused: dict | None = None

    def new_count(self, now):
        return counted(unit for unit, (kind, until) in self.new.items() if kind == "vrps" and now < until)

    def end_loss(self):
        self.loss, self.hour = None, []


@dataclass
class Source:
    """One identity. It counts as not healthy from its start until it has loaded."""

    settings: dict
    unhealthy_since: float | None
    data: dict | None = None
    """It stays after the deadline, as the next update is compared with it."""
    count: int = 0
    expiries: frozenset = frozenset()
    deadline: float = inf
    stale_at: float = inf
    generated: float = -inf
    edition: int | None = None
    """Tells one document from another."""
    inherited: bool = False
    from_elsewhere: bool = False
    failed: bool = False
    past: Past = field(default_factory=Past)
    level_with: set = field(default_factory=set)
    frozen: bool = False
    healthy: bool = False
    supplies: dict = field(default_factory=dict)

    def has_data(self, now):
        return self.data is not None and now < self.deadline

    def has_expired_records(self, now):
        return self.has_data(now) and any(now >= at for at in self.expiries)

    def held(self, now):
        return len(self.past.loss.held) if self.past.loss and self.has_data(now) else 0

    def highest_of_the_week(self, now):
        earlier = [count for until, count in self.past.week if now < until]
        return max(self.count - self.past.new_count(now), self.past.collapsed_from, *earlier)

    def leaves_at(self, grace):
        return self.unhealthy_since + grace

    def moments(self, guard):
        if self.data is not None:
            yield from (self.deadline, self.stale_at, *self.expiries)
            yield inf if self.past.changed_at is None else self.past.changed_at + 2 * HOUR
        if loss := self.past.loss:
            yield from {loss.since + guard["hold"], *(until for _, _, until in loss.held.values())}

    def take(self, update, now, guard, is_supplement):
        if self.from_elsewhere:
            self.data, self.past, self.level_with, self.from_elsewhere = None, Past(), set(), False
        self.failed = not self._review(update["data"], now, guard, is_supplement, is_expiry=False)
        if self.failed:
            self.past.refused = {"deadline": self.deadline} | update
        else:
            vars(self).update(update, inherited=False)
            self._set(self.data)

    def expire(self, now, guard, is_supplement):
        left = unexpired(self.data, now)
        self._review(left, now, guard, is_supplement, is_expiry=True)
        self._set(left)

    def accept(self, now):
        """Returns the refused update, if it can still be applied."""
        past, refused = self.past, self.past.refused
        past.accepted_count = past.collapsed_to if past.collapsed_from else past.accepted_count
        past.end_loss()
        past.week, past.collapsed_from, past.refused = [], 0, None
        past.changed_at = None if past.changed_at is None else now
        return refused if refused and now < refused["deadline"] else None

    def age(self, now, guard, is_supplement):
        past = self.past
        if is_supplement and (past.loss or past.collapsed_from):
            past.end_loss()
            past.collapsed_from, past.refused = 0, None
        elif past.loss and not _is_loss(self.count, past.loss.highest, guard):
            past.end_loss()
        elif loss := past.loss:
            is_over = now >= loss.since + guard["hold"]
            loss.held = {unit: held for unit, held in loss.held.items() if now < held[2] and not is_over}

    def is_left_behind_by(self, other, now):
        since, ours, theirs = self.past.changed_at, self.data["vrps"], other.data["vrps"]
        missed = [
            a
            for at, a in other.past.additions
            if at > since and any(v in theirs and v not in ours for v in a)
        ]
        return now >= since + 2 * HOUR and len(missed) >= 3 and 2 * len(ours.keys() & theirs) > len(ours)

    def is_current(self, now):
        return now < self.stale_at and not self.frozen

    def is_only_suspect(self, now):
        """Whether it is healthy, or would be but for a loss or for being frozen."""
        return (
            bool(self.supplies) and not self.failed and not self.past.collapsed_from and now < self.stale_at
        )

    def judge(self, now):
        supplies = {kind: set(held) for kind, held in self.data.items()} if self.has_data(now) else {}
        for kind, records, _ in self.past.loss.held.values() if self.past.loss and supplies else ():
            supplies.setdefault(kind, set()).update(records)
        if not self.settings["allow_empty"]:
            is_empty = not any(supplies.values())
            supplies = {
                k: held for k, held in supplies.items() if held or (k == "router_keys" and not is_empty)
            }
        self.supplies = supplies
        self.healthy = self.is_only_suspect(now) and not self.past.loss and not self.frozen
        if self.healthy:
            self.unhealthy_since = None
        elif self.unhealthy_since is None:
            self.unhealthy_since = min(now, self.stale_at, self.deadline) if self.data else now

    def _set(self, data):
        self.data, self.count = data, counted(data["vrps"])
        self.expiries = frozenset(at for held in data.values() for at in held.values())

    def _review(self, data, now, guard, is_supplement, is_expiry):
        """Returns False for a collapse."""
        past, count = self.past, counted(data["vrps"])
        is_first, hour, week = self.data is None or past.changed_at is None, past.hour, past.week
        if not is_first:
            if not past.collapsed_from and all(
                set(data.get(k, ())) == set(self.data.get(k, ())) for k in {*data, *self.data}
            ):
                past.accepted_count = past.accepted_count if is_expiry else None
                return True
            left_at = min(now, self.deadline)
            had = self.count - past.new_count(left_at) if past.accepted_count is None else past.accepted_count
            hour, week = _with_peak(hour, had, left_at, HOUR), _with_peak(week, had, left_at, WEEK)
        hour, week = (
            [peak for peak in peaks if now < peak[0] and not is_supplement] for peaks in (hour, week)
        )
        if not is_expiry:
            highest = past.collapsed_from or max((count for _, count in week), default=0)
            if (
                highest >= LARGE
                and count < highest / 2
                and not self.settings["allow_empty"]
                and not is_supplement
            ):
                past.collapsed_from, past.collapsed_to = highest, count
                return False
            week = [] if past.collapsed_from else week
            past.accepted_count, past.collapsed_from, past.refused = None, 0, None
        past.hour, past.week = hour, week
        if is_first:
            past.changed_at = now if data["vrps"] else None
        else:
            self._follow(_units(self.data), _units(data), count, now, guard, is_expiry)
        return True

    def _follow(self, old, new, count, now, guard, is_expiry):
        past = self.past
        added, removed = new.keys() - old, old.keys() - new
        past.new = {unit: entry for unit, entry in past.new.items() if now < entry[1]}
        gone = removed - past.new.keys()
        withdrawn = {unit for unit in gone if now < old[unit][2]}

        def vrps(units):
            return {unit for unit in units if (old.get(unit) or new[unit])[0] == "vrps"}

        remembered_since = past.loss.since if past.loss else now
        past.withdrawn, past.expired, past.retracted = (
            {vrp: at for vrp, at in memory.items() if remembered_since < at + DAY}
            for memory in (past.withdrawn, past.expired, past.retracted)
        )
        fresh = (
            added
            - past.withdrawn.keys()
            - past.expired.keys()
            - (past.loss.held.keys() if past.loss else set())
        )
        past.new = {u: e for u, e in past.new.items() if u not in removed} | {
            u: (new[u][0], now + HOUR) for u in fresh
        }
        past.withdrawn = {v: at for v, at in past.withdrawn.items() if v not in added} | dict.fromkeys(
            vrps(withdrawn), now
        )
        past.expired = {v: at for v, at in past.expired.items() if v not in added} | dict.fromkeys(
            vrps(gone - withdrawn), now
        )
        past.retracted = {v: at for v, at in past.retracted.items() if v not in added} | dict.fromkeys(
            (vrp for vrp in vrps(removed - gone) if now < old[vrp][2]), now
        )
        if sample := sorted((vrp for vrp in vrps(fresh) if vrp[2]), key=_table_order)[:4]:
            past.additions = [*past.additions[-5:], (now, sample)]
        if not is_expiry and (vrps(added) or vrps(withdrawn) or (vrps(removed) and not vrps(gone))):
            past.changed_at = now

        if not past.loss and past.hour and _is_loss(count, past.hour[0][1], guard):
            (until, highest), earlier = past.hour[0], past.withdrawn | past.expired
            past.loss = Loss(now, highest)
            if not _is_loss(highest - counted(vrps(gone)), highest, guard):
                past.loss.lost = {vrp for vrp, at in earlier.items() if at >= until - HOUR}
        if loss := past.loss:
            loss.lost = {vrp for vrp in (loss.lost - added) | vrps(gone) if vrp[2]}
            loss.held = {unit: held for unit, held in loss.held.items() if unit not in added}
            if now < loss.since + guard["hold"]:
                loss.held |= {unit: (*old[unit][:2], min(old[unit][2], self.deadline)) for unit in withdrawn}


def _table_order(vrp):
    network = ip_network(vrp[0])
    return network.version, network, vrp[2], vrp[1]
