"""Changing and following a supervisor from another process.

The calls, receipts and errors are those of a `Supervisor`. A change is never sent twice, so after a lost
reply the caller reads the revision to learn whether it was committed.
"""

import math
import os
from contextlib import suppress
from datetime import timedelta
from typing import Any

from rpki_supervisor.config.files.plain_config import from_tree, to_tree
from rpki_supervisor.config.files.tree import parse_path
from rpki_supervisor.config.schema.client import ClientConfig
from rpki_supervisor.config.schema.service import split_address
from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.concurrency.closing import Closing
from rpki_supervisor.model.concurrency.following import Events, nothing_within
from rpki_supervisor.model.errors import (
    ClosedError,
    ConfigurationError,
    NotPairedError,
    ResyncRequired,
    RpkiError,
)
from rpki_supervisor.model.events import SnapshotEvent
from rpki_supervisor.model.incidents import Incident
from rpki_supervisor.model.packing import checking, expect, from_plain
from rpki_supervisor.model.revision import ConfigRevision
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.status import Status
from rpki_supervisor.model.tables.dataset import Delta
from rpki_supervisor.model.text.typed_times import MomentLike, parse_moment
from rpki_supervisor.remote.admin_keys import ClientKeys
from rpki_supervisor.remote.admin_link import Link
from rpki_supervisor.remote.admin_wire import event_from_plain, plain_setting
from rpki_supervisor.state.config_changes import (
    ApplyConfig,
    ConfigReceipt,
    CurrentConfig,
    PatchConfig,
    require_change,
    require_config,
)
from rpki_supervisor.state.pin import seconds_of


class AdminClient(Closing):
    """The admin channel of a daemon, or of a supervisor that has called `serve_admin`.

    `address` is `ipc://PATH`, or `tcp://HOST:PORT` with the `key_file` that pairing has made. Every call
    blocks, for at most `timeout` seconds; threads take turns. Errors have the types that they have in
    process. Beyond those there are `NotRunningError` and `NotPairedError`, after which nothing has changed,
    and `TransportError` and `TimeoutError`, after which a change may have been committed all the same.
    """

    def __init__(
        self, address: str, *, key_file: str | os.PathLike[str] | None = None, timeout: float = 60.0
    ) -> None:
        """Reads the key file, and does not connect yet."""
        self.address, self.timeout = address, timeout
        self._link = Link(address, _keys_for(address, key_file))

    def ask(self, message: ApplyConfig | PatchConfig, timeout: float | None = None) -> ConfigReceipt:
        """As `Supervisor.ask`. Objects of this process, such as transports and providers, cannot be sent."""
        operation, arguments = _request_for(message)
        return self._receipt(operation, timeout, **arguments)

    def tell(self, message: ApplyConfig | PatchConfig) -> None:
        """As `Supervisor.tell`. It blocks only until the other side has taken the change."""
        operation, arguments = _request_for(message)
        self._link.call("tell", self.timeout, change=operation, **arguments)

    def apply_config(
        self, config: ClientConfig, *, expected_revision: ConfigRevision, handover: float | None = None
    ) -> ConfigReceipt:
        """`ask` with an `ApplyConfig` of these arguments. It changes memory only."""
        return self.ask(ApplyConfig(config, expected_revision, handover=handover))

    def plan_config(
        self,
        config: ClientConfig,
        *,
        expected_revision: ConfigRevision | None = None,
        handover: float | None = None,
    ) -> ConfigReceipt:
        """The receipt that `apply_config` would give now, or the error that it would raise."""
        revision = None if expected_revision is None else str(expected_revision)
        return self._receipt("plan", None, config=_tree(config), revision=revision, handover=handover)

    def reload(self, *, handover: float | None = None) -> ConfigReceipt:
        """Have the other side read its files again and apply them, whole or not at all.

        The daemon rebuilds what cannot change live; an embedded supervisor answers `restart_required`.
        """
        return self._receipt("reload", None, handover=handover)

    def plan_reload(self, *, handover: float | None = None) -> ConfigReceipt:
        """What `reload` would change, or the error that it would raise. No store is opened."""
        return self._receipt("plan_reload", None, handover=handover)

    def accept(self, source: str) -> tuple[Incident, ...]:
        """As `Supervisor.accept`. The other side logs who asked for it."""
        return from_plain(self._link.call("accept", self.timeout, source=source), tuple[Incident, ...])

    def pin(self, as_of: MomentLike | None = None, duration: float | timedelta | str = 3600) -> Status:
        """As `Supervisor.pin`. Text such as `03:12` is read here. The other side records who asked."""
        arguments = {
            "as_of": None if as_of is None else parse_moment(as_of),
            "duration": seconds_of(duration),
        }
        return Status.from_dict(self._link.call("pin", self.timeout, **arguments))

    def plan_pin(self, as_of: MomentLike | None = None) -> Delta:
        """The records that `pin` would add and remove now, or the error that it would raise."""
        reply = self._link.call(
            "plan_pin", self.timeout, as_of=None if as_of is None else parse_moment(as_of)
        )
        return Delta.from_bytes(expect(reply, bytes))

    def unpin(self) -> Status:
        """As `Supervisor.unpin`."""
        return Status.from_dict(self._link.call("unpin", self.timeout))

    def get_config(self) -> CurrentConfig:
        """The config and its revision. Secrets are placeholders, which mean "unchanged" when sent back."""
        reply = self._link.call("get_config", self.timeout)
        with checking("config"):
            tree, revision = expect(reply, list)
        return CurrentConfig(from_tree(tree), ConfigRevision.parse(expect(revision, str)))

    def get_status(self) -> Status:
        """As `Supervisor.get_status`. The other side also looks whether its files have changed."""
        return Status.from_dict(self._link.call("get_status", self.timeout))

    def snapshot(self, source: str | None = None) -> Snapshot:
        """As `Supervisor.snapshot`. It is copied whole, so keep it for more than one query."""
        return Snapshot.from_bytes(expect(self._link.call("snapshot", self.timeout, source=source), bytes))

    def events(self) -> "AdminEvents":
        """Follow every change, on a connection of its own. It counts against `max_subscriptions`."""
        if self._link.closed:
            raise ClosedError("the admin client is closed")
        return AdminEvents(self._link.another(), self.timeout)

    def close(self) -> None:
        """Hang up; a call under way raises `ClosedError`. Blocks briefly; may be called again."""
        self._link.close()

    def _receipt(self, operation: str, timeout: float | None, **arguments: Any) -> ConfigReceipt:
        reply = self._link.call(operation, self.timeout if timeout is None else timeout, **arguments)
        return from_plain(reply, ConfigReceipt)


