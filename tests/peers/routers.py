"""Four real routers, each running its config from the manual, on loopback and with no BGP session."""

import json
import os
import re
import subprocess
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest

from benchmarks.peers import run
from benchmarks.processes import Process
from tests.support.programs import free_port, need

MANUAL = Path(__file__).parents[2] / "docs/routers.md"


def config_from_manual(name, port):
    (block,) = re.findall(rf"(?ms)^```{name}\n(.*?)^```", MANUAL.read_text("utf-8"))
    assert block.count("3324") == 1 and re.findall(r"\d+(?:\.\d+){3}", block) == ["127.0.0.1"]
    return block.replace("3324", str(port))


def vrps_in(text, pattern):
    return {
        (prefix, int(most or prefix.split("/")[1]), int(asn))
        for prefix, most, asn in re.findall(pattern, text)
    }


class RouterProcess(Process):
    def differences(self, snapshot):
        """What only one of its table and the snapshot has."""
        return self.records() ^ {(vrp.prefix, vrp.max_length, vrp.asn) for vrp in snapshot.vrps}

    def wait_until_it_holds(self, snapshot, timeout=30):
        """Another process's table can only be polled. Its control socket may not be open yet."""
        deadline, wrong = time.monotonic() + timeout, {"no answer"}
        while time.monotonic() < deadline:
            with suppress(RuntimeError):
                if not (wrong := self.differences(snapshot)):
                    return
            time.sleep(0.1)
        pytest.fail(f"{len(wrong)} differences, such as {list(wrong)[:5]}: {self.lines[-10:]}")

    def close(self):
        """OpenBGPD ends its own children only if it is asked to stop."""
        self._child.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(10)
        super().close()


class BirdRouter(RouterProcess):
    def __init__(self, folder, port):
        self._control = folder / "control"
        (folder / "conf").write_text(
            "log stderr all;\nrouter id 192.0.2.1;\n" + config_from_manual("bird", port)
        )
        super().__init__(need("bird"), "-f", "-c", folder / "conf", "-s", self._control)

    def records(self):
        text = run("birdc", "-s", self._control, "show route table r4 table r6")
        return vrps_in(text, r"(\S+/\d+)-(\d+) AS(\d+)")

    def reconnect(self):
        run("birdc", "-s", self._control, "restart cache")


class FrrRouter(RouterProcess):
    def __init__(self, folder, port):
        self._folder = folder
        (folder / "conf").write_text(config_from_manual("frr", port))
        alone = "--no_zebra", "--skip_runas", "--no_kernel", "--bgp_port", 0, "--vty_port", 0
        files = "--vty_socket", folder, "--pid_file", folder / "pid", "--config_file", folder / "conf"
        super().__init__(need("/usr/lib/frr/bgpd"), "-M", "rpki", "--log", "stdout", *alone, *files)

    def records(self):
        text = run("vtysh", "--vty_socket", self._folder, "-d", "bgpd", "-c", "show rpki prefix-table")
        rows = re.findall(r"(?m)^(\S+) +(\d+) - +(\d+) +(\d+)", text)
        return {(f"{address}/{length}", int(most), int(asn)) for address, length, most, asn in rows}

    def reconnect(self):
        run("vtysh", "--vty_socket", self._folder, "-d", "bgpd", "-c", "rpki reset")


class GoBgpRouter(RouterProcess):
    def __init__(self, folder, port):
        self._api = free_port()
        own = '[global.config]\nas = 64496\nrouter-id = "192.0.2.1"\nport = -1\n'
        (folder / "conf.toml").write_text(own + config_from_manual("gobgp", port))
        api = f"127.0.0.1:{self._api}"
        super().__init__(need("gobgpd"), "-f", folder / "conf.toml", "--api-hosts", api, "--pprof-disable")
        self.wait_for_port(self._api)

    def records(self):
        ask = "gobgp", "-u", "127.0.0.1", "-p", self._api, "rpki", "table", "-a"
        return vrps_in(run(*ask, "ipv4") + run(*ask, "ipv6"), r"(\S+/\d+) +(\d+) +(\d+)")

    def reconnect(self):
        """It does so by itself."""


class OpenBgpdRouter(RouterProcess):
    def __init__(self, folder, port, instead_of_rtr=None):
        program, self._control = need("bgpd"), folder / "control"
        self._routes = set()
        if os.geteuid():
            pytest.skip("OpenBGPD runs only as root")
        # The home of its unprivileged user, which its service would have made.
        Path("/run/openbgpd").mkdir(mode=0o755, exist_ok=True)
        own = ["AS 64496", "router-id 192.0.2.1", "fib-update no", f'socket "{self._control}"']
        own += [
            f"listen on 127.0.0.1 port {free_port()}",
            instead_of_rtr or config_from_manual("openbgpd", port),
        ]
        # It shows its routes only if it has a neighbor. This one is never connected to.
        own += ["neighbor 127.0.0.1 {", "remote-as 64497", "passive", "down", "}", ""]
        (folder / "conf").write_text("\n".join(own))
        super().__init__(program, "-d", "-v", "-f", folder / "conf")

    def reconnect(self):
        file = self._control.with_name("conf")
        text = file.read_text()
        for step in re.sub(r"rtr 127.0.0.1 \{[^}]*\}", "", text), text:
            file.write_text(step)
            # It refuses a reload while the one before is still under way.
            deadline = time.monotonic() + 10
            while "request processed" not in run("bgpctl", "-s", self._control, "reload"):
                assert time.monotonic() < deadline
                time.sleep(0.1)

    def _ask(self, *words):
        return json.loads(run("bgpctl", "-j", "-s", self._control, *words))

    def differences(self, snapshot):
        """It cannot list its VRPs. So this compares the number of prefixes, and its verdicts on routes.

        It originates a route at the max length of up to 1,000 VRPs, past ones too, and one that is longer.
        """
        counted = sum(
            each["num_IPv4"] + each["num_IPv6"] for each in self._ask("show", "sets").get("sets", ())
        )
        if counted != (ours := len({vrp.prefix for vrp in snapshot.vrps})):
            return {f"{counted} prefixes instead of {ours}"}
        sample = islice(snapshot.vrps, 0, None, len(snapshot.vrps) // 1000 + 1)
        self._routes |= {
            f"{vrp.network.network_address}/{min(length, vrp.network.max_prefixlen)}"
            for vrp in sample
            for length in (vrp.max_length, vrp.max_length + 1)
        }
        command = [need("bgpctl"), "-s", self._control, "network", "bulk", "add"]
        subprocess.run(command, input="\n".join(self._routes).encode(), capture_output=True, check=True)
        theirs = {(route["prefix"], route["ovs"]) for route in self._ask("show", "rib").get("rib", ())}
        return theirs ^ {(route, snapshot.validate(route, 64496).value) for route in self._routes}


ROUTERS = {"BIRD": BirdRouter, "FRR": FrrRouter, "GoBGP": GoBgpRouter, "OpenBGPD": OpenBgpdRouter}
