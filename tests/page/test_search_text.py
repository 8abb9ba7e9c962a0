"""What the search box makes of text as people really paste it."""

import pytest

from rpki_supervisor import InvalidInputError
from rpki_supervisor.service.http.page.search_text import read_search

NET = "192.0.2.0/24"


@pytest.mark.parametrize(
    ("texts", "prefix", "max_length", "path"),
    [
        (
            ["64496", "AS64496", "as 64496", "ASN 64496", "ASN: 64496", "AS64496,", "'AS64496'"],
            None,
            None,
            "64496",
        ),
        (["1.10", "AS1.10"], None, None, "65546"),
        ([NET, f"{NET},", f" {NET}; ", f"{NET}.", "192.0.2.0 / 24", f"\ufeff{NET}\u00a0"], NET, None, ""),
        (
            [f"{NET} AS64496", f"AS64496 {NET}", f"{NET},64496", f"{NET}|64496", f"{NET}\tAS 64496"],
            NET,
            None,
            "64496",
        ),
        ([f"{NET}-25", f"{NET} - 25", f"{NET}-/25"], NET, 25, ""),
        ([f"{NET}-25 AS64496", f"AS64496,{NET},25,ripe"], NET, 25, "64496"),
        (["2001:DB8:0::/32 as64496", "[2001:db8::]/32 64496"], "2001:db8::/32", None, "64496"),
        ([f"({NET}, AS64496)", f"('{NET}', 64496)", f"[{NET}] AS64496"], NET, None, "64496"),
        ([f"{NET} 64500 64496 i", f"{NET} AS64500, AS64496"], NET, None, "64500 64496"),
        (["54874 {970,945}", "AS 54874 {970,945} ?"], None, None, "54874 {970,945}"),
    ],
)
def test_every_usual_spelling_means_the_same(texts, prefix, max_length, path):
    for text in texts:
        found = read_search(text)
        assert (found.prefix, found.max_length, found.path, found.notes) == (prefix, max_length, path, ()), (
            text
        )


def test_what_is_read_otherwise_than_it_is_written_is_said():
    assert read_search("192.0.2.1").is_address and not read_search("192.0.2.1/32").is_address
    assert read_search("192.0.2.1/24").notes == (
        "192.0.2.1/24 has bits set past its length, so it was read as 192.0.2.0/24.",
    )
    assert read_search(f"{NET} AS_SET").origin is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" , ", "give an AS, a prefix"),
        ("example", "'example' is not an AS number, a prefix or an address"),
        ("192.0.2", "the address is malformed"),
        ("192.0.2.0/33", "the length must be 0 to 32"),
        (f"{NET} 198.51.100.0/24", "one prefix at a time"),
        (f"1 2 {NET} AS3", "after the prefix"),
        ("4294967296", "not an AS number"),
        ("1 {2", "not an AS"),
        ("1 " * 1001, "over 2,000 characters"),
    ],
)
def test_other_text_is_refused_with_its_cause(text, message):
    with pytest.raises(InvalidInputError, match=message):
        read_search(text)
