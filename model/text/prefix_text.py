"""The usual spellings of prefixes, parsed by the column: `address/length`, and a bare address.

Lengths and IPv4 octets are read four characters at a time, by looking those up in a table. IPv6 addresses go
to the system's parser. A row that is not recognised gets family 0, and is left to the parser of single
values.
"""

import socket
from collections.abc import Callable
from functools import cache
from itertools import repeat
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.text.column_text import Texts, symbols_of
from rpki_supervisor.model.text.columns import slices

_LONGEST_IPV6: Final = 45
_PACKED_AT_ONCE: Final = 128
_NO_OCTET: Final = 255


class Scanned(NamedTuple):
    """The columns of `Prefixes` before bits are cleared. Family 0 is a row that was not recognised."""

    family: NDArray[np.uint8]
    high: NDArray[np.uint64]
    low: NDArray[np.uint64]
    length: NDArray[np.uint8]


def scan_prefixes(texts: Texts, pack: Callable[[int, str], bytes]) -> Scanned:
    tail = _tail_table().take(texts.symbols(texts.ends - 4, 4)).view(np.uint8)
    stated, tail_width = tail[0::2], tail[1::2]
    widths = texts.ends - texts.starts
    widths -= tail_width

    high, bits_read = _ipv4_addresses(texts)
    length = np.where(tail_width, stated, np.uint8(32))
    # What is no octet counts for more bits than any address has, which a long row could match.
    is_v4 = (bits_read >> 2 == widths + 1) & (bits_read < _NO_OCTET) & (length <= 32)
    scanned = Scanned(is_v4 * np.uint8(4), high, np.zeros(len(high), np.uint64), length)

    rest = np.flatnonzero(~is_v4)
    if len(rest):
        addresses, good = _ipv6_addresses(texts, texts.starts[rest], widths[rest], pack)
        scanned.high[rest], scanned.low[rest] = addresses.T
        scanned.family[rest[good]] = 6
        length[rest[tail_width[rest] == 0]] = 128
    return scanned


def _ipv4_addresses(texts: Texts) -> tuple[NDArray[np.uint64], NDArray[np.uint16]]:
    """Each row's first four octets, and the bits of symbols that they and their separators take."""
    word = texts.symbols(texts.starts, 16).astype(np.uint64)
    first_four = word.view(np.uint16)[3 if np.little_endian else 0 :: 4]
    octets = np.empty((4, len(word), 2), np.uint8)
    for at in range(4):
        _octet_table(last=at == 3).take(first_four, out=octets[at].view(np.uint16)[:, 0], mode="clip")
        if at < 3:
            word <<= octets[at, :, 1]
    address = np.zeros((len(word), 8), np.uint8)
    for at in range(4):
        address[:, 7 - at] = octets[at, :, 0]
    return address.view("<u8")[:, 0].astype(np.uint64, copy=False), octets[:, :, 1].sum(0, np.uint16)


def _ipv6_addresses(
    texts: Texts, starts: NDArray[np.intp], widths: NDArray[np.intp], pack: Callable[[int, str], bytes]
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Addresses as (high, low), and which are good. One bad row gives up on those around it."""
    widths = np.where((widths < 0) | (widths > _LONGEST_IPV6), 0, widths)
    most = max(int(widths.max()), 1)
    chars = texts.windows(starts, most).view(np.uint8).reshape(-1, most)
    np.maximum(chars, 1, out=chars)  # a NUL must not pass for padding
    chars *= np.tri(most + 1, most, -1, np.uint8).take(widths, axis=0)
    addresses = chars.astype(np.uint32).view(f"U{most}")[:, 0]
    packed = bytearray(16 * len(starts))
    good = np.ones(len(starts), bool)
    family = repeat(int(socket.AF_INET6))
    for part in slices(len(starts), _PACKED_AT_ONCE):
        try:
            packed[16 * part.start : 16 * part.stop] = b"".join(map(pack, family, addresses[part].tolist()))
        except (OSError, ValueError):
            good[part] = False
    return np.frombuffer(packed, ">u8").reshape(-1, 2), good


@cache
def _octet_table(*, last: bool) -> NDArray[np.uint16]:
    """A table from four symbols to the octet that they start with, and its bits with the separator."""
    table = np.full((1 << 16, 2), _NO_OCTET, np.uint8)
    for octet in range(256):
        for separator in "/\n" if last else ".":
            text = f"{octet}{separator}"
            spare = 4 * (4 - len(text))
            first = symbols_of(text) << spare
            table[first : first + (1 << spare)] = octet, 4 * len(text)
    return table.view(np.uint16)[:, 0]


@cache
def _tail_table() -> NDArray[np.uint16]:
    """A table from four symbols to the length that they end with, and its characters with the slash."""
    table = np.zeros((1 << 16, 2), np.uint8)
    for length in range(129):
        text = f"/{length}"
        table[symbols_of(text) :: 1 << 4 * len(text)] = length, len(text)
    return table.view(np.uint16)[:, 0]
