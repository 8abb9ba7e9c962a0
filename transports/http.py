"""One HTTP GET, on our own socket so that a deadline and a cancellation reach every step.

Nothing that a server sends is quoted in an error: it could repeat a credential.
"""

import base64
import hashlib
import http.client
import io
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Final
from urllib.parse import unquote_to_bytes, urljoin

from urllib3 import BaseHTTPResponse, exceptions
from urllib3.connection import HTTPConnection
from urllib3.util import Url, parse_url
from urllib3.util.response import assert_header_parsing

from rpki_supervisor.config.schema.client import JsonSource, Tls
from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.errors import TransportError
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.transports.failures import describe
from rpki_supervisor.transports.fetch import Budget, Fetched, Validators
from rpki_supervisor.transports.stream import watchdog
from rpki_supervisor.transports.tcp import open_tcp, shut_down
from rpki_supervisor.transports.tls import client_context, start_tls

MAX_REDIRECTS: Final = 5

_PORTS: Final = {"http": 80, "https": 443}
_REDIRECTS: Final = (301, 302, 303, 307, 308)
_READ_SIZE: Final = 1 << 20
_HEADERS: Final = {"user-agent": "rpki-supervisor", "accept": "*/*", "accept-encoding": "gzip"}


class _Response(http.client.HTTPResponse):
    def begin(self) -> None:
        super().begin()
        # urllib3 would log malformed headers in full, and go on without those that follow them.
        assert_header_parsing(self.headers)


class _Connection(HTTPConnection):
    """Keeps the path and query from urllib3, which puts the URL that it is given in logs and errors."""

    response_class = _Response

    def __init__(self, url: Url) -> None:
        scheme, host, port = _origin(url)
        super().__init__(host, port, timeout=None)
        self.default_port = _PORTS[scheme]  # type: ignore[misc]
        self.auto_open = 0
        self._target = url.request_uri

    def putrequest(self, method: str, url: str, *args: Any, **kwargs: Any) -> None:
        super().putrequest(method, self._target, *args, **kwargs)


def get(source: JsonSource, validators: Validators | None, budget: Budget) -> Fetched | None:
    """`fetch` for a URL."""
    try:
        return _follow(source, validators, budget)
    except (OSError, ValueError, http.client.HTTPException, exceptions.HTTPError) as error:
        cause = cause_of(error)
    # Raised out here, so that the original is not even its context.
    raise TransportError(f"HTTP request failed: {cause}")


def _follow(source: JsonSource, validators: Validators | None, budget: Budget) -> Fetched | None:
    configured = parse_url(source.location)
    url = configured._replace(auth=None)
    for _ in range(MAX_REDIRECTS + 1):
        at_home = _origin(url) == _origin(configured)
        conditions = _conditions(url, validators)
        headers = _HEADERS | (_credentials(source, configured) if at_home else {}) | conditions
        with _exchange(url, headers, source.tls if at_home else _tls_abroad(source.tls), budget) as response:
            if response.status == 200:
                data = _body(response, budget)
                return Fetched(data, _date(response, "last-modified"), _validators(url, response))
            if response.status == 304 and conditions:
                return None
            if response.status not in _REDIRECTS or not response.headers.get("location"):
                raise _refusal(response.status, None if at_home else url)
            url = _redirected(url, response.headers["location"])
    raise TransportError(f"more than {MAX_REDIRECTS} redirects")


@contextmanager
def _exchange(
    url: Url, headers: Mapping[str, str], tls: Tls | None, budget: Budget
) -> Iterator[BaseHTTPResponse]:
    scheme, host, port = _origin(url)
    budget.check()
    context = client_context(tls) if scheme == "https" else None
    with ExitStack() as stack:
        sock = stack.enter_context(open_tcp(host, port, budget.deadline, budget.cancel))
        # TLS and http.client each take the socket over, and close it when they see fit.
        handle = stack.enter_context(sock.dup())
        if context is not None:
            name = (tls and tls.server_name) or host
            sock = stack.enter_context(start_tls(sock, context, name, budget.deadline, budget.cancel))
        connection = stack.enter_context(closing(_Connection(url)))
        connection.sock = sock
        stack.enter_context(budget.cancel.waking(lambda: shut_down(handle)))
        late = stack.enter_context(watchdog(budget.deadline - monotonic(), lambda: shut_down(handle)))
        failure = None
        try:
            connection.request("GET", "/", headers=headers, preload_content=False, decode_content=False)
            yield stack.enter_context(connection.getresponse())
        except Exception as error:
            failure = error
        # Our own shutdown looks like the server's: like an error, or like the end of the body.
        budget.cancel.check()
        if late.is_set():
            raise budget.late() from None
        if failure is not None:
            raise failure


