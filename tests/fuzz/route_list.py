"""Route lists: each route is written on its line, no plain row is lost, and block size changes nothing."""

import io
import ipaddress
import re

from rpki_supervisor import InvalidInputError, ResourceLimitError
from rpki_supervisor.model.text.asns import NO_ORIGIN
from tests.fuzz import naive
from tests.support.routes import batches

WORDS = [
    *(b"prefix", b"asn", b"path", b"peer", b"origin", b"=>", b"{1,2}", b"(1 2)", b'"', b"\r\n", b"AS"),
    *(b"10.0.0.0/8", b"::/0", b"4294967296", b"\xef\xbb\xbf", b"\xc2\xa0", b"_AP", b" -1", b" 1.5", b" # "),
]
PLAIN_ROW = re.compile(r"([0-9a-f.:]+/[0-9]+)[ ,]([0-9]+)")


def seeds():
    yield b"192.0.2.0/24 64496\n2001:db8::/32 => AS64497\n# note\n10.0.0.0/8 {1,2}\n"
    yield b'Title\nname,prefix,asn\n"a, b",192.0.2.0/24,1\r\nc,::/0,2'
    yield b"192.0.2.0/24|1|1 2 3\n10.0.0.0/8|4|4 {5,6}\n::/0|7|\n"
    yield b"prefix path\n192.0.2.0/24 1 2 3\n10.0.0.0/8 4 5\n"
    yield b"192.0.2.0\t24\t64496_64497\n10.0.0.0\t8\t1,2\n"
    yield b'prefix,path\n192.0.2.0/24,"[1, 2]"\n10.0.0.0/8,[3]\n'
    yield b"BGP4MP|1|A|192.0.2.1|1|10.0.0.0/8|1 2|IGP|\nBGP4MP|1|W|192.0.2.1|1|::/0\n"


def read(data, block_size):
    """The prefix and origin by line number, and the numbers of the lines that were complained of."""
    routes, complaints = {}, []
    hear = complaints.append
    try:
        for batch in batches(data, on_bad_row=hear, on_note=hear, block_size=block_size):
            pairs = zip(batch.routes.prefixes.texts(), batch.routes.origins.tolist(), strict=True)
            routes.update(zip(batch.positions.tolist(), pairs, strict=True))
    except (InvalidInputError, ResourceLimitError):
        return None
    return routes, set(map(int, re.findall(r"^line (\d+)", "\n".join(complaints), re.M)))


def check(data):
    outcome = read(data, 1 << 20)
    assert read(data, 32 + len(data) // 3) == outcome
    if outcome is None or not data.isascii() or b"\0" in data[:4]:
        return
    routes, complaints = outcome
    for number, line in enumerate(io.StringIO(data.decode(), newline=None).read().split("\n"), 1):
        if number in routes:
            prefix, origin = routes[number]
            words = re.findall(r"[A-Za-z\d.:/+-]+", line)
            joined = [f"{address}/{length.lstrip('/')}" for address in words for length in words]
            assert ipaddress.ip_network(prefix) in map(naive.network, words + joined)
            assert re.search(r"[{\[,]", line) if origin == NO_ORIGIN else origin in map(naive.asn, words)
        elif (row := PLAIN_ROW.fullmatch(line)) and naive.network(row[1]):
            assert number in complaints
