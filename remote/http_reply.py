"""A whole HTTP reply, read within one deadline and one size however the server paces it."""

import http.client
import io
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

from urllib3 import BaseHTTPResponse, HTTPConnectionPool

from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.errors import ResourceLimitError

_READ_SIZE = 1 << 20


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    data: bytes


def read_reply(response: BaseHTTPResponse, max_bytes: int) -> Reply:
    """Raises `ResourceLimitError`, or urllib3's errors. The connection is then not used again."""
    body = io.BytesIO()
    try:
        while body.tell() + (response.length_remaining or 0) <= max_bytes:
            if not (piece := response.read(_READ_SIZE)):
                return Reply(response.status, response.headers, body.getvalue())
            body.write(piece)
        raise ResourceLimitError(f"the reply is larger than max_reply_bytes ({max_bytes:,})")
    except BaseException:
        response.close()
        raise
    finally:
        response.release_conn()


def with_deadlines(pool: HTTPConnectionPool) -> HTTPConnectionPool:
    """Make the pool's read timeout bound a whole reply. urllib3 starts it anew with each byte."""
    pool.ConnectionCls = type("Connection", (pool.ConnectionCls,), {"response_class": _TimedResponse})
    return pool


class _TimedResponse(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self.fp = io.BufferedReader(_TimedReader(self.fp.detach(), sock))


class _TimedReader(io.RawIOBase):
    """All reads share the timeout that the socket has now."""

    def __init__(self, raw: Any, sock: socket.socket) -> None:
        self._raw, self._sock = raw, sock
        self._timeout = sock.gettimeout()
        self._started = monotonic()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        if self._timeout is not None:
            if (left := self._started + self._timeout - monotonic()) <= 0:
                raise TimeoutError("timed out")
            self._sock.settimeout(left)
        count: int | None = self._raw.readinto(buffer)
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()
