"""A real RTR cache on loopback that a test can script.

It is the daemon's own listener, so tests meet real sockets and real protocol behaviour. All that lets a test
delay, replace or observe a reply is in the subclasses here, and none of it is in the listener.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, Any, Self

from rpki_supervisor.config.schema.client import RtrSource
from rpki_supervisor.model.concurrency.closing import Closing
from rpki_supervisor.model.records import Aspa, RouterKey, Vrp
from rpki_supervisor.model.session import Timers
from rpki_supervisor.model.status import RouterInfo
from rpki_supervisor.model.tables.dataset import Dataset, Delta, Payload, Record
from rpki_supervisor.rtr import pdu as pdus
from rpki_supervisor.rtr.router_session import Query, Reply, RouterSession
from rpki_supervisor.rtr.serials import EncodedSerial
from rpki_supervisor.transports.routers.listener import HUNG_UP, ListenAddress, ListenerOptions, RtrListener
from rpki_supervisor.transports.routers.router_link import RouterLink

if TYPE_CHECKING:
    from ssl import SSLContext

_Rewrite = Callable[[Reply], tuple[Reply, Future[Reply] | None]]


class Hold:
    """A response that stops part-way. As a context manager, it is released on the way out."""

    def __init__(self, after: int) -> None:
        self._after = after
        self._reached = threading.Event()
        self._lock = threading.Lock()
        self._released = False
        self._rest = Reply()
        self._later: Future[Reply] = Future()

    def wait(self, timeout: float = 10) -> None:
        """Block until a query has arrived and is being held. Raises `TimeoutError`."""
        if not self._reached.wait(timeout):
            raise TimeoutError(f"no query reached the cache within {timeout:g} s")

    def release(self) -> None:
        """Send the rest, as it was when the query arrived. Before any query, this calls the hold off."""
        with self._lock:
            if not self._released:
                self._released = True
                self._later.set_result(self._rest)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _split(self, reply: Reply) -> tuple[Reply, Future[Reply] | None]:
        with self._lock:
            if self._released:
                return reply, None
            data = memoryview(b"".join(reply.parts))
            self._rest = replace(reply, parts=(data[self._after :],))
        self._reached.set()
        return Reply((data[: self._after],)), self._later


class _Script:
    """What the test has asked for and what it can observe. It outlasts `stop` and `restart`."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.queries: list[Query] = []
        self.rewrites: deque[_Rewrite] = deque()

    def progressed(self) -> None:
        with self.changed:
            self.changed.notify_all()


class _ScriptedSession(RouterSession):
    """A session whose replies the script can replace, or hold back in part."""

    def __init__(self, script: _Script, wake: Callable[..., None]) -> None:
        super().__init__(notify_interval=0)
        self._script, self._wake = script, wake
        self._rest: Future[Reply] | None = None

    def next_reply(
        self, current: EncodedSerial, timers: Timers, now: float, *, hold: bool = False
    ) -> Reply | None:
        if self._rest is not None:
            if not self._rest.done():
                return None
            rest, self._rest, self.waiting = self._rest.result(), None, False
            return rest
        reply = super().next_reply(current, timers, now, hold=hold)
        if reply is not None and reply.query is not None:
            self._script.queries.append(reply.query)
            if self._script.rewrites:
                reply, self._rest = self._script.rewrites.popleft()(reply)
        if self._rest is not None:
            self.waiting = True
            self._rest.add_done_callback(self._wake)
        return reply

    def farewell(self, code: pdus.ErrorCode) -> bytes:
        return b"" if self.waiting else super().farewell(code)


class _ScriptedListener(RtrListener):
    """The daemon's listener with scripted sessions, and with ways for a test to act on its connections."""

    def __init__(
        self, address: ListenAddress, options: ListenerOptions, current: EncodedSerial, script: _Script
    ) -> None:
        self._script = script
        self._jobs: deque[tuple[Callable[[RouterLink], None], threading.Event]] = deque()
        super().__init__([address], options, current=current)

    def drop_routers(self) -> None:
        self._for_each_router(lambda link: self._drop(link, HUNG_UP))

    def broadcast(self, data: bytes) -> None:
        def send(link: RouterLink) -> None:
            if link.idle and not link.session.waiting:
                self._send(link, Reply((data,)))

        self._for_each_router(send)

    def _for_each_router(self, action: Callable[[RouterLink], None]) -> None:
        """Run `action` on the listener's thread, and wait for that."""
        self._jobs.append((action, done := threading.Event()))
        self._wake()
        while not done.wait(0.05) and self._thread.is_alive():
            pass

    def _new_session(self) -> RouterSession:
        return _ScriptedSession(self._script, self._wake)

    def _turn(self) -> None:
        super()._turn()
        while self._jobs:
            action, done = self._jobs.popleft()
            for link in tuple(self._links):
                action(link)
            done.set()
        self._script.progressed()