class AdminEvents(Events[SnapshotEvent]):
    """`snapshot`, then every later event in order. For one reader; a loop over it ends when it is closed.

    Each event has its `epoch` and `sequence`, and names the one before it. On a gap or a new epoch this
    raises `ResyncRequired`: close it, call `events` again, and start from the new snapshot.
    """

    def __init__(self, link: Link, timeout: float) -> None:
        self._link, self._timeout = link, timeout
        self._gap: ResyncRequired | None = None
        try:
            reply = link.call("subscribe", timeout)
            with checking("subscription"):
                self._feed, data = expect(reply, list)
            self.snapshot = Snapshot.from_bytes(expect(data, bytes))
        except BaseException:
            link.close()
            raise
        self._last = self.snapshot.snapshot_id

    def get(self, timeout: float | None = None) -> SnapshotEvent:
        """Block for the next event. Raises `TimeoutError`, `ResyncRequired`, or what `AdminClient` raises."""
        deadline = math.inf if timeout is None else monotonic() + timeout
        while self._gap is None:
            wait = min(max(deadline - monotonic(), 0.0), 5.0)
            plain = self._link.call("next_event", wait + self._timeout, feed=self._feed, wait=wait)
            if plain is None:
                if monotonic() >= deadline:
                    raise nothing_within(timeout)
            elif (event := event_from_plain(plain)).previous_snapshot_id == self._last:
                self._last = event.snapshot_id
                return event
            else:
                self._gap = ResyncRequired(f"events were lost between {self._last} and {event.snapshot_id}")
        raise self._gap.with_traceback(None)

    def close(self) -> None:
        """End the subscription, and wake the reader. Any thread may call it."""
        if not self._link.closed:
            self._link.close()
            farewell = self._link.another()
            with suppress(RpkiError, TimeoutError):  # then the other side ends it when it has been idle
                farewell.call("unsubscribe", 1.0, feed=self._feed)
            farewell.close()


def _request_for(message: ApplyConfig | PatchConfig) -> tuple[str, dict[str, Any]]:
    require_change(message)
    terms = {"revision": str(message.expected_revision), "handover": message.handover}
    if isinstance(message, PatchConfig):
        changes = [[parse_path(path), plain_setting(value)] for path, value in message.changes.items()]
        return "patch", {"changes": changes, **terms}
    if message.transports is not None or message.readers is not None:
        raise ConfigurationError("transports and readers cannot be bound from another process")
    return "apply", {"config": _tree(message.config), **terms}


def _tree(config: ClientConfig) -> Any:
    require_config(config)
    return plain_setting(to_tree(config, reveal=True))


def _keys_for(address: str, key_file: str | os.PathLike[str] | None) -> ClientKeys | None:
    if address.startswith("ipc://") and address[6:7] not in ("", "@", "*"):
        return None
    try:
        split_address(address[6:] if address.startswith("tcp://") else "")
    except ValueError:
        raise ConfigurationError("the admin address should be ipc://PATH or tcp://HOST:PORT") from None
    if key_file is None:
        raise NotPairedError(f"not paired: {address} needs the key file that 'rpki-supervisor pair' makes")
    return ClientKeys.read(key_file)
