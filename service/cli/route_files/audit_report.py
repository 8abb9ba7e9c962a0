"""The work of `audit`: read the routes, audit them, and write the findings as text, JSON or CSV."""

from collections.abc import Iterable, Sequence

from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.text.asns import parse_asn
from rpki_supervisor.model.text.prefixes import format_prefix, parse_prefix
from rpki_supervisor.model.validate.audit import Audit
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.readers.routes.current_routes import current_routes
from rpki_supervisor.service.cli import output
from rpki_supervisor.service.cli.answers import Data
from rpki_supervisor.service.cli.data import load_data
from rpki_supervisor.service.cli.options import DataOptions
from rpki_supervisor.service.cli.route_files.route_input import RouteInput

SHOWN = 100
"""The most rows that the text gives for one finding."""


def run_audit(
    routes: RouteInput, asns: Sequence[str], within: Sequence[str], format: str, options: DataOptions
) -> None:
    numbers = [parse_asn(asn) for asn in asns]
    blocks = [format_prefix(*parse_prefix(prefix, strict=True)) for prefix in within]
    with routes.batches(show_progress=True) as batches:
        data = load_data(options, need={RecordClass.VRPS})
        found = current_routes(batches, lambda batch: routes.answerable(batch, data.snapshot))
    audit = data.snapshot.audit(found, numbers or None, blocks or None)
    if format == "json":
        facts = {"asns": numbers, "within": blocks, "skipped": routes.skipped, **data.provenance()}
        output.write_json(facts | audit.to_dict())
    elif format == "csv":
        _write_csv(audit)
    else:
        scope = " of " * bool(asns) + ", ".join(f"AS{asn}" for asn in numbers)
        _write_text(audit, data, scope + " within " * bool(blocks) + ", ".join(blocks), named=bool(asns))


def _write_csv(audit: Audit) -> None:
    """Every cell is a number, a prefix or a word of our own, so none needs quotes."""

    def routes(finding: str, found: Routes, reasons: Iterable[str | None] = ()) -> None:
        rows = zip(found.pairs(), reasons or [""] * len(found), strict=True)
        output.write(
            "".join(f"{finding},{p},,{'' if asn is None else asn},{why},\n" for (p, asn), why in rows)
        )

    def roas(finding: str, found: VrpTable, announced: Iterable[int | str] = ()) -> None:
        rows = zip(found, announced or [""] * len(found), strict=True)
        output.write("".join(f"{finding},{v.prefix},{v.max_length},{v.asn},,{count}\n" for v, count in rows))

    output.write("finding,prefix,max_length,asn,reason,announced\n")
    routes("not_found", audit.not_found)
    routes("invalid", audit.invalid, audit.reasons)
    roas("unused", audit.unused)
    roas("too_permissive", audit.too_permissive, audit.announced)
    roas("proposed", audit.proposed)
    routes("would_turn_invalid", audit.would_turn_invalid)


def _write_text(audit: Audit, data: Data, scope: str, *, named: bool) -> None:
    def pairs(routes: Routes) -> list[tuple[str, int | None]]:
        return routes.take(slice(SHOWN)).pairs()

    def route(prefix: str, origin: int | None) -> str:
        return f"{prefix} {'AS_SET' if origin is None else f'AS{origin}'}"

    counts = audit.counts()
    total = counts["valid"] + counts["not_found"] + counts["invalid"]
    states = [(output.state(name.replace("_", "-")), f"{counts[name]:,}") for name in list(counts)[:3]]
    heading = f"{output.counted(total, 'route')}{scope} against {data.describe()}"
    output.show(output.text(heading), output.table(states, right=(1,)))

    loose = [
        (str(vrp), f"allows {2 ** (vrp.max_length - vrp.length + 1) - 1:,} prefixes; {count:,} announced")
        for vrp, count in zip(audit.too_permissive.page(0, SHOWN), audit.announced, strict=False)
    ]
    invalid = [(route(*pair), data.snapshot.explain(*pair).reason) for pair in pairs(audit.invalid)]
    findings: list[tuple[str, str, Sequence[Sequence[str]]]] = [
        ("not_found", "Routes without a ROA", [[route(*pair)] for pair in pairs(audit.not_found)]),
        ("invalid", "Invalid routes", invalid),
        ("unused", "ROAs that match no route", [[str(vrp)] for vrp in audit.unused.page(0, SHOWN)]),
        ("too_permissive", "ROAs that allow more than is announced (RFC 9319)", loose),
        ("proposed", "Proposed ROAs", [[str(vrp)] for vrp in audit.proposed.page(0, SHOWN)]),
        (
            "would_turn_invalid",
            "Routes that the proposed ROAs would turn invalid",
            [[route(*pair)] for pair in pairs(audit.would_turn_invalid)],
        ),
    ]
    for name, title, rows in findings:
        if rows:
            more = f"; the first {SHOWN} follow, and --format csv has all" * (counts[name] > SHOWN)
            output.show("", output.text(f"{title}: {counts[name]:,}{more}", style="bold"), output.table(rows))

    advice = [
        (not total, "The file has none of these routes. Check that it is the right file."),
        (total and not any(rows for _, _, rows in findings), "There is nothing to fix."),
        (
            counts["proposed"],
            "Publish a proposed ROA only if its route is one that you mean to be announced.",
        ),
        (
            counts["too_permissive"],
            "Withdraw the ROAs that allow too much once the proposed ones are published.",
        ),
        (
            counts["would_turn_invalid"],
            "First give a ROA to each route that would turn invalid and is legitimate.",
        ),
        (counts["invalid"] and not named, "No ROA is proposed for a route that may be a hijack; see --asn."),
    ]
    if lines := [line for applies, line in advice if applies]:
        output.show("", *lines)
