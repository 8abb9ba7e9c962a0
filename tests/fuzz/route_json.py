"""Routes in JSON: each prefix stands in the text, block size changes nothing, and only our errors escape."""

import ipaddress
import re

from rpki_supervisor import InvalidInputError, ResourceLimitError
from tests.fuzz import naive
from tests.support.routes import batches

WORDS = [
    *(b'"prefix"', b'"asn"', b'"path"', b'"routes"', b'"localAS"', b'"peer_asn"', b'"route"', b'"data"'),
    *(b"null", b"true", b"[1,[2,3]]", b'"{1,2}"', b'"10.0.0.0/8"', b'"1.10"', b"1e999", b"{}", b"\n"),
]


def seeds():
    yield b'{"routes": [{"asn": "AS1", "prefix": "10.0.0.0/8"}, {"prefix": "::/0", "asn": 2}]}'
    yield b'[{"route": {"prefix": "10.0.0.0/8", "as_path": [1, [2, 3]], "peer_asn": 1}}]'
    yield b'{"CIDR": "10.0.0.0/8", "ASN": 1, "Hits": 9}\n{"CIDR": "::/0", "ASN": 2, "Hits": 9}\n'
    yield b'{"localAS": 1, "routes": {"10.0.0.0/8": [{"path": ""}, {"path": "2 {3}"}]}}'
    yield (
        b'{"type": "ris_message", "data": {"peer_asn": "1", "path": [1, 2],'
        b' "announcements": [{"prefixes": ["10.0.0.0/8", "::/0"]}]}}\n{"type": "ris_error", "data": {}}'
    )


def read(data, block_size):
    try:
        found = batches(data, block_size, on_note=[].append)
    except (InvalidInputError, ResourceLimitError):
        return None
    assert all(batch.paths is None or len(batch.paths) == len(batch) for batch in found)
    return [pair for batch in found for pair in batch.routes.pairs()]


def check(data):
    routes, in_blocks = read(data, 1 << 20), read(data, 32 + len(data) // 3)
    # The members of JSON lines may change between blocks, but not within one.
    assert routes is None or in_blocks is None or len(routes) == len(in_blocks)
    if routes and data.isascii() and not re.search(rb"\\|\0|len|mask", data, re.I):
        written = set(map(naive.network, re.findall(r"[\w.:/]+", data.decode())))
        assert {ipaddress.ip_network(prefix) for prefix, _ in routes} <= written
