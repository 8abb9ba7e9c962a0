"""The RTR server: one thread that answers every router from one shared, prepared edition."""

import ipaddress
import logging
import math
import selectors
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

from rpki_supervisor.model.clock import SYSTEM_CLOCK, Clock, monotonic
from rpki_supervisor.model.session import Timers
from rpki_supervisor.model.status import RouterInfo
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.rtr.pdu import HIGHEST_VERSION, ErrorCode
from rpki_supervisor.rtr.serials import EncodedSerial
from rpki_supervisor.rtr.server import NOTIFY_INTERVAL, Reply, RouterSession
from rpki_supervisor.transports.descriptors import connection_limit
from rpki_supervisor.transports.failures import describe
from rpki_supervisor.transports.routers.router_link import IpAddress, RouterLink
from rpki_supervisor.transports.tcp import keep_alive, listen_on

if TYPE_CHECKING:
    from ssl import SSLContext

log = logging.getLogger(__name__)

_WHOLE_REPLY_TIMEOUTS = 20
_MAX_OLD_ENCODINGS = 8
_ACCEPT_PAUSE = 0.1
_REPLIES_PER_TURN = 8
_HUNG_UP, _CLOSING, _ON_REQUEST = "it closed the connection", "the listener is closing", "on request"


class ListenAddress(NamedTuple):
    """Where to listen. Port 0 is any free one. With `tls`, a server context, routers speak TLS there."""

    host: str
    port: int
    tls: "SSLContext | None" = None


@dataclass(frozen=True, kw_only=True)
class ListenerOptions:
    max_version: int = HIGHEST_VERSION
    allow: tuple[ipaddress.IPv4Network | ipaddress.IPv6Network, ...] | None = None
    """The networks that routers may connect from. None admits all."""
    timers: Timers = Timers()  # noqa: RUF009 (frozen)
    max_connections: int = 1000
    history: int = 64
    """How many earlier serials can be answered with a delta."""
    stall_timeout: float = 90
    """Real seconds that a handshake, a query or a reply may go without progress."""
    notify_interval: float = NOTIFY_INTERVAL


class Script:
    """A way into the listener's thread, for `RtrCache`. Its methods must not block."""

    def reply(self, proper: Reply) -> tuple[Reply, "Future[Reply] | None"]:
        """What to send in place of `proper`, and what is to follow it later."""
        return proper, None

    def progressed(self) -> None:
        """Something that can be observed may have changed."""


