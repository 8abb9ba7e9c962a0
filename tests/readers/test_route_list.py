import bz2
import gzip
import io
import ipaddress
import lzma
import os
import threading
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpki_supervisor import InvalidInputError, ResourceLimitError, iter_routes, read_routes
from rpki_supervisor.model.text.prefixes import format_prefix, parse_prefix
from rpki_supervisor.readers.routes import route_bytes
from rpki_supervisor.readers.routes.route_list import MAX_LINE
from tests.support.routes import batches, read, read_paths

CLEAN = [("192.0.2.0/24", 64496), ("2001:db8::/32", 4200000000), ("198.51.100.0/24", "{64497,64498}")]
A, B, C = (prefix for prefix, _ in CLEAN)
PLAIN = f"{A} 64496\n{B} 4200000000\n{C} {{64497,64498}}\n"


def rows(template, header=None, as_set="{64497,64498}"):
    lines = [template.format(p=p, a=as_set if isinstance(a, str) else a) for p, a in CLEAN]
    return "\n".join([header, *lines] if header else lines) + "\n"


def dump(prefix, path, kind="BGP4MP|1|A"):
    return f"{kind}|192.0.2.1|64500|{prefix}|{path}|IGP|192.0.2.1|0|0||NAG||\n"


FORMS = {
    "plain": PLAIN,
    "no final newline": PLAIN.rstrip(),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "gzip": gzip.compress(PLAIN.encode(), mtime=0),
    "bzip2": bz2.compress(PLAIN.encode()),
    "xz": lzma.compress(PLAIN.encode()),
    "bom": "\ufeff" + PLAIN,
    "utf-16": PLAIN.encode("utf-16"),
    "latin-1 title": "Routen für München\n".encode("latin-1") + PLAIN.encode(),
    "no-break spaces": PLAIN.replace(" ", "\xa0"),
    "upper case": PLAIN.upper(),
    "aligned": rows("  {p:30}\t {a}  "),
    "arrow": rows("{p} => {a}"),
    "tight arrow": rows("{p}=>{a}"),
    "commas": rows("{p},{a}"),
    "semicolons": rows("{p}; {a}", "Prefix; ASN"),
    "bars": rows("{p}|{a}"),
    "mixed": f"{A},AS64496\n{B}\tas4200000000\n{C} => {{64497, 64498}}\n",
    "quotes": rows('"{p}","{a}"', '"prefix","asn"'),
    "reversed": rows("{a} {p}"),
    "reversed under a header": rows("{a},{p},24", "Origin AS,IP Prefix,Max Length"),
    "index column": rows("7,{p},{a}", ",prefix,origin"),
    "commented header": rows("7 {p} {a}", "# seen prefix asn"),
    "names of several words": rows("{p} {a}", "IP Prefix   Origin AS"),
    "one known name": rows("{p};{a}", "Netz;ASN"),
    "header with another separator": rows("{p} {a}", "prefix,asn"),
    "title without a header": rows("{p},{a}", "Prefix list of AS64496"),
    "comment that names a prefix": rows("{p} {a}", "# prefix list"),
    "asdot": PLAIN.replace("4200000000", "64086.59904"),
    "length column": "prefix,plen,asn\n" + rows("{p},{a}").replace("/", ","),
    "pfx2as": rows("{p}\t{a}", as_set="64497,64498").replace("/", "\t"),
    "RIS whois": rows("{a}\t{p}\t212", "% Format:  <origin> <tab> <prefix> <tab> <seen by #rispeers>\n% "),
    "lists from pandas": rows('{p},64500,"[64500, {a}]"', "prefix,peer_asn,as_path", "[64497, 64498]"),
    "lists of text": rows("{p},\"['64500', '{a}']\"", "prefix,as_path"),
    "lists from numpy": rows("{p},[64500 {a}]"),
    "tuples": rows("{p}|64500|(64500, {a})"),
    "withdrawals": rows("A,{p},64500,64500 {a}\nW,{p},64500,", "type,prefix,peer_asn,as_path"),
    "extra columns": rows("{p},{a},RIPE,2026-01-01"),
    "extra words": rows("{p} {a} some site"),
    "quoted separators": rows('"a, ""b"", 3",{p},{a}', "name,prefix,asn"),
    "hash in a cell": rows("site #3,{p},{a}", "name,prefix,asn"),
    "empty rows": rows("{p},{a},x\n\n,,\n  ", "\nprefix,asn,note\n,,"),
    "comments": rows("# 203.0.113.0/24 1\n{p} {a} # 3 of them\n  % more\n// and more"),
    "commented-out row": rows("x,{p},{a} # ours\n#x,203.0.113.0/24,1", "name,prefix,asn"),
    "title": rows("{p},{a}", "Routes of AS64496, 02.01.2026 12:30:45\n\nprefix,asn\n------,---"),
    "joined files": rows("prefix,asn\n{p},{a}"),
    "peer and path": rows("{p}|64500|64500 64501 {a}"),
    "peer and path between commas": rows("{p},64500,64500 {a}"),
    "path column": rows("{p},64500 {a}"),
    "path between blanks": rows("{p} 64500 64501 {a}", "prefix as_path"),
    "path under a name of two words": rows("{p} 64500 {a}", "Prefix  AS Path"),
    "origin attribute": rows("{p}|64500 {a}|IGP", "prefix|as_path|origin"),
    "peer address first": rows("192.0.2.1,64500,{p},{a}", "peer_ip,peer_asn,prefix,origin_asn"),
    "bgpdump": "BGP4MP|1|STATE|192.0.2.1|64500|3|2\n"
    + dump(A, "64500 64496", "TABLE_DUMP2|1|B")
    + "BGP4MP|1|W|192.0.2.1|64500|203.0.113.0/24\n"
    + dump(B, "9|64500 4200000000", "BGP4MP_AP|1|A")
    + dump(C, "64500 {64497,64498}"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("block_size", [31, 1 << 20])
def test_each_way_of_saving_a_list_gives_the_same_routes(form, block_size):
    assert read(FORMS[form], block_size=block_size) == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{A} 1\n1.2.3/24 1\n", "line 2: .*1.2.3/24"),
        (f"1.2.3/24 1\n{A} 1\n", "line 1: .*1.2.3/24"),
        (f"1.2.3 1\n{A} 1\n", "line 1: .*1.2.3"),
        (f"prefix,asn\nnone,1\n{A},1\n", "line 2: .*none"),
        ("010.0.0.0/8 1\n", "line 1: .*010"),
        ("192.0.2.0/33 1\n", "line 1: .*length"),
        (f"\n\n{A} 4294967296\n", "line 3: .*not an AS number"),
        (f"{A} -1\n", "line 1: .*not an AS number"),
        (f"{A} 1.05\n", "line 1: .*not an AS number"),
        (f"{A} 1\n{A} {'1' * 100}\n", "line 2: .*not an AS number"),
        (f"{A} 1\n{A} {{1,x}}\n", "line 2: .*not an AS number"),
        (f"{A} 1\n{A}\n", "line 2: the origin is missing"),
        (f"{A}\n", "line 1: there is no AS number"),
        (f"{A} 24 64496\n", "line 1: the origin could be 24 or 64496"),
        (f"1,{A},64496\n", "line 1: the origin could be 1 or 64496"),
        (f"{A};64 496\n", "line 1: the origin could be 64496 or"),
        (f"prefix|asn|path\n{A}|1|1 2\n", "line 2: the origin could be 1 or 2"),
        (f"{A} 1\n{A} 64497 64496\n", "line 2: another number"),
        (f"{A} 1\n{A} 64497 {{1,2}}\n", "line 2: another number"),
        (f"prefix,asn\n{A},64,496\n", "line 2: another number"),
        (f"{A},,64496\n{A},24,64496\n", "line 2: another number"),
        (f"prefix,max_length\n{A},24\n", "line 2: none of the names"),
        ("network,length,asn\n192.0.2.0,,1\n", "line 2: .*length must be"),
        ("prefix,bits,asn\n192.0.2.0,24,64496\n", "line 2: the address has no length, and '24' could be it"),
        ("prefix,x,asn\n192.0.2.0,255.255.255.0,64496\n", "line 2: the address has no length"),
        (f"{A} 64496\n198.51.100.0 24\n", "line 2: the address has no length"),
        ("192.0.2.0|24|24 64496\n", "line 1: the address has no length"),
        (f"prefix,peer_count\n{A},212\n", "line 2: none of the names .*origin AS"),
        (f"prefix,upstream\n{A},AS3356\n", "line 2: none of the names .*origin AS"),
        (f"# prefix,peers\n{A},212\n", "line 2: none of the names .*origin AS"),
        (f"Netz;Anzahl\n{A};212\n", "line 2: 'Netz;Anzahl' above it could be a header"),
        (f"Netz Anzahl\n{A} 212\n", "line 2: .*could be a header"),
        (f"Prefix Seen by peers\n{A} 212\n", "line 2: .*could be a header"),
        (f"prefix,asn,asn\n{A},1,2\n", "line 2: two columns are called asn"),
        (f"{A}|64496|212\n", "line 1: the origin could be 64496 or 212"),
        (f"{A},AS3356,64496\n", "line 1: the origin could be AS3356 or 64496"),
        (f"192.0.2.1,64500,{A}\n", "line 1: the prefix could be"),
        (f"prefix,asn,path\n{A},2,1 2\n{A},0,1 2\n", "line 3: the origin could be 0 or 2"),
        (f"{A};174\n{A};64.496\n", "line 2: the origin 64.496 could be 64496, or 4194800 in asdot"),
        (f"{A},64496.0\n", "line 1: .*write 64496"),
        (f"prefix,path\n{A},\n", "line 2: the origin is missing.*--local-as"),
        (dump(A, "1 2") + "BGP4MP|14", "line 2: this is not a line of 'bgpdump -m'"),
        (f'prefix,asn,note\n{A},1,"two\nlines"\n', "line 3: a quoted cell .* one line"),
        ("error: no such prefix list\n", "line 1 .*no route found"),
        (f"{A},{C},1\n", "line 1: the prefix could be"),
        (f"{A}|1|1 2\n{A}|1\n", "line 2: the origin is missing"),
        (dump(A, "1 2") + f"{A} 1\n", "line 2: this is not a line of 'bgpdump -m'"),
        (dump(A, "1 2") + dump(A, "1 64496").partition("96|")[0], "line 2: the line is cut short"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-9], "truncated"),
        ("Dear all,\nno routes today.\n", "line 1 .*no route found"),
        ("words\n" * 100 + PLAIN, "line 1 .*no route found"),
        (b"PK\x03\x04\x14\x00\x06\x00" * 9, "not text"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused_with_line_and_cause(text, message):
    with pytest.raises(InvalidInputError, match=message):
        read(text)


@pytest.mark.parametrize(
    "text", ["", "\n\n", "# nothing\n", "prefix,asn\n", f"BGP4MP|1|W|::1|1|{A}\n", f"{A} -1"]
)
def test_a_list_without_a_route_is_an_error(text):
    with pytest.raises(InvalidInputError, match="no route found"):
        read(text, on_bad_row=[].append)


JUNOS = f"""inet.0: 5 destinations, 5 routes (5 active, 0 holddown, 0 hidden)
  Prefix                  Nexthop              MED     Lclpref    AS path
* {A}            Self                 10                 I
"""
CISCO = f"""BGP table version is 5, local router ID is 192.0.2.1
   Network          Next Hop            Metric LocPrf Weight Path
*> {A}     0.0.0.0                  0         32768 i
"""
BIRD = f"BIRD 2.0.12 ready.\nTable master4:\n{A}  unicast [bgp1 12:00:00] * (100) [AS64496i]\n"


@pytest.mark.parametrize("text", [JUNOS, JUNOS.splitlines()[-1], CISCO, CISCO.splitlines()[-1], BIRD])
def test_a_routers_own_output_is_refused_with_the_way_to_a_dump(text):
    with pytest.raises(InvalidInputError, match=r"router's own output.*MRT dump"):
        read(text)


def test_an_address_is_a_host_route_if_nothing_could_be_its_length():
    assert read("192.0.2.1 64496\n192.0.2.2 AS24\n") == [("192.0.2.1/32", 64496), ("192.0.2.2/32", 24)]
    assert read(",prefix,asn\n0,192.0.2.1,24\n") == [("192.0.2.1/32", 24)]
    with pytest.raises(InvalidInputError, match="--columns prefix,length,asn"):
        read("192.0.2.0\t24\t64496\n", columns=["prefix", "-", "asn"])


@pytest.mark.parametrize("columns", [None, ["prefix", "length", "asn"]])
def test_pfx2as_has_a_route_for_each_origin(columns):
    text = "192.0.2.0\t24\t1_2\n# x\n198.51.100.0\t24\t3_4,5\n"
    assert read(text, columns=columns) == [(A, 1), (A, 2), (C, 3), (C, "{4,5}")]
    assert batches(text)[0].positions.tolist() == [1, 1, 3, 3]


def test_three_digits_after_a_dot_are_asdot_once_the_list_has_shown_that_it_has_no_separators():
    assert read(f"{A} 3356\n{A} 3.123\n", block_size=20) == [(A, 3356), (A, 3 * 65536 + 123)]


def test_read_routes_gives_each_route_once_and_names_the_file(tmp_path):
    path = tmp_path / "routes.txt"
    path.write_text(f"{B} 2\n{A} 4294967295\n{A} {{1}}\n{A} 1\n{B} 2\n{A} {{2}}\n{A} 1\n")
    assert read_routes(path).pairs() == [(A, 1), (A, 4294967295), (A, None), (B, 2)]
    path.write_text(f"{A} 1")
    assert read_routes(path).pairs() == [(A, 1)]
    path.write_text("")
    with pytest.raises(InvalidInputError, match=r"routes\.txt: no route found"):
        read_routes(str(path))


def test_the_thread_that_unpacks_ends_with_an_iterator_that_is_given_up():
    before = threading.active_count()
    found = iter_routes(io.BytesIO(gzip.compress(f"{A} 1\n".encode() * 200_000)))
    assert (len(next(found)) < 200_000, threading.active_count()) == (True, before + 1)
    found.close()
    assert threading.active_count() == before


def test_lines_from_a_slow_pipe_are_answered_as_they_come():
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb", 0) as sender:
        found = iter_routes(pipe)
        for origin in 1, 2:
            sender.write(f"{A} {origin}\n".encode())
            assert next(found).routes.pairs() == [(A, origin)]


def test_named_columns_settle_a_doubt():
    assert read(f"{A} 24 64496\n", columns=["prefix", "-", "asn"]) == [(A, 64496)]
    assert read(f"64496\t{A}\t350\n", columns=["asn", "prefix"]) == [(A, 64496)]
    with pytest.raises(InvalidInputError, match="has to name"):
        read(PLAIN, columns=["prefix", "what"])


def test_titles_and_skipped_rows_are_reported():
    titles, bad = [], []
    text = f"All our routes\n{A} 1\n{A} x\n{C} {{2}}\n"
    assert read(text, on_note=titles.append, on_bad_row=bad.append) == [(A, 1), (C, "{2}")]
    assert titles == ["line 1: passed over as a title: All our routes"]
    assert [message[:7] for message in bad] == ["line 3:"]


def test_paths_come_with_their_neighbors_and_lines():
    (batch,) = batches(f"# x\n{A}|64500|64500 64496\n\n{B}|64501|64501 {{1,2}}\n")
    assert batch.paths.origins[0] == 64496
    assert batch.path_texts() == ["64500 64496", "64501 {1,2}"]
    assert batch.peer_asns.tolist() == [64500, 64501]
    assert batch.positions.tolist() == [2, 4]
    assert batches(PLAIN)[0].paths is None
    assert read_paths(FORMS["lists from pandas"])[::2] == [
        (A, 64500, "64500 64496"),
        (C, 64500, "64500 {64497,64498}"),
    ]


def test_a_route_that_never_left_the_peer_originates_there():
    assert read(dump(A, "") + dump(B, "(65001 65002)")) == [(A, 64500), (B, 64500)]
    assert read(dump(A, "[65001,65002]")) == [(A, 64500)]


def test_the_routers_own_routes_originate_in_the_local_as():
    own, notes = dump(A, "").replace("64500", "0"), []
    assert read(own, local_asn="AS64496", on_note=notes.append) == [(A, 64496)]
    assert not notes
    assert read(own, on_note=notes.append) == [(A, 0)]
    assert "--local-as" in notes[0]


def test_an_endless_line_is_refused():
    with pytest.raises(ResourceLimitError, match="line 4"):
        read(PLAIN + "1" * (MAX_LINE + 1))


def test_memory_does_not_grow_with_the_list(monkeypatch):
    monkeypatch.setattr(route_bytes, "BLOCK_BYTES", 1 << 16)

    def peak(count):
        stream = io.BytesIO(f"{A} 64496\n".encode() * count)
        tracemalloc.start()
        try:
            assert sum(map(len, iter_routes(stream))) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1000)  # The first use imports modules.
    assert peak(300_000) < 1.2 * peak(30_000)


networks = st.builds(
    lambda address, spare: str(ipaddress.ip_network((address, address.max_prefixlen - spare), strict=False)),
    st.ip_addresses(v=4) | st.ip_addresses(network="2000::/3"),
    st.integers(0, 32),
)


@given(
    st.lists(st.tuples(networks, st.integers(0, 2**32 - 1)), min_size=1),
    st.sampled_from(["{} {}", "{},AS{},x", '"{}";"{}";', "{}|1|1 {}", " {} =>\t{}\r"]),
    st.integers(20, 300),
)
def test_any_routes_survive_any_block_size(routes, template, block_size):
    text = "\n".join(template.format(*route) for route in routes)
    assert read(text, block_size=block_size) == routes


@given(
    st.text(' \t\n,;|"{}#=>/.:1AS(', max_size=40),
    st.sampled_from(["", PLAIN, FORMS["bgpdump"], FORMS["quoted separators"], FORMS["peer and path"]]),
)
def test_any_text_gives_routes_or_our_error(tail, head):
    try:
        assert len(read(head + tail)) >= (3 if head else 0)
    except InvalidInputError as error:
        assert str(error).startswith(("line ", "no route found"))


@pytest.mark.parametrize(
    ("name", "count", "pick"),
    [
        ("prefix_origin.txt.gz", 1_247_552, lambda line: line.split()),
        ("announcements_20260222.txt.gz", 111_057, lambda line: line.split("|")[::2]),
        ("updates.20160811.1600.bgpdump.txt.gz", 39_256, lambda line: "|A|" in line and line.split("|")[5:7]),
    ],
)
def test_real_lists_agree_with_a_reading_line_by_line(real_data, name, count, pick):
    text = gzip.decompress((real_data / "routes" / name).read_bytes())
    expected = filter(None, map(pick, text.decode().splitlines()))
    found = batches(text)
    assert sum(map(len, found)) == count
    for batch in found:
        pairs = zip(batch.written_prefixes.tolist(), batch.routes.origins.tolist(), expected, strict=False)
        for row, (prefix, origin, (written, path)) in enumerate(pairs):
            assert (prefix.decode(), batch.as_sets.get(row, str(origin))) == (written, path.split()[-1])


def test_real_pfx2as_and_ris_whois(real_data):
    text = gzip.decompress((real_data / "routes/pfx2as_20170329_sample.txt.gz").read_bytes()).decode()
    assert read(text) == [
        (f"{address}/{length}", f"{{{origin}}}" if "," in origin else int(origin))
        for address, length, origins in map(str.split, text.splitlines())
        for origin in origins.split("_")
    ]
    text = gzip.decompress((real_data / "routes/riswhoisdump_20190304_head.gz").read_bytes()).decode()
    lines = [line.split() for line in text.splitlines() if line and line[0] != "%"]
    assert read(text) == [
        (format_prefix(*parse_prefix(prefix)), origin if "{" in origin else int(origin))
        for origin, prefix, _ in lines
    ]
