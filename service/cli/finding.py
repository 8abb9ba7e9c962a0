"""Finding the running daemon from a command's options."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rpki_supervisor.config.reading import Inputs, Reading
from rpki_supervisor.config.service import AdminService
from rpki_supervisor.model.errors import ConfigurationError
from rpki_supervisor.service.cli.options import UsageError

if TYPE_CHECKING:
    from rpki_supervisor.remote.admin_client import AdminClient

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def has_config(configs: Sequence[Path] | None) -> bool:
    return bool(configs or os.environ.get("RPKI_SUPERVISOR_CONFIG"))


def admin_service(configs: Sequence[Path] | None) -> AdminService | None:
    """The files' `[service.admin]`, whatever is wrong elsewhere in them. Raises `ConfigurationError`."""
    reading = Reading(Inputs.of(*configs or (), allow_degraded=True))
    for part in reading.disabled:
        if part.path == ("service", "admin"):
            raise ConfigurationError.of(part.problems)
    if reading.service is None:
        raise ConfigurationError.of(reading.problems)
    return reading.service.admin


def find_daemon(
    configs: Sequence[Path] | None, address: str | None, key: Path | None
) -> "AdminClient | None":
    """A client that has not connected yet; `None` if the config has no admin channel."""
    if address is None:
        if not has_config(configs):
            raise UsageError("name the daemon: give its --config, or its --admin address")
        if (service := admin_service(configs)) is None:
            return None
        preferred = "tcp://" if key else "ipc://"
        address = min(service.listen, key=lambda endpoint: not endpoint.startswith(preferred))
        host, _, port = address.removeprefix("tcp://").rpartition(":")
        address = f"tcp://{_LOOPBACK[host]}:{port}" if host in _LOOPBACK else address
    from rpki_supervisor.remote.admin_client import AdminClient

    return AdminClient(address, key_file=key)


def require_daemon(configs: Sequence[Path] | None, address: str | None, key: Path | None) -> "AdminClient":
    client = find_daemon(configs, address, key)
    if client is None:
        raise ConfigurationError("the config has no [service.admin], so the daemon takes no commands")
    return client
