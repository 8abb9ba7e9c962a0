"""The cache's end of RTR over SSH. Importing this module imports paramiko.

The RTR listener serves every router from one thread and must never wait, but paramiko can only block. So each
SSH connection gets a `Gateway`, whose threads copy bytes between the SSH channel and a local pair of sockets.
The listener treats its end of the pair like any TCP connection, with the same limits and timeouts.

- No byte reaches the listener before the router has logged in and asked for the `rpki-rtr` subsystem.
- A router gets one session and that one subsystem. It gets no shell, command, terminal or forwarding.
- A gateway's threads end soon after `close`, whatever the router does.
"""

import hmac
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import paramiko
from paramiko.common import (
    AUTH_FAILED,
    AUTH_SUCCESSFUL,
    OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED,
    OPEN_SUCCEEDED,
)

from rpki_supervisor.config.schema.secret import Secret
from rpki_supervisor.config.schema.service import RtrService
from rpki_supervisor.model.concurrency.threads import start_thread
from rpki_supervisor.model.errors import refusal
from rpki_supervisor.transports.failures import BadSetting, bad_file, read_setting
from rpki_supervisor.transports.ssh.channel_stream import describe_ssh_error
from rpki_supervisor.transports.ssh.known_hosts import PublicKey, authorized_keys
from rpki_supervisor.transports.ssh.login import private_key
from rpki_supervisor.transports.ssh.paramiko_setup import SUBSYSTEM, set_up
from rpki_supervisor.transports.tcp import shut_down

_LINGER = 3.0
"""Seconds that a router has to take the last bytes and hang up. OpenSSH loses bytes if we do so first."""
_LOGIN_BYTES = 1 << 18
"""What a router may send before it has logged in. paramiko itself would buffer a packet of any size."""
_CHUNK = 1 << 17
_LOST = OSError, EOFError, paramiko.SSHException


@dataclass(frozen=True, repr=False)
class SshAccess:
    """The key that we show to routers, and what a router must show to get in. Any user name will do."""

    host_key: paramiko.PKey
    keys: frozenset[PublicKey]
    password: Secret | None

    @classmethod
    def load(cls, service: RtrService) -> "SshAccess":
        """Read the files as they are now. Blocks on the disk, and raises `ConfigurationError`."""
        assert service.host_key_file is not None
        try:
            text = read_setting(("host_key_file",), service.host_key_file)
            host_key = private_key(text, None, if_encrypted="is encrypted, and a host key must not be")
            if isinstance(host_key, str):
                raise bad_file(("host_key_file",), service.host_key_file, host_key)
            file = service.authorized_keys_file
            keys = frozenset() if file is None else authorized_keys(("authorized_keys_file",), file)
        except BadSetting as error:
            raise refusal(("service", "rtr", *error.path), error.reason) from None
        return cls(host_key, keys, service.ssh_password)


class _RouterSocket(socket.socket):
    """The TCP connection as paramiko sees it. Only the gateway frees it, when no thread uses it."""

    logging_in = True
    _received = 0
    _unsent = b""

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        if not self.logging_in:
            return super().recv(size, flags)
        if self._received + size > _LOGIN_BYTES:
            raise paramiko.SSHException("it sent too much before it logged in")
        self._flush()
        data = super().recv(size, flags)
        self._received += len(data)
        return data

    def send(self, data: Any, flags: int = 0, /) -> int:
        """During the login, messages are gathered and sent in one piece when it is the router's turn.

        libssh, which RTRlib and FRR use, gives up on an RSA key unless the list of our signature algorithms
        arrives together with the end of the key exchange.
        """
        if not self.logging_in:
            return super().send(data, flags)
        self._unsent += data
        return len(data)

    def _flush(self) -> None:
        data, self._unsent = self._unsent, b""
        if data:
            self.sendall(data)

    def settimeout(self, value: float | None, /) -> None:
        """paramiko would poll ten times a second. The listener has the timeouts, and `close` wakes a read."""
        super().settimeout(None)

    def close(self) -> None:
        with suppress(OSError):
            self._flush()
        shut_down(self)


class _Transport(paramiko.Transport):
    """A transport that tells its gateway when it has ended, on its own thread."""

    def __init__(self, sock: _RouterSocket, gateway: "Gateway") -> None:
        super().__init__(sock)
        self._gateway = gateway

    def run(self) -> None:
        try:
            with suppress(Exception):
                super().run()
        finally:
            self._gateway.clean_up()


