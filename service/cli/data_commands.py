"""The commands that ask one question of the data. `display.py` lays out their answers."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rpki_supervisor.model.errors import DataUnavailableError
from rpki_supervisor.service.cli import output
from rpki_supervisor.service.cli.options import ROLE_HELP, AsJson, DataOptions, UsageError, takes_data


class ExportFormat(StrEnum):
    JSON = "json"
    CSV = "csv"
    BIRD = "bird"
    OPENBGPD = "openbgpd"


@takes_data
def validate(
    options: DataOptions,
    prefix: Annotated[str, typer.Argument(metavar="PREFIX", help="Such as 192.0.2.0/24.")],
    origin: Annotated[str, typer.Argument(metavar="ASN", help="64496, AS64496, or an AS_SET in braces.")],
    as_json: AsJson = False,
) -> None:
    """Validate the origin of one route, and say why."""
    from rpki_supervisor.model.records import RecordClass
    from rpki_supervisor.model.text.asns import parse_origin
    from rpki_supervisor.model.text.prefixes import parse_prefix
    from rpki_supervisor.service.cli import display
    from rpki_supervisor.service.cli.data import load_data

    parse_prefix(prefix)
    asn = parse_origin(origin)
    data = load_data(options, need={RecordClass.VRPS})
    explanation = data.snapshot.explain(prefix, asn)
    if as_json:
        output.write_json(explanation.to_dict() | data.provenance())
    else:
        display.show_route(explanation)


@takes_data
def verify_path(
    options: DataOptions,
    path: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="AS numbers: the neighbor first, the origin last.")
    ],
    role: Annotated[str, typer.Option("--role", metavar="ROLE", help=ROLE_HELP)],
    neighbor: Annotated[
        str | None, typer.Option(metavar="ASN", help="Also check that the path starts with this AS.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Verify one AS path against the ASPAs, and say why."""
    from rpki_supervisor.model.records import RecordClass
    from rpki_supervisor.model.validate.aspa import Role, parse_neighbor
    from rpki_supervisor.model.validate.paths import parse_path
    from rpki_supervisor.service.cli import display
    from rpki_supervisor.service.cli.data import load_data

    written = " ".join(path)
    parse_path(written)
    question = written, Role.parse(role), parse_neighbor(neighbor)
    data = load_data(options, need={RecordClass.ASPAS})
    explanation = data.snapshot.explain_path(*question)
    if as_json:
        output.write_json(explanation.to_dict() | data.provenance())
    else:
        display.show_path(written, explanation)


@takes_data
def export(
    options: DataOptions,
    format: Annotated[
        ExportFormat,
        typer.Option(case_sensitive=False, help="JSON has all records. The others have the VRPs."),
    ] = ExportFormat.JSON,
    file: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Replace this file, whole or not at all."),
    ] = None,
) -> None:
    """Write the effective set of records, after SLURM."""
    from rpki_supervisor.service.cli.data import load_data

    chunks = load_data(options).snapshot.export_chunks(format.value)
    if file is None or str(file) == "-":
        for chunk in chunks:
            output.write(chunk)
    else:
        output.replace_file(file, chunks)


@takes_data
def compare(
    options: DataOptions,
    limit: Annotated[
        int | None,
        typer.Option(min=0, help="Records to list for each kind of disagreement. Default: 10; all in JSON."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show where the sources disagree."""
    from rpki_supervisor.model.compare import compare as compare_sources
    from rpki_supervisor.model.compare import plain_comparison
    from rpki_supervisor.service.cli import display
    from rpki_supervisor.service.cli.answers import cause
    from rpki_supervisor.service.cli.data import load_data

    if options.slurm:
        raise UsageError("compare looks at what the sources hold, so --slurm has no effect on it")
    if options.sources and len(options.sources) < 2:
        raise UsageError("compare needs two sources or more: repeat --source")
    data = load_data(options, every_source=True)
    causes = [cause(source) for source in data.status.sources.values() if not source.healthy]
    if len(data.by_source) < 2:
        raise DataUnavailableError("\n  ".join(["fewer than two sources have data to compare", *causes]))
    for line in causes:
        output.warn(line)
    comparison = compare_sources(data.by_source)
    if as_json:
        output.write_json(plain_comparison(comparison, data.status, limit))
    else:
        display.show_comparison(comparison, data.status, 10 if limit is None else limit)


@takes_data
def status(options: DataOptions, as_json: AsJson = False) -> None:
    """Show the state of each source, and which would answer."""
    from rpki_supervisor.service.cli import display
    from rpki_supervisor.service.cli.data import load_status

    state = load_status(options)
    if as_json:
        output.write_json(state.to_dict())
    else:
        display.show_status(state)
