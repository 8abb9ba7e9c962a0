"""The listening sockets of the admin channel, and the decision who is admitted through them.

Whoever is admitted can change the config. A local socket therefore admits only its owner and root, and has
its mode before it listens. A TCP socket admits only paired keys, and nobody if their list cannot be read.
Listening never replaces a file, except a socket that a dead process has left behind.
"""

import errno
import logging
import os
import socket
import stat
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from zmq.utils import z85

from rpki_supervisor.config.files.disk import locked
from rpki_supervisor.config.schema.service import AdminService, split_address
from rpki_supervisor.model.errors import ConfigurationError, TransportError
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.remote.admin_keys import paired_keys
from rpki_supervisor.transports.failures import describe

log = logging.getLogger(__name__)

ZAP_ENDPOINT = "inproc://zeromq.zap.01"
LOCAL, REMOTE = b"local", b"remote"


class AdminListener:
    """One address. We make its listening socket, since libzmq's own bind replaces any file in its way and
    leaves the mode to the umask."""

    def __init__(self, endpoint: str, secret: bytes | None, others: Iterable["AdminListener"]) -> None:
        """Listen on `endpoint`, whose port one of `others` may still have. Raises `TransportError`."""
        self.endpoint, self.secret = endpoint, secret
        self.pending = 0
        """Requests that are not answered yet."""
        self._file: tuple[Path, int] | None = None
        try:
            if secret is None:
                self.sock, self.address = self._listen_locally(Path(endpoint[6:]).absolute())
            else:
                self.sock, self.address = _listen(endpoint[6:], [o.sock for o in others if o.secret])
        except OSError as error:
            why = describe(error) if error.errno else str(error)
            raise TransportError(f"cannot listen on {printable(endpoint)}: {why}") from None
        self.sock.setblocking(False)

    def _listen_locally(self, path: Path) -> tuple[socket.socket, str]:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with locked([path]), ExitStack() as undo:
            _clear(path)
            listener = undo.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(path))
            # Nobody can connect before listen().
            path.chmod(0o600)
            listener.listen()
            self._file = path, path.stat().st_ino
            undo.pop_all()
        return listener, f"ipc://{path}"

    def close(self) -> None:
        if self._file is not None:
            path, inode = self._file
            with suppress(OSError):
                if path.stat().st_ino == inode:
                    path.unlink()
        self._file = None
        self.sock.close()


def _clear(path: Path) -> None:
    """Remove a socket that a killed process has left, and nothing else."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise OSError("it is a file that is no socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
            raise OSError("another process is listening there")
    path.unlink()


def _listen(address: str, others: list[socket.socket]) -> tuple[socket.socket, str]:
    """Listen on `address`, sharing its port with any of `others` that has it.

    The reply to a reload that replaces a listener goes through the old one, so for a while both exist.
    """
    host, port = split_address(address)
    sharing = [other for other in others if other.getsockname()[1] == port]
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with ExitStack() as afterwards:
        for other in sharing:
            other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            afterwards.callback(other.setsockopt, socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)
        listener = socket.create_server((host, port), family=family, reuse_port=bool(sharing))
    if sharing:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)
    return listener, f"tcp://{address.rpartition(':')[0]}:{listener.getsockname()[1]}"


class Admission:
    """Decides who is admitted. It reads the paired keys each time, so that unpairing takes effect at once."""

    def __init__(self, service: AdminService | None) -> None:
        self.service = service
        self._logged: str | None = None

    def authenticate(self, request: list[bytes]) -> list[bytes]:
        """The reply to a request of the ZeroMQ Authentication Protocol (ZeroMQ RFC 27)."""
        version, number, asking, _, _, mechanism, *credentials = request
        domain, _, address = asking.split(b" ")  # see `AdminConnection.domain`
        peer, user = address.decode(), None
        if (domain, mechanism) == (LOCAL, b"NULL"):
            user = _local_user(peer)
        elif (domain, mechanism) == (REMOTE, b"CURVE"):
            key = z85.encode(credentials[0]).decode()
            user = f"{key} {peer}" if self._name_of(key) else None
        if user is None:
            self._warn(f"refused an admin connection from {printable(peer)}")
            return [version, number, b"400", b"not paired", b"", b""]
        return [version, number, b"200", b"OK", user.encode(), b""]

    def who(self, listener: AdminListener, user: str) -> str | None:
        """The name, for the log, of a `user` that `authenticate` has admitted. `None` if it no longer is."""
        if listener.secret is None:
            return user
        key, _, peer = user.partition(" ")
        name = self._name_of(key)
        return None if name is None else f"{printable(name)} at {peer}"

    def _name_of(self, key: str) -> str | None:
        try:
            paired = paired_keys(self.service) if self.service else {}
        except ConfigurationError as error:
            self._warn(f"no admin client is admitted over TCP: {error}")
            return None
        return next((name for name, public in paired.items() if public.decode() == key), None)

    def _warn(self, text: str) -> None:
        if text != self._logged:
            self._logged = text
            log.warning("%s", text)


def _local_user(peer: str) -> str | None:
    """The name of a local client for the log, or `None` if it is neither this user nor root.

    `peer` is `uid:pid` on a system that tells those. On others it is empty, and only the mode of the socket
    keeps strangers out.
    """
    if not peer:
        return "the socket's owner"
    uid, pid = peer.split(":")
    return f"uid {uid} (pid {pid})" if int(uid) in (0, os.geteuid()) else None
