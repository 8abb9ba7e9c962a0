"""What `check` writes: a summary, a row for each route, the routes that would change, or one line.

A table can have millions of routes, so a report takes one batch at a time and keeps only counts and a few
examples. The rows of a batch are written with one formatting call.
"""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.validate.aspa import Role
from rpki_supervisor.model.validate.verdicts import (
    INVALID_CODE,
    TOO_LONG_CODE,
    WRONG_AS_CODE,
    PathValidity,
    Validity,
    Verdicts,
)
from rpki_supervisor.readers.routes.route_rows import RouteRows
from rpki_supervisor.service.cli import nagios, output
from rpki_supervisor.service.cli.answers import Data

EXAMPLES = 5

_ORIGIN = b"ORIGIN"
"""Stands in a template for the format of a number, or of an AS_SET."""


@dataclass(frozen=True)
class ReportOptions:
    data: Data
    role: Role | None
    what_if: bool
    only: Sequence[str]


@dataclass(frozen=True)
class CheckedBatch:
    """A batch with the verdicts of all its routes. `rows` selects the routes that are to be reported."""

    batch: RouteRows
    rows: NDArray[np.intp]
    validity: Verdicts[Validity]
    extra: Verdicts[Any] | None
    """With `--role`, the verdicts of the paths. With a ROA added or removed, those the routes would get."""

    def where(self, mask: NDArray[np.bool_]) -> "CheckedBatch":
        return replace(self, rows=self.rows[mask[self.rows]])

    def changed(self) -> "CheckedBatch":
        assert self.extra is not None
        return self.where(self.validity.codes != self.extra.codes)

    def counts(self, verdicts: Verdicts[Any]) -> dict[str, int]:
        return Verdicts(verdicts.kind, verdicts.codes[self.rows], verdicts.snapshot_id).counts()

    def lines(
        self,
        template: bytes,
        *,
        number: bytes = b"%d",
        as_set: bytes = b'"%s"',
        reasons: Sequence[bytes] = (),
    ) -> bytes:
        """`template` for each row, filled with prefix, origin, verdict, any path, and any extra verdict.

        `reasons` spells no reason, "as" and "length", for a last cell. All cells have been parsed, so none
        can hold a quote, a control character or a formula.
        """
        batch, rows = self.batch, self.rows
        origins = batch.routes.origins[rows].tolist()
        templates = [template.replace(_ORIGIN, number)] * len(rows)
        for at in np.flatnonzero(batch.routes.origins[rows] < 0).tolist():
            templates[at], origins[at] = (
                template.replace(_ORIGIN, as_set),
                batch.as_sets[int(rows[at])].encode(),
            )
        columns = [batch.prefix_bytes(rows), origins, self._labels(self.validity)]
        if self.extra is not None and self.extra.kind is PathValidity:
            columns.append([" ".join(path.split()).encode() for path in batch.path_texts(rows) or ()])
        if self.extra is not None:
            columns.append(self._labels(self.extra))
        if reasons:
            names = np.full(TOO_LONG_CODE + 1, reasons[0], object)
            names[[WRONG_AS_CODE, TOO_LONG_CODE]] = reasons[1:]
            columns.append(names[self.validity.detailed_codes[rows]].tolist())
        cells = [b""] * (len(rows) * len(columns))
        for index, column in enumerate(columns):
            cells[index :: len(columns)] = column
        return b"".join(templates) % tuple(cells)

    def _labels(self, verdicts: Verdicts[Any]) -> list[bytes]:
        names = np.array([verdict.value.encode() for verdict in verdicts.kind], object)
        labels: list[bytes] = names[verdicts.codes[self.rows]].tolist()
        return labels


class Report(ABC):
    def __init__(self, options: ReportOptions) -> None:
        self.options = options

    @abstractmethod
    def add(self, checked: CheckedBatch) -> None: ...

    @abstractmethod
    def finish(self, skipped: int) -> int:
        """Write what is left, and return the exit status."""


def report_for(name: str, options: ReportOptions) -> Report:
    if name in ("csv", "jsonl"):
        return _RowReport(options, as_json=name == "jsonl")
    if name == "nagios":
        return _Nagios(options)
    return (_ChangeReport if options.what_if else _Summary)(options, as_json=name == "json")


