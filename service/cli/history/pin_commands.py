"""The commands `pin` and `unpin`, which freeze or roll back what a running daemon serves.

A pin reaches the routers at once. So `pin` first asks the daemon what it would change, and shows that.
"""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from rpki_supervisor.service.cli import output
from rpki_supervisor.service.cli.config_commands import Configs
from rpki_supervisor.service.cli.options import AdminAddress, AdminKey, AsJson, UsageError

if TYPE_CHECKING:
    from rpki_supervisor import Delta


def pin(
    as_of: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Serve the set of this time, such as 03:00. Default: the present."),
    ] = None,
    duration: Annotated[
        str, typer.Option("--for", metavar="DURATION", help="For how long, such as 30m or 2h.")
    ] = "1h",
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would change.")] = False,
    config: Configs = None,
    admin: AdminAddress = None,
    key: AdminKey = None,
    as_json: AsJson = False,
) -> None:
    """Have the daemon serve one fixed set of records for a while, whatever its sources say.

    It first shows what will change. On a terminal it then asks whether to go on.
    """
    from rpki_supervisor.model.errors import InvalidInputError
    from rpki_supervisor.model.text.typed_times import moment_with_zone
    from rpki_supervisor.service.cli.daemon.find_daemon import require_daemon
    from rpki_supervisor.service.cli.history.past_data import moment_of
    from rpki_supervisor.state.pin import seconds_of

    moment = None if as_of is None else moment_of("--as-of", as_of)
    try:
        seconds = seconds_of(duration)
    except InvalidInputError as error:
        raise UsageError(f"--for: {error}") from None
    with require_daemon(config, admin, key) as daemon:
        change = daemon.plan_pin(moment)
        if not as_json:
            which = "the present set" if moment is None else f"the set of {moment_with_zone(moment)}"
            _show(f"Pinning {which} for {output.span(seconds)}", change)
        if not (yes or dry_run or as_json) and sys.stdin.isatty():
            typer.confirm("Go on?", abort=True, err=True)
        until = None if dry_run else daemon.pin(moment, seconds).pinned_until
    if as_json:
        counts = {"added": change.added.counts(), "removed": change.removed.counts()}
        output.write_json({"as_of": moment, "pinned_until": until, **counts})
    elif until is not None:
        output.write(f"Pinned until {moment_with_zone(round(until))}. 'rpki-supervisor unpin' ends it.\n")


def unpin(
    config: Configs = None, admin: AdminAddress = None, key: AdminKey = None, as_json: AsJson = False
) -> None:
    """End a pin, so that the daemon serves its sources' records again."""
    from rpki_supervisor.service.cli.daemon.find_daemon import require_daemon

    with require_daemon(config, admin, key) as daemon:
        was_pinned = daemon.get_status().pinned_until is not None
        status = daemon.unpin()
    if as_json:
        output.write_json({"was_pinned": was_pinned, "ready": status.ready, "counts": dict(status.counts)})
        return
    serving = f"serves {output.records(status.counts)}" if status.ready else "has no usable data"
    output.write(f"{'The pin has ended' if was_pinned else 'There was no pin'}. The daemon {serving}.\n")


def _show(what: str, change: "Delta") -> None:
    from rpki_supervisor.service.cli.history.command import record_lines

    effect = (
        f"adds {change.added.size:,} and removes {change.removed.size:,} records"
        if change
        else "changes no record now"
    )
    output.show(output.text(f"{what} {effect}."), *map(output.text, record_lines(change)))
