"""Checks a config change before it is committed, and works out its receipt or its plan.

A commit must not fail halfway, so whatever can be found wrong beforehand is found here, while the sources go
on working. The result is a `Candidate`. Preparing one may read key and certificate files, but it changes no
state, opens no connection and calls none of the user's code. A plan is prepared in the same way, so it is
refused for the same reasons as the change itself.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from rpki_supervisor.actors.context import Context
from rpki_supervisor.actors.reconfigure.limits import check_limits
from rpki_supervisor.actors.state_publisher import Published
from rpki_supervisor.actors.supervisor.children import actor_class
from rpki_supervisor.config.schema.client import ClientConfig, is_hand_kept
from rpki_supervisor.config.schema.diff import Change, Effect, diff_config
from rpki_supervisor.config.schema.section import CONSEQUENCES
from rpki_supervisor.model.clock import monotonic
from rpki_supervisor.model.concurrency.threads import join_all
from rpki_supervisor.model.errors import ConfigurationError, Problem
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.validate.effect import PlanEffect
from rpki_supervisor.model.validate.watch import WatchedRoutes
from rpki_supervisor.state.bindings import binding_problems, rebind, with_folders
from rpki_supervisor.state.config_changes import ApplyConfig, ApplySaved, ConfigReceipt, check_revision
from rpki_supervisor.state.derivation import Step, derive
from rpki_supervisor.state.selection import why_not_preferred
from rpki_supervisor.state.supervisor_state import Candidate, SupervisorState, reconfigured
from rpki_supervisor.state.table_work import TableWork
from rpki_supervisor.transports.check import check_source


def prepare(change: ApplyConfig, state: SupervisorState, context: Context) -> Candidate:
    """The change as a candidate, which is not `changed` if it is a no-op. Reads key and certificate files.

    Raises `ConfigurationError` or `ResourceLimitError`.
    """
    check_revision(change.expected_revision, state.revision)
    config = change.config
    diff = diff_config(state.config, config)
    if diff.restart_required:
        problems = [Problem(item.path, item.reason) for item in diff.restart_required]
        raise ConfigurationError.of(problems, code="restart_required")

    bindings = rebind(state.bindings, config, change.transports, change.readers)
    paths = {s.id: ("groups", group.id, "sources", s.id) for group in config.groups for s in group.sources}
    rebound = [id for id in paths if id in state.sources and bindings.of(id) is not state.bindings.of(id)]
    unbound = bindings.lost_since(state.bindings, config)
    losses = {
        id: f"it loses its binding, and uses {bindings.transport_of(config.sources[id])}; " for id in unbound
    }
    rebindings = [
        Change((*paths[id], "binding"), Effect.REPLACE, losses.get(id, "") + CONSEQUENCES[Effect.REPLACE], id)
        for id in rebound
    ]
    changes = (*diff.changes, *rebindings)
    kept = paths.keys() - {*diff.added, *diff.replaced}
    bindings = with_folders(bindings, state.bindings, paths, kept)
    candidate = Candidate(
        config=config,
        bindings=bindings,
        base=state.revision,
        revision=state.revision.next() if changes or isinstance(change, ApplySaved) else state.revision,
        changes=changes,
        added=diff.added,
        removed=diff.removed,
        replaced=tuple(sorted({*diff.replaced, *rebound})),
        handover=change.handover,
        unbound=unbound,
    )

    problems = binding_problems(bindings, state.bindings, config, set(candidate.starting))
    problems += _promoted_supplements(state, config)
    for id in candidate.starting:
        actor_class(config.sources[id].kind)  # imported here, so that the supervisor actor reads no file
        found = check_source(bindings.located(config.sources[id]))
        problems += [problem._replace(path=(*paths[id], *problem.path)) for problem in found]
    if problems:
        raise ConfigurationError.of(problems)

    retiring = context.workers.retiring(state.incarnations)
    if len(retiring) >= config.limits.max_retiring_workers and candidate.starting:
        # The threads of the last change are probably about to end: only those that linger count.
        join_all(retiring, monotonic() + state.config.cleanup_timeout)
    check_limits(candidate, state, context)
    return candidate


def _promoted_supplements(state: SupervisorState, config: ClientConfig) -> Iterator[Problem]:
    """Removing a validator must not leave routers with just the few local records that stood beside it."""
    for group in config.groups:
        for source in group.sources:
            old = state.rules.sources.get(source.id)
            is_same_file = (
                old and old.supplement and (is_hand_kept(source) or old.endpoint == source.endpoint)
            )
            if is_same_file and source.supplement is None and source.id not in group.supplements:
                yield Problem(
                    ("groups", group.id, "sources", source.id, "supplement"),
                    "this change would turn a file that only adds records into a full source, which could"
                    " answer alone; write supplement = true to keep it as it is, or false if that is meant",
                )


def plan(
    change: ApplyConfig, published: Published, context: Context, watched: Mapping[str, WatchedRoutes]
) -> ConfigReceipt:
    """The receipt that `change` would get now, without a snapshot id. Raises what it would raise."""
    candidate = prepare(change, published.state, context)
    after = derive(
        *reconfigured(published.state, candidate, 0, Step.at(context.clock)), TableWork(published.results)
    )
    unknown = tuple(
        sorted(id for id, source in after.sources.items() if source.data is None or source.inherited)
    )
    effect = PlanEffect.between(published.state.view, after.view, watched, after.selection.active, unknown)
    return replace(receipt_for(candidate, after, None), effect=effect)


def receipt_for(
    candidate: Candidate, after: SupervisorState, snapshot_id: SnapshotId | None
) -> ConfigReceipt:
    return ConfigReceipt(
        changed=candidate.changed,
        config_revision=after.revision,
        snapshot_id=snapshot_id,
        added_source_ids=candidate.added,
        removed_source_ids=candidate.removed,
        restarted_source_ids=candidate.replaced,
        unbound_source_ids=candidate.unbound,
        changes=candidate.changes,
        leaves_no_data=after.active is None,
        active_group=after.selection.active,
        active_reason=why_not_preferred(after.selection),
    )


def prepare_start(change: ApplyConfig, state: SupervisorState, context: Context) -> Candidate:
    """Prepare the first config like any change. It gets a new revision even if it has no sources."""
    return replace(prepare(change, state, context), revision=state.revision.next())
