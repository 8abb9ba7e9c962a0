"""The messages that change a config, and the receipt that a change gets.

A message is handled later and on another thread. So it checks its arguments and copies its mappings when it
is made, and the caller cannot alter it afterwards. Each message names the revision that it was based on, so
that two changes cannot overwrite each other unnoticed.
"""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from rpki_supervisor.config.schema.client import ClientConfig
from rpki_supervisor.config.schema.diff import Change
from rpki_supervisor.model.errors import ConfigurationConflictError, ConfigurationError
from rpki_supervisor.model.revision import ConfigRevision, SnapshotId
from rpki_supervisor.model.validate.effect import PlanEffect

if TYPE_CHECKING:
    from rpki_supervisor.readers.exports.formats import JsonReader
    from rpki_supervisor.transports.custom import TransportFactory


@dataclass(frozen=True, eq=False)
class ApplyConfig:
    """Replace the whole configuration, if `expected_revision` is still the current one.

    `transports` and `readers` bind your own objects to source ids. `None` keeps the bindings that
    still apply; a mapping replaces all of its kind. With `handover`, a replaced source's last data
    answers until its successor has synced, for at most that many seconds.
    """

    config: ClientConfig
    expected_revision: ConfigRevision
    _: KW_ONLY
    transports: "Mapping[str, TransportFactory] | None" = field(default=None, repr=False)
    readers: "Mapping[str, JsonReader] | None" = field(default=None, repr=False)
    handover: float | None = None

    def __post_init__(self) -> None:
        require_config(self.config)
        _check_terms(self.expected_revision, self.handover)
        for name in ("transports", "readers"):
            object.__setattr__(self, name, frozen_copy(name, getattr(self, name)))


class ApplySaved(ApplyConfig):
    """The `ApplyConfig` that is sent after a patch has been saved.

    It makes a revision even if the config stays the same. Otherwise a second patch, based on the older
    revision, could overwrite what this one saved without a conflict.
    """


@dataclass(frozen=True, eq=False)
class PatchConfig:
    """Save `changes` to the attached files and commit what they then give, or do neither.

    `changes` holds values by dotted path; `None` removes, and a table replaces a table. What only a
    reload can apply is saved, and named in the receipt's `queued`.
    """

    changes: Mapping[Any, Any] = field(repr=False)
    expected_revision: ConfigRevision
    _: KW_ONLY
    handover: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.changes, Mapping):
            raise ConfigurationError("changes must be a mapping from dotted path to value")
        _check_terms(self.expected_revision, self.handover)
        object.__setattr__(self, "changes", MappingProxyType(dict(self.changes)))


def _check_terms(expected_revision: object, handover: object) -> None:
    if not isinstance(expected_revision, ConfigRevision):
        raise ConfigurationError("expected_revision must be a ConfigRevision, as get_config() gives it")
    seconds = 0 if handover is None else handover
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise ConfigurationError("handover must be a number of seconds, 0 or more")


def check_revision(expected: ConfigRevision, current: ConfigRevision) -> None:
    if expected != current:
        raise ConfigurationConflictError(f"the config is at revision {current}, not the expected {expected}")


def require_change(message: object) -> None:
    if not isinstance(message, ApplyConfig | PatchConfig):
        raise TypeError(
            f"the message must be an ApplyConfig or a PatchConfig, not a {type(message).__name__}"
        )


def require_config(config: object) -> None:
    if not isinstance(config, ClientConfig):
        raise ConfigurationError(f"the config must be a ClientConfig, not a {type(config).__name__}")


def frozen_copy(name: str, bindings: object) -> Mapping[str, object] | None:
    if bindings is None:
        return None
    if not isinstance(bindings, Mapping):
        raise ConfigurationError(f"{name} must be a mapping from source id to object")
    return MappingProxyType(dict(bindings))


@dataclass(frozen=True, slots=True, kw_only=True)
class ConfigReceipt:
    """Config and snapshot were committed together.

    It does not say that a new source has synced, that the disk is written or that old threads have
    ended. From `plan_config` it says what would be committed, and has no `snapshot_id`.
    """

    changed: bool
    config_revision: ConfigRevision
    snapshot_id: SnapshotId | None
    added_source_ids: tuple[str, ...] = ()
    removed_source_ids: tuple[str, ...] = ()
    restarted_source_ids: tuple[str, ...] = ()
    unbound_source_ids: tuple[str, ...] = ()
    """Sources that stay, but lose the transport or reader of yours that was bound to them."""
    changes: tuple[Change, ...] = ()
    """Each changed path, with what it does and why."""
    leaves_no_data: bool = False
    """Queries raise `DataUnavailableError` after the commit, until some source has synced."""
    active_group: str | None = None
    """The group that answers after the commit."""
    active_reason: str | None = None
    """Why the most preferred group is not the one that answers."""
    queued: tuple[Change, ...] = ()
    """What a patch has saved that takes effect only when the daemon reloads."""
    effect: PlanEffect | None = field(default=None, compare=False)
    """What it would do to the records and to watched routes. Only a plan has it, and `==` ignores it."""


class CurrentConfig(NamedTuple):
    """A frozen config and its revision, read together."""

    config: ClientConfig
    revision: ConfigRevision
