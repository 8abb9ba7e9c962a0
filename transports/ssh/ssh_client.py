"""RTR over SSH. Importing this module imports paramiko.

A bare `Transport` is used, not `SSHClient`: it knows nothing of agents, `~/.ssh` or the local user.
"""

import socket
import threading
from dataclasses import replace

import paramiko

from rpki_supervisor.config.schema.client import Ssh
from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.errors import TransportError
from rpki_supervisor.transports.cancel import Cancel
from rpki_supervisor.transports.ssh.channel_stream import ChannelStream, describe_ssh_error, end_transport
from rpki_supervisor.transports.ssh.known_hosts import PublicKey, TrustedKeys, trusted_keys
from rpki_supervisor.transports.ssh.login import Login, NoSecondTry, gather_login, log_in
from rpki_supervisor.transports.ssh.paramiko_setup import SUBSYSTEM, set_up
from rpki_supervisor.transports.stream import watchdog
from rpki_supervisor.transports.tcp import open_tcp, shut_down


class _UnknownHostKey(TransportError):
    def __init__(self, shown: PublicKey, trusted: TrustedKeys) -> None:
        revoked = shown.fingerprint in trusted.revoked
        verdict = "is revoked in ssh.known_hosts" if revoked else "is not in ssh.known_hosts or ssh.host_keys"
        super().__init__(f"SSH host key refused: the server's {shown.kind} key {shown.fingerprint} {verdict}")
        self.kind = shown.kind


def open_ssh(host: str, port: int, ssh: Ssh, deadline: float, cancel: Cancel) -> ChannelStream:
    """Verify the server, log in and start the subsystem, all by `deadline`. Raises `TransportError`."""
    trusted = trusted_keys(ssh, host, port)
    login = gather_login(ssh)
    refused: list[_UnknownHostKey] = []
    while True:
        attempt = _SshConnection(open_tcp(host, port, deadline, cancel), deadline)
        try:
            return attempt.run(trusted, {error.kind for error in refused}, login, cancel)
        except _UnknownHostKey as error:
            # A server shows one key per connection, and a fingerprint does not say which type to ask for.
            if "" not in trusted.kinds() or any(error.kind == earlier.kind for earlier in refused):
                raise
            refused.append(error)
        except NoSecondTry:
            login = replace(login, key=None)
        except TransportError:
            if refused and not attempt.verified:
                raise refused[0] from None
            raise


def _kind(algorithm: str) -> str:
    return "ssh-rsa" if algorithm.startswith("rsa-") else algorithm


def _choose_key_types(transport: paramiko.Transport, wanted: set[str], refused: set[str]) -> None:
    options = transport.get_security_options()
    # Types that we hold no key of stay, last, so that the error can show the key that the server has.
    untried = [name for name in options.key_types if _kind(name) not in refused]
    options.key_types = sorted(untried, key=lambda name: _kind(name) not in wanted)


class _SshConnection:
    """One connection, from an open socket to the subsystem."""

    def __init__(self, sock: socket.socket, deadline: float) -> None:
        self._sock = sock
        self._seconds = min(max(deadline - monotonic(), 0), threading.TIMEOUT_MAX - 1)
        self._channel: paramiko.Channel | None = None
        self._step = "handshake"
        self.verified = False
        transport = self._transport = paramiko.Transport(sock)
        set_up(transport)
        # One watchdog covers every step; paramiko's own limits must not come first.
        transport.banner_timeout = transport.handshake_timeout = transport.auth_timeout = self._seconds + 1

    def run(self, trusted: TrustedKeys, refused: set[str], login: Login, cancel: Cancel) -> ChannelStream:
        try:
            with cancel.waking(self._abort), watchdog(self._seconds, self._abort) as expired:
                try:
                    self._verify(trusted, refused)
                    channel = self._start_subsystem(login)
                except Exception as error:
                    if not expired.is_set():
                        raise self._explain(error) from None
            if expired.is_set():
                raise TransportError(f"SSH {self._step} failed: timed out")
            cancel.check()
            return ChannelStream(channel)
        except BaseException:
            self._abort()
            end_transport(self._transport)
            raise

    def _verify(self, trusted: TrustedKeys, refused: set[str]) -> None:
        _choose_key_types(self._transport, trusted.kinds(), refused)
        self._transport.start_client()
        key = self._transport.get_remote_server_key()
        shown = PublicKey.of(key.get_name(), key.asbytes())
        if not trusted.accepts(shown):
            raise _UnknownHostKey(shown, trusted)
        self.verified = True

    def _start_subsystem(self, login: Login) -> paramiko.Channel:
        self._step = "authentication"
        log_in(self._transport, login)
        self._step = "session"
        channel = self._channel = self._transport.open_session()
        self._step = f"subsystem {SUBSYSTEM}"
        channel.invoke_subsystem(SUBSYSTEM)
        return channel

    def _explain(self, error: Exception) -> TransportError:
        if isinstance(error, TransportError):
            return error
        refused = self._channel is not None and self._transport.is_active()
        cause = "the server does not offer it" if refused else describe_ssh_error(error)
        return TransportError(f"SSH {self._step} failed: {cause}")

    def _abort(self) -> None:
        shut_down(self._sock)
        if self._channel is not None:
            # invoke_subsystem waits on this with no timeout, and can miss a close that comes as it starts.
            self._channel.event.set()
