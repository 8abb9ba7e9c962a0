"""Prefixes and AS numbers, between bars: singly, in a column of some kind, and by `ipaddress`."""

import ipaddress

import numpy as np
import polars as pl
import pyarrow as pa

from rpki_supervisor import InvalidInputError
from rpki_supervisor.model.text.asns import BAD_ASN, NO_ORIGIN, parse_asns, parse_origin
from rpki_supervisor.model.text.column_text import VECTORISED_FROM
from rpki_supervisor.model.text.prefixes import format_prefix, parse_prefix, parse_prefixes
from tests.fuzz import naive

COLUMNS = [list, pa.array, pl.Series, lambda rows: np.array([row.encode() for row in rows])]
WORDS = [b"/24", b"/128", b"/0", b"::", b"255.", b"256", b"AS", b"4294967295", b"4294967296", b"ffff:", b"|"]


def seeds():
    for kind in (b"0", b"1", b"2", b"3"):
        yield kind + b"192.0.2.0/24|10.0.0.1|0.0.0.0/0|255.255.255.255/32"
        yield kind + b"2001:db8::/32|::ffff:192.0.2.1/128|::|2001:0DB8:0000:0000:0000:0000:0000:0001"
        yield kind + b"64496|AS4294967295|{1,2}| as0 "


def scalar_prefix(text):
    try:
        return format_prefix(*parse_prefix(text))
    except InvalidInputError:
        return ""


def scalar_origin(text):
    try:
        origin = parse_origin(text)
    except InvalidInputError:
        return BAD_ASN
    return NO_ORIGIN if origin is None else origin


def check(data):
    rows = data[1:].decode(errors="replace").split("|")[:4]
    prefixes, origins = list(map(scalar_prefix, rows)), list(map(scalar_origin, rows))
    for row, prefix, origin in zip(rows, prefixes, origins, strict=True):
        assert (ipaddress.ip_network(prefix) if prefix else None) == naive.network(row)
        assert (origin if origin >= 0 else None) == naive.asn(row)
    copies = VECTORISED_FROM // len(rows) + 1
    column = COLUMNS[sum(data[:1]) % len(COLUMNS)](rows * copies)
    if isinstance(column, np.ndarray) and any(row.endswith("\0") for row in rows):
        return  # numpy itself drops NULs at the end
    assert parse_prefixes(column).texts() == prefixes * copies
    assert parse_asns(column).tolist() == origins * copies
