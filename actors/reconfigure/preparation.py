"""All that is checked of a change before the commit. It opens no connection, and calls no user code."""

from dataclasses import replace

from rpki_supervisor.actors.context import Context
from rpki_supervisor.actors.reconfigure.bindings import binding_problems, rebind, with_folders
from rpki_supervisor.actors.reconfigure.changes import ApplyConfig, ApplySaved, ConfigReceipt
from rpki_supervisor.actors.reconfigure.limits import check_limits
from rpki_supervisor.actors.supervisor.world import Candidate, SupervisorState, receipt_for, reconfigured
from rpki_supervisor.actors.workers import join_all
from rpki_supervisor.config.schema.diff import Change, Effect, diff_config
from rpki_supervisor.config.schema.section import CONSEQUENCES
from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.errors import ConfigurationConflictError, ConfigurationError, Problem
from rpki_supervisor.model.revision import ConfigRevision
from rpki_supervisor.transports.check import check_source


def check_revision(expected: ConfigRevision, current: ConfigRevision) -> None:
    if expected != current:
        raise ConfigurationConflictError(f"the config is at revision {current}, not the expected {expected}")


def prepare(change: ApplyConfig, world: SupervisorState, context: Context) -> Candidate:
    """The change as a candidate, which is not `changed` if it is a no-op. Reads key and certificate files.

    Raises `ConfigurationError` or `ResourceLimitError`.
    """
    check_revision(change.expected_revision, world.revision)
    config = change.config
    diff = diff_config(world.config, config)
    if diff.restart_required:
        problems = [Problem(item.path, item.reason) for item in diff.restart_required]
        raise ConfigurationError.of(problems, code="restart_required")

    bindings = rebind(world.bindings, config, change.transports, change.readers)
    paths = {s.id: ("groups", group.id, "sources", s.id) for group in config.groups for s in group.sources}
    rebound = [id for id in paths if id in world.sources and bindings.of(id) is not world.bindings.of(id)]
    unbound = bindings.lost_since(world.bindings, config)
    losses = {
        id: f"it loses its binding, and uses {bindings.transport_of(config.sources[id])}; " for id in unbound
    }
    rebindings = [
        Change((*paths[id], "binding"), Effect.REPLACE, losses.get(id, "") + CONSEQUENCES[Effect.REPLACE], id)
        for id in rebound
    ]
    changes = (*diff.changes, *rebindings)
    kept = paths.keys() - {*diff.added, *diff.replaced}
    bindings = with_folders(bindings, world.bindings, paths, kept)
    candidate = Candidate(
        config=config,
        bindings=bindings,
        base=world.revision,
        revision=world.revision.next() if changes or isinstance(change, ApplySaved) else world.revision,
        changes=changes,
        added=diff.added,
        removed=diff.removed,
        replaced=tuple(sorted({*diff.replaced, *rebound})),
        handover=change.handover,
        unbound=unbound,
    )

    problems = binding_problems(bindings, world.bindings, config, set(candidate.starting))
    for id in candidate.starting:
        found = check_source(bindings.located(config.sources[id]))
        problems += [problem._replace(path=(*paths[id], *problem.path)) for problem in found]
    if problems:
        raise ConfigurationError.of(problems)

    retiring = context.workers.retiring(world.incarnations)
    if len(retiring) >= config.limits.max_retiring_workers and candidate.starting:
        # The threads of the last change are probably about to end: only those that linger count.
        join_all(retiring, monotonic() + world.config.cleanup_timeout)
    held = [(id, state.data) for id, state in world.sources.items() if state.data is not None]
    check_limits(candidate, world, held, context)
    return candidate


def plan(change: ApplyConfig, world: SupervisorState, context: Context) -> ConfigReceipt:
    """The receipt that `change` would get now, without a snapshot id. Raises what it would raise."""
    candidate = prepare(change, world, context)
    return receipt_for(candidate, reconfigured(world, candidate, 0, context.clock.now()), None)


def prepare_start(change: ApplyConfig, world: SupervisorState, context: Context) -> Candidate:
    """A start has a revision of its own even if its config is empty."""
    return replace(prepare(change, world, context), revision=world.revision.next())
