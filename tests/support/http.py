"""A supervisor behind a real HTTP server, and plain requests to it."""

import json
import socket
from contextlib import contextmanager

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from rpki_supervisor import HttpService
from rpki_supervisor.service.http.server import HttpServer


class Api:
    def __init__(self, server, pool):
        self.server, self.url, self._pool = server, server.url, pool

    def get(self, path, /, headers=None, **query):
        return self._pool.request("GET", self.url + path, fields=query, headers=headers)

    def post(self, path, body, **options):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        return self._pool.request("POST", self.url + path, body=data, **options)

    def json(self, path, /, **query):
        response = self.get(path, **query)
        assert response.status == 200, response.data
        return response.json()

    def raw(self, request):
        """A socket that has sent `request`, and has read nothing."""
        peer = socket.create_connection(self.server.addresses[0], 10)
        peer.sendall(request)
        return peer


@contextmanager
def serving(supervisor, **fields):
    with (
        HttpServer(supervisor, HttpService(**{"listen": ("127.0.0.1:0",), **fields})) as server,
        urllib3.PoolManager(retries=False, timeout=20) as pool,
    ):
        yield Api(server, pool)


def refusal(response):
    return response.status, response.json()["error"]


def samples(text):
    """Values by name (without our prefix) and label values (in the order of the labels' names)."""
    return {
        (s.name.removeprefix("rpki_supervisor_"), *(value for _, value in sorted(s.labels.items()))): s.value
        for family in text_string_to_metric_families(text.decode())
        for s in family.samples
    }
