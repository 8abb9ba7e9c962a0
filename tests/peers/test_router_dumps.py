"""BIRD announces routes to FRR and to GoBGP on loopback, and what each of the three dumps is read."""

import tempfile
import time
from pathlib import Path

import pytest

from benchmarks.peers import run
from benchmarks.processes import Process, find, free_port
from rpki_supervisor import InvalidInputError, read_routes
from tests.support.peers import needed
from tests.support.routes import bgpdump_routes, read, read_paths

ROUTES = [("192.0.2.0/24", 4200000000), ("198.51.100.0/24", 64500), ("2001:db8::/32", 64496)]

BIRD = """
log stderr all;
router id 192.0.2.1;
protocol device {{}}
protocol static {{
  ipv4;
  route 192.0.2.0/24 blackhole {{ bgp_path.prepend(4200000000); bgp_path.prepend(64497); }};
  route 198.51.100.0/24 blackhole;
}}
protocol static {{ ipv6; route 2001:db8::/32 blackhole {{ bgp_path.prepend(64496); }}; }}
protocol bgp {{
  local 127.0.0.2 port {own} as 64500; neighbor 127.0.0.1 port {port} as 64501;
  strict bind; multihop; connect delay time 0; connect retry time 1; error wait time 1, 1;
  ipv4 {{ import none; export all; next hop address 203.0.113.1; }};
  ipv6 {{ import none; export all; next hop address 2001:db8:1::1; }};
}}
"""
FRR = """
dump bgp updates {folder}/updates
router bgp 64501
 bgp router-id 192.0.2.2
 no bgp ebgp-requires-policy
 neighbor 127.0.0.2 remote-as 64500
 neighbor 127.0.0.2 passive
 neighbor 127.0.0.2 ebgp-multihop
 address-family ipv6 unicast
  neighbor 127.0.0.2 activate
"""
GOBGP = """
global.config = {{ as = 64501, router-id = "192.0.2.2", port = {port}, local-address-list = ["127.0.0.1"] }}
[[neighbors]]
config = {{ neighbor-address = "127.0.0.2", peer-as = 64500 }}
transport.config.passive-mode = true
afi-safis = [{{ config.afi-safi-name = "ipv4-unicast" }}, {{ config.afi-safi-name = "ipv6-unicast" }}]
[[mrt-dump]]
config = {{ dump-type = "updates", file-name = "updates" }}
"""


@pytest.fixture
def folder():
    # The path of a control socket has to be short.
    with tempfile.TemporaryDirectory(prefix="dumps-") as name:
        yield Path(name)


def bird(folder, port):
    (folder / "bird.conf").write_text(BIRD.format(own=free_port(), port=port))
    return Process(needed(find)("bird"), "-f", "-c", folder / "bird.conf", "-s", folder / "bird.ctl")


def wait_for_routes(path, expected, before=lambda: None, **options):
    """Poll a dump that another process writes, until it has exactly these routes."""
    deadline = time.monotonic() + 30
    while True:
        before()
        try:
            found = read_routes(path, **options).pairs()
        except (InvalidInputError, FileNotFoundError) as error:
            found = error
        if found == expected:
            return
        assert time.monotonic() < deadline, found
        time.sleep(0.05)


def test_bird(folder):
    with bird(folder, free_port()) as router:
        router.wait_for("Started")
        for table, expected in ("master4", ROUTES[:2]), ("master6", ROUTES[2:]):
            run("birdc", "-s", folder / "bird.ctl", f'mrt dump table {table} to "{folder / table}"')
            wait_for_routes(folder / table, expected, local_asn=64500)
            assert read_paths((folder / table).read_bytes()) == bgpdump_routes(folder / table)
        with pytest.raises(InvalidInputError, match="MRT dump"):
            read(run("birdc", "-s", folder / "bird.ctl", "show route all"))


def test_frr(folder):
    port, vtysh = free_port(), ("vtysh", "--vty_socket", folder, "-d", "bgpd", "-c")
    needed(find)("vtysh")
    (folder / "frr.conf").write_text(FRR.format(folder=folder))
    options = "-Z", "-S", "-l", "127.0.0.1", "-p", port, "-P", 0, "--vty_socket", folder, "-i", folder / "pid"
    with Process(needed(find)("/usr/lib/frr/bgpd"), *options, "-f", folder / "frr.conf") as router:
        router.wait_for_port(port)
        with bird(folder, port):
            wait_for_routes(folder / "updates", ROUTES)
            run(*vtysh, "configure", "-c", f"dump bgp routes-mrt {folder}/table")
            wait_for_routes(folder / "table", ROUTES)
            assert read_paths((folder / "table").read_bytes()) == bgpdump_routes(folder / "table")
            assert sorted(read(run(*vtysh, "show bgp all json"))) == ROUTES
            assert sorted(read(run(*vtysh, "show bgp ipv4 unicast json"))) == ROUTES[:2]
            with pytest.raises(InvalidInputError, match="MRT dump"):
                read(run(*vtysh, "show bgp ipv4 unicast"))


def test_gobgp(folder):
    """Only its updates, since it takes a minute before it writes a table."""
    port = free_port()
    (folder / "gobgp.toml").write_text(GOBGP.format(port=port))
    options = "--api-hosts", f"127.0.0.1:{free_port()}", "--pprof-disable"
    with Process(needed(find)("gobgpd"), "-f", "gobgp.toml", *options, cwd=folder) as router:
        router.wait_for("Add a peer configuration")
        with bird(folder, port):
            wait_for_routes(folder / "updates", ROUTES)
            assert sorted(read_paths((folder / "updates").read_bytes())) == sorted(
                bgpdump_routes(folder / "updates")
            )
