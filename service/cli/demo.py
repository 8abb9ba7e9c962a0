"""A tour of the main job in the terminal.

It uses real RTR caches on the loopback interface, with made-up data. Every figure shown is measured.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from rpki_supervisor import Supervisor
from rpki_supervisor.config.schema.client import ClientConfig, Group, Guard
from rpki_supervisor.model.records import Aspa, Vrp
from rpki_supervisor.model.status import Status
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.service.cli.output import counted, records, show, state, table, text
from rpki_supervisor.testing import RtrCache, wait_for_status

FILLER_VRPS = 750_000
TABLE_ROUTES = 1_000_000

VRPS = (Vrp("192.0.2.0/24", 24, 64496), Vrp("2001:db8::/32", 48, 64497))
ASPAS = (Aspa(64496, (64500,)), Aspa(64500, (64510,)))
NEW_ROA = Vrp("198.51.100.0/24", 24, 64498)
ROUTES = (
    ("192.0.2.0/24", 64496),
    ("192.0.2.0/24", 64511),
    ("2001:db8:1::/64", 64497),
    ("198.51.100.0/24", 64498),
)
TRUST_ANCHOR = "248.0.0.0/6"
"""The made-up VRPs inside this prefix stand for those of one trust anchor."""
PATHS = ("64500 64496", "64501 64496")


def run_demo() -> None:
    show(text("rpki-supervisor demo", style="bold"), "Real RTR caches on this machine, with made-up data.")
    vrps, routes = made_up_internet()
    with ExitStack() as stack:
        first, second, third = (stack.enter_context(RtrCache(vrps, aspas=ASPAS)) for _ in range(3))
        main = Group(id="main", priority=1, failback_delay=0, sources=(first.source("alpha"),))
        spare = Group(id="spare", priority=2, sources=(second.source("bravo"),))
        with _step("1. Sync two caches", "Supervisor.start(config)") as took:
            supervisor = stack.enter_context(Supervisor.start(ClientConfig(groups=(main, spare))))
            status = wait_for_status(supervisor, lambda now: all(s.healthy for s in now.sources.values()), 60)
            _sources(status, f"Both in sync after {took()}. The spare stays connected, ready to take over.")
        _verdicts(supervisor, routes)
        _new_roa(supervisor, first, second, third)
        _lost_trust_anchor(supervisor, first, vrps.within(TRUST_ANCHOR))
        _failover(supervisor, first)
        _live_change(supervisor, replace(main, sources=(third.source("charlie"),)), spare, second)
    show(
        "",
        text("Now with your own validator", style="bold"),
        "  rpki-supervisor validate 192.0.2.0/24 AS64496 --source rtr://localhost:3323",
        "  rpki-supervisor check routes.txt --source rtr://localhost:3323",
    )


def made_up_internet() -> tuple[VrpTable, Routes]:
    """The named VRPs among many others, and a table of routes. Those others are /24s in 240.0.0.0/4."""
    random = np.random.default_rng(0)
    addresses = (240 << 24) + (random.permutation(1 << 20)[:TABLE_ROUTES] << 8)
    origins = random.integers(65536, 65552, TABLE_ROUTES)
    lengths = np.full(TABLE_ROUTES, 24)
    signed = slice(FILLER_VRPS - len(VRPS))
    prefixes = Routes.from_arrays(addresses, lengths, origins).prefixes.take(signed)
    filler = VrpTable.from_prefixes(prefixes, lengths[signed], origins[signed])
    origins[random.random(TABLE_ROUTES) < 0.01] = 64511
    return VrpTable.union([filler, VrpTable.of(VRPS)]), Routes.from_arrays(addresses, lengths, origins)


def _verdicts(supervisor: Supervisor, routes: Routes) -> None:
    with _step("2. Validate routes and paths", "explain(prefix, origin)"):
        answers = [supervisor.explain(*route) for route in ROUTES]
        paths = [supervisor.explain_path(path, "customer") for path in PATHS]
        rows = [(f"{a.prefix} AS{a.origin}", state(a.verdict), a.reason) for a in answers]
        rows += [(f"path {' '.join(map(str, p.path))}", state(p.verdict), p.reason) for p in paths]
        show(table(rows))
    with _step("3. Validate a whole table", "validate_many(routes)") as took:
        verdicts = supervisor.validate_many(routes)
        shares = [text("  ", f"{count:,} ", state(name)) for name, count in verdicts.counts().items()]
        show(text(f"  {counted(len(verdicts), 'route')} in {took()}:", *shares))


def _new_roa(supervisor: Supervisor, *caches: RtrCache) -> None:
    route = NEW_ROA.prefix, NEW_ROA.asn
    before, held = supervisor.validate(*route), supervisor.get_status().counts["vrps"]
    with _step("4. Somebody publishes a ROA", str(NEW_ROA)) as took:
        for cache in caches:
            cache.update(add=[NEW_ROA])
        wait_for_status(supervisor, lambda now: all(s.counts["vrps"] > held for s in now.sources.values()))
        change = state(before), " to ", state(supervisor.validate(*route))
        show(text(f"  {route[0]} AS{route[1]} went from ", *change, f" in {took()}, by a delta."))


def _lost_trust_anchor(supervisor: Supervisor, cache: RtrCache, lost: VrpTable) -> None:
    with supervisor.serve_rtr("127.0.0.1:0") as server:
        # A supervisor that holds nothing believes whatever it is sent, as a router does.
        host, port = server.addresses[0]
        with Supervisor.start(ClientConfig.of(f"rtr://{host}:{port}", guard=Guard(hold=0))) as router:
            (before,) = router.wait_ready(60).sources.values()
            with _step(
                "5. The preferred validator loses a trust anchor", "it still answers, and says nothing"
            ) as took:
                cache.update(remove=lost)
                status = wait_for_status(supervisor, lambda now: now.active_group == "spare")
                _sources(status, f"The spare took over in {took()}. {status.incidents[0].cause}")
            router.refresh()
            (after,) = wait_for_status(
                router, lambda now: now.sources[before.id].updates > before.updates
            ).sources.values()
    had, has = (f"{source.counts['vrps']:,} VRPs at serial {source.serial}" for source in (before, after))
    show(text(f"  A router had {had}, and now has {has}."))
    cache.update(add=lost)
    wait_for_status(supervisor, lambda now: now.active_group == "main")
    show("  The validator recovers, and takes over again.")


def _failover(supervisor: Supervisor, cache: RtrCache) -> None:
    with _step("6. The preferred cache dies", "") as took:
        cache.stop()
        status = wait_for_status(supervisor, lambda now: now.active_group == "spare")
        _sources(status, f"The spare took over in {took()}.")
        _still(supervisor)


def _live_change(supervisor: Supervisor, main: Group, spare: Group, untouched: RtrCache) -> None:
    revision = supervisor.get_status().config_revision
    with _step("7. Replace it while running", "apply_config(new, expected_revision=...)") as took:
        config = ClientConfig(groups=(main, spare))
        receipt = supervisor.apply_config(config, expected_revision=revision)
        added, removed = ", ".join(receipt.added_source_ids), ", ".join(receipt.removed_source_ids)
        done = f"Revision {receipt.config_revision.revision} in {took()}: added {added}, removed {removed}."
        _sources(wait_for_status(supervisor, lambda now: now.active_group == "main", 60), done)
        show(f"  bravo was not disturbed: {counted(untouched.connections, 'connection')} since the start.")
        _still(supervisor)


def _still(supervisor: Supervisor) -> None:
    prefix, origin = ROUTES[0]
    show(text(f"  {prefix} AS{origin} is still ", state(supervisor.validate(prefix, origin)), "."))


def _sources(status: Status, remark: str) -> None:
    rows = []
    for group in status.groups.values():
        if group.id == status.active_group:
            part = "answering"
        elif group.healthy:
            part = "standing by"
        else:
            part = "not trusted" if group.usable and status.incidents else "retrying"
        for source in map(status.sources.__getitem__, group.sources):
            rows.append((group.id, source.id, state(source.state), records(source.counts), part))
    show(table(rows), text("  ", remark))


@contextmanager
def _step(title: str, aside: str) -> Iterator[Callable[[], str]]:
    """Show a heading, and give the function that says how long the step has taken."""
    show("", text(text(title, style="bold"), text("   ", aside, style="dim")))
    start = time.perf_counter()
    yield lambda: f"{(time.perf_counter() - start) * 1000:,.0f} ms"
