"""RPKI data kept in sync from RTR caches and JSON exports, and routes validated against it."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rpki_supervisor._archive import load_snapshot
    from rpki_supervisor._client import Client
    from rpki_supervisor._route_watch import RouteWatch
    from rpki_supervisor._subscription import Subscription
    from rpki_supervisor._supervisor import Supervisor
    from rpki_supervisor.actors.reconfigure.changes import (
        ApplyConfig,
        ConfigReceipt,
        CurrentConfig,
        PatchConfig,
    )
    from rpki_supervisor.config.files.document import ConfigDocument, load_config
    from rpki_supervisor.config.files.layers import Origin
    from rpki_supervisor.config.live.live_config import LiveConfig, Rule
    from rpki_supervisor.config.live.watcher import Watcher
    from rpki_supervisor.config.schema.client import (
        ClientConfig,
        Group,
        JsonSource,
        Limits,
        Persistence,
        RtrSource,
        Ssh,
        SshCredentials,
        Tls,
    )
    from rpki_supervisor.config.schema.diff import Change, Effect
    from rpki_supervisor.config.schema.secret import Secret
    from rpki_supervisor.config.schema.service import AdminService, HttpService, RtrService, ServiceConfig
    from rpki_supervisor.model.errors import (
        ClosedError,
        ConfigurationConflictError,
        ConfigurationError,
        DataUnavailableError,
        InvalidInputError,
        NotPairedError,
        NotRunningError,
        PersistenceError,
        ResourceLimitError,
        ResyncRequired,
        RpkiError,
        SnapshotGone,
        TransportError,
    )
    from rpki_supervisor.model.events import Reason, SnapshotEvent
    from rpki_supervisor.model.ledger import Ledger, LedgerRecord, LeftOff
    from rpki_supervisor.model.records import Aspa, RecordClass, RouterKey, Vrp
    from rpki_supervisor.model.revision import ConfigRevision, SnapshotId
    from rpki_supervisor.model.slurm.rules import Slurm
    from rpki_supervisor.model.snapshot import Snapshot
    from rpki_supervisor.model.status import GroupStatus, SourceStatus, Status
    from rpki_supervisor.model.tables.dataset import Delta, Payload
    from rpki_supervisor.model.validate.aspa import PathExplanation, Role
    from rpki_supervisor.model.validate.explain import Explanation
    from rpki_supervisor.model.validate.paths import Paths
    from rpki_supervisor.model.validate.routes import Routes
    from rpki_supervisor.model.validate.verdicts import PathValidity, Validity, Verdicts
    from rpki_supervisor.model.validate.watch import RouteChange, RouteChanges, RouteEvent
    from rpki_supervisor.readers.exports.document import JsonReader
    from rpki_supervisor.remote.admin_client import AdminClient, AdminEvents
    from rpki_supervisor.remote.admin_keys import pair, unpair
    from rpki_supervisor.remote.http_client import RemoteClient
    from rpki_supervisor.remote.http_watch import RemoteRouteWatch
    from rpki_supervisor.remote.shared import SharedSnapshotClient
    from rpki_supervisor.store.backend import StoreBackend
    from rpki_supervisor.transports.custom import ConnectedTransport, TransportFactory

__all__ = [
    "AdminClient",
    "AdminEvents",
    "AdminService",
    "ApplyConfig",
    "Aspa",
    "Change",
    "Client",
    "ClientConfig",
    "ClosedError",
    "ConfigDocument",
    "ConfigReceipt",
    "ConfigRevision",
    "ConfigurationConflictError",
    "ConfigurationError",
    "ConnectedTransport",
    "CurrentConfig",
    "DataUnavailableError",
    "Delta",
    "Effect",
    "Explanation",
    "Group",
    "GroupStatus",
    "HttpService",
    "InvalidInputError",
    "JsonReader",
    "JsonSource",
    "Ledger",
    "LedgerRecord",
    "LeftOff",
    "Limits",
    "LiveConfig",
    "NotPairedError",
    "NotRunningError",
    "Origin",
    "PatchConfig",
    "PathExplanation",
    "PathValidity",
    "Paths",
    "Payload",
    "Persistence",
    "PersistenceError",
    "Reason",
    "RecordClass",
    "RemoteClient",
    "RemoteRouteWatch",
    "ResourceLimitError",
    "ResyncRequired",
    "Role",
    "RouteChange",
    "RouteChanges",
    "RouteEvent",
    "RouteWatch",
    "RouterKey",
    "Routes",
    "RpkiError",
    "RtrService",
    "RtrSource",
    "Rule",
    "Secret",
    "ServiceConfig",
    "SharedSnapshotClient",
    "Slurm",
    "Snapshot",
    "SnapshotEvent",
    "SnapshotGone",
    "SnapshotId",
    "SourceStatus",
    "Ssh",
    "SshCredentials",
    "Status",
    "StoreBackend",
    "Subscription",
    "Supervisor",
    "Tls",
    "TransportError",
    "TransportFactory",
    "Validity",
    "Verdicts",
    "Vrp",
    "Watcher",
    "load_config",
    "load_snapshot",
    "pair",
    "unpair",
]

# A name's module is imported on first use, so that nobody pays for asyncio, TOML or ZeroMQ unasked.
_MODULES = {
    "_archive": ("load_snapshot",),
    "_client": ("Client",),
    "_route_watch": ("RouteWatch",),
    "_subscription": ("Subscription",),
    "_supervisor": ("Supervisor",),
    "actors.reconfigure.changes": ("ApplyConfig", "ConfigReceipt", "CurrentConfig", "PatchConfig"),
    "config.schema.diff": ("Change", "Effect"),
    "config.files.document": ("ConfigDocument", "load_config"),
    "config.files.layers": ("Origin",),
    "config.live.live_config": ("LiveConfig", "Rule"),
    "config.schema.client": (
        "ClientConfig",
        "Group",
        "JsonSource",
        "Limits",
        "Persistence",
        "RtrSource",
        "Ssh",
        "SshCredentials",
        "Tls",
    ),
    "config.schema.secret": ("Secret",),
    "config.schema.service": ("AdminService", "HttpService", "RtrService", "ServiceConfig"),
    "config.live.watcher": ("Watcher",),
    "model.validate.aspa": ("PathExplanation", "Role"),
    "model.tables.dataset": ("Delta", "Payload"),
    "model.errors": (
        "ClosedError",
        "ConfigurationConflictError",
        "ConfigurationError",
        "DataUnavailableError",
        "InvalidInputError",
        "NotPairedError",
        "NotRunningError",
        "PersistenceError",
        "ResourceLimitError",
        "ResyncRequired",
        "RpkiError",
        "SnapshotGone",
        "TransportError",
    ),
    "model.events": ("Reason", "SnapshotEvent"),
    "model.validate.explain": ("Explanation",),
    "model.ledger": ("Ledger", "LedgerRecord", "LeftOff"),
    "model.validate.paths": ("Paths",),
    "model.records": ("Aspa", "RecordClass", "RouterKey", "Vrp"),
    "model.revision": ("ConfigRevision", "SnapshotId"),
    "model.validate.routes": ("Routes",),
    "model.slurm.rules": ("Slurm",),
    "model.snapshot": ("Snapshot",),
    "model.status": ("GroupStatus", "SourceStatus", "Status"),
    "model.validate.verdicts": ("PathValidity", "Validity", "Verdicts"),
    "model.validate.watch": ("RouteChange", "RouteChanges", "RouteEvent"),
    "readers.exports.document": ("JsonReader",),
    "remote.admin_client": ("AdminClient", "AdminEvents"),
    "remote.admin_keys": ("pair", "unpair"),
    "remote.http_client": ("RemoteClient",),
    "remote.http_watch": ("RemoteRouteWatch",),
    "remote.shared": ("SharedSnapshotClient",),
    "store.backend": ("StoreBackend",),
    "transports.custom": ("ConnectedTransport", "TransportFactory"),
}

if not TYPE_CHECKING:

    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
