"""Requests to the HTTP API, over connections that are kept open.

- A reply is read within one deadline and up to one size, however the server paces it.
- Every failure is raised as one of our own errors, and names no credential.
- A forked child makes its own connections, because on its parent's it would read the parent's replies.
"""

import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urlencode

import urllib3
from urllib3 import BaseHTTPResponse, HTTPConnectionPool
from urllib3.exceptions import HTTPError, LocationParseError, NewConnectionError, ProtocolError
from urllib3.exceptions import TimeoutError as TimedOut

from rpki_supervisor.config.schema.client import Tls
from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.errors import ClosedError, ConfigurationError, ResourceLimitError
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.readers.compression import check_ratio
from rpki_supervisor.remote.error_codec import BodyTooLarge, ServerUnavailable, error_from_dict
from rpki_supervisor.remote.http_wire import BINARY
from rpki_supervisor.transports.http import TimedResponse, cause_of
from rpki_supervisor.transports.tls import client_context

_READ_SIZE = 1 << 20
_KEPT_OPEN = 32


class HttpReply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    data: bytes


def read_reply(response: BaseHTTPResponse, max_bytes: int) -> HttpReply:
    """Read a whole reply of at most `max_bytes`.

    Raises `ResourceLimitError` or one of urllib3's errors, after which the connection is not used again.
    """
    body = io.BytesIO()
    try:
        while body.tell() + (response.length_remaining or 0) <= max_bytes:
            if not (piece := response.read(_READ_SIZE)):
                return HttpReply(response.status, response.headers, body.getvalue())
            body.write(piece)
            if "content-encoding" in response.headers:
                check_ratio(response.tell(), body.tell())
        raise ResourceLimitError(f"the reply is larger than max_reply_bytes ({max_bytes:,})")
    except BaseException:
        response.close()
        raise
    finally:
        response.release_conn()


def with_deadlines(pool: HTTPConnectionPool) -> HTTPConnectionPool:
    """Make the pool's read timeout bound a whole reply."""
    pool.ConnectionCls = type("Connection", (pool.ConnectionCls,), {"response_class": TimedResponse})
    return pool


class ApiConnection:
    """A pool of connections to one server. Any thread may use it, and so may a forked child."""

    def __init__(
        self, url: str, timeout: float, tls: Tls | None, headers: Mapping[str, str], max_reply_bytes: int
    ) -> None:
        try:
            parts = urllib3.util.parse_url(url)
        except LocationParseError:
            parts = urllib3.util.Url()
        if parts.scheme not in ("http", "https") or not parts.host or parts.query or parts.fragment:
            raise ConfigurationError("the URL should be the API's root, such as http://127.0.0.1:8323")
        if tls is not None and parts.scheme == "http":
            raise ConfigurationError("tls has no effect on an http:// URL")
        self._root = (parts.path or "").rstrip("/")
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"
        """The URL of the API, without credentials."""
        self.timeout, self._max_reply_bytes = timeout, max_reply_bytes
        login = urllib3.make_headers(
            basic_auth=parts.auth and unquote(parts.auth), basic_auth_encoding="utf-8"
        )
        self._headers = {**login, **headers}
        if not all(text.isascii() and text.isprintable() for pair in self._headers.items() for text in pair):
            raise ConfigurationError("the token and the headers should be printable ASCII")
        self._options: dict[str, Any] = {"maxsize": _KEPT_OPEN}
        if parts.scheme == "https":
            self._options |= {"ssl_context": client_context(tls), "server_hostname": tls and tls.server_name}
        self._closed = False
        self._pid, self._pool = os.getpid(), with_deadlines(self._new_pool())

    def _new_pool(self) -> HTTPConnectionPool:
        return urllib3.connection_from_url(self.url, **self._options)

    def check_open(self) -> None:
        if self._closed:
            raise ClosedError("the client is closed")

    def request(
        self,
        path: str,
        query: Mapping[str, object] | None = None,
        *,
        body: bytes | None = None,
        etag: str | None = None,
        timeout: float | None = None,
    ) -> HttpReply:
        """A reply of 200, or 304 to `etag`. Raises the server's error, or `ServerUnavailable`."""
        given = urlencode({name: value for name, value in (query or {}).items() if value is not None})
        deadline = monotonic() + (timeout or self.timeout)

        def attempt() -> HttpReply:
            if (left := deadline - monotonic()) <= 0:
                raise TimedOut
            target = f"{path}?{given}".rstrip("?")
            response = self._send(self._pool, target, body, etag, urllib3.Timeout(total=left))
            return read_reply(response, self._max_reply_bytes)

        with self._our_errors():
            if self._pid != os.getpid():  # on the parent's connections we would read the parent's answers
                self._pool, self._pid = with_deadlines(self._new_pool()), os.getpid()
            try:
                reply = attempt()
            except ProtocolError:
                # The server may close an idle connection just as we use it. No request changes anything.
                reply = attempt()
        if reply.status == 200 or (reply.status == 304 and etag is not None):
            return reply
        raise self._refusal(reply)

    def stream(self, path: str, body: bytes, silence: float) -> BaseHTTPResponse:
        """A reply of 200 that has no end, on a connection of its own. Raises as `request` does."""
        with self._our_errors(), self._new_pool() as pool:
            response = self._send(pool, path, body, None, urllib3.Timeout(connect=silence, read=silence))
            if response.status == 200:
                return response
            raise self._refusal(read_reply(response, self._max_reply_bytes))

    def json(self, path: str, query: Mapping[str, object] | None = None, timeout: float | None = None) -> Any:
        try:
            return json.loads(self.request(path, query, timeout=timeout).data)
        except (json.JSONDecodeError, UnicodeDecodeError):
            raise self.unavailable("its reply is not JSON") from None

    @contextmanager
    def _our_errors(self) -> Iterator[None]:
        self.check_open()
        try:
            yield
        except HTTPError as error:
            self.check_open()
            raise self.unavailable(_cause(error)) from None

    def _send(
        self,
        pool: HTTPConnectionPool,
        target: str,
        body: bytes | None,
        etag: str | None,
        timeout: urllib3.Timeout,
    ) -> BaseHTTPResponse:
        headers = self._headers | ({} if body is None else {"content-type": BINARY})
        if etag is not None:
            headers["if-none-match"] = etag
        return pool.urlopen(
            "GET" if body is None else "POST",
            f"{self._root}/{target}",
            body,
            headers,
            retries=False,
            redirect=False,
            timeout=timeout,
            preload_content=False,
        )

    def _refusal(self, response: HttpReply) -> Exception:
        error = None
        with suppress(ValueError):
            error = error_from_dict(json.loads(response.data))
        if isinstance(error, ClosedError):  # to our caller that would say that this client is closed
            return self.unavailable(str(error))
        if error is None and response.status == 413:  # from a proxy
            return BodyTooLarge(f"{self.url} refuses a request of this size")
        return error or self.unavailable(f"HTTP {response.status}")

    def unavailable(self, cause: str) -> ServerUnavailable:
        return ServerUnavailable(f"no answer from {self.url}: {printable(cause)}")

    def close(self) -> None:
        self._closed = True
        self._pool.close()


def _cause(error: HTTPError) -> str:
    if isinstance(error, NewConnectionError):
        return cause_of(error.__cause__ or error)
    return "timed out" if isinstance(error, TimedOut) else cause_of(error)
