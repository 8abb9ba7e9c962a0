"""Where a command's data comes from: a running daemon, or else a single sync of the sources.

Every command gets its data from `load_data`, so all of them choose it in the same way.

- A single sync answers from the group that a daemon would settle on, not from the one that loads first.
- It never opens the store, whose only writer is the daemon.
- A command that reads the sources although the config names a daemon says so. One that monitors the daemon
  fails if the daemon is dead.
"""

import sys
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from rpki_supervisor import Supervisor
from rpki_supervisor.config.schema.client import ClientConfig, Group, JsonSource, Source
from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.errors import (
    ConfigurationError,
    DataUnavailableError,
    NotPairedError,
    NotRunningError,
)
from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.slurm.slurm_rules import Slurm
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.status import Status
from rpki_supervisor.model.tables.dataset import Dataset, Delta
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.view import build_view
from rpki_supervisor.service.cli import output
from rpki_supervisor.service.cli.answers import Data, cause, pin_remark
from rpki_supervisor.service.cli.daemon.find_daemon import (
    NO_CHANNEL,
    client_for,
    has_config,
    service_of,
    why_not_alive,
)
from rpki_supervisor.service.cli.options import DataOptions, UsageError
from rpki_supervisor.state.sources.freshness import outlived
from rpki_supervisor.testing import wait_for_status

if TYPE_CHECKING:
    from rpki_supervisor.remote.admin_client import AdminClient

T = TypeVar("T")

_STARTUP_TIMEOUT = 30.0
WAIT_FOR_SPARES = 5.0
"""A spare can show that the preferred group is only half loaded, so it gets this long after that group."""


def load_data(
    options: DataOptions,
    *,
    need: Collection[RecordClass] = (),
    every_source: bool = False,
    monitoring: bool = False,
) -> Data:
    """Ask the running daemon; or sync once, and return the data of the most preferred group that works.

    Blocks until that group is known and the spares have had a few seconds to load, or with `every_source`
    until each source has loaded or failed. It blocks at most for the timeout.

    Without usable data it raises `DataUnavailableError` with each source's cause,
    unless `every_source`. `need` names the classes of record without which a group is of no use.
    `monitoring` says that the answer will be taken as a sign of the daemon's health. If the config is a
    daemon's and that daemon is not running, it then raises `NotRunningError` and does not read the sources.
    """
    if every_source:
        _refuse_journal(options)
    elif options.journal or options.as_of:
        from rpki_supervisor.service.cli.history.past_data import load_past

        if past := load_past(options):
            return past
    asked = _from_daemon(
        options, lambda daemon: _daemon_data(daemon, options, need, every_source), monitoring
    )
    return asked or _sync_once(options, need, every_source)


def load_status(options: DataOptions) -> Status:
    """The daemon's status, or else that after one try of each source. A dead daemon is an error."""
    _refuse_journal(options)
    return (
        _from_daemon(options, lambda daemon: daemon.get_status(), monitoring=True)
        or _sync_once(options, (), True).status
    )


def _refuse_journal(options: DataOptions) -> None:
    if options.journal:
        raise UsageError("a journal has the effective set and not each source's; 'history' lists its changes")


