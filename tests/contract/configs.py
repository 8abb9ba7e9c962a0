"""Random edits of the model's plain config, one for each row of the change table, and its real form."""

import socket
from copy import deepcopy

from rpki_supervisor import ClientConfig, Group, Guard, JsonSource, Limits, RtrSource, Slurm, Vrp
from rpki_supervisor.model.slurm.slurm_document import PrefixFilter
from tests.contract.model import sources_of
from tests.contract.outside import IDS

CACHES, FILES = 3, 2
_GROUPS = ("main", "spare", "third", "last")
_DELAYS = (0, 20, 60, 400)
_RTR = {
    "place": range(CACHES),
    "max_version": (2, 2, 2, 1, 0),
    "transport": (None, None, 0, 1),
    "trust_profile_id": (None, "other"),
    "allow_empty": (False, False, True),
    "supplement": (None, None, None, None, False, True),
    "connect_timeout": (60, 80),
    "query_timeout": (60, 80),
    "check_order": (False, True),
}
_JSON = {
    "place": range(FILES),
    "format": ("auto", "json"),
    "max_age": (86400, 86400, 3000, 400, None),
    "stale_after": (7200, 7200, 600, 100, None),
    "ignore_expiry": (False, False, False, False, True),
    "allow_empty": (False, False, True),
    "supplement": (None, None, None, None, False, True),
    "poll_interval": (60, 400, 100_000),
    "request_timeout": (100, 120),
}
SLURMS = (
    None,
    ((64496,), ()),
    ((65000, 64497), (("203.0.113.0/24", 24, 64501), ("192.0.2.0/24", 26, 64497))),
)
"""The ASNs that are filtered out, and the VRPs that are asserted."""
GUARDS = (
    {"hold": 3600, "max_loss": 500, "max_shortfall": 0.02},
    {"hold": 600, "max_loss": 60, "max_shortfall": 0.02},
    {"hold": 3600, "max_loss": 60, "max_shortfall": 0.1},
    {"hold": 0, "max_loss": 500, "max_shortfall": 0.02},
)
_TOP = {
    "required": [frozenset(names) for names in (["vrps"],) * 5 + (["vrps", "aspas"], ["router_keys"])],
    "startup_timeout": (40, 0, 200),
    "cleanup_timeout": (20, 40),
    "max_sources": (256, 256, 256, 1),
    "max_queued_events": (1024, 2048),
    "clock_tolerance": (300, 600),
    "slurm": (None, *SLURMS),
    "guard": GUARDS,
}


class Dialer:
    """A transport of the user's own."""

    def connect(self, source, timeout):
        return socket.create_connection((source.host, source.port), timeout)


_DIALERS = (Dialer(), Dialer())


def first(rng):
    config = {name: choices[0] for name, choices in _TOP.items()} | {"groups": {}}
    for _ in range(rng.randrange(5)):
        _add_source(rng, config)
    return config


def edited(rng, config):
    """A copy with up to three edits. With none, or with ones that change nothing, it is a no-op."""
    config = deepcopy(config)
    for _ in range(rng.choice((0, 1, 1, 1, 1, 1, 2, 3))):
        edit = rng.choices(list(_EDITS), list(_EDITS.values()))[0]
        (edit if sources_of(config) else rng.choice((_add_source, _set_top)))(rng, config)
    return config


def real(config, rng, caches, exports):
    """The `ClientConfig`, in an order that must not count, and its transports."""

    def source(id, settings):
        fields = {
            name: value for name, value in settings.items() if name not in ("kind", "place", "transport")
        }
        if settings["kind"] == "json":
            return JsonSource(id=id, location=exports[id, settings["place"]].path, **fields)
        server = caches[settings["place"]].server
        return RtrSource(id=id, host=server.host, port=server.port, **fields)

    def shuffled(members):
        return rng.sample(list(members.items()), len(members))

    groups = [
        Group(id=id, **group | {"sources": tuple(source(*member) for member in shuffled(group["sources"]))})
        for id, group in shuffled(config["groups"])
    ]
    bound = {id: settings.get("transport") for id, settings in sources_of(config).items()}
    return ClientConfig(
        groups=tuple(groups),
        limits=Limits(max_sources=config["max_sources"], max_queued_events=config["max_queued_events"]),
        guard=Guard(**config["guard"]),
        slurm=config["slurm"] and _slurm(*config["slurm"]),
        **{
            name: config[name]
            for name in ("required", "startup_timeout", "cleanup_timeout", "clock_tolerance")
        },
    ), {id: _DIALERS[number] for id, number in bound.items() if number is not None}


def _slurm(filtered_asns, asserted):
    return Slurm([*(PrefixFilter(None, asn) for asn in filtered_asns), *(Vrp(*vrp) for vrp in asserted)])


def _new_source(rng):
    kind, fields = rng.choice((("rtr", _RTR), ("json", _JSON)))
    return {"kind": kind} | {name: rng.choice(choices) for name, choices in fields.items()}


def _free_priority(rng, config):
    return rng.choice(sorted(set(range(1, 8)) - {group["priority"] for group in config["groups"].values()}))


def _any_group(rng, config):
    """It may be a new one."""
    new = {"priority": _free_priority(rng, config), "failback_delay": rng.choice(_DELAYS), "sources": {}}
    new |= {"quorum": 1, "partial": rng.random() < 0.3}
    return config["groups"].setdefault(rng.choice(_GROUPS[:3] * 3 + _GROUPS), new)


def _any_source(rng, config):
    """The sources of its group, and its id."""
    return rng.choice(
        [(group["sources"], id) for group in config["groups"].values() for id in group["sources"]]
    )


def _add_source(rng, config):
    if free := [id for id in IDS if id not in sources_of(config)]:
        _any_group(rng, config)["sources"][rng.choice(free)] = _new_source(rng)


def _remove_source(rng, config):
    members, id = _any_source(rng, config)
    del members[id]


def _move_source(rng, config):
    members, id = _any_source(rng, config)
    settings = members.pop(id)
    _any_group(rng, config)["sources"][id] = settings


def _swap_source(rng, config):
    members, id = _any_source(rng, config)
    members[id] = _new_source(rng)


def _set_source(rng, config):
    members, id = _any_source(rng, config)
    name, choices = rng.choice(list((_RTR if members[id]["kind"] == "rtr" else _JSON).items()))
    members[id][name] = rng.choice(choices)


def _set_priority(rng, config):
    _any_group(rng, config)["priority"] = _free_priority(rng, config)


def _set_delay(rng, config):
    _any_group(rng, config)["failback_delay"] = rng.choice(_DELAYS)


def _set_quorum(rng, config):
    group = rng.choice(list(config["groups"].values()))
    group["quorum"] = rng.randint(1, max(len(group["sources"]), 1))


def _set_partial(rng, config):
    _any_group(rng, config)["partial"] ^= True


def _remove_group(rng, config):
    del config["groups"][rng.choice(list(config["groups"]))]


def _remove_all(rng, config):
    config["groups"] = {}


def _set_top(rng, config):
    name = rng.choice([*_TOP, "required"])
    config[name] = rng.choice(_TOP[name])


_EDITS = {
    _add_source: 20,
    _remove_source: 5,
    _move_source: 6,
    _swap_source: 3,
    _set_source: 16,
    _set_priority: 5,
    _set_delay: 3,
    _set_quorum: 4,
    _set_partial: 2,
    _remove_group: 1.5,
    _remove_all: 0.5,
    _set_top: 14,
}
