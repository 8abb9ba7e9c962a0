"""Deciding who may use the API.

Listening on loopback does not keep the web out, because the operator's browser runs on loopback too. A page
of another site can send requests there. If that site points its own name at 127.0.0.1, the page can also
read the replies. So a request is refused unless all of these hold:

- Its `Host` is a name that no other site can own, or one that the operator has listed.
- No page of another site has sent it.
- It carries the bearer token, if there is one. Liveness, readiness, the API reference and the files of the
  status page need none, and tell nothing about the sources without it.
"""

import hmac
import re
import socket
from collections.abc import Iterable, Mapping

from starlette.types import ASGIApp, Receive, Scope, Send

from rpki_supervisor.config.schema.secret import Secret
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.remote.error_codec import Forbidden, Unauthorized
from rpki_supervisor.service.http.replies import error_reply

RequestHeaders = Mapping[bytes, bytes]
"""The headers of a request, by their names in lower case."""

# An IP address, a name without a dot, or a name under .localhost. The public DNS delegates none of them.
LOCAL_NAME = re.compile(r"\[[0-9a-f:.]+\]|[0-9.]+|[^.]*|.+\.localhost")
_OPEN_PATH = re.compile(r"/(healthz|readyz|docs|page/[\w-]+\.(js|css))?")


class AccessPolicy:
    """With `hosts` of `None`, the `Host` header is left to the application that mounts the API."""

    def __init__(self, hosts: Iterable[str] | None, token: Secret | None) -> None:
        self._listed = {_name_of(host) for host in hosts or ()}
        self._any_host = hosts is None or "*" in self._listed
        self._names = self._listed | {_name_of(socket.gethostname())}
        self._token = None if token is None else token.reveal().encode()

    def check_site(self, headers: RequestHeaders) -> None:
        """Raise `Forbidden` if the request may come from a page of another site."""
        host = headers.get(b"host", b"").decode("latin-1").lower()
        name = _name_of(host)
        if not (self._any_host or LOCAL_NAME.fullmatch(name) or name in self._names):
            raise Forbidden(f"the name {printable(name, 80)} is not listed in service.http.hosts")
        site = headers.get(b"sec-fetch-site")
        if site == b"same-origin":  # the browser knows best, since a proxy may have rewritten the Host
            return
        if b"origin" in headers:
            origin = headers[b"origin"].decode("latin-1").lower().partition("://")[2]
            foreign = not origin or (origin != host and _name_of(origin) not in self._listed)
        else:  # a link may lead here, but another site's page may not load us as an image or a frame
            foreign = site not in (None, b"none") and headers.get(b"sec-fetch-dest") != b"document"
        if foreign:
            raise Forbidden("a page of another site may only use this API if service.http.hosts lists it")

    def check_token(self, headers: RequestHeaders) -> None:
        """Raise `Unauthorized` if a token is set and the request does not carry it."""
        if self.has_token(headers):
            return
        if b"authorization" in headers:
            raise Unauthorized("the bearer token is not the one in service.http.token")
        raise Unauthorized("this API needs a token: send the header 'Authorization: Bearer TOKEN'")

    def has_token(self, headers: RequestHeaders) -> bool:
        if self._token is None:
            return True
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self._token)


class AccessMiddleware:
    """Applies an `AccessPolicy` before any handler runs, and before any body is read."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app, self._policy = app, policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            headers = dict(scope["headers"])
            try:
                self._policy.check_site(headers)
                if not _OPEN_PATH.fullmatch(scope["path"].removeprefix(scope.get("root_path", ""))):
                    self._policy.check_token(headers)
            except (Forbidden, Unauthorized) as error:
                app = error_reply(error)
        await app(scope, receive, send)


def _name_of(host: str) -> str:
    """The name in `name:port`, in the form in which names are compared."""
    return re.sub(r":[0-9]*$", "", host).lower().removesuffix(".")