def _from_daemon(options: DataOptions, ask: "Callable[[AdminClient], T]", monitoring: bool) -> T | None:
    """Return what `ask` gets from the daemon, or `None` if the command is to read the sources itself."""
    own_rules = options.slurm or options.ignore_expiry or options.as_of
    if options.admin and (options.sources or options.direct or own_rules):
        raise UsageError("--admin does not go with --source, --direct, --slurm, --ignore-expiry or --as-of")
    if options.admin:
        with client_for(options.admin, options.key) as daemon:
            return ask(daemon)
    if options.sources or options.direct or not has_config(options.configs):
        return None
    service = service_of(options.configs)
    if not (service.admin or service.http or service.rtr):
        return None
    why = "a daemon cannot apply --slurm, --ignore-expiry or --as-of" if own_rules else NO_CHANNEL
    dead = False
    if service.admin and not own_rules:
        try:
            with client_for(service.admin, options.key) as daemon:
                return ask(daemon)
        except (NotRunningError, NotPairedError) as error:
            if options.key and isinstance(error, NotPairedError):
                raise
            why, dead = str(error), isinstance(error, NotRunningError)
    if monitoring and not own_rules and (problem := why if dead else why_not_alive(service, why)):
        from rpki_supervisor.config.files.document import load_config

        problem += "; --direct reads the config's sources without it"
        try:
            load_config(*options.configs or ())
        except ConfigurationError as error:  # which may well be why it is not running
            problem += f"\n{error}"
        raise NotRunningError(problem)
    output.warn(f"{why}; reading the config's sources directly", label="note")
    return None


def _daemon_data(
    daemon: "AdminClient", options: DataOptions, need: Collection[RecordClass], every_source: bool
) -> Data:
    deadline = monotonic() + (_STARTUP_TIMEOUT if options.timeout is None else options.timeout)
    while True:
        status = daemon.get_status()
        if (status.ready and not every_source) or _decided(status, every_source) or monotonic() > deadline:
            break
        time.sleep(0.05)
    loaded = [id for id, source in status.sources.items() if every_source and source.usable]
    by_source = {id: _as_sent(daemon.snapshot(id)) for id in loaded}
    if not every_source:
        _account_for_sources(status, need)
    return Data(daemon.snapshot(), status, by_source)


def _sync_once(options: DataOptions, need: Collection[RecordClass], every_source: bool) -> Data:
    as_of = _as_of(options)
    config = _config(options, frozenset(need))
    readers: dict[str, Any] = {}
    if as_of is not None:
        config, readers = _with_archive_readers(config, as_of)
    with ExitStack() as stack:
        if sys.stderr.isatty() and not options.verbose:
            stack.enter_context(output.console(stderr=True).status("Loading RPKI data"))
        supervisor = stack.enter_context(Supervisor.start(config, readers=readers))
        deadline = monotonic() + config.startup_timeout
        with suppress(TimeoutError):
            wait_for_status(supervisor, lambda status: _decided(status, every_source), config.startup_timeout)
            patience = min(WAIT_FOR_SPARES, max(deadline - monotonic(), 0))
            wait_for_status(supervisor, lambda status: _decided(status, True), patience)
        published = supervisor.engine.without_past()
        status = supervisor.engine.status_of(published)
        loaded = [id for id, source in status.sources.items() if every_source and source.usable]
        data = Data(published.snapshot, status, {id: _as_sent(supervisor.snapshot(id)) for id in loaded})
    if not every_source:
        _account_for_sources(status, config.required)
    for id, reader in readers.items():
        if reader.warning:
            output.warn(f"{id}: {reader.warning}")
    return data if as_of is None else _at_time(data, as_of)


def _as_sent(snapshot: Snapshot) -> Dataset:
    """One source's records without the VRPs that the guard holds for it."""
    return snapshot.view.records.apply(Delta(removed=Dataset(VrpTable.union(snapshot.held.values()))))


def _with_archive_readers(config: ClientConfig, as_of: float) -> tuple[ClientConfig, dict[str, Any]]:
    """Have each export read as of that time, which leaves out what was not valid yet."""
    from rpki_supervisor.readers.exports.formats import ArchiveReader

    readers = {}

    def bound(source: Source) -> Source:
        if not isinstance(source, JsonSource) or source.format == "custom":
            return source
        readers[source.id] = ArchiveReader(source.format, config.limits.max_records, as_of)
        return replace(source, format="custom")

    return replace(config, groups=_groups_with(config, bound)), readers


def _groups_with(config: ClientConfig, change: Callable[[Source], Source]) -> tuple[Group, ...]:
    """The groups of `config`, with `change` applied to each of their sources."""
    return tuple(replace(group, sources=tuple(map(change, group.sources))) for group in config.groups)


