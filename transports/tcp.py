"""Makes TCP connections that have a deadline, can be cancelled, and notice a dead peer.

A plain `connect` cannot be interrupted, and waits for each address of a name in turn. So the addresses are
tried side by side, and another thread can end the wait. An RTR session may be silent for an hour, so every
connection also gets keep-alive probes.
"""

import errno
import os
import selectors
import socket
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from itertools import chain, zip_longest
from typing import Any

from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.errors import TransportError
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.transports.cancel import Cancel
from rpki_supervisor.transports.failures import describe

# Seconds idle, seconds between probes, probes. macOS calls the first TCP_KEEPALIVE.
_IDLE, _INTERVAL, _PROBES = 50, 10, 5
_KEEP_ALIVE = {
    "TCP_KEEPIDLE": _IDLE,
    "TCP_KEEPALIVE": _IDLE,
    "TCP_KEEPINTVL": _INTERVAL,
    "TCP_KEEPCNT": _PROBES,
    # No probe is sent while data is unacknowledged, and retransmission alone takes a quarter of an hour.
    "TCP_USER_TIMEOUT": (_IDLE + _INTERVAL * _PROBES) * 1000,
}
# How long one address has to itself before the next is tried beside it (RFC 8305).
_HEAD_START = 0.25
_LONGEST_WAIT = 86400.0
# select() cannot watch a descriptor past 1023, and epoll would cost a descriptor of its own.
_Selector: type[selectors.BaseSelector] = getattr(selectors, "PollSelector", selectors.SelectSelector)

_Address = tuple[socket.AddressFamily, Any]


def keep_alive(sock: socket.socket) -> None:
    """Have the system find a dead peer within two minutes, and keep middleboxes from forgetting the flow."""
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        with suppress(OSError, AttributeError):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def shut_down(sock: socket.socket) -> None:
    """End the connection and wake every thread that waits on it. The descriptor stays open."""
    with suppress(OSError):
        # SSLSocket's own shutdown drops the TLS layer, and the next read would return ciphertext.
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def wait_until_ready(
    socks: Iterable[socket.socket], *, write: bool, deadline: float, cancel: Cancel | None = None
) -> list[socket.socket]:
    """Block until some of `socks` are ready, and return them: none at the deadline. Raises `Cancelled`."""
    with ExitStack() as stack:
        selector = stack.enter_context(_Selector())
        for sock in socks:
            selector.register(sock, selectors.EVENT_WRITE if write else selectors.EVENT_READ, sock)
        if cancel is not None:
            bell, button = map(stack.enter_context, socket.socketpair())
            selector.register(bell, selectors.EVENT_READ)
            stack.enter_context(cancel.waking(lambda: shut_down(button)))
        while True:
            ready = selector.select(min(deadline - monotonic(), _LONGEST_WAIT))
            if cancel is not None:
                cancel.check()
            if ready or monotonic() >= deadline:
                return [key.data for key, _ in ready]


def open_tcp(host: str, port: int, deadline: float, cancel: Cancel) -> socket.socket:
    """Connect to the first address of `host` that answers, and return a blocking socket.

    `deadline` is on the scale of `monotonic`. Raises `TransportError`, with the cause for each address.
    The name look-up is the one step that neither the deadline nor `cancel` can interrupt.
    """
    cancel.check()
    addresses = _resolve(host, port)
    cancel.check()
    causes = {address[0]: "timed out" for _, address in addresses}
    sock = _race(addresses, deadline, cancel, causes)
    if sock is None:
        listed = "; ".join(why if ip == host else f"{ip}: {why}" for ip, why in causes.items())
        raise TransportError(f"cannot connect to {printable(host)} port {port}: {printable(listed)}")
    sock.setblocking(True)
    keep_alive(sock)
    with suppress(OSError):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def _resolve(host: str, port: int) -> list[_Address]:
    """The addresses in the system's order, but with the families taking turns, since one may be broken."""
    try:
        # Given text, it would import the IDNA codec first, which an ASCII name does not need.
        found = socket.getaddrinfo(host.encode() if host.isascii() else host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "not a valid host name"
        raise TransportError(f"cannot resolve {printable(host)}: {cause}") from None
    families: dict[int, list[_Address]] = {}
    for family, _, _, _, address in found:
        families.setdefault(family, []).append((family, address))
    return [address for address in chain(*zip_longest(*families.values())) if address]


def _race(
    addresses: list[_Address], deadline: float, cancel: Cancel, causes: dict[str, str]
) -> socket.socket | None:
    trying: dict[socket.socket, str] = {}
    try:
        while (addresses or trying) and monotonic() < deadline:
            if addresses:
                family, address = addresses.pop(0)
                try:
                    trying[_begin(family, address)] = address[0]
                except OSError as error:
                    causes[address[0]] = describe(error)
                    continue
            until = min(deadline, monotonic() + _HEAD_START) if addresses else deadline
            for sock in wait_until_ready(trying, write=True, deadline=until, cancel=cancel):
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                ip = trying.pop(sock)
                if not code:
                    return sock
                sock.close()
                causes[ip] = os.strerror(code).lower()
        return None
    finally:
        for sock in trying:
            sock.close()


def _begin(family: socket.AddressFamily, address: Any) -> socket.socket:
    sock = socket.socket(family, socket.SOCK_STREAM)
    sock.setblocking(False)
    code = sock.connect_ex(address)
    if code not in (0, errno.EINPROGRESS, errno.EWOULDBLOCK):
        sock.close()
        raise OSError(code, os.strerror(code))
    return sock


def listen_on(host: str, port: int) -> socket.socket:
    """A listening socket. Raises `TransportError`."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise TransportError(f"cannot listen on {host} port {port}: {describe(error)}") from error
