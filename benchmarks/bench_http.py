"""The HTTP API, served by another process: single routes under load, batches, and the page's search."""

import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec
import urllib3

from benchmarks.measure import PATIENCE, Row, WrongAnswerError, check, if_installed, timed
from benchmarks.processes import Process, find
from benchmarks.workload import Workload, synced
from rpki_supervisor import ClientConfig, HttpService, RemoteClient

_TARGET = 500_000


def run(work: Workload) -> Iterator[Row]:
    prefixes, origins = work.routes.prefixes(), work.routes.asn.tolist()
    route = f"prefix={prefixes[0]}&origin={origins[0]}"

    def as_json() -> Any:
        body = msgspec.json.encode({"prefixes": prefixes, "origins": origins})
        return msgspec.json.decode(pool.request("POST", f"{url}/api/v1/validate", body=body).data)["codes"]

    def rate(batch: Any) -> float:
        return len(prefixes) / work.median(lambda: timed(batch, lambda got: check("codes", got, work.codes)))

    def slowest_beside(load: Any) -> float:
        with ThreadPoolExecutor(1) as threads:
            loading, waits = threads.submit(load), [0.0]
            while not loading.done():
                waits.append(timed(lambda: work.probe.first_answer(remote)))
            loading.result()
        return max(waits)

    with Process(sys.executable, "-m", __name__, work.cache.port) as server:
        url = server.wait_for("http://.*")[0]
        with RemoteClient(url) as remote, urllib3.PoolManager(timeout=PATIENCE) as pool:
            work.probe.check(remote)
            seconds = 3 if work.scale >= 1 else 1
            single = if_installed(lambda: _wrk(f"{url}/api/v1/validate?{route}", seconds))
            # With this header the same request passes through h11 and FastAPI, as every other kind does.
            long_way = ["-H", "Upgrade: none"]
            routed = if_installed(lambda: _wrk(f"{url}/api/v1/validate?{route}", seconds, *long_way))
            work_done = "HTTP requests for one route, 16 connections"
            yield Row(work_done, single, "the same through FastAPI", routed, 3, unit="/s")
            ours = rate(lambda: remote.validate_many(prefixes, origins).codes)
            yield Row("a table of strings through RemoteClient", ours, "the target", _TARGET, 1, unit="/s")
            yield Row("a table as one JSON request", rate(as_json), "the target", _TARGET, 1, unit="/s")

            def search(text: str) -> None:
                fields = {"q": text, "list": "inside", "page": "99999"}
                reply = pool.request("GET", f"{url}/page/search", fields=fields)
                check(f"a search for {text}", (reply.status, b'"lists":[{' in reply.data), (200, True))

            busiest = Counter(origins).most_common(1)[0][0]
            texts = [
                f"AS{busiest}",
                "0.0.0.0/0",
                "::/0",
                prefixes[0].partition("/")[0],
                f"{prefixes[0]} {busiest}",
            ]
            slowest = max(work.median(partial(timed, partial(search, text))) for text in texts)
            yield Row("the slowest kind of search on the status page", slowest, "the target", 0.2, 1)

            def export() -> None:
                response = pool.request("GET", f"{url}/api/v1/export.json", preload_content=False)
                check(
                    "exported VRPs",
                    sum(line.count(b"\n") for line in response.stream()) > len(work.vrps),
                    True,
                )

            slowest, whole = work.median(lambda: slowest_beside(export)), work.median(lambda: timed(export))
            yield Row("the slowest single request during an export", slowest, "the export", whole)


def _wrk(url: str, seconds: int, *options: str) -> float:
    command = [find("wrk"), "-t1", "-c16", f"-d{seconds}s", *options, url]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in report or "Socket errors" in report:
        raise WrongAnswerError(report)
    return float(re.findall(r"Requests/sec:\s*(\S+)", report)[0])


def _serve(port: str) -> None:
    from rpki_supervisor.service.http.server import HttpServer

    with (
        synced(ClientConfig.of(f"rtr://127.0.0.1:{port}")) as supervisor,
        HttpServer(supervisor, HttpService(listen=("127.0.0.1:0",))) as server,
    ):
        print(server.url, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    _serve(sys.argv[1])
