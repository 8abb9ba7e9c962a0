"""SLURM files: refused, or applied as a plain reading of them would be, and written back unchanged."""

import json

from rpki_supervisor import ConfigurationError, Slurm
from tests.fuzz import naive
from tests.fuzz.scratch import file_of
from tests.rtr.wire import ASPA, KEY, A, B, C, D
from tests.support.snapshots import snapshot_of

VRPS = [A, B, C, D]
WORDS = [
    b'"asn":0,',
    b'"prefix":"::/0",',
    b'"comment":"",',
    b"null",
    b"true",
    b"NaN",
    b"\\ud800",
    b"4294967296",
]


def seeds():
    ski = "A" * 27
    filters = {"prefixFilters": [{"prefix": "192.0.0.0/8"}, {"asn": 64497}], "bgpsecFilters": [{"SKI": ski}]}
    assertions = {
        "prefixAssertions": [{"prefix": "2001:db8::/32", "asn": 1, "maxPrefixLength": 48}],
        "bgpsecAssertions": [{"SKI": ski, "asn": 1, "routerPublicKey": "MFkw"}],
    }
    for version in (1, 2):
        sections = {"validationOutputFilters": filters, "locallyAddedAssertions": assertions}
        yield json.dumps({"slurmVersion": version, **sections}, separators=(",", ":")).encode()
        filters["aspaFilters"] = [{"customerAsn": 64496}]
        assertions["aspaAssertions"] = [{"customerAsn": 1, "providerAsns": [2, 3]}]


def matches(rule, network, asn):
    within = naive.network(rule["prefix"], strict=True) if "prefix" in rule else network
    return within.version == network.version and network.subnet_of(within) and rule.get("asn", asn) == asn


def check(data):
    with file_of(data, "slurm.json") as path:
        try:
            slurm = Slurm.load(path)
        except ConfigurationError as error:
            str(error).encode()
            return
    plain = json.loads(data)
    filters = plain["validationOutputFilters"]["prefixFilters"]
    expected = {v for v in naive.vrps_of(VRPS) if not any(matches(rule, v[0], v[2]) for rule in filters)}
    for rule in plain["locallyAddedAssertions"]["prefixAssertions"]:
        length = rule.get("maxPrefixLength", naive.network(rule["prefix"]).prefixlen)
        expected.add(naive.vrp(rule["prefix"], length, rule["asn"]))
    assert naive.vrps_of(snapshot_of([*VRPS, KEY, ASPA], slurm=slurm).vrps) == expected
    assert Slurm.from_document(slurm.to_document()) == slurm
