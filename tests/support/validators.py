"""A made-up RPKI of five trust anchors, and short ways to have validators serve it rightly or wrongly."""

from rpki_supervisor import Vrp, VrpTable
from rpki_supervisor.testing import wait_for_status
from tests.support.running import all_healthy, caught_up, config, group
from tests.support.stores import table

HOUR, DAY = 3600, 86400
LASTING = {"refresh": 86400, "expire": 172800}
"""Timers with which a cache is not polled, and its data does not expire, while a test moves the clock."""

SIZES = {"ripe": 20_000, "arin": 14_000, "apnic": 10_000, "lacnic": 4000, "afrinic": 2000}
ANCHORS = {
    name: table(size, 65000 + n, first=sum(list(SIZES.values())[:n]))
    for n, (name, size) in enumerate(SIZES.items())
}
FULL = VrpTable.union(ANCHORS.values())
APNIC = ANCHORS["apnic"]
WITHOUT_APNIC = FULL.difference(APNIC)


def roa(number):
    """A VRP that no trust anchor has yet."""
    return Vrp(f"203.0.{number}.0/24", 24, 64500)


def with_spare(main, spare, **fields):
    return config(group("main", 1, main.source("a")), group("spare", 2, spare.source("b")), **fields)


def settled(sup, active="main"):
    """Wait until every source is healthy, and this group answers."""
    all_healthy(sup)
    wait_for_status(sup, lambda status: status.active_group == active)
    return sup


def serve(sup, id, cache, vrps):
    """Have the cache serve `vrps`, and wait until the supervisor has taken or refused them."""
    errors, serial = sup.get_status().sources[id].errors, cache.serial
    cache.set(vrps)
    if cache.serial == serial:
        return caught_up(sup, id, cache)

    def done(status):
        source = status.sources[id]
        return source.activity == "idle" and (source.serial == cache.serial or source.errors > errors)

    return wait_for_status(sup, done).sources[id]


def incidents(answerer):
    return {incident.key for incident in answerer.get_status().incidents}
