"""A client's connection to the admin channel, which carries one request at a time.

A request may change the config, so it is never sent twice. ZeroMQ's own reconnecting would do that, and is
therefore off. After any failure the connection is dropped, and the next request makes a new one. The error
says whether the request was certainly not sent, or may have been carried out.
"""

import errno
import itertools
import socket
import threading
from contextlib import suppress
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.errors import ClosedError, NotPairedError, NotRunningError, TransportError
from rpki_supervisor.remote.admin_keys import ClientKeys
from rpki_supervisor.remote.admin_wire import pack_request, unpack_reply
from rpki_supervisor.transports.failures import describe

_CONNECT_TIMEOUT = 10.0
_UNKNOWN = "if it was a change, read the revision to find out whether it was committed"


class Link:
    """Connects when first used, and again after the connection was lost. It never sends a request twice."""

    def __init__(self, address: str, keys: ClientKeys | None) -> None:
        self._address, self._keys = address, keys
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._sockets: tuple[zmq.Socket[bytes], zmq.Socket[bytes]] | None = None
        self.closed = False

    def call(self, operation: str, timeout: float, **arguments: Any) -> Any:
        request, number = pack_request(operation, arguments), next(self._numbers).to_bytes(8)
        with self._lock:
            if self.closed:
                raise ClosedError("the admin client is closed")
            deadline = monotonic() + timeout
            try:
                # Once connected, the monitor's only news is that the connection is gone.
                if self._sockets is None or self._sockets[1].poll(0):
                    self._disconnect()
                    self._connect(min(timeout, _CONNECT_TIMEOUT))
                reply = self._exchange(number, request, deadline)
            except BaseException:
                self._disconnect()
                raise
        return unpack_reply(reply)

    def another(self) -> "Link":
        return Link(self._address, self._keys)

    def close(self) -> None:
        self.closed = True
        with self._lock:
            self._disconnect()

    def _connect(self, timeout: float) -> None:
        if self._address.startswith("ipc://"):
            _probe(self._address)
        dealer: zmq.Socket[bytes] = zmq.Context().socket(zmq.DEALER)
        monitor = dealer.get_monitor_socket()
        self._sockets = dealer, monitor
        # libzmq must not reconnect by itself: it would deliver an old request to a new daemon.
        dealer.linger, dealer.reconnect_ivl, dealer.ipv6 = 0, 2**30, "[" in self._address
        if self._keys is not None:
            dealer.curve_serverkey, dealer.curve_secretkey = self._keys.server, self._keys.secret
            dealer.curve_publickey = zmq.curve_public(self._keys.secret)
        dealer.connect(self._address)
        deadline = monotonic() + timeout
        while monitor.poll(_milliseconds(deadline)):
            match recv_monitor_message(monitor)["event"]:
                case zmq.Event.HANDSHAKE_SUCCEEDED:
                    return
                case zmq.Event.CONNECT_RETRIED:
                    raise _not_running(self._address)
                case zmq.Event.HANDSHAKE_FAILED_AUTH:
                    who = "user" if self._keys is None else "key"
                    raise NotPairedError(f"this {who} is not paired with the daemon at {self._address}")
                case (
                    zmq.Event.HANDSHAKE_FAILED_PROTOCOL
                    | zmq.Event.HANDSHAKE_FAILED_NO_DETAIL
                    | zmq.Event.DISCONNECTED
                ):
                    if self._keys is None:
                        raise TransportError(f"what listens at {self._address} has hung up")
                    raise NotPairedError(
                        f"not paired: {self._address} is not the daemon that the key was made for"
                    )
        raise TransportError(f"no answer from {self._address} within {timeout:g} s")

    def _exchange(self, number: bytes, request: bytes, deadline: float) -> bytes:
        assert self._sockets is not None
        dealer, monitor = self._sockets
        with suppress(zmq.Again):  # the monitor will tell
            dealer.send_multipart([number, request], zmq.NOBLOCK)
        poller = zmq.Poller()
        poller.register(dealer, zmq.POLLIN)
        poller.register(monitor, zmq.POLLIN)
        while monotonic() < deadline:
            if self.closed:
                raise ClosedError(f"the admin client was closed during a request; {_UNKNOWN}")
            if not poller.poll(min(_milliseconds(deadline), 200)):
                continue
            # The news of a hang-up can overtake the last reply.
            if not dealer.poll(100):
                raise TransportError(f"the connection to {self._address} was lost; {_UNKNOWN}")
            frames = dealer.recv_multipart()
            if len(frames) == 2 and frames[0] == number:
                return frames[1]
        raise TimeoutError(f"no reply from {self._address} in time; {_UNKNOWN}")

    def _disconnect(self) -> None:
        if self._sockets is not None:
            (dealer, monitor), self._sockets = self._sockets, None
            dealer.disable_monitor()
            monitor.close(0)
            dealer.close(0)
            dealer.context.term()


def _milliseconds(deadline: float) -> int:
    return int(min(max(deadline - monotonic(), 0), 3600) * 1000) + 1


def _not_running(address: str) -> NotRunningError:
    return NotRunningError(f"the daemon is not running: nothing listens at {address}")


def _probe(address: str) -> None:
    """Raise an error that says why a local socket cannot be opened, which libzmq does not tell."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(address[6:])
        except BlockingIOError:
            return
        except PermissionError:
            raise NotPairedError(
                f"only its owner can open {address}; use that account, or pair a key"
            ) from None
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ECONNREFUSED, errno.ENOTSOCK):
                raise _not_running(address) from None
            raise TransportError(
                f"cannot open {address}: {describe(error) if error.errno else error}"
            ) from None
