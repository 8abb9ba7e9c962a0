"""Turning a tree of plain values into the schema's objects.

Someone who fixes a config wants to see all its problems at once, so building goes on after the first one.
Each problem is reported once, at its own path: a part that is refused causes no second message in the part
that holds it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from rpki_supervisor.config.files.tree import KINDS, TOP, Field, Tree, fields_in, is_source
from rpki_supervisor.config.schema.client import ClientConfig, Group, Source
from rpki_supervisor.config.schema.section import Form, KeyPath, Section, settings_of, unknown_name
from rpki_supervisor.config.schema.service import ServiceConfig
from rpki_supervisor.config.schema.typed_text import takes_keywords
from rpki_supervisor.model.errors import ConfigurationError, Problem
from rpki_supervisor.model.slurm.slurm_rules import Slurm
from rpki_supervisor.model.text.printable import printable

NEVER = "never"
"""How a file writes an age of `None`, since TOML has no null."""
AGES = ("max_age", "stale_after")

SourceCheck = Callable[[Source], Iterable[Problem]]


class Disabled(NamedTuple):
    """A source or listener that is left off, because a setting of it is wrong."""

    path: KeyPath
    problems: tuple[Problem, ...]


class Builder(ABC):
    """Builds bottom up. A part with a problem comes out as `None`, and its siblings are still checked."""

    def __init__(
        self, *, may_disable: Callable[[KeyPath], bool] = lambda path: False, check: SourceCheck | None = None
    ) -> None:
        self.problems: list[Problem] = []
        self.disabled: list[Disabled] = []
        self._may_disable = may_disable
        self._check = check

    @abstractmethod
    def resolve(self, path: KeyPath, form: Form, value: Any) -> Any:
        """What a path, secret or injected object in the tree stands for. Raises `ValueError`."""

    @abstractmethod
    def slurm(self, path: KeyPath, table: Any) -> Slurm | None:
        """The rules that the `slurm` table stands for. Raises `ConfigurationError`."""

    def client(self, tree: Tree) -> ClientConfig | None:
        if isinstance(tree, Mapping) and "groups" not in tree:
            self.problems.append(Problem(("groups",), "is required; for no sources, write groups = {}"))
        config: ClientConfig | None = self.section(ClientConfig, (), tree)
        return config

    def service(self, table: Any) -> ServiceConfig | None:
        config: ServiceConfig | None = self.section(ServiceConfig, ("service",), table)
        return config

    def section(self, cls: type[Section], path: KeyPath, table: Any, **fields: Any) -> Any:
        known = len(self.problems)
        if not self._is_table(path, table):
            return None
        failed = self._gather(cls, path, table, fields)
        try:
            made = cls(**fields)
        except ConfigurationError as error:
            # A part that is missing because it was refused is not worth a second message. Nor is it
            # worth saying that the sources that are left cannot supply what is required.
            incomplete = len(self.problems) > known
            self.problems += [
                Problem(path if problem.path == ("id",) else path + problem.path, problem.message)
                for problem in error.problems
                if failed.isdisjoint(problem.path[:1])
                and not (incomplete and problem.path == ("required",) and fields.get("required"))
            ]
            return None
        # A group stays, so that clashes between groups are found as well.
        return made if cls is Group or len(self.problems) == known else None

    def _is_table(self, path: KeyPath, value: Any) -> bool:
        if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
            return True
        if path[:-1] == ("service", "watch"):
            self.problems.append(
                Problem(path, "should be in a table with a name, as in [service.watch.NAME]")
            )
            return False
        hint = (
            f", as in [{'.'.join(path)}.NAME]" if path[-1:] in (("groups",), ("sources",), ("watch",)) else ""
        )
        self.problems.append(Problem(path, f"should be a table{hint}"))
        return False

    def _gather(self, cls: type[Section], path: KeyPath, table: Tree, fields: dict[str, Any]) -> set[str]:
        """Fill `fields` from `table`. Returns the names of those that could not be filled."""
        failed = set()
        for name, value in table.items():
            here, declared = (*path, printable(name, 80)), settings_of(cls).get(name)
            if declared is None or declared.form is Form.ID:
                self.problems.append(Problem(here, _unknown(cls, path, name)))
                continue
            try:
                fields[name] = self._value(Field(cls, declared), here, value)
            except ConfigurationError as error:
                self.problems += [Problem(here, line) for line in str(error).splitlines()]
                failed.add(name)
            except ValueError as error:
                self.problems.append(Problem(here, str(error)))
                failed.add(name)
            if fields.get(name) is None and declared.form is Form.SECTION:
                fields.pop(name, None)
        return failed

    def _value(self, field: Field, path: KeyPath, value: Any) -> Any:
        match form := field.declared.form:
            case Form.VALUE if path[-1] in AGES:
                return None if _lower(value) == NEVER else value
            case Form.VALUE:
                return _lower(value) if takes_keywords(field.owner, field.declared.name) else value
            case Form.MEMBERS:
                names = value if self._is_table(path, value) else ()
                members = (self._part(field, (*path, printable(name, 80)), value[name]) for name in names)
                return tuple(member for member in members if member is not None)
            case Form.SECTION:
                return self._part(field, path, value)
            case Form.SLURM:
                return self.slurm(path, value)
            case Form.HEADERS if isinstance(value, Mapping):
                return {name: self.resolve((*path, name), Form.SECRET, value[name]) for name in value}
            case Form.HEADERS:
                return value
        return self.resolve(path, form, value)

    def _part(self, field: Field, path: KeyPath, table: Any) -> Any:
        known = len(self.problems)
        if is_source(path):
            made = self._source(path, table)
        elif field.declared.form is Form.MEMBERS:
            made = self.section(field.holds[0], path, table, id=path[-1])
        else:
            made = self.section(field.holds[0], path, table)
        can_be_off = is_source(path) or field.owner is ServiceConfig
        if made is None and can_be_off and self._may_disable(path):
            self.disabled.append(Disabled(path, tuple(self.problems[known:])))
            del self.problems[known:]
        return made

    def _source(self, path: KeyPath, table: Any) -> Any:
        if not self._is_table(path, table):
            return None
        settings = dict(table)
        kind = _lower(settings.pop("kind", None))
        if not isinstance(kind, str) or kind not in KINDS:
            self.problems.append(Problem((*path, "kind"), "should be 'rtr' or 'json'"))
            return None
        source = self.section(KINDS[kind], path, settings, id=path[-1])
        found = list(self._check(source)) if source is not None and self._check else []
        self.problems += [Problem(path + problem.path, problem.message) for problem in found]
        return None if found else source


def _lower(value: Any) -> Any:
    if isinstance(value, list):
        return [item.lower() if isinstance(item, str) else item for item in value]
    return value.lower() if isinstance(value, str) else value


def _unknown(cls: type[Section], path: KeyPath, name: str) -> str:
    if is_source(path) and name in fields_in(tuple(KINDS.values())):
        return "is a setting of the other kind of source"
    return unknown_name(name, fields_in((cls,) if path else TOP))