def _names(options: ReportOptions) -> list[str]:
    if options.what_if:
        return ["prefix", "origin", "before", "after"]
    return ["prefix", "origin", "validity", *(["path", "path_validity"] if options.role else []), "reason"]


def _json_template(options: ReportOptions) -> bytes:
    unquoted = {"origin": _ORIGIN.decode(), "reason": "%s"}
    members = (f'"{name}": ' + unquoted.get(name, '"%s"') for name in _names(options))
    return ("{" + ", ".join(members) + "}").encode()


class _RowReport(Report):
    def __init__(self, options: ReportOptions, *, as_json: bool) -> None:
        super().__init__(options)
        reasons = (b"null", b'"as"', b'"length"') if as_json else (b"", b"as", b"length")
        self.reasons = () if options.what_if else reasons
        if as_json:
            self.template = _json_template(options) + b"\n"
        else:
            special = {"origin": _ORIGIN, "path": b'"%s"'}
            self.template = b",".join(special.get(name, b"%s") for name in _names(options)) + b"\n"
            output.write(",".join(_names(options)) + "\n")

    def add(self, checked: CheckedBatch) -> None:
        if self.options.what_if:
            checked = checked.changed()
        if self.options.only:
            looked_at = [checked.extra] if self.options.what_if else [checked.validity, checked.extra]
            masks = [
                np.isin(verdicts.codes, [v.code for v in verdicts.kind if v.value in self.options.only])
                for verdicts in looked_at
                if verdicts is not None
            ]
            checked = checked.where(np.logical_or.reduce(masks))
        output.write(checked.lines(self.template, reasons=self.reasons))

    def finish(self, skipped: int) -> int:
        return 0


class _Counting(Report):
    def __init__(self, options: ReportOptions, *, as_json: bool = False) -> None:
        super().__init__(options)
        self.as_json = as_json
        self.total = 0
        self.validity = Counter({verdict.value: 0 for verdict in Validity})
        self.extra = Counter({verdict.value: 0 for verdict in (PathValidity if options.role else Validity)})

    def add(self, checked: CheckedBatch) -> None:
        self.total += len(checked.rows)
        self.validity.update(checked.counts(checked.validity))
        if checked.extra is not None:
            self.extra.update(checked.counts(checked.extra))

    def facts(self, skipped: int) -> dict[str, Any]:
        return {"routes": self.total, "skipped": skipped, **self.options.data.provenance()}

    def heading(self) -> str:
        return f"{output.counted(self.total, 'route')} against {self.options.data.describe()}"


class _Summary(_Counting):
    def __init__(self, options: ReportOptions, *, as_json: bool = False) -> None:
        super().__init__(options, as_json=as_json)
        self.invalid_routes: list[dict[str, Any]] = []
        self.invalid_paths: list[dict[str, Any]] = []

    def add(self, checked: CheckedBatch) -> None:
        super().add(checked)
        self.unit = checked.batch.unit
        batch, snapshot, role = checked.batch, self.options.data.snapshot, self.options.role
        for row in _first_invalid(checked, checked.validity, self.invalid_routes):
            example = _example(batch, row)
            reason = snapshot.explain(example["prefix"], example["origin"]).reason
            self.invalid_routes.append(example | {"reason": reason})
        if role is not None and checked.extra is not None:
            for row in _first_invalid(checked, checked.extra, self.invalid_paths):
                path = "".join(batch.path_texts(np.array([row])) or ())
                neighbor = None if batch.peer_asns is None else batch.peer_asns[row]
                reason = snapshot.explain_path(path, role, neighbor).reason
                self.invalid_paths.append(_example(batch, row) | {"path": path, "reason": reason})

    def finish(self, skipped: int) -> int:
        role = self.options.role
        if self.as_json:
            summary = {"validity": self.validity, "first_invalid": self.invalid_routes}
            if role:
                summary |= {"path_validity": self.extra, "first_invalid_paths": self.invalid_paths}
            output.write_json(self.facts(skipped) | summary)
            return 0
        self._show(self.heading(), self.validity, self.invalid_routes)
        if role:
            self._show(f"Their paths, as received from a {role}", self.extra, self.invalid_paths, gap=True)
        return 0

    def _show(
        self, title: str, counts: Counter[str], examples: list[dict[str, Any]], gap: bool = False
    ) -> None:
        shares = [(output.state(v), f"{n:,}", f"{n / (self.total or 1):.1%}") for v, n in counts.items()]
        output.show(*[""] * gap, output.text(title), output.table(shares, right=(1, 2)))
        if examples:
            rows = [(f"{self.unit} {e[self.unit]}", _route(e), e["reason"]) for e in examples]
            more = counts["invalid"] > len(examples)
            hint = (
                f"The first {len(rows)} invalid (all with --format csv --only invalid)" if more else "Invalid"
            )
            output.show("", hint, output.table(rows))


