"""A paramiko channel as a `Stream`.

Closing a channel sends a message, so it can block. To abort a stream at once, the TCP connection underneath
is shut down instead, which also ends the connections to any jump hosts.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import suppress

import paramiko

from rpki_supervisor.model.errors import TransportError
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.transports.cancel import Cancelled
from rpki_supervisor.transports.failures import describe
from rpki_supervisor.transports.stream import READ_SIZE, WRITE_TIMEOUT, watchdog, write_timed_out
from rpki_supervisor.transports.tcp import keep_alive, shut_down

_JOIN_TIMEOUT = 0.5


def describe_ssh_error(error: BaseException) -> str:
    """The cause of a failure inside paramiko, whose own messages hold no credential."""
    if isinstance(error, EOFError) or isinstance(error.__context__, EOFError):
        return "the peer closed the connection"
    if isinstance(error, paramiko.SSHException) and not isinstance(error, paramiko.ProxyCommandFailure):
        return printable(str(error))
    return describe(error)


def end_transport(transport: paramiko.Transport) -> None:
    """Close an SSH connection and its socket, whether or not it is active, and wait for its threads."""
    for close in (transport.close, transport.sock.close):
        with suppress(Exception):
            close()
    if transport.is_alive():
        transport.join(_JOIN_TIMEOUT)
    # A handshake that was cut short leaves its timer thread running.
    transport.packetizer.complete_handshake()


def _carriers(channel: paramiko.Channel) -> Iterator[paramiko.Transport]:
    """The channel's connection, then that of each jump host that it runs through."""
    link: object = channel
    while isinstance(link, paramiko.Channel):
        transport = link.get_transport()
        yield transport
        link = transport.sock


class ChannelStream:
    """A stream over a channel. It owns the channel and every SSH connection that carries it."""

    def __init__(self, channel: paramiko.Channel, write_timeout: float = WRITE_TIMEOUT) -> None:
        channel.settimeout(None)
        self._channel = channel
        self._transports = list(_carriers(channel))
        self._write_timeout = write_timeout
        self._aborted = False
        self._aborting = threading.Lock()
        self._wire = self._transports[-1].sock
        if isinstance(self._wire, socket.socket):
            keep_alive(self._wire)

    def read(self) -> bytes:
        error: BaseException | None = None
        try:
            data = b"" if self._aborted else self._channel.recv(READ_SIZE)
        except (OSError, EOFError, paramiko.SSHException) as failure:
            # A read also sends, to open the window again.
            data, error = b"", failure
        if data or self._aborted:
            return data
        for transport in self._transports:
            cause = transport.get_exception()
            if cause is not None and not isinstance(cause, EOFError):
                error = cause
        if error is None or isinstance(error, EOFError):
            return b""
        raise TransportError(f"SSH connection lost: {describe_ssh_error(error)}")

    def write(self, data: bytes) -> None:
        # The channel's own timeout would apply to reads too, and not to a full socket.
        with watchdog(self._write_timeout, self.abort) as expired:
            try:
                self._channel.sendall(data)
            except (OSError, EOFError):
                pass
            except paramiko.SSHException as error:
                raise TransportError(f"SSH connection lost: {describe_ssh_error(error)}") from None
        if expired.is_set():
            raise write_timed_out(self._write_timeout)
        if self._aborted:
            raise Cancelled("cancelled")

    def abort(self) -> None:
        # Channel.close sends a message, so it can block. Cutting the wire ends every layer above it.
        with self._aborting:
            if not self._aborted:
                self._aborted = True
                if isinstance(self._wire, socket.socket):
                    shut_down(self._wire)
                else:
                    self._transports[-1].packetizer.close()
                self._channel.in_buffer.close()

    def close(self) -> None:
        self.abort()
        for transport in reversed(self._transports):
            end_transport(transport)
