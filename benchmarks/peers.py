"""Other people's RTR programs, run on loopback for benchmarks and tests.

Each raises `MissingPeerError` when its program is not installed. A VRP is `(prefix, max_length, asn)`.
"""

import json
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.processes import Process, find, free_port

Triple = tuple[str, int, int]
Export = Path | dict[str, Any] | Iterable[Triple]


def run(program: str, *arguments: str | int | Path, timeout: float = 90) -> str:
    """What a program writes to standard output. Raises `RuntimeError` with its messages if it fails."""
    command = [find(program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    if done.returncode:
        raise RuntimeError(
            f"{command} ended with status {done.returncode}:\n{done.stdout[-2000:]}{done.stderr}"
        )
    return done.stdout


class _InFolder(Process):
    """A process with a temporary folder of its own."""

    folder: Path

    def close(self) -> None:
        super().close()
        shutil.rmtree(self.folder, ignore_errors=True)


class StayRtr(_InFolder):
    """StayRTR serving an export: a file (copied), a JSON document, or VRPs. Listening once constructed.

    `arguments` are more options, as `"-protocol", "1"`. A listener named by `-tls.bind` or `-ssh.bind`
    is waited for too. StayRTR leaves out records whose `expires` has passed.
    """

    host = "127.0.0.1"

    def __init__(self, export: Export, *arguments: str | int | Path, port: int = 0, refresh: int = 1) -> None:
        program = find("stayrtr")
        self.port = port or free_port()
        self.url = f"rtr://{self.host}:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="stayrtr-"))
        self._write(export)
        options: list[str | int | Path] = [
            "-cache",
            self.folder / "export.json",
            "-checktime=false",
            "-metrics.addr",
            "",
        ]
        options += ["-refresh", refresh, "-bind", f"{self.host}:{self.port}", *arguments]
        super().__init__(program, *options)
        try:
            self.wait_for("Server started")
            for option, value in pairwise(options):
                if option in ("-bind", "-tls.bind", "-ssh.bind"):
                    self.wait_for_port(int(str(value).rpartition(":")[2]))
        except BaseException:
            self.close()
            raise

    def _write(self, export: Export) -> None:
        draft = self.folder / "draft.json"
        if isinstance(export, Path):
            shutil.copyfile(export, draft)
        elif isinstance(export, dict):
            draft.write_text(json.dumps(export))
        else:
            roas = [{"prefix": prefix, "maxLength": most, "asn": asn} for prefix, most, asn in export]
            draft.write_text(json.dumps({"metadata": {}, "roas": roas}))
        draft.replace(self.folder / "export.json")

    def replace(self, export: Export) -> int:
        """Give it a different export, wait until it is served (within about a second), return the serial."""
        since = self.mark()
        self._write(export)
        return int(self.wait_for(r"new serial (\d+)", since=since)[1])


_BIRD_CONFIG = """
log stderr all;
router id 192.0.2.1;
roa4 table r4;
roa6 table r6;
protocol rpki cache {{
    debug {{ states, events{packets} }};
    roa4 {{ table r4; }};
    roa6 {{ table r6; }};
    remote 127.0.0.1 port {port};
    {options}
}}
"""


class Bird(_InFolder):
    """BIRD as a router with one RTR session. `options` go into its `protocol rpki` block.

    With `log_packets` each PDU shows in `lines`, which is slow for a large table.
    """

    def __init__(self, port: int, options: str = "", *, log_packets: bool = False) -> None:
        program = find("bird")
        find("birdc")
        self.folder = Path(tempfile.mkdtemp(prefix="bird-"))
        config = _BIRD_CONFIG.format(port=port, options=options, packets=", packets" if log_packets else "")
        (self.folder / "bird.conf").write_text(config)
        super().__init__(program, "-f", "-c", self.folder / "bird.conf", "-s", self.folder / "control")

    def wait_synced(self, *, since: int = 0, timeout: float = 90) -> None:
        """Block until it has taken an End of Data. For a later one, pass an earlier `mark()`."""
        self.wait_for("to Established", since=since, timeout=timeout)

    def ask(self, command: str) -> str:
        self.wait_for("Started")
        return run("birdc", "-s", self.folder / "control", command)

    def session(self) -> dict[str, str]:
        """The session as it sees it: "Status", "Protocol version", "Session ID", "Serial number" and more."""
        return dict(re.findall(r"(?m)^  (\S[^:\n]*?) *: +(.+)$", self.ask("show protocols all cache")))

    def records(self) -> set[Triple]:
        text = self.ask("show route table r4 table r6")
        return {(p, int(most), int(asn)) for p, most, asn in re.findall(r"(\S+/\d+)-(\d+) AS(\d+)", text)}

    def count(self) -> int:
        return sum(
            int(n) for n in re.findall(r"Routes: +(\d+) imported", self.ask("show protocols all cache"))
        )


def rtrdump(port: int, *arguments: str | int, version: int = 1) -> dict[str, Any]:
    """One full load by rtrdump, as its JSON document. `triples` gives the VRPs of that."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "dump.json")
        run("rtrdump", "-connect", f"127.0.0.1:{port}", "-rtr.version", version, "-file", output, *arguments)
        return dict(json.loads(output.read_text()))


def triples(document: dict[str, Any]) -> set[Triple]:
    roas = document["roas"] or ()
    return {(roa["prefix"], roa["maxLength"], int(str(roa["asn"]).removeprefix("AS"))) for roa in roas}


def rtrclient(port: int, ssh: tuple[str | Path, ...] = ()) -> set[Triple]:
    """One full load by RTRlib's client. `ssh` is a user, a key file and a known_hosts file."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "dump.csv")
        run("rtrclient", "-e", "-t", "csv", "-o", output, "ssh" if ssh else "tcp", "127.0.0.1", port, *ssh)
        rows = re.findall(r"(?m)^(\S+), (\d+), (\d+), (-?\d+)", output.read_text())
    # It prints the ASN as a signed number.
    return {(f"{address}/{length}", int(most), int(asn) % 2**32) for address, length, most, asn in rows}
