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

from rpki_supervisor.model.gil import pieces
from rpki_supervisor.model.text.column_text import Texts, symbols_of
from rpki_supervisor.model.text.columns import slices

_LONGEST_IPV6: Final = 45
_PACKED_AT_ONCE: Final = 128
_NO_OCTET: Final = 255
_IN_ADDRESS: Final = bytes(char if char in b"0123456789abcdefABCDEF:." else ord("?") for char in range(256))
_SPACES: Final = np.uint64(int.from_bytes(b" " * 8))
_PAST_WIDTH: Final = ((np.arange(48) >= np.arange(48)[:, None]) * np.uint8(255)).view("<u8").T.copy()
"""For each eight characters of a row, and each width of an address, the bytes that lie past the address."""


class Scanned(NamedTuple):
    """The columns of `Prefixes` before bits are cleared. Family 0 is a row that was not recognised."""

    family: NDArray[np.uint8]
    high: NDArray[np.uint64]
    low: NDArray[np.uint64]
    length: NDArray[np.uint8]


def scan_prefixes(texts: Texts, pack: Callable[[int, str], bytes]) -> Scanned:
    """Read every row that has a usual spelling. `pack` is the parser of IPv6 addresses."""
    count = len(texts.starts)
    family, length = np.empty(count, np.uint8), np.empty(count, np.uint8)
    scanned = Scanned(family, np.empty(count, np.uint64), np.zeros(count, np.uint64), length)
    others = []
    for part in pieces(count):
        starts, ends = texts.starts[part], texts.ends[part]
        tail = _tail_table()[texts.symbols(ends - 4, 4).astype(np.intp)]
        stated, tail_width = tail.astype(np.uint8), tail >> 8
        widths = ends - starts - tail_width
        scanned.high[part], bits_read = _ipv4_addresses(texts, starts)
        # What is no octet counts for more bits than any address has, which a long row could match.
        is_v4 = (bits_read >> 2 == widths + 1) & (bits_read < _NO_OCTET) & (stated <= 32)
        family[part], length[part] = is_v4 * np.uint8(4), stated
        bare = (tail_width == 0).nonzero()[0]
        length[part][bare] = np.where(is_v4[bare], 32, 128)
        rest = (~is_v4).nonzero()[0]
        others.append((rest + part.start, starts[rest], widths[rest]))
    if count:
        _scan_ipv6(texts, pack, scanned, *map(np.concatenate, zip(*others, strict=True)))
    return scanned


def _ipv4_addresses(texts: Texts, starts: NDArray[np.intp]) -> tuple[NDArray[np.uint64], NDArray[np.uint16]]:
    """Each row's first four octets, and the bits of symbols that they and their separators take."""
    word = texts.symbols(starts, 16).astype(np.uint64)
    first_four = word.view(np.uint16)[3 if np.little_endian else 0 :: 4]
    address = (word ^ word).astype("<u8", copy=False)
    bits_read: Any = 0
    for at in range(4):
        found = _octet_table(at == 3)[first_four.astype(np.intp)]
        address.view(np.uint8)[7 - at :: 8] = found
        found >>= 8
        word <<= found
        bits_read += found
    return address, bits_read


def _scan_ipv6(
    texts: Texts,
    pack: Callable[[int, str], bytes],
    scanned: Scanned,
    rows: NDArray[np.intp],
    starts: NDArray[np.intp],
    widths: NDArray[np.intp],
) -> None:
    """Fill in those of `rows` that are IPv6. One bad row gives up on those around it."""
    packed = []
    family = repeat(int(socket.AF_INET6))
    for part in pieces(len(rows)):
        # One character is no address, and keeps a row that is empty or too long in its place.
        kept = np.where((widths[part] < 1) | (widths[part] > _LONGEST_IPV6), 1, widths[part])
        addresses = _address_texts(texts, starts[part], kept)
        scanned.family[rows[part]] = 6
        for some in slices(len(addresses), _PACKED_AT_ONCE):
            try:
                packed.append(b"".join(map(pack, family, addresses[some])))
            except (OSError, ValueError):
                packed.append(bytes(16 * len(addresses[some])))
                scanned.family[rows[part][some]] = 0
    halves = np.frombuffer(b"".join(packed), ">u8")
    for part in pieces(len(rows)):
        scanned.high[rows[part]] = halves[0::2][part].astype(np.uint64)
        scanned.low[rows[part]] = halves[1::2][part].astype(np.uint64)


def _address_texts(texts: Texts, starts: NDArray[np.intp], widths: NDArray[np.intp]) -> list[str]:
    """The `widths` characters from `starts` on. The rest is blanked, so that one `split` cuts them out."""
    count = int(widths.max()) // 8 + 1
    chars = bytearray(texts.windows(starts, 8 * count).tobytes()).translate(_IN_ADDRESS)
    words = np.frombuffer(chars, "<u8")
    for at in range(count):
        column = words[at::count]
        column ^= (column ^ _SPACES) & _PAST_WIDTH[at][widths]
    return chars.decode("ascii").split()


@cache
def _octet_table(last: bool) -> NDArray[np.uint16]:
    """A table from four symbols to the octet that they start with, and its bits with the separator."""
    table = np.full((1 << 16, 2), _NO_OCTET, np.uint8)
    for octet in range(256):
        for separator in "/\n" if last else ".":
            text = f"{octet}{separator}"
            spare = 4 * (4 - len(text))
            first = symbols_of(text) << spare
            table[first : first + (1 << spare)] = octet, 4 * len(text)
    return table.view("<u2")[:, 0].astype(np.uint16)


@cache
def _tail_table() -> NDArray[np.uint16]:
    """A table from four symbols to the length that they end with, and its characters with the slash."""
    table = np.zeros((1 << 16, 2), np.uint8)
    for length in range(129):
        text = f"/{length}"
        table[symbols_of(text) :: 1 << 4 * len(text)] = length, len(text)
    return table.view("<u2")[:, 0].astype(np.uint16)
