"""A webhook's receiver on loopback."""

import json
import queue

from tests.support.web import WebServer

SECRET_PATH = "/hooks/s3cr3t-path"


class Receiver(WebServer):
    """Answers with the `replies` in turn, which are pairs of status and headers, and then with 200."""

    def __init__(self, context=None):
        super().__init__(self._take, context)
        self.replies, self.calls, self.hook = [], queue.Queue(), self.url + SECRET_PATH

    def _take(self, request):
        body = json.loads(request.rfile.read(int(request.headers["content-length"])))
        status, headers = self.replies.pop(0) if self.replies else (200, {})
        self.calls.put(body)
        if status is None:
            self.closing.wait()
        else:
            request.answer(b"ok", status, **headers)

    def next(self):
        return self.calls.get(timeout=20)


def steps(alert, kind="routes"):
    return [(c["prefix"], c["origin"], c["before"], c["after"]) for c in alert[kind]["listed"]]


def write_routes(path, *routes):
    """Replace the file in one step. A route is a `Vrp` that would authorise it, or a line."""
    lines = (route if isinstance(route, str) else f"{route.prefix} AS{route.asn}" for route in routes)
    path.with_suffix(".new").write_text("".join(f"{line}\n" for line in lines))
    return path.with_suffix(".new").replace(path)
