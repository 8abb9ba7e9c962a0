"""Our client against StayRTR, and our server against BIRD, RTRlib and rtrdump."""

import base64
import bz2
from contextlib import closing

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from rpki_supervisor._cache import RtrCache
from rpki_supervisor.model.records import RouterKey
from rpki_supervisor.readers.exports.formats import read_document
from tests.rtr.wire import ASPA, A, B, C, D, Follower, many
from tests.support.peers import Bird, StayRtr, rtrclient, rtrdump, triples

VRPS = [A, C, D, *many(1000)]
PUBLIC = ec.derive_private_key(1, ec.SECP256R1()).public_key()
KEY = RouterKey(bytes(range(20)), 64496, PUBLIC.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))


def plain(vrps):
    return {(vrp.prefix, vrp.max_length, vrp.asn) for vrp in vrps}


def export(vrps, **more):
    roas = [{"prefix": prefix, "maxLength": most, "asn": asn} for prefix, most, asn in plain(vrps)]
    keys = [{"asn": KEY.asn, "ski": KEY.ski.hex(), "pubkey": base64.b64encode(KEY.key).decode()}]
    return {"metadata": {}, "roas": roas, "bgpsec_keys": keys, **more}


@pytest.mark.parametrize("version", [0, 1, 2])
def test_follows_stayrtr_in_each_version(version):
    with closing(StayRtr(export(VRPS), "-protocol", version)) as peer, Follower(peer.port) as follower:
        done = follower.next()
        assert (done.session.version, set(done.records)) == (version, {*VRPS, *[KEY][:version]})
        peer.replace(export([B, *VRPS[2:]]))
        done = follower.next()
        assert (done.full, set(done.records.vrps)) == (False, {B, *VRPS[2:]})


def test_the_old_aspa_layout_of_stayrtr_does_not_cost_the_vrps():
    aspas = [{"customer_asid": ASPA.customer, "providers": ASPA.providers}]
    document = export(VRPS, provider_authorizations={"ipv4": aspas, "ipv6": aspas})
    with closing(StayRtr(document)) as peer, Follower(peer.port) as follower:
        done = follower.next()
    assert (done.session.version, set(done.records.vrps), done.records.aspas) == (1, set(VRPS), None)
    assert "ASPAs are unavailable" in done.notes[0]


def test_stayrtr_refusing_a_resumed_session_is_no_failure():
    with RtrCache([A]) as earlier, Follower(earlier.port) as follower, closing(StayRtr(export([B]))) as peer:
        follower.next()
        earlier.stop()
        assert not follower.next().flush
        follower.port = peer.port
        done = follower.next()
    assert (done.full, set(done.records.vrps)) == (True, {B})


@pytest.mark.parametrize("version", [0, 1, 2])
def test_rtrdump_loads_our_records(version):
    with RtrCache(VRPS, [KEY]) as cache:
        dump = rtrdump(cache.port, version=version)
    assert (triples(dump), len(dump.get("bgpsec_keys", ()))) == (plain(VRPS), min(version, 1))


@pytest.mark.parametrize("max_version", [0, 2])
def test_rtrlib_loads_our_records(max_version):
    with RtrCache(VRPS, [KEY], [ASPA], max_version=max_version) as cache:
        assert rtrclient(cache.port) == plain(VRPS)


def test_bird_loads_our_records_and_follows_deltas_in_one_session():
    with RtrCache(VRPS, [KEY], [ASPA]) as cache, closing(Bird(cache.port)) as bird:
        bird.wait_synced()
        assert bird.records() == plain(VRPS)
        mark = bird.mark()
        cache.update(add=[B], remove=[A, C])
        bird.wait_synced(since=mark)
        assert bird.records() == plain([B, *VRPS[2:]])
        assert (cache.connections, [query.reset for query in cache.queries]) == (1, [True, False])


def test_the_global_set_reaches_our_client_whole_and_in_order(real_data):
    data = bz2.decompress((real_data / "global/rpki-client_20250720T100145Z.json.bz2").read_bytes())
    records = read_document(data, max_records=10**7, check=lambda: None).records
    with RtrCache(records.vrps, records.router_keys, records.aspas) as cache:
        with Follower(cache.port, check_order=True) as follower:
            done = follower.next()
        assert done.records.counts() == {"vrps": 723_524, "router_keys": 2, "aspas": 100}
        assert not done.records.diff(records)
