"""What the sources read: real caches and files, each with its content in the model's terms too."""

import json
from functools import cache
from math import inf

from rpki_supervisor import Aspa, RouterKey, Vrp
from rpki_supervisor.rtr.pdu import ErrorCode, error_report
from rpki_supervisor.testing import RtrCache

IDS = ("a", "b", "c", "d", "e")
EXPIRE = (7200, 1800, 1800)
"""By RTR version. Version 0 carries no timers."""
TICK = 20
"""Every duration is a multiple of this. Records expire in between, at another second for each source id,
because nothing is promised of the order of two things that fall due together."""

SMALL = (
    ("192.0.2.0/24", 24, 64496),
    ("192.0.2.0/24", 26, 64497),
    ("192.0.0.0/16", 16, 64498),
    ("198.51.100.0/24", 24, 0),
    ("2001:db8::/32", 48, 64496),
    ("2001:db8:1::/48", 48, 64499),
)
BULK = tuple((f"10.{n >> 8}.{n & 255}.0/24", 24, 65000) for n in range(1430))
_BULK_SIZES = (1430, 1430, 1210, 1100, 990, 880, 330)
_PROVIDERS = ((64496, 64510), (64496, 64511), (64497, 64510))
_KEYS = ((b"k" * 20, 64496, b"\x30\x03\x02\x01\x01"),)
ROUTES = (
    ("192.0.2.0/24", 64496),
    ("192.0.2.64/26", 64497),
    ("192.0.0.0/16", 64498),
    ("198.51.100.0/24", 64500),
    ("2001:db8:1::/48", 64499),
    ("203.0.113.0/24", 64501),
    (BULK[0][0], 65000),
    (BULK[1000][0], 65000),
)

_vrp = cache(Vrp)


def _some(rng, pool):
    return [item for item in pool if rng.random() < 0.5]


def _next_vrps(rng, old):
    """Large sets tend to stay large for a while, and then shrink or vanish."""
    if rng.random() < 0.15:
        return []
    large = rng.random() < (0.8 if len(old) > len(SMALL) else 0.25)
    return [*_some(rng, SMALL), *BULK[: rng.choice(_BULK_SIZES) * large]]


def _by_customer(pairs):
    return {customer: tuple(p for c, p in pairs if c == customer) for customer, _ in pairs}


class Cache:
    """It keeps its port while it is down, and answers No Data Available, so that nobody else takes it."""

    def __init__(self, rng, stack):
        self.server = stack.enter_context(RtrCache(refresh=600, retry=120, expire=EXPIRE[-1]))
        self.data = {"vrps": {}}
        self.change(rng)

    def change(self, rng):
        vrps, keys, pairs = _next_vrps(rng, self.data["vrps"]), _some(rng, _KEYS), _some(rng, _PROVIDERS)
        classes = {"vrps": vrps, "router_keys": keys, "aspas": pairs}
        self.data, self.up = {kind: dict.fromkeys(held, inf) for kind, held in classes.items()}, True
        self.server.set(
            [_vrp(*vrp) for vrp in vrps],
            [RouterKey(*key) for key in keys],
            [Aspa(*aspa) for aspa in _by_customer(pairs).items()],
        )

    def data_for(self, version):
        return dict(list(self.data.items())[: version + 1])

    def go_down(self):
        self.up = False
        self.server.no_data()

    def come_up(self):
        self.up = True
        self.server.set()

    def announce_shutdown(self):
        self.server.send(error_report(2, ErrorCode.CACHE_SHUTDOWN, ""))


class Export:
    def __init__(self, rng, path, source_id, now):
        self.path, self._offset = path, 3 * (IDS.index(source_id) + 1)
        self.data, self.edition = {"vrps": {}}, 0
        self.change(rng, now)

    def change(self, rng, now):
        tick = now - now % TICK
        self.generated = tick - rng.choice((0, 0, 0, 0, 0, 100, 700, 2000, 8000, 90000, -100, -1000))
        vrps = dict.fromkeys(_next_vrps(rng, self.data["vrps"]), inf)
        if rng.random() < 0.5:
            bulk = [vrp for vrp in vrps if vrp not in SMALL]
            for batch in (_some(rng, SMALL), bulk[: rng.choice((0, 220, 440, len(bulk)))]):
                at = tick + rng.choice((-40, 20, 60, 200, 1000)) + self._offset
                vrps.update((vrp, at) for vrp in batch if vrp in vrps)
        self.data = {"vrps": vrps}
        if rng.random() < 0.5:
            self.data["aspas"] = dict.fromkeys(_some(rng, _PROVIDERS), inf)
        self.edition += 1
        self.come_up()

    def come_up(self):
        roas = [
            {"prefix": prefix, "maxLength": max_length, "asn": asn} | ({"expires": at} if at < inf else {})
            for (prefix, max_length, asn), at in self.data["vrps"].items()
        ]
        document = {"metadata": {"generated": self.generated, "edition": self.edition}, "roas": roas}
        if "aspas" in self.data:
            lists = _by_customer(self.data["aspas"]).items()
            document["aspas"] = [{"customer_asid": c, "providers": providers} for c, providers in lists]
        self.up = True
        self.path.write_text(json.dumps(document))

    def go_down(self):
        self.up = False
        self.path.write_text('{"roas": [{"prefix": "192.0')
