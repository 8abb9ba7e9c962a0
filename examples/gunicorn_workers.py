"""One supervisor in gunicorn's master writes the store, and each worker answers from it.

    python gunicorn_workers.py rtr://127.0.0.1:3323 --workers 4
    curl 'http://127.0.0.1:8000/?prefix=192.0.2.0/24&origin=AS64496'

The cache sees one connection however many workers there are, and after a restart they answer at once.
"""

import argparse
import json
import os
from contextlib import suppress
from urllib.parse import parse_qsl

from gunicorn.app.base import BaseApplication

from rpki_supervisor import (
    ClientConfig,
    DataUnavailableError,
    InvalidInputError,
    Persistence,
    SharedSnapshotClient,
    Supervisor,
)


def make_app(rpki):
    def app(environ, start_response):
        query = dict(parse_qsl(environ.get("QUERY_STRING", "")))
        try:
            verdict = rpki.validate(query.get("prefix", ""), query.get("origin", ""))
            status, body = "200 OK", {"state": verdict.value, "worker": os.getpid()}
        except InvalidInputError as error:
            status, body = "400 Bad Request", {"error": str(error)}
        except DataUnavailableError as error:
            status, body = "503 Service Unavailable", {"error": str(error)}
        start_response(status, [("Content-Type", "application/json")])
        return [json.dumps(body).encode()]

    return app


class Server(BaseApplication):
    def __init__(self, store, **settings):
        self.store, self.settings = store, settings
        super().__init__()

    def load_config(self):
        for name, value in self.settings.items():
            self.cfg.set(name, value)
        if "control_socket_disable" in self.cfg.settings:  # newer releases open one in the home folder
            self.cfg.set("control_socket_disable", True)

    def load(self):
        """Runs in each worker, after the fork."""
        rpki = SharedSnapshotClient(self.store)
        with suppress(TimeoutError):  # answer 503 for now, rather than have gunicorn give the worker up
            rpki.wait_ready(timeout=10)
        return make_app(rpki)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", nargs="+", help="RTR URLs or exports, in order of preference")
    parser.add_argument("--store", default="rpki.db")
    parser.add_argument("--bind", default="127.0.0.1:8000")
    parser.add_argument("--workers", type=int, default=4)
    options = parser.parse_args()

    config = ClientConfig.of(*options.sources, persistence=Persistence(options.store, mode="required"))
    # A worker that exits leaves this block too. There, in a forked child, closing does nothing.
    with Supervisor.start(config):
        Server(options.store, bind=options.bind, workers=options.workers).run()


if __name__ == "__main__":
    main()
