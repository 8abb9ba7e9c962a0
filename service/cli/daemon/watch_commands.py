"""`test-webhook`, and the lines about watches that `status` and `plan` print."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from rpki_supervisor.model.errors import ConfigurationError, TransportError
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.service.cli import output
from rpki_supervisor.service.cli.config_commands import Configs

if TYPE_CHECKING:
    from rpki_supervisor.model.validate.effect import PlanEffect
    from rpki_supervisor.model.validate.watch_results import WatchStatus

_ROUTES_SHOWN = 20


def test_webhook(
    watch: Annotated[
        str | None, typer.Argument(metavar="WATCH", help="Default: every watch that has a webhook.")
    ] = None,
    config: Configs = None,
) -> None:
    """Send a test message to the webhook of a watch. The daemon need not be running."""
    from rpki_supervisor.config.files.document import load_config
    from rpki_supervisor.model.clock import SYSTEM_CLOCK
    from rpki_supervisor.service.watches.alerts import trial_alert
    from rpki_supervisor.service.watches.webhook import call_webhook
    from rpki_supervisor.transports.cancel import Cancel

    known = {each.id: each for each in load_config(*config or ()).service.watch if each.webhook is not None}
    if not known or watch not in (None, *known):
        lacking = "no watch has a webhook" if watch is None else f"no watch {printable(watch)} has a webhook"
        advice = f"these have one: {', '.join(known)}" if known else "set service.watch.NAME.webhook"
        raise ConfigurationError(f"{lacking}; {advice}")
    failures = []
    for id in known if watch is None else [watch]:
        try:
            call_webhook(known[id], trial_alert(id, SYSTEM_CLOCK.wall()).to_json(), Cancel())
        except TransportError as error:
            failures.append(f"the webhook of watch {id} failed: {error}")
        else:
            output.write(f"The webhook of watch {id} took the test message.\n")
    if failures:
        raise TransportError("\n".join(failures))


def watch_lines(watch: "WatchStatus") -> Iterator[str]:
    verdicts = ", ".join(f"{count:,} {verdict}" for verdict, count in watch.counts.items()) or "not checked"
    parts = [f"{output.counted(watch.routes, 'route')} ({verdicts})"] if watch.files else []
    parts += [f"{watch.expiring:,} about to lose their last VRP"] if watch.expiring else []
    parts += [f"{output.counted(watch.vrps, 'VRP')} followed"] if watch.vrps else []
    if watch.webhook is not None and (watch.webhook.queued or watch.webhook.undelivered):
        parts.append(f"{watch.webhook.queued:,} alerts queued and {watch.webhook.undelivered:,} given up")
    yield f"Watch {watch.id}: {'; '.join(parts) or 'no routes or VRPs'}"
    yield from (f"  {problem}" for problem in watch.problems())


def effect_lines(effect: "PlanEffect") -> Iterator[str]:
    from rpki_supervisor.model.validate.effect import describe_change

    steps = [
        f"{verb} {output.records(counts)}"
        for verb, counts in (("add", effect.added), ("remove", effect.removed))
        if counts
    ]
    when = "At first it" if effect.unknown_source_ids else "It"
    left = output.records(effect.counts) if effect.counts else "no usable data"
    yield (
        f"{when} would {' and '.join(steps)}, leaving {left}." if steps else f"{when} would change no record."
    )
    for id, routes in effect.watches.items():
        counts = ", ".join(f"{count:,} {step}" for step, count in routes.counts.items())
        yield f"Watch {id}: {counts or 'no verdict would change'}"
        yield from (f"  {describe_change(change)}" for change in routes.listed[:_ROUTES_SHOWN])
        if routes.total > _ROUTES_SHOWN:
            yield f"  and {routes.total - _ROUTES_SHOWN:,} more"
    for id in effect.unknown_source_ids:
        yield f"The effect of source {id} is unknown, because it has not loaded yet."
