"""The connections to the admin channel, of which only a bounded number are open.

Left to itself, libzmq accepts connections without limit and before any key is checked, and it aborts the
process if it then runs out of descriptors. It cannot be given a connection that is already open either. So
we accept each one, give it a ZeroMQ socket of its own, and relay the bytes between the two.

- libzmq never listens. It only connects, once, to a listener that exists for that moment.
- The relay does not look at the bytes, so CURVE still runs from the client to libzmq.
- The two relay threads of a connection never touch its ZeroMQ socket, which belongs to the admin thread.
"""

import itertools
import logging
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import zmq

from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.concurrency.threads import start_thread
from rpki_supervisor.remote.admin_listener import LOCAL, REMOTE, AdminListener
from rpki_supervisor.remote.admin_wire import MAX_REQUEST_BYTES
from rpki_supervisor.transports.descriptors import ConnectionTable, connection_limit
from rpki_supervisor.transports.failures import describe
from rpki_supervisor.transports.tcp import keep_alive, shut_down

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
_DESCRIPTORS_EACH = 4
"""The client's socket, both ends of the relay's, and one that every ZeroMQ socket has."""
_LINGER_SECONDS = 0.3
_CONNECT_SECONDS = 5.0
_numbers = itertools.count()


class AdminConnection:
    """One client. Its requests arrive at `router`. `on_end` is called, on any thread, once it has ended."""

    def __init__(
        self,
        client: socket.socket,
        address: object,
        listener: AdminListener,
        context: "zmq.Context[zmq.Socket[bytes]]",
        on_end: Callable[[], None],
    ) -> None:
        self.listener, self.ended = listener, False
        self._client, self._on_end = client, on_end
        self._threads: list[threading.Thread] = []
        with ExitStack() as undo:
            undo.enter_context(client).setblocking(True)
            kind = LOCAL if listener.secret is None else REMOTE
            self.domain = b"%b %d %b" % (kind, next(_numbers), _peer_of(client, address).encode())
            """How the authenticator is told which connection is asking, and from where."""
            self.router = router = undo.enter_context(context.socket(zmq.ROUTER))
            router.linger, router.reconnect_ivl = int(_LINGER_SECONDS * 1000), -1
            router.maxmsgsize, router.rcvhwm, router.sndhwm = MAX_REQUEST_BYTES, 8, 8
            # Without these two, libzmq admits every key while no authenticator answers.
            router.zap_domain = self.domain
            router.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)
            if listener.secret is not None:
                router.curve_secretkey, router.curve_server = listener.secret, True
            self._inner = _connected(router, listener)
            undo.callback(self.close)
            for sock in (client, self._inner) if listener.secret else ():
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                keep_alive(sock)
            for relay in self._relay_requests, self._relay_replies:
                thread = start_thread("admin-relay", relay)
                self._threads.append(thread)
            undo.pop_all()

    def close(self, patience: float = 0) -> None:
        """Hang up, after waiting up to `patience` seconds for replies that are on their way out."""
        self.router.close()
        if self._threads:
            self._threads[-1].join(patience)
        for sock in self._client, self._inner:
            shut_down(sock)
        for thread in self._threads:
            thread.join()
        for sock in self._client, self._inner:
            sock.close()

    def _relay_requests(self) -> None:
        _copy(self._client, self._inner)
        with suppress(OSError):
            self._inner.shutdown(socket.SHUT_WR)

    def _relay_replies(self) -> None:
        _copy(self._inner, self._client)
        self.ended = True
        self._on_end()


class AdminConnections:
    """All the connections of one server. It is for the admin thread."""

    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]", wake: Callable[[], None]) -> None:
        self._context, self._wake = context, wake
        limit = connection_limit("admin", MAX_CONNECTIONS * _DESCRIPTORS_EACH) // _DESCRIPTORS_EACH
        self._table = ConnectionTable[AdminConnection](max(limit, 2))

    def __iter__(self) -> Iterator[AdminConnection]:
        return iter(self._table)

    def accept(self, listener: AdminListener) -> bool:
        """Take one waiting client, and drop another if there are too many. False if resources are short."""
        try:
            connection = AdminConnection(*listener.sock.accept(), listener, self._context, self._wake)
        except (BlockingIOError, ConnectionError):
            return True
        except (OSError, RuntimeError, zmq.ZMQError) as error:
            log.warning("cannot accept an admin client: %s", describe(error))
            return False
        self._table.note(connection, busy=False)
        for evicted in self._table.evict():
            evicted.close()
        return True

    def note_admitted(self, domain: bytes) -> None:
        """A client that has proved who it is outlasts those that have not."""
        for connection in self._table:
            if connection.domain == domain:
                self._table.note(connection, busy=True)

    def close(self, which: Callable[[AdminConnection], bool]) -> None:
        """Close those that `which` picks. Blocks briefly, so that their last replies are delivered."""
        closing, deadline = list(filter(which, self._table)), monotonic() + _LINGER_SECONDS
        for connection in closing:
            connection.router.close()
        for connection in closing:
            self._table.discard(connection)
            connection.close(max(deadline - monotonic(), 0))


def _peer_of(client: socket.socket, address: object) -> str:
    """An IP address; or for a local client `uid:pid`, where the system tells."""
    if isinstance(address, tuple):
        return str(address[0])
    if not hasattr(socket, "SO_PEERCRED"):
        return ""
    pid, uid, _ = struct.unpack("iII", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return f"{uid}:{pid or 'unknown'}"


def _connected(router: "zmq.Socket[bytes]", listener: AdminListener) -> socket.socket:
    """Have `router` connect to us, by a way that is as private as `listener`, and return our end."""
    with ExitStack() as stack:
        if listener.secret is None:
            path = Path(listener.address.removeprefix("ipc://")).with_name(f".{secrets.token_hex(4)}")
            server, address = stack.enter_context(socket.socket(socket.AF_UNIX)), f"ipc://{path}"
            server.bind(str(path))
            stack.callback(path.unlink)
            path.chmod(0o600)
            server.listen()
        else:
            server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        server.settimeout(_CONNECT_SECONDS)
        router.connect(address)
        inner, _ = server.accept()
    inner.setblocking(True)
    return inner


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(2**18):
            target.sendall(data)