class Gateway(paramiko.ServerInterface):
    """One router's SSH connection. It takes over `sock`, and no method but `join` blocks."""

    def __init__(self, sock: socket.socket, access: SshAccess) -> None:
        self.failure: str | None = None
        """Why the router never got as far as RTR. It is set before `socket` reports the end of the stream."""
        self._access = access
        self._refused: str | None = None
        self._has_session = False
        self._channel: paramiko.Channel | None = None
        self._copiers: list[threading.Thread] = []
        self._closing, self._ended = threading.Event(), threading.Event()
        self._freeing = threading.Lock()
        self.socket, self._inner = socket.socketpair()
        """The listener's end, which the listener closes."""
        self._wire = _RouterSocket(fileno=sock.detach())
        try:
            self._transport = _Transport(self._wire, self)
            set_up(self._transport)
            self._transport.handshake_timeout = 3600
            self._transport.add_server_key(access.host_key)
            self._transport.start_server(threading.Event(), self)
        except BaseException:
            self.socket.close()
            self._free()
            raise

    @property
    def running(self) -> bool:
        return self._transport.is_alive()

    def close(self, *, at_once: bool) -> None:
        """End the connection. Unless `at_once`, what was written to `socket` is delivered first."""
        self._closing.set()
        if at_once or self._channel is None:
            with self._freeing:
                shut_down(self._wire)
        else:
            self._channel.in_buffer.close()

    def join(self, timeout: float) -> None:
        self._transport.join(timeout)

    def get_allowed_auths(self, username: str) -> str:
        methods = {"publickey": self._access.keys, "password": self._access.password is not None}
        return ",".join(name for name, offered in methods.items() if offered)

    def check_auth_publickey(self, username: str, key: paramiko.PKey) -> int:
        """paramiko verifies the signature afterwards."""
        shown = PublicKey.of(key.get_name(), key.asbytes())
        if shown in self._access.keys:
            return AUTH_SUCCESSFUL
        self._refused = f"its key {shown.fingerprint} is not in authorized_keys_file"
        return AUTH_FAILED

    def check_auth_password(self, username: str, password: str | bytes) -> int:
        ours, given = self._access.password, password.encode() if isinstance(password, str) else password
        if ours is not None and hmac.compare_digest(given, ours.reveal().encode()):
            return AUTH_SUCCESSFUL
        self._refused = "its password is wrong" if ours is not None else "ssh_password is not set"
        return AUTH_FAILED

    def check_channel_request(self, kind: str, chanid: int) -> int:
        if kind != "session" or self._has_session:
            return OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED
        self._has_session = True
        return OPEN_SUCCEEDED

    def check_channel_subsystem_request(self, channel: paramiko.Channel, name: str) -> bool:
        if name != SUBSYSTEM or self._channel is not None:
            return False
        self._wire.logging_in = False
        for copy in self._copy_replies, self._copy_queries:
            copier = start_thread("ssh-copier", copy, channel)
            self._copiers.append(copier)
        self._channel = channel
        return True

    def _copy_replies(self, channel: paramiko.Channel) -> None:
        with suppress(*_LOST):
            while data := self._inner.recv(_CHUNK):
                channel.sendall(data)
            channel.send_exit_status(0)
            channel.close()
            return
        shut_down(self._inner)

    def _copy_queries(self, channel: paramiko.Channel) -> None:
        with suppress(*_LOST):
            while data := channel.recv(_CHUNK):
                self._inner.sendall(data)
            # The listener answers what it has received, and then closes.
            self._inner.shutdown(socket.SHUT_WR)
        self._closing.wait()
        self._ended.wait(_LINGER)
        shut_down(self._wire)

    def clean_up(self) -> None:
        """Runs last on the transport's thread."""
        try:
            self.failure = None if self._channel is not None else self._explain()
        finally:
            self._closing.set()
            self._ended.set()
            for sock in self._wire, self._inner:
                shut_down(sock)
            if self._channel is not None:
                self._channel.in_buffer.close()
            for copier in self._copiers:
                copier.join()
            # A handshake that was cut short leaves its timer thread running.
            self._transport.packetizer.complete_handshake()
            self._free()

    def _explain(self) -> str | None:
        if self._transport.authenticated:
            return f"it logged in over SSH, but did not ask for the subsystem {SUBSYSTEM}"
        if self._refused is not None:
            return f"SSH login failed: {self._refused}"
        error = self._transport.get_exception()
        return None if error is None else f"SSH handshake failed: {describe_ssh_error(error)}"

    def _free(self) -> None:
        with self._freeing:
            self._inner.close()
            socket.socket.close(self._wire)
