"""A config change on its way: the request, its pending outcome, and the receipt."""

import math
import operator
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from rpki_supervisor.config.schema.client import ClientConfig
from rpki_supervisor.config.schema.diff import Change
from rpki_supervisor.model.errors import ConfigurationError, RpkiError
from rpki_supervisor.model.revision import ConfigRevision, SnapshotId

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


class CurrentConfig(NamedTuple):
    """A frozen config and its revision, read together."""

    config: ClientConfig
    revision: ConfigRevision


class PendingChange:
    """One change's outcome. Whoever claims it first decides it: a commit, a refusal or a cancellation."""

    def __init__(
        self,
        release: Callable[[], None] | None = None,
        run_callbacks: Callable[[Callable[[], None]], object] = operator.call,
    ) -> None:
        """`release` frees the slot. `run_callbacks` picks the thread on which the future's callbacks run."""
        self.future: Future[ConfigReceipt] = Future()
        self._release, self._run_callbacks = release, run_callbacks
        self._lock = threading.RLock()
        self._claimed = self._answered = False
        self.future.add_done_callback(self._done)

    @property
    def open(self) -> bool:
        return not self._claimed and not self.future.cancelled()

    def claim(self) -> bool:
        """True for the first caller only, unless the change was cancelled. From then on it cannot be."""
        with self._lock:
            first, self._claimed = not self._claimed, True
            return first and self.future.set_running_or_notify_cancel()

    def claim_or_raise(self) -> None:
        if not self.claim():
            raise CancelledError

    def answer(self, outcome: ConfigReceipt | BaseException) -> None:
        """Give the outcome of a claimed change. The slot is freed first, ready for the caller's next."""
        with self._lock:
            if self._answered or self.future.cancelled():
                return
            self._answered = True
        self._free()
        if isinstance(outcome, RpkiError):
            outcome.__traceback__ = None  # the text says all, and the actor's frames hold whole tables
        if isinstance(outcome, BaseException):
            self._run_callbacks(lambda: self.future.set_exception(outcome))
        else:
            self._run_callbacks(lambda: self.future.set_result(outcome))

    def decide(self, outcome: ConfigReceipt | BaseException) -> None:
        """Answer, unless someone else has claimed the change."""
        if self.claim():
            self.answer(outcome)

    def _done(self, _: object) -> None:
        self.claim()  # tells those in concurrent.futures.wait() of a cancellation
        self._free()

    def _free(self) -> None:
        with self._lock:
            release, self._release = self._release, None
            if release is not None:
                release()
