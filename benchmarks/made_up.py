"""Seeded data in the shape of the global RPKI and routing table of mid 2025, at any size."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.random import Generator, default_rng

from benchmarks.table import Column, Table, masks

GLOBAL_VRPS = 723_524
GLOBAL_ROUTES = 1_247_196
_ASNS = 50_000
_PRIVATE_ASN = 4_200_000_000
_ANCHORS = ("afrinic", "apnic", "arin", "lacnic", "ripe")

# Weights by prefix length, for IPv4 and IPv6.
_BLOCKS = (
    {16: 1, 18: 1, 19: 2, 20: 4, 21: 5, 22: 22, 23: 12, 24: 53},
    {29: 15, 32: 35, 40: 8, 44: 7, 48: 35},
)
_SPECIFICS = (
    {20: 1, 21: 2, 22: 5, 23: 7, 24: 84, 32: 1},
    {36: 6, 40: 10, 44: 12, 48: 66, 64: 2, 96: 1, 128: 3},
)


def _bits(rng: Generator, count: int) -> Column:
    return rng.integers(0, 2**64, count, np.uint64)


def _asns(rng: Generator, count: int) -> Column:
    """A few networks hold many prefixes. A third of the numbers need four bytes."""
    rank = (rng.random(count) ** 2 * _ASNS).astype(np.int64) + 1
    return np.where(rank % 3, rank, rank + 200_000)


def _lengths(rng: Generator, family: Column, weights: Sequence[Mapping[int, int]]) -> Column:
    v4, v6 = (rng.choice(np.repeat(list(each), list(each.values())), len(family)) for each in weights)
    return np.where(family == 4, v4, v6)


def _within(rng: Generator, parents: Table, length: Column) -> Table:
    """A random prefix of that length in each parent."""
    (kept_high, kept_low), (high, low) = masks(parents.length), masks(length)
    high = (parents.high | _bits(rng, len(parents)) & ~kept_high) & high
    low = (parents.low | _bits(rng, len(parents)) & ~kept_low) & low
    return replace(parents, high=high, low=low, length=length, max_length=length)


def _blocks(rng: Generator, count: int, ipv6: float) -> Table:
    """Address blocks all over the unicast space."""
    family = np.where(rng.random(count) < ipv6, 6, 4)
    first_byte = np.where(family == 4, rng.integers(1, 223, count), rng.integers(0x20, 0x2D, count))
    first_byte[first_byte == 127] = 223  # BIRD drops records for loopback addresses.
    eight = np.full(count, 8)
    high = first_byte.astype(np.uint64) << np.uint64(56)
    space = Table(family, high, np.zeros_like(high), eight, eight, _asns(rng, count))
    return _within(rng, space, _lengths(rng, family, _BLOCKS))


def _pick(rng: Generator, table: Table, count: int) -> Table:
    return table[rng.integers(0, len(table), count)]


def _specifics(rng: Generator, table: Table, count: int) -> Table:
    """Longer prefixes within those of the table, more of them in the larger ones."""
    room = np.where(table.family == 4, 2.0 ** (24 - table.length) - 1, (48 - table.length) / 3).clip(
        0.001, 64
    )
    parents = table[rng.choice(len(table), count, p=room / room.sum())]
    longer = np.maximum(_lengths(rng, parents.family, _SPECIFICS), parents.length + 1)
    return _within(rng, parents, np.minimum(longer, np.where(parents.family == 4, 32, 128)))


def _other_asns(rng: Generator, table: Table, share: float) -> Table:
    return replace(table, asn=np.where(rng.random(len(table)) < share, _asns(rng, len(table)), table.asn))


def vrps(count: int = GLOBAL_VRPS, *, seed: int = 1, ipv6: float = 0.2) -> Table:
    """Exactly `count` distinct VRPs in address order: nested, some on one prefix, some loose, a few AS0."""
    rng = default_rng([seed, 1])
    plenty = count + 20
    table = _blocks(rng, int(plenty * 0.45), ipv6)
    for share in (0.45, 0.2):
        table += _other_asns(rng, _specifics(rng, table, int(plenty * share)), 0.2)
    table += _other_asns(rng, _pick(rng, table, int(plenty * 0.1)), 1)
    usual = np.maximum(np.where(table.family == 4, 24, 48), table.length)
    max_length = np.where(rng.random(len(table)) < 0.44, usual, table.length)
    asn = np.where(rng.random(len(table)) < 0.003, 0, table.asn)
    table = replace(table, max_length=max_length, asn=asn).unique()
    while len(table) < count:
        table = (table + _blocks(rng, plenty - len(table), ipv6)).unique()
    return table[rng.permutation(len(table))[:count]].sorted()


def routes(vrps: Table, count: int = GLOBAL_ROUTES, *, seed: int = 1) -> Table:
    """Shuffled routes: about half valid, a few too long or of another origin, the rest not covered."""
    rng = default_rng([seed, 2])
    table = _other_asns(rng, _pick(rng, vrps, count // 2), 0.02) + _specifics(rng, vrps, count // 25)
    elsewhere = _blocks(rng, count - len(table), float(np.mean(vrps.family == 6)))
    table += _within(rng, elsewhere, np.maximum(elsewhere.length, _lengths(rng, elsewhere.family, _BLOCKS)))
    return replace(table, asn=np.maximum(table.asn, 1)).shuffled(seed)


def chains(count: int, *, seed: int = 1) -> Table:
    """VRPs in chains of 100 nested IPv6 prefixes, each with its own origin."""
    rng = default_rng([seed, 3])
    blocks = _blocks(rng, count // 100 + 1, 1)
    hosts = _within(rng, blocks, np.full(len(blocks), 128))[np.arange(count) // 100]
    length = 29 + np.arange(count) % 100
    return replace(
        _within(rng, hosts, length), max_length=np.full(count, 128), asn=_asns(rng, count)
    ).unique()


def crowd(count: int) -> Table:
    """VRPs that are all for one prefix."""
    return Table.of(("10.0.0.0/8", 8 + asn % 17, asn) for asn in range(1, count + 1))


def delta(vrps: Table, number: int, size: int = 20) -> tuple[Table, Table]:
    """Records to announce and to withdraw, spread over the table; different ones for each `number`.

    Each announced record makes the route with its own prefix and origin valid, which was invalid.
    """
    half = size // 2
    rows = default_rng(4).permutation(len(vrps))[number * half : (number + 1) * half]
    if len(rows) < half:
        raise ValueError(f"{len(vrps)} VRPs are too few for delta {number}")
    added = vrps[(rows + len(vrps) // 2) % len(vrps)]
    return replace(added, asn=_PRIVATE_ASN + 1000 + number * half + np.arange(half)), vrps[rows]


def _providers(customer: Column, choice: Column) -> Column:
    """A made-up hierarchy: providers have far lower numbers, and are the same in `aspas` and `paths`."""
    return np.asarray((customer * 7919 + choice * 104_729) % (customer // 6 + 3) + 1)


def aspas(count: int = 4000, *, seed: int = 1) -> dict[int, tuple[int, ...]]:
    """Providers by customer: usually two, now and then hundreds, and AS0 for some at the top."""
    rng = default_rng([seed, 5])
    weight = np.arange(1, max(count, 80_000) + 1) ** -0.5
    customers = rng.choice(len(weight), count, replace=False, p=weight / weight.sum()) + 1
    sizes = np.minimum(rng.zipf(2.2, count) + (rng.random(count) < 0.7), 226)
    providers = _providers(np.repeat(customers, sizes), np.concatenate([np.arange(n) for n in sizes]))
    lists = np.split(providers, np.cumsum(sizes)[:-1])
    return {
        customer: (0,) if customer <= 3 else tuple(sorted(set(each.tolist()) - {customer}))
        for customer, each in zip(customers.tolist(), lists, strict=True)
    }


def paths(count: int, *, seed: int = 1) -> list[list[int]]:
    """AS paths, neighbor first: up from the origin and down to the neighbor, some with leaks or prepends."""
    rng = default_rng([seed, 6])

    def ramp() -> Column:
        hops = [rng.integers(1, 80_000, count)]
        for _ in range(3):
            leak = rng.random(count) < 0.02
            provider = _providers(hops[-1], (rng.random(count) < 0.2).astype(np.int64))
            hops.append(np.where(leak, rng.integers(1, 80_000, count), provider))
        return np.stack(hops, axis=1)

    down, up = ramp(), ramp()
    hops = np.hstack([down, up[:, ::-1], up[:, :1], up[:, :1]])
    down_hops, up_hops = rng.integers(0, 4, (count, 1)), rng.integers(2, 5, (count, 1))
    prepends = np.repeat(rng.random((count, 1)) < 0.15, 2, axis=1)
    used = np.hstack([np.arange(4) < down_hops, np.arange(4)[::-1] < up_hops, prepends])
    flat, ends = hops[used].tolist(), np.cumsum(used.sum(axis=1)).tolist()
    return [flat[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def write_export(path: Path, vrps: Table, aspas: Mapping[int, Sequence[int]] | None = None) -> Path:
    """Write JSON as rpki-client lays it out: generated now, with records that expire in one to seven days."""
    now = int(time.time())
    expiries = (now + 86_400 + default_rng(7).integers(0, 8640, len(vrps)) * 60).tolist()
    roas = ",\n".join(
        f'\t\t{{ "asn": {asn}, "prefix": "{prefix}", "maxLength": {max_length}, '
        f'"ta": "{_ANCHORS[asn % 5]}", "expires": {expires} }}'
        for (prefix, max_length, asn), expires in zip(vrps.triples(), expiries, strict=True)
    )
    metadata = {"buildtime": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now)), "uniquevrps": len(vrps)}
    customers = [
        {"customer_asid": customer, "expires": now + 86_400, "providers": list(providers)}
        for customer, providers in (aspas or {}).items()
    ]
    path.write_text(
        f'{{\n\t"metadata": {json.dumps(metadata)},\n\t"roas": [\n{roas}\n\t],\n'
        f'\t"bgpsec_keys": [],\n\t"aspas": {json.dumps(customers)}\n}}\n'
    )
    return path


def write_routes(path: Path, routes: Table) -> Path:
    """Write `prefix origin` rows."""
    path.write_text("".join(f"{prefix} {origin}\n" for prefix, _, origin in routes.triples()))
    return path
