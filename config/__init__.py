"""The one typed schema, and the files and layers that fill it."""

from rpki_supervisor.config.document import ConfigDocument, load_config
from rpki_supervisor.config.layers import Origin
from rpki_supervisor.config.live import LiveConfig, Rule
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
from rpki_supervisor.config.service import AdminService, HttpService, RtrService, ServiceConfig
from rpki_supervisor.config.watcher import Watcher

__all__ = [
    "AdminService",
    "ClientConfig",
    "ConfigDocument",
    "Group",
    "HttpService",
    "JsonSource",
    "Limits",
    "LiveConfig",
    "Origin",
    "Persistence",
    "RtrService",
    "RtrSource",
    "Rule",
    "Secret",
    "ServiceConfig",
    "Source",
    "Ssh",
    "SshCredentials",
    "Tls",
    "Watcher",
    "load_config",
]