def _body(response: BaseHTTPResponse, budget: Budget) -> bytes:
    """Still compressed: unlike urllib3, `decompress` notices a gzip stream that lacks its end."""
    if response.headers.get("content-encoding", "").lower() not in ("", "identity", "gzip", "x-gzip"):
        raise TransportError("the server used a Content-Encoding other than gzip")
    budget.check(response.length_remaining or 0)
    body = io.BytesIO()
    while piece := response.read1(_READ_SIZE, decode_content=False):
        budget.check(body.tell() + len(piece))
        body.write(piece)
        budget.progress(body.tell())
    return body.getvalue()


def _origin(url: Url) -> tuple[str, str, int]:
    scheme = url.scheme or ""
    return scheme, (url.host or "").strip("[]"), url.port or _PORTS[scheme]


def _credentials(source: JsonSource, url: Url) -> dict[str, str]:
    headers = {name.lower(): value.reveal() for name, value in source.headers.items()}
    if url.auth:
        pair = unquote_to_bytes(url.auth if ":" in url.auth else url.auth + ":")
        headers.setdefault("authorization", "Basic " + base64.b64encode(pair).decode())
    return headers


def _tls_abroad(tls: Tls | None) -> Tls | None:
    """For another origin: the same CAs, without our client certificate or the name that was configured."""
    if tls is None:
        return None
    if tls.context_provider is not None:
        raise TransportError("redirected to another origin, which tls.context_provider is not meant for")
    return replace(tls, server_name=None, cert_file=None, key_file=None, key_password=None)


def _redirected(url: Url, location: str) -> Url:
    target = parse_url(urljoin(url.url, location))
    if target.scheme not in _PORTS or not target.host:
        raise TransportError("refused a redirect to something other than an http or https URL")
    if (url.scheme, target.scheme) == ("https", "http"):
        raise TransportError("refused a redirect from https to http")
    return target._replace(auth=None)


def _digest(url: Url) -> bytes:
    return hashlib.sha256(url.url.encode()).digest()


def _conditions(url: Url, validators: Validators | None) -> dict[str, str]:
    if validators is None or validators.url_digest != _digest(url):
        return {}
    known = {"if-none-match": validators.etag, "if-modified-since": validators.last_modified}
    return {name: value for name, value in known.items() if value}


def _validators(url: Url, response: BaseHTTPResponse) -> Validators | None:
    etag = response.headers.get("etag")
    modified, sent = _date(response, "last-modified"), _date(response, "date")
    # Another change within that second would have the same date, and never be fetched.
    settled = modified is not None and sent is not None and sent > modified
    last_modified = response.headers["last-modified"] if settled else None
    return Validators(_digest(url), etag, last_modified) if etag or last_modified else None


def _date(response: BaseHTTPResponse, header: str) -> float | None:
    try:
        parts = parsedate_tz(response.headers.get(header, ""))
        return float(mktime_tz(parts)) if parts else None
    except (ValueError, OverflowError):
        return None


def _refusal(status: int, abroad: Url | None) -> TransportError:
    answer = f"HTTP {status} {http.client.responses.get(status, '')}".rstrip()
    if abroad is None:
        return TransportError(f"the server answered {answer}")
    origin = printable(f"{abroad.scheme}://{abroad.netloc}")
    return TransportError(f"redirected to {origin}, which gets no credentials from us and answered {answer}")


def cause_of(error: BaseException) -> str:
    inner = next((part for part in error.args if isinstance(part, BaseException)), None)
    if inner is not None:
        return cause_of(inner)
    if isinstance(error, http.client.IncompleteRead):
        return "the response is truncated"
    if isinstance(error, http.client.RemoteDisconnected):
        return "the server closed the connection without an answer"
    if isinstance(error, exceptions.LocationValueError):
        return "the URL, or that of a redirect, is malformed"
    return describe(error) if isinstance(error, OSError) else "the response is not well-formed HTTP"
