"""The one typed schema, and the files and layers that fill it."""

from rpki_supervisor.config.schema import (
    ClientConfig,
    Group,
    JsonSource,
    Limits,
    Persistence,
    RtrSource,
    Source,
    Ssh,
    SshCredentials,
    Tls,
)
from rpki_supervisor.config.secret import Secret

__all__ = [
    "ClientConfig",
    "Group",
    "JsonSource",
    "Limits",
    "Persistence",
    "RtrSource",
    "Secret",
    "Source",
    "Ssh",
    "SshCredentials",
    "Tls",
]
