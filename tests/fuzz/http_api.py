"""The HTTP API against its own OpenAPI description, on a server that this starts on loopback."""

import os
import subprocess
import sys
from contextlib import contextmanager

from rpki_supervisor import Supervisor
from rpki_supervisor.config.schema.service import HttpService
from rpki_supervisor.service.http.server import HttpServer
from rpki_supervisor.testing import RtrCache
from tests.rtr.wire import ASPA, KEY, A, B, C
from tests.support.running import all_healthy, single

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@contextmanager
def serving():
    with (
        RtrCache([A, C], [KEY], [ASPA]) as one,
        RtrCache([A, B]) as other,
        Supervisor.start(single(one.source("a"), other.source("b"))) as sup,
        HttpServer(sup, HttpService(listen=("127.0.0.1:0",))) as server,
    ):
        all_healthy(sup)
        yield server.url


def fuzz(seconds, folder):
    """The exit status of schemathesis."""
    with serving() as url:
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
        options = [
            f"--checks={CHECKS}",
            f"--max-time={seconds}",
            "--max-redirects=0",
            "--continue-on-failure",
        ]
        endless = "--exclude-path=/api/v1/watch"
        direct = os.environ | {"no_proxy": "*"}
        return subprocess.call([*command, f"{url}/openapi.json", *options, endless], cwd=folder, env=direct)
