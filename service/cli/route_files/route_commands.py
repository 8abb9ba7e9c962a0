"""The commands `check` and `audit`, with their options.

Their work is in the other modules of this folder, and is imported only when one of them runs, which keeps
`--help` quick.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.service.cli.options import ROLE_HELP, AsJson, DataOptions, UsageError, takes_data

if TYPE_CHECKING:
    from rpki_supervisor.service.cli.route_files.route_input import RouteInput

_ROA = "'PREFIX[-MAXLEN] ASN'"

RouteFileName = Annotated[
    str, typer.Argument(metavar="FILE", help="The routes: plain, gz, bz2 or xz. '-' is standard input.")
]
ColumnNames = Annotated[
    str | None, typer.Option("--columns", metavar="NAMES", help="Name the columns, such as 'prefix,-,asn'.")
]
LocalAs = Annotated[
    str | None,
    typer.Option("--local-as", metavar="ASN", help="The origin of the routes that the router made itself."),
]
SkipBadRows = Annotated[
    bool, typer.Option("--skip-bad-rows", help="Count malformed rows and go on, instead of stopping.")
]


class Format(StrEnum):
    SUMMARY = "summary"
    JSON = "json"
    CSV = "csv"
    JSONL = "jsonl"


class AuditFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"


class VerdictChoice(StrEnum):
    VALID = "valid"
    INVALID = "invalid"
    NOT_FOUND = "not-found"
    UNKNOWN = "unknown"


@contextmanager
def _routes(file: str, columns: str | None, local_as: str | None, skip: bool) -> Iterator["RouteInput"]:
    """Open the file before anything large is imported, so that it is unpacked in the meantime."""
    from rpki_supervisor.readers.routes.route_bytes import opened

    if file == "-" and sys.stdin is None:
        raise InvalidInputError("standard input is closed")
    with opened(sys.stdin.buffer if file == "-" else file) as source:
        from rpki_supervisor.service.cli.route_files.route_input import RouteInput

        yield RouteInput(file, source, columns, local_as, skip)


@takes_data
def check(
    options: DataOptions,
    file: RouteFileName,
    format: Annotated[
        Format,
        typer.Option(case_sensitive=False, help="A summary as text or JSON, or a row for each route."),
    ] = Format.SUMMARY,
    as_json: AsJson = False,
    only: Annotated[
        list[VerdictChoice] | None,
        typer.Option(
            case_sensitive=False,
            metavar="VERDICT",
            help="Write only the rows that are valid, invalid, not-found or unknown. Repeatable.",
        ),
    ] = None,
    role: Annotated[
        str | None, typer.Option("--role", metavar="ROLE", help=f"Verify the AS paths too. {ROLE_HELP}")
    ] = None,
    add_roa: Annotated[
        list[str] | None,
        typer.Option(metavar=_ROA, help="List the routes that this new ROA would change. Repeatable."),
    ] = None,
    remove_roa: Annotated[
        list[str] | None, typer.Option(metavar=_ROA, help="The same for a ROA that is withdrawn.")
    ] = None,
    nagios: Annotated[
        bool,
        typer.Option(
            "--nagios",
            help="One line, and status 0 (all valid), 1 (not found or not healthy), 2 (invalid), 3 (error).",
        ),
    ] = False,
    columns: ColumnNames = None,
    local_as: LocalAs = None,
    skip_bad_rows: SkipBadRows = False,
) -> None:
    """Validate a file of routes.

    It reads MRT dumps, 'prefix asn' rows, CSV with a header, JSON, JSON lines, Parquet, CAIDA's pfx2as,
    RIS's whois dump and the text of 'bgpdump -m'.
    """
    if as_json and format not in (Format.SUMMARY, Format.JSON):
        raise UsageError("--json is the summary; --format jsonl gives each route as JSON")
    format = Format.JSON if as_json else format
    what_if = bool(add_roa or remove_roa)
    if nagios and (what_if or format is not Format.SUMMARY):
        raise UsageError("--nagios does not go with --format, --json, --add-roa or --remove-roa")
    if role is not None and what_if:
        raise UsageError("--role does not go with --add-roa or --remove-roa: a ROA changes no path")
    if only and format not in (Format.CSV, Format.JSONL):
        raise UsageError("--only chooses rows, so it needs --format csv or --format jsonl")

    with _routes(file, columns, local_as, skip_bad_rows) as routes:
        from rpki_supervisor.service.cli.route_files.checking import run_check

        report = "nagios" if nagios else format.value
        status = run_check(routes, role, add_roa or [], remove_roa or [], report, only or [], options)
    raise typer.Exit(status)


@takes_data
def audit(
    options: DataOptions,
    file: RouteFileName,
    asn: Annotated[
        list[str] | None,
        typer.Option("--asn", metavar="ASN", help="Audit the routes and ROAs of this AS. Repeatable."),
    ] = None,
    within: Annotated[
        list[str] | None,
        typer.Option(metavar="PREFIX", help="Audit the routes and ROAs inside this prefix. Repeatable."),
    ] = None,
    format: Annotated[
        AuditFormat, typer.Option(case_sensitive=False, help="How to write the findings.")
    ] = AuditFormat.TEXT,
    as_json: AsJson = False,
    columns: ColumnNames = None,
    local_as: LocalAs = None,
    skip_bad_rows: SkipBadRows = False,
) -> None:
    """Tell a network what to fix in its ROAs.

    It lists routes without a ROA, invalid routes, and ROAs that match nothing or allow too much, and it
    proposes minimal ROAs. FILE is any file that 'check' reads. With a full table it also shows which routes
    of other networks the proposed ROAs would turn invalid.
    """
    if as_json and format is AuditFormat.CSV:
        raise UsageError("give --json or --format csv, not both")

    with _routes(file, columns, local_as, skip_bad_rows) as routes:
        from rpki_supervisor.service.cli.route_files.audit_report import run_audit

        run_audit(routes, asn or [], within or [], "json" if as_json else format.value, options)
