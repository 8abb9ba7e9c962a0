"""Local exceptions to the RPKI (SLURM): filters take records out, and then assertions put others in.

A `Slurm` is a value. Its files are read once, whole or not at all, and two that say the same are equal, so
that editing a file's layout is no change of the config. Editing a comment is one, since `explain` shows it.
"""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product, starmap
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.errors import ConfigurationError, Problem
from rpki_supervisor.model.records import RecordClass, Vrp
from rpki_supervisor.model.slurm.slurm_document import (
    MOST_PROBLEMS,
    AspaFilter,
    KeyFilter,
    PrefixFilter,
    SlurmEntry,
    SlurmParser,
    SlurmRule,
    overlaps,
    write_document,
)
from rpki_supervisor.model.tables.aspa_table import AspaTable
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.tables.key_table import RouterKeyTable
from rpki_supervisor.model.tables.vrp_block import Block
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.text.columns import shown
from rpki_supervisor.model.text.prefixes import BITS, format_prefix, parse_prefix
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.text.urls import refuse_url
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.model.validate.rov import VrpIndex
from rpki_supervisor.model.validate.verdicts import NOT_FOUND_CODE, VALID_CODE

MAX_FILE_BYTES = 64 * 2**20
_MAX_PROBLEMS = 20

_Filter = PrefixFilter | KeyFilter | AspaFilter


@dataclass(frozen=True, slots=True)
class PrefixRule:
    """A SLURM rule that removes or adds VRPs. A member that the rule does not state is `None`."""

    kind: Literal["filter", "assertion"]
    prefix: str | None
    asn: int | None
    comment: str | None

    def __str__(self) -> str:
        members = " ".join(filter(None, (self.prefix, None if self.asn is None else f"AS{self.asn}")))
        return f"the SLURM {self.kind} for {members}" + (f' ("{self.comment}")' if self.comment else "")


