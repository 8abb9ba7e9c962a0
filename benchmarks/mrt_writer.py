"""Writes made-up MRT dumps. Shares no code with the product, so that it can judge it."""

import re
import socket
import struct
from collections.abc import Iterable, Sequence

_SEGMENT_TYPES = {"{": 1, "(": 3, "[": 4}
_TIME = 1_700_000_000
_PEER = bytes([192, 0, 2, 1])


def record(type: int, subtype: int, body: bytes, later: int = 0) -> bytes:
    return struct.pack(">IHHI", _TIME + later, type, subtype, len(body)) + body


def attribute(code: int, value: bytes) -> bytes:
    flags = 0x40 if code <= 5 else 0x80 if code in (14, 15) else 0xC0
    if len(value) > 255:
        return struct.pack(">BBH", flags | 0x10, code, len(value)) + value
    return bytes([flags, code, len(value)]) + value


def segments(path: str, width: int = 4) -> bytes:
    """From a path as `bgpdump` writes it."""
    packed = b""
    for segment in re.findall(r"[{(\[].*?[})\]]|(?:\d+ ?){1,255}", path):
        asns = re.findall(r"\d+", segment)
        packed += bytes([_SEGMENT_TYPES.get(segment[0], 2), len(asns)])
        packed += b"".join(int(asn).to_bytes(width) for asn in asns)
    return packed


def attributes(path: str, width: int = 4) -> bytes:
    """ORIGIN, AS_PATH and NEXT_HOP."""
    return attribute(1, b"\0") + attribute(2, segments(path, width)) + attribute(3, _PEER)


def _address(prefix: str) -> tuple[bytes, int]:
    address, length = prefix.split("/")
    return socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address), int(length)


def nlri(prefix: str, add_path: bool = False) -> bytes:
    address, length = _address(prefix)
    return b"\0\0\0\7" * add_path + bytes([length]) + address[: (length + 7) // 8]


def peer_table(asns: Sequence[int], name: bytes = b"main", later: int = 0) -> bytes:
    """Every other peer has an IPv6 address, and a small AS number takes two bytes."""
    body = _PEER + len(name).to_bytes(2) + name + len(asns).to_bytes(2)
    for index, asn in enumerate(asns):
        v6, wide = index % 2, asn > 0xFFFF
        body += bytes([v6 | wide << 1]) + _PEER + _PEER * (4 if v6 else 1) + asn.to_bytes(4 if wide else 2)
    return record(13, 1, body, later)


def rib(prefix: str, entries: Sequence[tuple[int, bytes]], add_path: bool = False) -> bytes:
    """A record of TABLE_DUMP_V2. An entry is the index of a peer, and attributes."""
    body = b"".join(
        struct.pack(">HI", peer, _TIME) + b"\0\0\0\7" * add_path + len(held).to_bytes(2) + held
        for peer, held in entries
    )
    subtype = (4 if ":" in prefix else 2) + 6 * add_path
    return record(13, subtype, bytes(4) + nlri(prefix) + len(entries).to_bytes(2) + body)


def old_rib(prefix: str, peer: int, held: bytes) -> bytes:
    """A record of TABLE_DUMP, whose AS numbers have two bytes."""
    address, length = _address(prefix)
    body = bytes(4) + address + struct.pack(">BBI", length, 1, _TIME) + _PEER * (len(address) // 4)
    return record(12, 2 if ":" in prefix else 1, body + struct.pack(">HH", peer, len(held)) + held)


def update(
    prefixes: Iterable[str],
    peer: int,
    held: bytes,
    *,
    withdrawn: Iterable[str] = (),
    width: int = 4,
    add_path: bool = False,
    extended: bool = False,
    local: int | None = None,
) -> bytes:
    """A record of BGP4MP, or if `extended` of BGP4MP_ET. With `local`, that AS sent the update to `peer`."""
    prefixes = list(prefixes)
    v4, v6 = (b"".join(nlri(p, add_path) for p in prefixes if (":" in p) == six) for six in (False, True))
    if v6:
        held += attribute(14, b"\0\2\1\x10" + _PEER * 4 + b"\0" + v6)
    gone = b"".join(nlri(prefix, add_path) for prefix in withdrawn)
    body = len(gone).to_bytes(2) + gone + len(held).to_bytes(2) + held + v4
    message = b"\xff" * 16 + struct.pack(">HB", 19 + len(body), 2) + body
    head = peer.to_bytes(width) + (local or 64511).to_bytes(width) + b"\0\0\0\1" + _PEER * 2
    subtypes = ((1, 4), (6, 7), (8, 9), (10, 11))[2 * add_path + (local is not None)]
    return record(16 + extended, subtypes[width == 4], bytes(4 * extended) + head + message)