class _Nagios(_Summary):
    def finish(self, skipped: int) -> int:
        validity, bad_paths = self.validity, self.extra["invalid"] if self.options.role else 0
        findings = [
            (nagios.CRITICAL, validity["invalid"], f"invalid ({_listed(self.invalid_routes)})"),
            (nagios.CRITICAL, bad_paths, f"with an invalid path ({_listed(self.invalid_paths)})"),
            (nagios.WARNING, validity["not-found"], "not found"),
            (nagios.WARNING, skipped, "malformed and skipped"),
            (nagios.OK, validity["valid"], "valid"),
        ]
        state = max(level for level, count, _ in findings if count)
        text = ", ".join(f"{count} {what}" for _, count, what in findings if count)
        if trouble := self.options.data.trouble():
            state, text = max(state, nagios.WARNING), f"{text}; the data is not healthy: {trouble}"
        figures = {name.replace("-", "_"): count for name, count in validity.items()}
        output.write(
            nagios.line(state, text, figures | ({"invalid_paths": bad_paths} if self.options.role else {}))
        )
        return state


class _ChangeReport(_Counting):
    changed = 0

    def add(self, checked: CheckedBatch) -> None:
        super().add(checked)
        changes = checked.changed()
        if self.as_json and len(changes.rows):
            # The list is written as it grows, since one ROA can change a whole table.
            items = changes.lines(b",\n    " + _json_template(self.options))
            output.write(items if self.changed else b'{\n  "changes": [' + items[1:])
        elif not self.as_json:
            output.write(changes.lines(b"%-20s ORIGIN %9s -> %s\n", number=b"AS%-10d", as_set=b"%-12s"))
        self.changed += len(changes.rows)

    def finish(self, skipped: int) -> int:
        if self.as_json:
            rest = self.facts(skipped) | {
                "changed": self.changed,
                "before": self.validity,
                "after": self.extra,
            }
            output.write(
                ("\n  ]," if self.changed else '{\n  "changes": [],') + json.dumps(rest, indent=2)[1:] + "\n"
            )
            return 0
        rows = [(output.state(v), f"{n:,}", f"{self.extra[v]:,}") for v, n in self.validity.items()]
        title = output.text(f"{self.changed:,} would change, of {self.heading()}")
        output.show(
            *[""] * bool(self.changed), title, output.table(rows, ("", "before", "after"), right=(1, 2))
        )
        return 0


def _first_invalid(checked: CheckedBatch, verdicts: Verdicts[Any], found: Sequence[object]) -> list[int]:
    rows: list[int] = checked.where(verdicts.codes == INVALID_CODE).rows[: EXAMPLES - len(found)].tolist()
    return rows


def _example(batch: RouteRows, row: int) -> dict[str, Any]:
    origin = batch.as_sets.get(row, int(batch.routes.origins[row]))
    (prefix,) = batch.prefix_bytes(np.array([row]))
    return {batch.unit: int(batch.positions[row]), "prefix": prefix.decode(), "origin": origin}


def _route(example: dict[str, Any]) -> str:
    origin = example["origin"]
    return f"{example['prefix']} {example.get('path', f'AS{origin}' if isinstance(origin, int) else origin)}"


def _listed(examples: list[dict[str, Any]]) -> str:
    return ", ".join(map(_route, examples[:3])) + (", ..." if len(examples) > 3 else "")
