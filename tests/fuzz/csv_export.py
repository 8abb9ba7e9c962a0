"""The rows of a CSV export, against a reading by the `csv` module, and with slices of any size."""

import csv
import io
from unittest.mock import patch

from rpki_supervisor.readers.exports import csv_export
from tests.fuzz import naive
from tests.fuzz.json_export import read
from tests.support.snapshots import in_full

HEADER = b"ASN,IP Prefix,Max Length,Trust Anchor,Expires\n"
WORDS = [HEADER, b'","', b"\r\n", b"\xef\xbb\xbf", b"N/A", b"4294967296", b"0001-01-01T00:00+01:00", b".0"]


def seeds():
    rows = b"AS64496,192.0.2.0/24,24,a,1800000000\n64497,2001:db8::/32,48,b,2030-01-01 00:00:00\n"
    yield HEADER + rows
    yield HEADER + b'"AS1","10.0.0.0/8","8","a",""\r\n\r\n# note\r\n"AS2","::/0","0","b, c","0"'
    yield b"A title\n\n" + (HEADER + rows).replace(b",", b";")
    yield b"prefix\tmaxlen\tasn\n10.0.0.0/8\t9\t1\n"


def naive_vrp(line):
    asn, prefix, max_length, *_ = [*next(csv.reader([line], skipinitialspace=True)), "", "", ""]
    if not max_length.strip():
        return naive.vrp(prefix, naive.own_length(prefix), asn)
    whole, _, fraction = max_length.strip().partition(".")
    return naive.vrp(prefix, int(whole), asn) if naive.is_number(whole) and not fraction.strip("0") else None


def check(data):
    document = read(data, format="csv")
    with patch.object(csv_export, "SLICE_CHARACTERS", 1):
        by_line = read(data, format="csv")
    if document is None:
        assert by_line is None
        return
    assert in_full(by_line.records) == in_full(document.records)
    assert by_line.skipped == document.skipped
    if data.startswith(HEADER):
        lines = io.StringIO(data[len(HEADER) :].decode(errors="replace"), newline=None).read().split("\n")
        expected, found = set(map(naive_vrp, lines)) - {None}, naive.vrps_of(document.records.vrps)
        assert found <= expected
        assert len(expected - found) <= document.skipped
