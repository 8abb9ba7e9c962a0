"""The status page, alive: real RTR caches on loopback, steady changes, and now and then a failover."""

import random
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import count

from rpki_supervisor import Supervisor
from rpki_supervisor.config.schema.client import ClientConfig, Group
from rpki_supervisor.config.schema.service import HttpService
from rpki_supervisor.model.records import Vrp
from rpki_supervisor.service.cli.demo import ASPAS, NEW_ROA, PATHS, ROUTES, made_up_internet
from rpki_supervisor.service.cli.output import show, text
from rpki_supervisor.service.http.server import HttpServer
from rpki_supervisor.testing import RtrCache

STEP_SECONDS = 2.0
STEPS_A_ROUND, OUTAGE_BEGINS, OUTAGE_ENDS = 60, 15, 21
_MOST_PUBLISHED = 2000


class Story:
    """What happens to three caches. The first two make the preferred group, and fail together."""

    def __init__(self, caches: Sequence[RtrCache]) -> None:
        self._caches = caches
        self._random = random.Random(0)
        self._numbers = count()
        self._published: list[Vrp] = []

    def step(self, number: int) -> None:
        for cache in self._caches[:2]:
            if number % STEPS_A_ROUND == OUTAGE_BEGINS:
                cache.stop()
            elif number % STEPS_A_ROUND == OUTAGE_ENDS:
                cache.start()
        growing = len(self._published) < _MOST_PUBLISHED
        going = min(self._some(4 if growing else 8), len(self._published))
        removed, self._published = self._published[:going], self._published[going:]
        added = [self._new_vrp() for _ in range(self._some(6))]
        self._published += added
        for cache in self._caches:
            cache.update(add=added, remove=removed)

    def _some(self, mean: float) -> int:
        return int(self._random.expovariate(1 / mean))

    def _new_vrp(self) -> Vrp:
        block = next(self._numbers) % 0xFFFF
        return Vrp(f"3fff:0:{block:x}::/48", 48, self._random.randrange(65536, 65552))


def serve_demo(port: int) -> None:
    """Blocks until Ctrl-C."""
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        vrps, _ = made_up_internet()
        alpha, bravo, charlie = (stack.enter_context(RtrCache(vrps, aspas=ASPAS)) for _ in range(3))
        alpha.update(add=[NEW_ROA])  # something for the sources to disagree on
        preferred = (alpha.source("alpha"), bravo.source("bravo"))
        main = Group(id="main", priority=1, sources=preferred, failback_delay=10)
        spare = Group(id="spare", priority=2, sources=(charlie.source("charlie"),))
        supervisor = stack.enter_context(Supervisor.start(ClientConfig(groups=(main, spare))))
        supervisor.wait_ready(60)
        server = stack.enter_context(HttpServer(supervisor, HttpService(listen=(f"127.0.0.1:{port}",))))
        host, rtr_port = stack.enter_context(supervisor.serve_rtr("127.0.0.1:0")).addresses[0]
        stack.enter_context(Supervisor.start(ClientConfig.of(f"rtr://{host}:{rtr_port}")))  # plays a router
        _announce(server.url)
        story = Story((alpha, bravo, charlie))
        for number in count():
            story.step(number)
            time.sleep(STEP_SECONDS)


def _announce(url: str) -> None:
    first, every = OUTAGE_BEGINS * STEP_SECONDS, STEPS_A_ROUND * STEP_SECONDS
    prefix, origin = ROUTES[1]
    show(
        text("The status page is at ", text(f"{url}/", style="bold")),
        "Three real RTR caches on this machine serve made-up data that keeps changing.",
        f"The preferred two fail for a moment in {first:.0f} s, and then every {every:.0f} s.",
        f"Try the route {prefix} AS{origin}, or the path {PATHS[1]}. Ctrl-C ends it.",
    )
