"""A configuration as nested plain tables, and the dotted paths into them.

Files, variables, command lines and patches all become such a tree before they are merged and validated. The
functions here look up in the schema what belongs at a path, so none of those layers needs to know the
settings.
"""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, NamedTuple

from rpki_supervisor.config.schema import values as v
from rpki_supervisor.config.schema.client import ClientConfig, Group, JsonSource, RtrSource
from rpki_supervisor.config.schema.section import (
    Effect,
    Form,
    KeyPath,
    Section,
    Setting,
    section,
    setting,
    settings_of,
)
from rpki_supervisor.config.schema.service import ServiceConfig
from rpki_supervisor.config.schema.typed_text import annotations_of, bare
from rpki_supervisor.config.schema.watch_settings import WatchService
from rpki_supervisor.model.errors import refusal

Tree = dict[str, Any]
Changes = Mapping[Any, Any]
"""New values by path, dotted or as a tuple. `None` removes a value or a table; a table replaces one."""

MAX_DEPTH = 12
KINDS: Mapping[str, type[Section]] = {"rtr": RtrSource, "json": JsonSource}
_MEMBERS: Mapping[str, tuple[type[Section], ...]] = {
    "groups": (Group,),
    "sources": tuple(KINDS.values()),
    "watch": (WatchService,),
}
_NAME = r"""(?:[A-Za-z0-9_-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""
DOTTED = re.compile(rf"{_NAME}(?:[ \t]*\.[ \t]*{_NAME})*")


@section
class SlurmFiles(Section):
    """Local filters and assertions (RFC 8416). The files are read with the config, and watched with it."""

    files: tuple[v.File, ...] = setting(Effect.SLURM, "SLURM files, of version 1 or 2.", form=Form.FILE)


@section
class Root(Section):
    """What a file holds at its top beside the fields of `ClientConfig`."""

    schema_version: v.Count = setting(Effect.SERVICE, "The version of this file's format.", default=1)
    secret_key_file: v.File | None = setting(
        Effect.SERVICE,
        "The key of this file's encrypted values. Unset is the file's own path with `.key` added.",
        default=None,
        form=Form.FILE,
    )
    service: Annotated[ServiceConfig, v.instance_of(ServiceConfig)] | None = setting(
        Effect.SERVICE, "The daemon's listeners and watches.", default=None, form=Form.SECTION
    )


class Field(NamedTuple):
    owner: type[Section]
    declared: Setting

    @property
    def holds(self) -> tuple[type[Section], ...]:
        """The classes of the table that is this field's value, or of its member tables."""
        if self.declared.form is Form.MEMBERS:
            return _MEMBERS[self.declared.name]
        if self.declared.form is Form.SECTION:
            return (bare(annotations_of(self.owner)[self.declared.name]),)
        return (SlurmFiles,) if self.declared.form is Form.SLURM else ()


TOP: tuple[type[Section], ...] = (Root, ClientConfig)


@cache
def fields_in(classes: tuple[type[Section], ...]) -> Mapping[str, Field]:
    """What a table of any of `classes` may hold."""
    return {
        name: Field(cls, declared)
        for cls in classes
        for name, declared in settings_of(cls).items()
        if declared.form not in (Form.ID, Form.INJECTED)
    }


def field_at(path: KeyPath) -> Field | None:
    """The field that `path` names. For a group, a source or a header, it is the field that holds them all."""
    classes, found, keyed = TOP, None, False
    for name in path:
        if not keyed:
            if (found := fields_in(classes).get(name)) is None:
                return None
            classes = found.holds
        keyed = not keyed and found is not None and found.declared.form in (Form.MEMBERS, Form.HEADERS)
    return found


def form_at(path: KeyPath) -> Form | None:
    """What belongs at `path`; `None` if the schema has nothing there."""
    if is_source(path[:-1]) and path[-1] == "kind":
        return Form.VALUE
    if (found := field_at(path)) is None:
        return None
    is_header = found.declared.form is Form.HEADERS and field_at(path[:-1]) == found
    return Form.SECRET if is_header else found.declared.form


def is_source(path: KeyPath) -> bool:
    return len(path) == 4 and path[::2] == ("groups", "sources")


def is_table(path: KeyPath, value: Any) -> bool:
    """A reference such as `{env = "NAME"}` is one value, though it is written as a table."""
    return isinstance(value, Mapping) and form_at(path) not in (Form.SECRET, Form.LOCATION)


def parse_path(path: str | KeyPath) -> KeyPath:
    """The names in a dotted path. One with a dot in it goes in quotes, as in TOML."""
    if (
        isinstance(path, tuple | list)
        and 0 < len(path) <= MAX_DEPTH
        and all(isinstance(n, str) for n in path)
    ):
        return tuple(path)
    if isinstance(path, str) and len(path) < 1000 and DOTTED.fullmatch(path):
        with suppress(tomllib.TOMLDecodeError):
            names, table = [], tomllib.loads(f"[{path}]")
            while table:
                ((name, table),) = table.items()
                names.append(name)
            return parse_path(tuple(names))
    raise refusal((), "a path should be names with dots between them, such as groups.main.priority")


def format_path(path: KeyPath) -> str:
    return ".".join(
        n if re.fullmatch(r"[\w-]+", n, re.A) else json.dumps(n, ensure_ascii=False) for n in path
    )


def leaves(tree: Mapping[str, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each value with its path. An empty table is a value: `tls = {}` turns TLS on."""
    if len(path) > MAX_DEPTH:
        raise refusal(path, f"is nested more than {MAX_DEPTH} deep")
    for name, value in tree.items():
        if not isinstance(name, str):
            raise refusal(path, "should have text for its keys")
        if is_table((*path, name), value) and value:
            yield from leaves(value, (*path, name))
        else:
            yield (*path, name), {} if isinstance(value, Mapping) and not value else value


def get(tree: Any, path: KeyPath) -> Any:
    """The value at `path`, or `None`."""
    for name in path:
        tree = tree.get(name) if isinstance(tree, Mapping) else None
    return tree


def put(tree: Tree, path: KeyPath, value: Any) -> None:
    """Set a value in place, with the tables that lead to it. `None` removes it, and leaves its table."""
    if value is None:
        if isinstance(table := get(tree, path[:-1]), dict):
            table.pop(path[-1], None)
        return
    for name in path[:-1]:
        if not isinstance(tree.get(name), dict):
            tree[name] = {}
        tree = tree[name]
    tree[path[-1]] = value


def differences(old: Tree, new: Tree, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The fewest changes that turn `old` into `new`."""
    yield from (((*path, name), None) for name in old if name not in new)
    for name, value in new.items():
        here, before = (*path, name), old.get(name)
        if is_table(here, value) and is_table(here, before):
            yield from differences(old[name], value, here)
        elif not _same(before, value):
            yield here, value


def _same(one: Any, other: Any) -> bool:
    """Equality in which true is not 1, 1.0 is not 1, and NaN is NaN."""
    return type(one) is type(other) and (one == other or (one != one and other != other))
