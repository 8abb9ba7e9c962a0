"""Declares the options that several commands share, so that they are spelt and explained alike.

A command that answers from RPKI data is wrapped in `takes_data`, which gives it all the options that say
where the data comes from.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from rpki_supervisor.service.cli import output

ROLE_HELP = "What the neighbor is to us: customer, peer, provider, route-server or rs-client."

AsJson = Annotated[bool, typer.Option("--json", help="Answer in JSON.")]
AdminAddress = Annotated[
    str | None,
    typer.Option(
        "--admin", metavar="ADDRESS", help="A daemon's ipc://PATH or tcp://HOST:PORT, in place of -c."
    ),
]
AdminKey = Annotated[
    Path | None, typer.Option("--key", metavar="FILE", help="The key file that 'pair' has made, for tcp://.")
]


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Where a command's data comes from. Each field is an option of every command that `takes_data`."""

    sources: Annotated[
        list[str] | None,
        typer.Option(
            "--source",
            "-s",
            metavar="LOCATION",
            help="rtr://host:port, rtr+tls://host[?ca_file=FILE], rtr+ssh://user@host?known_hosts=FILE,"
            " or an export's URL or file. Repeat it for fallbacks, the most preferred first.",
        ),
    ] = None
    configs: Annotated[
        list[Path] | None,
        typer.Option(
            "--config",
            "-c",
            metavar="FILE",
            help="Ask the daemon that runs this config file, or else use its sources.",
        ),
    ] = None
    admin: AdminAddress = None
    key: AdminKey = None
    direct: Annotated[
        bool, typer.Option("--direct", help="Read the config's sources, and do not ask its daemon.")
    ] = False
    slurm: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Apply local filters and assertions (RFC 8416). Repeatable."),
    ] = None
    ignore_expiry: Annotated[
        bool, typer.Option("--ignore-expiry", help="Use an export however old it is, with all its records.")
    ] = False
    as_of: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Answer for a past time, such as 2026-01-31T12:00:00Z, 03:12 or '2h ago': from the journal"
            " if there is one, or else from an archived export, without the records expired by then.",
        ),
    ] = None
    journal: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Answer from this journal. Without --as-of, for its last moment."),
    ] = None
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            min=0,
            help="How long to wait for the sources. Default: startup_timeout, which is 30.",
        ),
    ] = None
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log to standard error.")] = False


def takes_data(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of `DataOptions`, which it receives as its first argument."""
    shared = inspect.signature(DataOptions).parameters
    parameters = [*list(inspect.signature(command).parameters.values())[1:], *shared.values()]

    @functools.wraps(command)
    def with_options(**values: Any) -> None:
        options = DataOptions(**{name: values.pop(name) for name in shared})
        output.set_up_logging(options.verbose)
        command(options, **values)

    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_options


class UsageError(typer.BadParameter):
    """Options that do not go together. The message stands as it is."""

    def format_message(self) -> str:
        return self.message
