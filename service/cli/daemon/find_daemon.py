"""Finding the running daemon from a command's options.

An operator needs the daemon most when the config file is broken. So its address is read from the
`[service.admin]` table alone if the rest of the file cannot be used.
"""

import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rpki_supervisor.config.files.disk import FileContent, Files
from rpki_supervisor.config.files.layers import CONFIG_VARIABLE
from rpki_supervisor.config.files.loaded_config import Inputs, LoadedConfig
from rpki_supervisor.config.schema.service import AdminService, ServiceConfig, split_address
from rpki_supervisor.model.errors import ConfigurationError
from rpki_supervisor.service.cli.options import UsageError

if TYPE_CHECKING:
    from rpki_supervisor.remote.admin_client import AdminClient

NO_CHANNEL = "the config has no [service.admin], so its daemon cannot be asked"
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}
_PROBE_SECONDS = 5
_ADMIN_TABLE = re.compile(rb"^[ \t]*\[service\.admin\].*?(?=^[ \t]*\[|\Z)", re.MULTILINE | re.DOTALL)


def has_config(configs: Sequence[Path] | None) -> bool:
    return bool(configs or os.environ.get(CONFIG_VARIABLE))


def service_of(configs: Sequence[Path] | None) -> ServiceConfig:
    """The files' `[service]`, whatever is wrong elsewhere in them. Raises `ConfigurationError`."""
    loaded = LoadedConfig(Inputs.of(*configs or (), allow_degraded=True))
    for part in loaded.disabled:
        if part.path == ("service", "admin"):
            raise ConfigurationError.of(part.problems)
    service = loaded.service or _admin_alone(loaded)
    if service is None:
        raise ConfigurationError.of(loaded.problems)
    return service


def _admin_alone(broken: LoadedConfig) -> ServiceConfig | None:
    """A daemon runs on through a broken edit, so its address is taken from that one table."""
    files = Files()
    for path in broken.inputs.paths:
        if broken.readable or path not in broken.layers:
            table = _ADMIN_TABLE.search(broken.files[path].data)
            files[path] = FileContent(b"groups = {}\n" + (table[0] if table else b""))
    service = LoadedConfig(broken.inputs, files).service
    return service if service and service.admin else None


def client_for(daemon: AdminService | str, key: Path | None) -> "AdminClient":
    """Make a client for an address, or for the most suitable address of a config. It connects later."""
    from rpki_supervisor.remote.admin_client import AdminClient

    if isinstance(daemon, str):
        return AdminClient(daemon, key_file=key)
    preferred = "tcp://" if key else "ipc://"
    address = min(daemon.listen, key=lambda endpoint: not endpoint.startswith(preferred))
    if address.startswith("tcp://"):
        address = f"tcp://{_reachable(address.removeprefix('tcp://'))}"
    return AdminClient(address, key_file=key)


def require_daemon(configs: Sequence[Path] | None, address: str | None, key: Path | None) -> "AdminClient":
    if not (address or has_config(configs)):
        raise UsageError("name the daemon: give its --config, or its --admin address")
    if (daemon := address or service_of(configs).admin) is None:
        raise ConfigurationError(NO_CHANNEL)
    return client_for(daemon, key)


def why_not_alive(service: ServiceConfig, cannot_ask: str) -> str | None:
    """For a daemon that cannot be asked: `None` if its HTTP or RTR port takes a connection, else why not."""
    listeners = [part.listen for part in (service.http, service.rtr) if part]
    listeners += [service.rtr.tls_listen, service.rtr.ssh_listen] if service.rtr else []
    address = next((a for listen in listeners for a in listen if not a.endswith(":0")), None)
    if address is None:
        return cannot_ask
    try:
        socket.create_connection(split_address(_reachable(address)), _PROBE_SECONDS).close()
    except OSError as error:
        return f"the daemon is not running: nothing answers at {address} ({error.strerror or error})"
    return None


def _reachable(address: str) -> str:
    """The address at which this machine reaches a listener, which may be bound to all interfaces."""
    host, _, port = address.rpartition(":")
    return f"{_LOOPBACK.get(host, host)}:{port}"