class Slurm:
    """An immutable set of rules and their comments. Their order and `paths` are outside equality."""

    def __init__(
        self,
        rules: Iterable[SlurmRule] = (),
        paths: Iterable[str | os.PathLike[str]] = (),
        comments: Mapping[SlurmRule, str] | None = None,
    ) -> None:
        if isinstance(rules, str | os.PathLike):
            raise ConfigurationError("to read a SLURM file, call Slurm.load(path)")
        import hashlib  # only a program with SLURM rules waits for OpenSSL to load

        listed = list(rules)
        filters = {(type(r), r): r for r in listed if isinstance(r, _Filter)}
        self._filters = sorted(filters.values(), key=repr)
        self._assertions = Dataset.of(r for r in listed if not isinstance(r, _Filter))
        self._paths = tuple(map(Path, paths))
        self._comments = dict(comments or {})
        self._digest = hashlib.sha256(json.dumps(self.to_document()).encode()).digest()

    @classmethod
    def load(cls, *paths: str | os.PathLike[str]) -> "Slurm":
        """Read and unite SLURM files of version 1 or 2. Blocks on the disk.

        All or nothing: `ConfigurationError` names the file, entry and member of each problem.
        """
        for path in paths:
            refuse_url(path, "a SLURM file", ConfigurationError)
        files = list(dict.fromkeys(Path(path).absolute() for path in paths))
        problems: list[Problem] = []
        entries = []
        for file in files:
            try:
                parser = SlurmParser(_read_json(file), str(file))
            except (OSError, ValueError, RecursionError) as error:
                problems.append(Problem((), _unreadable(error), str(file)))
            else:
                problems += parser.problems
                entries += parser.entries
        _refuse(problems or list(overlaps(entries) if len(files) > 1 else ()))
        return cls((entry.rule for entry in entries), files, _comments(entries))

    @classmethod
    def from_document(cls, document: object, paths: Iterable[str | os.PathLike[str]] = ()) -> "Slurm":
        """Read one parsed JSON document. `paths` are only remembered. Raises `ConfigurationError`."""
        parser = SlurmParser(document, None)
        _refuse(parser.problems)
        return cls((entry.rule for entry in parser.entries), paths, _comments(parser.entries))

    def to_document(self) -> dict[str, Any]:
        """All the rules as one SLURM document of plain JSON values."""
        return write_document([*self._filters, *self._assertions], self._comments)

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files that the rules were read from."""
        return self._paths

    @property
    def assertions(self) -> Dataset:
        """The records that the rules add."""
        return self._assertions

    def filtered_vrps(self, vrps: VrpTable) -> VrpTable:
        """Those of `vrps` that the filters take out."""
        return self._vrp_filter.matching(vrps)

    def rules_for(self, vrp: Vrp) -> tuple[PrefixRule, ...]:
        """The assertion that adds `vrp`, or else the filters that take it out."""
        if vrp in self._assertions.table(RecordClass.VRPS):
            return (PrefixRule("assertion", vrp.prefix, vrp.asn, self._comments.get(vrp)),)
        family, address, length = parse_prefix(vrp.prefix)
        spare_bits = range(BITS[family] - length, BITS[family] + 1)
        around = [format_prefix(family, address >> n << n, BITS[family] - n) for n in spare_bits]
        possible = starmap(PrefixFilter, product([*around, None], [vrp.asn, None]))
        found = filter(self._prefix_filters.__contains__, possible)
        return tuple(PrefixRule("filter", *rule, self._comments.get(rule)) for rule in found)

    def apply(self, name: RecordClass, table: Any, earlier: VrpTable | None = None) -> Any:
        """A table of one class, filtered and then with the assertions.

        `earlier` is a result of these same rules. Its VRPs need not go through the filters again.
        """
        asserted = self._assertions.table(name)
        if name is RecordClass.VRPS:
            filtered = self.filtered_vrps(table.difference(earlier) if earlier else table)
            # An assertion replaces an equal VRP, whose `expires` does not hold for it.
            return table.apply(asserted, VrpTable.union([filtered, asserted]))
        removed = (
            self._filtered_keys(table) if name is RecordClass.ROUTER_KEYS else self._filtered_aspas(table)
        )
        kept = table.apply(table.EMPTY, removed)
        return type(table).union([kept, asserted]) if asserted else kept

    @cached_property
    def _prefix_filters(self) -> frozenset[PrefixFilter]:
        return frozenset(rule for rule in self._filters if isinstance(rule, PrefixFilter))

    @cached_property
    def _vrp_filter(self) -> "VrpFilter":
        return VrpFilter(list(self._prefix_filters))

    def _filtered_keys(self, keys: RouterKeyTable) -> RouterKeyTable:
        filters = {rule for rule in self._filters if isinstance(rule, KeyFilter)}
        return RouterKeyTable.of(k for k in keys if filters & {(k.ski, k.asn), (k.ski, None), (None, k.asn)})

    def _filtered_aspas(self, aspas: AspaTable) -> AspaTable:
        found = (aspas.get(rule.customer) for rule in self._filters if isinstance(rule, AspaFilter))
        return AspaTable.of(filter(None, found))

    def __eq__(self, other: object) -> bool:
        return self._digest == other._digest if isinstance(other, Slurm) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._digest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Slurm.from_document, (self.to_document(), self._paths)

    def __deepcopy__(self, memo: object) -> "Slurm":
        return self

    def __repr__(self) -> str:
        return f"<Slurm of {len(self._filters)} filters and {self._assertions.size} assertions>"


class VrpFilter:
    """The prefix filters, applied to a whole table at once.

    Whether a filter's prefix covers a VRP's, with equal AS numbers, is origin validation with the roles
    swapped. So the filters are indexed as VRPs of the greatest max length, and the table is asked as routes.
    """

    def __init__(self, filters: list[PrefixFilter]) -> None:
        self._asns = np.array([asn for prefix, asn in filters if prefix is None], np.int64)
        self._any_asn = _index((prefix, 0) for prefix, asn in filters if prefix and asn is None)
        self._same_asn = _index((prefix, asn) for prefix, asn in filters if prefix and asn)
        # To validation AS0 matches nothing, whereas to a filter it is a number like any other.
        self._as0 = _index((prefix, 0) for prefix, asn in filters if prefix and asn == 0)

    def matching(self, table: VrpTable) -> VrpTable:
        """The VRPs of `table` that some filter names."""
        return VrpTable(
            *(block.take(np.flatnonzero(self._mask(block))) if block else block for block in table.blocks)
        )

    def _mask(self, block: Block) -> NDArray[np.bool_]:
        routes = Routes(block.prefixes(), block.rows().asn.astype(np.int64))
        named = np.isin(routes.origins, self._asns)
        if self._any_asn.table:
            named |= self._any_asn.codes(routes) != NOT_FOUND_CODE
        if self._same_asn.table:
            named |= self._same_asn.codes(routes) == VALID_CODE
        if self._as0.table:
            named |= (self._as0.codes(routes) != NOT_FOUND_CODE) & (routes.origins == 0)
        return named


def _index(filters: Iterable[tuple[str, int]]) -> VrpIndex:
    return VrpIndex(VrpTable.of(Vrp(prefix, 128 if ":" in prefix else 32, asn) for prefix, asn in filters))


def _comments(entries: list[SlurmEntry]) -> dict[SlurmRule, str]:
    """The comments of the rules about VRPs, fit to be shown. Of a repeated rule, the first one counts."""
    return {
        # Spelling out makes a text longer. The second call cuts it, so that a copy has the same comment.
        entry.rule: printable(printable(entry.comment))
        for entry in reversed(entries)
        if entry.comment and isinstance(entry.rule, PrefixFilter | Vrp)
    }


def _read_json(file: Path) -> object:
    if file.is_fifo():  # opening it would wait for a writer, and a reload could not read it again
        raise ValueError("it is a pipe; save the rules in a file")
    with file.open("rb") as stream:
        data = stream.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return json.loads(data, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last of two members of one name, and so lose rules without a word."""
    members = dict(pairs)
    if len(members) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the member {shown(name)} is written twice in the object {shown(members)}")
    return members


def _unreadable(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"cannot read the SLURM file: {error.strerror}"
    return "not a SLURM file: " + (
        "nested too deeply" if isinstance(error, RecursionError) else printable(str(error))
    )


def _refuse(problems: list[Problem]) -> None:
    if (more := len(problems) - _MAX_PROBLEMS) > 0:
        amount = f"at least {more:,}" if len(problems) >= MOST_PROBLEMS else more
        problems = [*problems[:_MAX_PROBLEMS], Problem((), f"and {amount} more problems")]
    if problems:
        raise ConfigurationError.of(problems)
