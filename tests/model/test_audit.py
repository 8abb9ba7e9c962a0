import ipaddress
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpki_supervisor import InvalidInputError, Routes, Validity, Vrp, load_snapshot, read_routes


def snapshot_of(vrps):
    roas = [{"prefix": v.prefix, "maxLength": v.max_length, "asn": v.asn} for v in vrps]
    return load_snapshot(json.dumps({"roas": roas}).encode())


def routes_of(pairs):
    return Routes.parse([prefix for prefix, _ in pairs], [origin for _, origin in pairs])


VRPS = [
    LOOSE := Vrp("10.0.0.0/16", 24, 1),
    FULL := Vrp("10.1.0.0/23", 24, 1),
    UNUSED := Vrp("10.2.0.0/16", 16, 1),
    Vrp("10.3.0.0/16", 16, 2),
    Vrp("10.9.0.0/16", 24, 0),
]
ROUTES = [
    *(("10.0.0.0/16", 1), ("10.0.5.0/24", 1), ("10.0.5.0/24", 1)),
    *(("10.1.0.0/23", 1), ("10.1.0.0/24", 1), ("10.1.1.0/24", 1)),
    *(("10.2.1.0/24", 1), ("10.3.0.0/16", 1), ("10.3.0.0/16", 2)),
    *(("2001:db8::/32", 1), ("2001:db8:1::/48", 3), ("2001:db8:2::/48", None), ("2001:db9::/32", 3)),
]


def test_an_audit_of_one_as():
    audit = snapshot_of(VRPS).audit(routes_of(ROUTES), "AS1")
    assert len(audit.valid) == 5
    assert audit.not_found.pairs() == [("2001:db8::/32", 1)]
    assert (audit.invalid.pairs(), audit.reasons) == (
        [("10.2.1.0/24", 1), ("10.3.0.0/16", 1)],
        ["length", "as"],
    )
    assert (list(audit.unused), list(audit.too_permissive), audit.announced) == ([UNUSED], [LOOSE], [2])
    assert [str(vrp) for vrp in audit.proposed] == [
        "10.0.0.0/16-16 AS1",
        "10.0.5.0/24-24 AS1",
        "10.2.1.0/24-24 AS1",
        "10.3.0.0/16-16 AS1",
        "2001:db8::/32-32 AS1",
    ]
    assert audit.would_turn_invalid.pairs() == [("2001:db8:1::/48", 3), ("2001:db8:2::/48", None)]


def test_an_audit_of_address_space_proposes_no_roa_for_what_may_be_a_hijack():
    audit = snapshot_of(VRPS).audit(routes_of(ROUTES), within=ipaddress.ip_network("10.2.0.0/15"))
    assert audit.invalid.pairs() == [("10.2.1.0/24", 1), ("10.3.0.0/16", 1)]
    assert list(audit.proposed) == [Vrp("10.2.1.0/24", 24, 1)]


def test_wrong_arguments():
    snapshot = snapshot_of(VRPS)
    for arguments in (ROUTES,), (routes_of(ROUTES), "x"), (routes_of(ROUTES), 1, "10/8"):
        with pytest.raises(InvalidInputError):
            snapshot.audit(*arguments)


networks = st.builds(
    lambda root, depth, index: list(ipaddress.ip_network(root).subnets(depth))[index % 2**depth],
    st.sampled_from(["0.0.0.0/0", "10.0.0.0/29", "::/0", "2001:db8::/62", "2001:db8::/125"]),
    st.integers(0, 3),
    st.integers(0, 7),
)
asns = st.sampled_from([0, 1, 2, 2**32 - 1])
vrps = st.builds(
    lambda net, more, asn: Vrp(net, min(net.prefixlen + more, net.max_prefixlen), asn),
    networks,
    st.sampled_from([0, 1, 2, 128]),
    asns,
)


def inside(network, other):
    return network.version == other.version and network.subnet_of(other)


@given(
    st.sets(vrps, min_size=1, max_size=12),
    st.lists(st.tuples(networks, asns | st.none()), min_size=10, max_size=50),
    st.none() | st.lists(asns, min_size=1, max_size=2),
    st.none() | st.lists(networks, min_size=1, max_size=2),
)
def test_the_findings_equal_their_definitions(vrps, pairs, asn, within):
    def audited(network, origin):
        return (asn is None or origin in asn) and (within is None or any(inside(network, n) for n in within))

    def named(routes):
        return {(ipaddress.ip_network(prefix), origin) for prefix, origin in routes.pairs()}

    snapshot, routes = snapshot_of(vrps), set(pairs)
    audit = snapshot.audit(routes_of(pairs), asn, within)
    before = {route: snapshot.validate(*route) for route in routes}
    for found, verdict in zip((audit.valid, audit.not_found, audit.invalid), Validity, strict=True):
        assert named(found) == {route for route in routes if audited(*route) and before[route] is verdict}
    matches = {
        v: sum(
            inside(n, v.network) and n.prefixlen <= v.max_length and origin == v.asn for n, origin in routes
        )
        for v in vrps
        if v.asn and audited(v.network, v.asn)
    }
    assert set(audit.unused) == {v for v, count in matches.items() if not count}
    assert dict(zip(audit.too_permissive, audit.announced, strict=True)) == {
        v: count for v, count in matches.items() if 0 < count < 2 ** (v.max_length - v.length + 1) - 1
    }

    fixed = snapshot.with_changes(audit.proposed, audit.too_permissive)
    after = {route: fixed.validate(*route) for route in routes}
    turned = {route for route in routes if after[route] is Validity.INVALID is not before[route]}
    assert named(audit.would_turn_invalid) == turned
    for route in routes:
        is_fixed = audited(*route) and route[1] and (asn or before[route] is Validity.NOT_FOUND)
        if is_fixed or before[route] is Validity.VALID:
            assert after[route] is Validity.VALID
    assert all((v.network, v.asn) in routes and v.max_length == v.length for v in audit.proposed)
    again = fixed.audit(routes_of(pairs), asn, within)
    assert not again.too_permissive
    assert not (asn and again.proposed)


def test_the_real_table(real_data):
    snapshot = load_snapshot(real_data / "global/rpki-client_20250720T100145Z.json.bz2")
    routes = read_routes(real_data / "routes/prefix_origin.txt.gz")
    audit = snapshot.audit(routes)
    assert len(audit.valid) == 643_628
    fixed = snapshot.with_changes(audit.proposed, audit.too_permissive)
    assert not fixed.validate_many(audit.valid).codes.any()
    assert fixed.validate_many(audit.not_found).counts()["invalid"] == len(audit.would_turn_invalid)
