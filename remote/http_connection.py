"""Requests to the HTTP API over connections that are kept open, with failures as our own errors."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlencode

import urllib3
from urllib3 import BaseHTTPResponse, HTTPConnectionPool
from urllib3.exceptions import HTTPError, LocationParseError, NewConnectionError, ProtocolError
from urllib3.exceptions import TimeoutError as TimedOut

from rpki_supervisor.config.schema import Tls
from rpki_supervisor.model.errors import ClosedError, ConfigurationError
from rpki_supervisor.model.text import printable
from rpki_supervisor.remote.http_errors import BodyTooLarge, ServerUnavailable, error_from_dict
from rpki_supervisor.remote.http_wire import BINARY
from rpki_supervisor.transports.http import cause_of
from rpki_supervisor.transports.tls import client_context

_KEPT_OPEN = 32


class Connection:
    """Any thread may use it, and so may a forked child."""

    def __init__(self, url: str, timeout: float, tls: Tls | None, headers: Mapping[str, str]) -> None:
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
        """Without credentials."""
        self.timeout = timeout
        login = urllib3.make_headers(
            basic_auth=parts.auth and unquote(parts.auth), basic_auth_encoding="utf-8"
        )
        self._headers = {**login, **headers}
        if not all(text.isascii() and text.isprintable() for pair in self._headers.items() for text in pair):
            raise ConfigurationError("headers should be printable ASCII")
        self._options: dict[str, Any] = {"maxsize": _KEPT_OPEN}
        if parts.scheme == "https":
            self._options |= {"ssl_context": client_context(tls), "server_hostname": tls and tls.server_name}
        self._closed = False
        self._pid, self._pool = os.getpid(), self._new_pool()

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
        stream: bool = False,
    ) -> BaseHTTPResponse:
        """A reply of 200, or 304 to `etag`. Raises the server's error, or `ServerUnavailable`."""
        given = urlencode({name: value for name, value in (query or {}).items() if value is not None})
        headers = self._headers | ({} if body is None else {"content-type": BINARY})
        if etag is not None:
            headers["if-none-match"] = etag
        try:
            response = self._send(
                method="GET" if body is None else "POST",
                url=f"{self._root}/{path}?{given}".rstrip("?"),
                body=body,
                headers=headers,
                timeout=timeout or self.timeout,
                preload_content=not stream,
            )
            if response.status == 200 or (response.status == 304 and etag is not None):
                return response
            raise self._refusal(response)
        except HTTPError as error:
            self.check_open()
            raise self.unavailable(_cause(error)) from None

    def json(self, path: str, query: Mapping[str, object] | None = None, timeout: float | None = None) -> Any:
        try:
            return json.loads(self.request(path, query, timeout=timeout).data)
        except (json.JSONDecodeError, UnicodeDecodeError):
            raise self.unavailable("its reply is not JSON") from None

    def _send(self, **request: Any) -> BaseHTTPResponse:
        self.check_open()
        if self._pid != os.getpid():  # on the parent's connections we would read the parent's answers
            self._pool, self._pid = self._new_pool(), os.getpid()
        # The server may close an idle connection just as we use it. No request changes anything.
        with suppress(ProtocolError):
            return self._pool.urlopen(retries=False, redirect=False, **request)
        return self._pool.urlopen(retries=False, redirect=False, **request)

    def _refusal(self, response: BaseHTTPResponse) -> Exception:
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
