import pytest

from rpki_supervisor.model.errors import InvalidInputError, ResourceLimitError
from rpki_supervisor.model.records import Vrp
from rpki_supervisor.readers.exports import csv_export
from rpki_supervisor.readers.exports.formats import read_document

HEADER = "ASN,IP Prefix,Max Length,Trust Anchor,Expires\n"
CLEAN = HEADER + "AS64500,198.51.100.0/24,25,north,1780358400\nAS0,2001:db8::/32,48,south,1780272000\n"
VRPS = [Vrp("198.51.100.0/24", 25, 64500), Vrp("2001:db8::/32", 48, 0)]
GOOD = "".join(f"AS{n},10.0.{n}.0/24,24,north,1780358400\n" for n in range(99))


def read(text, max_records=1000):
    return read_document(text.encode(errors="surrogateescape"), max_records=max_records)


def each_line(change):
    return "".join(change(line.split(",")) + "\n" for line in CLEAN.splitlines())


@pytest.fixture(autouse=True, params=[200, 1 << 20], ids=["small slices", "one slice"])
def any_slices(request, monkeypatch):
    monkeypatch.setattr(csv_export, "SLICE_CHARACTERS", request.param)


@pytest.mark.parametrize(
    ("text", "ta", "expires"),
    [
        ("ASN,IP Prefix,Max Length,Trust Anchor\nAS64500,198.51.100.0/24,25,north\n", "north", None),
        (
            '"ASN","IP Prefix","Max Length","Trust Anchor"\n"64500","198.51.100.0/24","25","a, b"\n',
            "a, b",
            None,
        ),
        ("ASN,Prefix,Max prefix length\nAS64500,198.51.100.0/24,25\n", None, None),
        (
            "URI,ASN,IP Prefix,Max Length,Not Before,Not After\n"
            "rsync://rpki.example/x.roa,AS64500,198.51.100.0/24,25,2026-01-01 00:00:00,2026-06-02 00:00:00\n",
            None,
            1780358400,
        ),
        (
            "URI,ASN,IP Prefix,Max Length,Not Before,Not After\nN/A,AS64500,198.51.100.0/24,25,N/A,N/A\n",
            None,
            None,
        ),
    ],
)
def test_each_dialect_supplies_vrps_and_nothing_else(text, ta, expires):
    records = read(text).records
    assert [(vrp, vrp.ta, vrp.expires) for vrp in records.vrps] == [(VRPS[0], ta, expires)]
    assert records.counts() == {"vrps": 1}


SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "quotes": each_line(lambda cells: ",".join(f'"{cell}"' for cell in cells)),
    "spaced quotes": each_line(lambda cells: ", ".join(f'"{cell}"' for cell in cells)),
    "letter case": CLEAN.replace(HEADER, HEADER.upper()).replace("AS6", "as6").replace("db8", "0DB8:0"),
    "spaces": each_line(lambda cells: " " + " , ".join(cells) + " "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n"),
    "title": "Our VRPs, M\udce4rz\n\n" + CLEAN,
    "reordered": each_line(lambda cells: ",".join(cells[::-1])),
    "more columns": each_line(lambda cells: ",".join(["7", *cells, ""])),
    "joined": CLEAN + "# second file\n" + CLEAN,
    "a row commented out": CLEAN + "#AS1,10.0.0.0/8,8,north,1780272000\n",
    "floats": CLEAN.replace(",25,", ",25.0,").replace("00\n", "00.0\n"),
    "no last break": CLEAN.rstrip(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(name):
    result = read(SAVED[name])
    assert (list(result.records.vrps), result.skipped) == (VRPS, 0)
    assert [(vrp.ta, vrp.expires) for vrp in result.records] == [("north", 1780358400), ("south", 1780272000)]


@pytest.mark.parametrize(
    "line",
    [
        "AS1,192.0.2.1/24,24,north,",
        "AS1,192.0.2.0/24,23,north,",
        "AS1,192.0.2.1,,north,",
        "AS1,192.0.2.0/24,2_4,north,",
        "AS1,192.0.2.0/24,280,north,",
        "AS4294967296,192.0.2.0/24,24,north,",
        ",192.0.2.0/24,24,north,",
        "AS1,192.0.2.0/24,24,north,1.78E+09",
        "AS1,192.0.2.0/24,24,north,,more",
        'AS1,"192.0.2.0/24,24,north,',
        'AS1,192.0."2".0/24,24,north,',
        "Total: 99",
        "#DIV/0!,192.0.2.0/24,24,north,",
        "#N/A,192.0.2.0/24,24,north,",
    ],
)
def test_a_malformed_line_is_named_and_costs_only_itself(line):
    rows = GOOD.splitlines(keepends=True)
    result = read("title\n" + HEADER + "".join(rows[:50]) + line + "\n" + "".join(rows[50:]))
    assert (result.records.vrps, result.skipped) == (read(HEADER + GOOD).records.vrps, 1)
    assert result.problems[0].startswith("line 53: ")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER, "no rows"),
        (GOOD, "no header"),
        ("ASN,Prefix\nAS1,10.0.0.0/8\n", "no column for the max length"),
        ("ASN,Origin,Prefix,Max Length\nAS1,AS2,10.0.0.0/8,8\n", "two columns for the asn"),
        (HEADER + GOOD + "x\ny\n", "over 1%.*line 101"),
        (HEADER + GOOD + "AS1,192.0.2.0/24,24", "truncated"),
        ("ASN,Prefix,Max Length\n" + "AS1,10.0.0.0/8,8\n" * 200 + "AS1,192.0.2.0/24,2", "truncated"),
        ("ASN,Prefix,Max Length\nAS1,10.0.0.0/8,8\nAS1,192.0.2.0/24,", "truncated"),
        (HEADER + GOOD + "AS1,192.0.2.0/24,24,north,17803", "truncated"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused_with_the_cause(text, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read(text)


def test_input_past_a_limit_is_refused():
    with pytest.raises(ResourceLimitError, match="max_records"):
        read(HEADER + GOOD, max_records=98)
    with pytest.raises(ResourceLimitError, match="longer than"):
        read(HEADER + "x" * (2 << 20))
    with pytest.raises(ResourceLimitError, match="empty rows"):
        read(HEADER + GOOD + "\n" * (3 << 20))


def test_a_blank_max_length_is_the_length_of_the_prefix():
    result = read(HEADER + "AS1,192.0.2.0/24,,north,\nAS1,2001:db8::/32, ,north,\nAS1,10.0.0.0/8,9,north,\n")
    assert ([vrp.max_length for vrp in result.records.vrps], result.skipped) == ([9, 24, 32], 0)