def _config(options: DataOptions, need: frozenset[RecordClass]) -> ClientConfig:
    if options.sources and options.configs:
        raise UsageError("give --source or --config, not both")
    if options.sources:
        config = ClientConfig.of(*options.sources, required=need or {RecordClass.VRPS})
    elif has_config(options.configs):
        from rpki_supervisor.config.files.document import load_config

        config = load_config(*options.configs or ()).client
        config = replace(config, required=config.required | need)
    else:
        raise UsageError("no data to answer from: give --source (such as rtr://localhost:3323) or --config")
    groups = _groups_with(config, lambda source: _for_one_read(source, options))
    slurm = config.slurm
    if options.slurm:
        slurm = Slurm.load(*(() if slurm is None else slurm.paths), *options.slurm)
    timeout = config.startup_timeout if options.timeout is None else options.timeout
    # The store and the journal have one writer, and that is the daemon.
    return replace(
        config, groups=groups, slurm=slurm, startup_timeout=timeout, persistence=None, journal=None
    )


def _for_one_read(source: Source, options: DataOptions) -> Source:
    if isinstance(source, JsonSource):
        return replace(source, ignore_expiry=True) if options.ignore_expiry or options.as_of else source
    if options.as_of:
        raise UsageError(f"--as-of is for archived exports, and {source.endpoint} is a live cache")
    return source


def _as_of(options: DataOptions) -> float | None:
    if options.as_of is None:
        return None
    if options.ignore_expiry:
        raise UsageError("give --as-of or --ignore-expiry, not both")
    from rpki_supervisor.model.text.typed_times import moment_with_zone
    from rpki_supervisor.service.cli.history.past_data import moment_of

    moment = moment_of("--as-of", options.as_of)
    output.warn(f"as of {moment_with_zone(moment)}", label="note")
    return moment


def _decided(status: Status, every_source: bool) -> bool:
    """Whether the sources have loaded or failed: every one, or those down to the first healthy group."""
    for group in status.groups.values():
        if any(status.sources[id].state == "not-loaded" for id in group.sources):
            return False
        if group.healthy and not every_source:
            break
    return True


def _account_for_sources(status: Status, need: Collection[RecordClass]) -> None:
    """Say what is wrong with the sources that answer and those preferred to them. Raise if none answers."""
    if pin := pin_remark(status):
        output.warn(pin)
        return
    causes, notes = [], []
    for group in status.groups.values():
        members = [status.sources[id] for id in group.sources]
        causes += [cause(source, need) for source in members if not (source.healthy and group.usable)]
        causes += [i.cause for i in status.incidents if i.group == group.id]
        if group.id == status.active_group:
            notes = [
                f"{s.endpoint}: skipped {output.counted(s.skipped, 'malformed record')} ('status' names them)"
                for s in members
                if s.skipped
            ]
            break
    if status.active_group is None:
        raise DataUnavailableError("\n  ".join(["no usable data", *(causes or ["there are no sources"])]))
    if not _decided(status, True):
        notes.append("the answer could not be checked against a spare that was still loading")
    for line in causes + notes:
        output.warn(line)


def _at_time(data: Data, utc: float) -> Data:
    old = data.snapshot
    view = build_view(
        [part.without_expired(utc) for part in old.view.inputs], old.view.slurm, [old.view], old.view.voting
    )
    for id, whole, left in zip(old.source_ids, old.view.inputs, view.inputs, strict=True):
        if warning := outlived(whole, left):
            output.warn(f"{id}: {warning}")
    return Data(
        Snapshot(
            view, old.snapshot_id, source_ids=old.source_ids, group=old.group, generated_at=old.generated_at
        ),
        replace(data.status, counts=view.records.counts()),
        {id: records.without_expired(utc) for id, records in data.by_source.items()},
    )