class RtrCache(Closing):
    """Serves records on 127.0.0.1 from construction until `close`. It is the daemon's own RTR server.

    Unlike that, it notifies routers of every change at once, and sends the timers as they are given,
    in range or not. `hold`, `reply_with` and `reply_with_error` each apply to one query, in the order
    of the calls. Raises `TransportError` if `port` is taken.
    """

    host = "127.0.0.1"

    def __init__(
        self,
        vrps: Iterable[Vrp] = (),
        router_keys: Iterable[RouterKey] = (),
        aspas: Iterable[Aspa] = (),
        *,
        max_version: int = pdus.HIGHEST_VERSION,
        port: int = 0,
        session_id: int | None = None,
        refresh: int = 3600,
        retry: int = 600,
        expire: int = 7200,
        ssl_context: "SSLContext | None" = None,
    ) -> None:
        if max_version not in range(pdus.HIGHEST_VERSION + 1):
            raise ValueError(f"max_version must be 0, 1 or 2, not {max_version!r}")
        self.port = port
        self.records = Payload(vrps, router_keys, aspas).dataset()
        """What is served, or would be after `no_data`."""
        timers = Timers(int(refresh), int(retry), int(expire))
        self._options = ListenerOptions(max_version=max_version, timers=timers)
        self._tls = ssl_context
        self._script = _Script()
        self._earlier_connections = 0
        self._listen(self._new_session(session_id))

    @property
    def url(self) -> str:
        """The location to give `ClientConfig.of` or `--source`."""
        return f"{'rtr+tls' if self._tls else 'rtr'}://{self.host}:{self.port}"

    def source(self, id: str = "cache", **fields: Any) -> RtrSource:
        """A source that points here. `fields` are those of `RtrSource`."""
        return RtrSource(**{"id": id, "host": self.host, "port": self.port, **fields})

    @property
    def session_id(self) -> int:
        """The session id of the highest version. Each lower version has the id before."""
        return self._listener.current.session_id

    @property
    def serial(self) -> int:
        """Starts at 1, and rises with each change of the records."""
        return self._listener.current.serial

    @property
    def connections(self) -> int:
        """How many connections were accepted so far."""
        return self._earlier_connections + self._listener.accepted

    @property
    def queries(self) -> list[Query]:
        """Every query so far, with its `version`, `session_id`, `serial`, and whether it is a `reset`."""
        return list(self._script.queries)

    @property
    def routers(self) -> tuple[RouterInfo, ...]:
        """The clients connected now."""
        return self._listener.routers()

    def wait_for(self, predicate: Callable[[Self], object], timeout: float = 10) -> None:
        """Block until `predicate(cache)` holds, trying it whenever the cache acts. Raises `TimeoutError`."""
        with self._script.changed:
            if not self._script.changed.wait_for(lambda: predicate(self), timeout):
                seen = f"{self.connections} connections, last queries {self.queries[-3:]}"
                raise TimeoutError(f"the cache did not get there within {timeout:g} s: {seen}")

    def set(
        self,
        vrps: Iterable[Vrp] | None = None,
        router_keys: Iterable[RouterKey] | None = None,
        aspas: Iterable[Aspa] | None = None,
    ) -> None:
        """Replace the classes that are given, and end `no_data`."""
        given = Payload(vrps, router_keys, aspas).dataset()
        self._serve(Dataset.of_tables(self.records.tables() | given.tables()))

    def update(self, add: Iterable[Record] = (), remove: Iterable[Record] = ()) -> None:
        """Remove and add records of any class. An ASPA replaces that of its customer."""
        self._serve(self.records.apply(Delta(Dataset.of(add), Dataset.of(remove))))

    def no_data(self) -> None:
        """Answer queries with No Data Available until the next `set` or `update`."""
        self._listener.publish(None)

    def hold(self, after: int = -1) -> Hold:
        """Send only `after` bytes of the next response until it is released; negative counts from its end."""
        hold = Hold(after)
        self._script.rewrites.append(hold._split)
        return hold

    def reply_with(self, data: bytes, *, close: bool = False) -> None:
        """Answer the next query with these bytes, and then perhaps hang up."""
        self._script.rewrites.append(lambda _: (Reply((data,), "scripted" if close else None), None))

    def reply_with_error(self, code: int, text: str = "") -> None:
        """Answer the next query with an Error Report, and hang up unless it is No Data Available."""

        def rewrite(proper: Reply) -> tuple[Reply, None]:
            assert proper.query is not None
            report = pdus.error_report(min(proper.query.version, self._options.max_version), code, text)
            return Reply((report,), None if code == pdus.ErrorCode.NO_DATA_AVAILABLE else "scripted"), None

        self._script.rewrites.append(rewrite)

    def send(self, data: bytes) -> None:
        """Send raw bytes, unasked, to every client that is not being sent a response."""
        self._listener.broadcast(data)

    def drop_connections(self) -> None:
        """Hang up on every client, and go on listening."""
        self._listener.drop_routers()

    def stop(self, *, flush: bool = False) -> None:
        """Hang up and stop listening, as if killed. With `flush`, version 2 clients get Cache Shutdown."""
        self._listener.close(pdus.ErrorCode.CACHE_SHUTDOWN if flush else None)
        self._running = False
        self._script.progressed()

    def start(self) -> None:
        """Listen again on the same port, with the same session and history. Raises `TransportError`."""
        if not self._running:
            self._listen_again(self._listener.current)

    def restart(self) -> None:
        """Stop, and start with a new session id and no history."""
        self.stop()
        self._listen_again(self._new_session((self.session_id + pdus.HIGHEST_VERSION + 1) % 2**16))

    def close(self) -> None:
        """Hang up and stop listening. Blocks until its thread has ended; may be called again."""
        self.stop()

    def _serve(self, records: Dataset) -> None:
        self.records = records
        self._listener.publish(records)

    def _new_session(self, session_id: int | None) -> EncodedSerial:
        return EncodedSerial.blank(self._options.max_version, session_id, 1).successor(
            self.records, inf, keep=0
        )

    def _listen_again(self, current: EncodedSerial) -> None:
        earlier = self.connections
        self._listen(current)
        self._earlier_connections = earlier
        self._script.progressed()

    def _listen(self, current: EncodedSerial) -> None:
        address = ListenAddress(self.host, self.port, self._tls)
        self._listener = _ScriptedListener(address, self._options, current, self._script)
        self.port = self._listener.addresses[0][1]
        self._running = True