class RtrListener:
    """Listens from construction until `close`, and answers No Data Available until the first `publish`.

    Raises `TransportError` if an endpoint cannot be bound, and then holds none. Every method is thread-safe.
    `edition` continues a session that another listener served.
    """

    def __init__(
        self,
        endpoints: Iterable[ListenAddress],
        options: ListenerOptions | None = None,
        *,
        clock: Clock = SYSTEM_CLOCK,
        edition: EncodedSerial | None = None,
        script: Script | None = None,
    ) -> None:
        self.options = options or ListenerOptions()
        """May be replaced while running. A new `max_version` needs a new listener."""
        self.edition = edition or EncodedSerial.blank(self.options.max_version)
        self.accepted = 0
        self.refused = 0
        """Connections turned away by the allow list or by `max_connections`."""
        self._clock = clock
        self._script = script or Script()
        self._publishing = threading.Lock()
        self._links: set[RouterLink] = set()
        self._backlog: set[RouterLink] = set()
        self._jobs: deque[Callable[[], object]] = deque()
        self._stopping = False
        self._farewell: ErrorCode | None = None
        self._review_at = self._notify_at = self._accept_at = math.inf
        with ExitStack() as stack:
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._bell, self._ear = (stack.enter_context(end) for end in socket.socketpair())
            self._servers = {
                stack.enter_context(listen_on(endpoint.host, endpoint.port)): endpoint
                for endpoint in endpoints
            }
            for sock in (self._bell, self._ear, *self._servers):
                sock.setblocking(False)
            for sock in (self._ear, *self._servers):
                self._selector.register(sock, selectors.EVENT_READ)
            self.addresses: tuple[tuple[str, int], ...] = tuple(s.getsockname()[:2] for s in self._servers)
            """The host and port of each endpoint, as bound."""
            stack.callback(clock.listen(self._wake))
            self._resources = stack.pop_all()
        self._thread = threading.Thread(target=self._run, name="rpki-rtr-listener", daemon=True)
        self._thread.start()

    def publish(self, records: Dataset | None, deadline: float = math.inf) -> None:
        """Serve `records` until `deadline` on the clock. None, or a set without VRPs supplied, is no data.

        Blocks while it compares and encodes; routers are served the previous edition meanwhile.
        The serial only rises if the records differ.
        """
        with self._publishing:
            self.edition = self.edition.successor(records, deadline, keep=self.options.history)
        self._wake()

    def renew_tls(self, context: "SSLContext") -> None:
        """Use `context` for later connections to the endpoints that speak TLS."""
        for server, endpoint in self._servers.items():
            if endpoint.tls is not None:
                self._servers[server] = endpoint._replace(tls=context)

    def routers(self) -> tuple[RouterInfo, ...]:
        """The routers connected now, oldest first."""
        listed = (link.info() for link in self._links.copy())
        return tuple(sorted(listed, key=lambda router: (router.connected_at, router.host, router.port)))

    def drop_routers(self) -> None:
        """Close every connection, and go on listening. Blocks until that is done."""
        self._each_router(lambda link: self._drop(link, _ON_REQUEST))

    def broadcast(self, data: bytes) -> None:
        """Send raw bytes to every router that is between replies. Blocks until they are queued."""
        self._each_router(lambda link: self._send(link, Reply((data,))) if link.idle else None)

    def close(self, farewell: ErrorCode | None = ErrorCode.CACHE_RESTART) -> None:
        """Stop at once, and wait for the thread. May be called again.

        Routers on version 2 are told to keep their data, or with `CACHE_SHUTDOWN` to flush it.
        """
        if not self._stopping:
            self._farewell, self._stopping = farewell, True
        self._wake()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wake(self, *_: object) -> None:
        with suppress(OSError):  # it is ringing already, or closed
            self._bell.send(b"\0")

    def _each_router(self, action: Callable[[RouterLink], None]) -> None:
        done = threading.Event()

        def job() -> None:
            for link in tuple(self._links):
                action(link)
            done.set()

        self._jobs.append(job)
        self._wake()
        while not done.wait(0.05) and self._thread.is_alive():
            pass

    def _run(self) -> None:
        with self._resources:
            try:
                while not self._stopping:
                    self._turn()
                    self._script.progressed()
            finally:
                for link in tuple(self._links):
                    self._drop(link, _CLOSING, self._farewell)
        self._script.progressed()

    def _turn(self) -> None:
        waits = [min(self._review_at, self._accept_at) - monotonic(), 0 if self._backlog else math.inf]
        if (nap := self._clock.nap(self._notify_at - self._clock.now())) is not None:
            waits.append(nap)
        ready = self._selector.select(None if min(waits) == math.inf else max(0, min(waits)))
        links, self._backlog = self._backlog, set()
        for key, _ in ready:
            if key.fileobj is self._ear:
                self._ear.recv(4096)
                self._review_at = -math.inf
            elif key.data is None:
                assert isinstance(key.fileobj, socket.socket)
                self._accept(key.fileobj)
            else:
                links.add(key.data)
        for link in links:
            self._serve(link)
        while self._jobs:
            self._jobs.popleft()()
        if monotonic() >= self._accept_at:
            self._accept_at = math.inf
            for server in self._servers:
                self._selector.register(server, selectors.EVENT_READ)
        if monotonic() >= self._review_at or self._clock.now() >= self._notify_at:
            self._review()

    def _accept(self, server: socket.socket) -> None:
        for _ in range(64 if self._accept_at == math.inf else 0):
            try:
                sock, address = server.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                # Out of descriptors, most likely. The connection stays queued, so going on would spin.
                log.warning("cannot accept a router: %s", describe(error))
                for paused in self._servers:
                    self._selector.unregister(paused)
                self._accept_at = monotonic() + _ACCEPT_PAUSE
                return
            self._admit(sock, ipaddress.ip_address(address[0]), address[1], self._servers[server])

    def _admit(self, sock: socket.socket, peer: IpAddress, port: int, endpoint: ListenAddress) -> None:
        options = self.options
        link = RouterLink(sock, peer, port, RouterSession(options.notify_interval), self._clock.wall())
        try:
            if options.allow is not None and not any(peer in network for network in options.allow):
                raise PermissionError("it is not on the allow list")
            self._make_room()
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            keep_alive(sock)
            if endpoint.tls is not None:
                link.start_tls(endpoint.tls)
            self._selector.register(link.sock, link.events, link)
        except (OSError, ValueError) as error:
            self.refused += 1
            log.warning("router %s refused: %s", link, error)
            link.sock.close()
            return
        self.accepted += 1
        self._links.add(link)
        self._review_at = min(self._review_at, link.progressed + options.stall_timeout)
        log.info("router %s connected", link)

    def _make_room(self) -> None:
        """At the limit, drop the oldest connection that has sent no query, or raise `PermissionError`."""
        wanted = self.options.max_connections
        if len(self._links) < (limit := connection_limit("rtr", wanted)):
            return
        reached = f"max_connections ({wanted}) is reached"
        if limit < wanted:
            reached = f"the limit on open files allows only {limit} routers"
        while silent := [link for link in self._links if link.session.version is None]:
            self._serve(oldest := min(silent, key=lambda link: link.reply_started))  # its query may be unread
            if oldest in self._links and oldest.session.version is None:
                self._drop(oldest, f"it has sent no query, and {reached}")
            if oldest not in self._links:
                return
        raise PermissionError(reached)

    def _send(self, link: RouterLink, reply: Reply) -> None:
        link.queue(reply)
        self._serve(link)

    def _serve(self, link: RouterLink) -> None:
        """Do what can be done for one router without waiting. Whatever goes wrong costs only that router."""
        if link not in self._links:
            return
        try:
            events = link.handshake() if link.handshaking else self._converse(link)
            if link.closing is not None and not link.sending:
                self._drop(link, link.closing)
                return
            if events != link.events:
                link.events = self._selector.modify(link.sock, events, link).events
        except (ConnectionResetError, BrokenPipeError):
            self._drop(link, _HUNG_UP)
        except OSError as error:
            self._drop(link, str(error))
        except Exception:
            log.exception("serving router %s failed", link)
            self._drop(link, "internal error")
        else:
            self._schedule(link)

    def _converse(self, link: RouterLink) -> int:
        """Input is only read once all before it is answered and sent, which bounds both buffers."""
        if link.postponed is not None and not link.sending:
            if link.postponed.done():
                link.queue(link.postponed.result())
                link.postponed = None
            elif not link.read():
                link.closing = _HUNG_UP
        for _ in range(_REPLIES_PER_TURN):
            link.write()
            if not link.idle:
                return selectors.EVENT_WRITE if link.sending else selectors.EVENT_READ
            if not self._answer(link):
                if not link.read():
                    link.closing = _HUNG_UP
                elif not self._answer(link):
                    return selectors.EVENT_READ
        self._backlog.add(link)
        return selectors.EVENT_READ

    def _answer(self, link: RouterLink) -> bool:
        edition = self.edition
        if (proper := link.session.next_reply(edition, self.options.timers, self._clock.now())) is None:
            return False
        reply, link.postponed = self._script.reply(proper)
        if link.postponed is not None:
            link.postponed.add_done_callback(self._wake)
        link.queue(reply)
        link.loading = edition.serial
        return True

    def _stalls_at(self, link: RouterLink) -> float:
        if link.postponed is not None or not (link.sending or link.session.expecting):
            return math.inf
        timeout = self.options.stall_timeout
        return min(
            link.progressed + timeout,
            link.reply_started + timeout * _WHOLE_REPLY_TIMEOUTS if link.sending else math.inf,
        )

    def _schedule(self, link: RouterLink) -> None:
        self._review_at = min(self._review_at, self._stalls_at(link))
        if link.postponed is not None and link.postponed.done() and not link.sending:
            self._backlog.add(link)
        if link.idle:
            self._notify_at = min(self._notify_at, link.session.notify_at(self.edition, self._clock.now()))

    def _review(self) -> None:
        """Look at every router: drop the stalled, notify those that are due, and note when to look again."""
        self._review_at = self._notify_at = math.inf
        edition, now, real_now = self.edition, self._clock.now(), monotonic()
        loading = sorted(
            (k for k in self._links if k.loading is not None), key=lambda link: -link.reply_started
        )
        kept = list(dict.fromkeys(link.loading for link in loading))[: _MAX_OLD_ENCODINGS + 1]
        for link in tuple(self._links):
            if real_now >= self._stalls_at(link):
                self._drop(link, "it has stalled", ErrorCode.TRANSPORT_FAILURE)
            elif link.loading is not None and link.loading not in kept:
                self._drop(link, "it is still loading a set that was replaced long ago")
            elif link.idle and now >= link.session.notify_at(edition, now):
                self._send(link, link.session.notify(edition, now))
            else:
                self._schedule(link)

    def _drop(self, link: RouterLink, reason: str, farewell: ErrorCode | None = None) -> None:
        self._selector.unregister(link.sock)
        link.close(b"" if farewell is None else link.session.farewell(farewell))
        self._links.remove(link)
        level = logging.INFO if reason in (_HUNG_UP, _CLOSING, _ON_REQUEST) else logging.WARNING
        log.log(level, "router %s disconnected: %s", link, reason)
