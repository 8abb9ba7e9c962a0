"""Changes to the text of a TOML file that leave the rest of it, and its comments, where they are.

tomlkit gives a comment above a table to the table before, so that removing one source would take the
heading of the next. Hence the text is cut into tables and statements here, each with the comments right
above it, and tomlkit edits one statement at a time.
"""

import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import Any

import tomlkit

from rpki_supervisor.config.files.tree import (
    DOTTED,
    Tree,
    differences,
    format_path,
    get,
    is_table,
    parse_path,
)
from rpki_supervisor.config.schema.section import KeyPath


@dataclass
class _Statement:
    """A `key = value` or a table's header. `path` is from the top of the file."""

    path: KeyPath
    text: str
    comments: str = ""
    before: str = ""
    """Blank lines, and comments that a blank line sets apart from this statement."""

    def __str__(self) -> str:
        return self.before + self.comments + self.text


@dataclass
class _Table:
    header: _Statement
    values: list[_Statement] = field(default_factory=list)
    notes: str = ""
    """Comments that follow its last line directly, such as a setting that is commented out."""

    @property
    def path(self) -> KeyPath:
        return self.header.path

    def __str__(self) -> str:
        return "".join(map(str, [self.header, *self.values, self.notes]))


def rewrite(text: str, tree: Tree) -> str:
    """`text`, changed as little as possible to parse as `tree`. Raises `ValueError` if that fails."""
    mark = "\ufeff" if text.startswith("\ufeff") else ""
    newline = "\r\n" if "\r\n" in text else "\n"
    page = _TomlText(text.removeprefix(mark).replace("\r\n", "\n"))
    for find in (_renamed_groups, _moved_sources):
        for old, new in list(find(page.tree(), tree)):
            page.move(old, new)
    # The second round writes out the tables that the first has left empty.
    for _ in range(2):
        for path, value in list(differences(page.tree(), tree)):
            page.change(path, value)
    if any(differences(page.tree(), tree)):
        raise ValueError("the result would differ from what was asked for")
    return mark + str(page).lstrip("\n").replace("\n", newline)


def _under(path: KeyPath, prefix: KeyPath) -> bool:
    return path[: len(prefix)] == prefix


def _key_of(text: str) -> KeyPath:
    return parse_path(DOTTED.findall(text.partition("\n")[0])[0])


def _pieces(text: str) -> Iterator[str]:
    """Whole statements, comments and blank lines. A statement ends where its lines first parse."""
    held = ""
    for line in text.removesuffix("\n").split("\n") if text else ():
        may_end = not held or re.search(r"[]}]|'''|\"\"\"", line)
        held += line + "\n"
        try:
            if may_end:
                tomllib.loads(held)
                yield held
                held = ""
        except tomllib.TOMLDecodeError:
            continue


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = ", ".join(f"{format_path((name,))} = {_written(item)}" for name, item in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list):
        return f"[{', '.join(map(_written, value))}]"
    return str(tomlkit.item(value).as_string())


def _assignment(table: KeyPath, path: KeyPath, value: Any) -> _Statement:
    return _Statement(path, f"{format_path(path[len(table) :])} = {_written(value)}\n")


def _new_tables(path: KeyPath, content: Mapping[str, Any]) -> Iterator[_Table]:
    items = [((*path, name), value) for name, value in content.items()]
    values = [_assignment(path, here, value) for here, value in items if not is_table(here, value)]
    if values or not items:
        yield _Table(_Statement(path, f"[{format_path(path)}]\n", before="\n"), values)
    for here, value in items:
        if is_table(here, value):
            yield from _new_tables(here, value)


class _TomlText:
    def __init__(self, text: str) -> None:
        self._tables = [_Table(_Statement((), ""))]
        loose: list[str] = []
        for piece in _pieces(text):
            if not piece.strip() or piece.lstrip().startswith("#"):
                loose.append(piece)
                continue
            comments = [loose.pop() for _ in list(takewhile(str.strip, reversed(loose)))]
            statement = _Statement(_key_of(piece), piece, "".join(reversed(comments)))
            if piece.lstrip().startswith("["):
                statement.before = self._end_table(loose)
                self._tables.append(_Table(statement))
            else:
                statement.before = "".join(loose)
                statement.path = self._tables[-1].path + statement.path
                self._tables[-1].values.append(statement)
            loose = []
        self._end = self._end_table(loose)

    def _end_table(self, loose: list[str]) -> str:
        notes = list(takewhile(str.strip, loose))
        self._tables[-1].notes = "".join(notes)
        return "".join(loose[len(notes) :])

    def __str__(self) -> str:
        return "".join(map(str, self._tables)) + self._end

    def tree(self) -> Tree:
        return tomllib.loads(str(self))

    def move(self, old: KeyPath, new: KeyPath) -> None:
        """Rename the tables under `old`, with their comments. What is written inline is left to `change`."""
        if self._holder(new):
            return
        moved = [table for table in self._tables if _under(table.path, old)]
        if old[:-1] != new[:-1]:
            self._remove_tables(old)
            self._insert(new, moved)
        for table in moved:
            for statement in (table.header, *table.values):
                statement.path = new + statement.path[len(old) :]
            name = format_path(table.path).replace("\\", "\\\\")
            table.header.text = DOTTED.sub(name, table.header.text, count=1)

    def change(self, path: KeyPath, value: Any) -> None:
        """Set the value at `path`, or with `None` remove it."""
        if held := self._holder(path):
            table, statement = held
            is_bare = get(tomllib.loads(statement.text), _key_of(statement.text)) == {}
            if is_bare and not statement.comments and "#" not in statement.text:
                table.values.remove(statement)
            elif statement.path != path or value is not None:
                statement.text = _edited(statement.text, path[len(table.path) :], value)
                return
        self._remove_tables(path)
        for table in self._tables:
            for statement in [each for each in table.values if _under(each.path, path)]:
                if statement.before.strip():
                    statement.path, statement.text, statement.comments = ("",), "", ""
                else:
                    table.values.remove(statement)
        if is_table(path, value):
            self._insert(path, list(_new_tables(path, value)))
        elif value is not None:
            self._add_value(path, value)

    def _holder(self, path: KeyPath) -> tuple[_Table, _Statement] | None:
        """The statement that is `path`, or has it inside an inline table."""
        tables = (table for table in self._tables if _under(path, table.path))
        return next(((t, each) for t in tables for each in t.values if _under(path, each.path)), None)

    def _remove_tables(self, path: KeyPath) -> None:
        kept, orphans = [], ""
        for table in self._tables:
            if not _under(table.path, path):
                table.header.before, orphans = orphans + table.header.before, ""
                kept.append(table)
            elif table.header.before.strip():
                orphans += table.header.before.rstrip("\n") + "\n"
                table.header.before = "\n"
        self._tables, self._end = kept, orphans + self._end

    def _insert(self, path: KeyPath, tables: list[_Table]) -> None:
        """Put `tables` before those under `path`, or else after the last of their nearest kin."""
        kinship = [sum(takewhile(bool, map(eq, table.path, path))) for table in self._tables]
        nearest = max(kinship)
        at = kinship.index(nearest) if nearest == len(path) else len(kinship) - kinship[::-1].index(nearest)
        self._tables[at:at] = tables

    def _add_value(self, path: KeyPath, value: Any) -> None:
        parent = path[:-1]
        for table in self._tables:
            by_dotted_keys = _under(parent, table.path) and any(_under(v.path, parent) for v in table.values)
            if table.path == parent or by_dotted_keys:
                statement = _assignment(table.path, path, value)
                if not table.path and not table.values:
                    # The comments that open the file stay at its top.
                    statement.before, table.notes = table.notes + "\n", ""
                    for following in self._tables[1:2]:
                        following.header.before = following.header.before or "\n"
                table.values.append(statement)
                return
        self._insert(parent, list(_new_tables(parent, {path[-1]: value})))


def _edited(text: str, path: KeyPath, value: Any) -> str:
    document = tomlkit.parse(text)
    table: Any = document
    for name in path[:-1]:
        table = table[name]
    if value is None:
        del table[path[-1]]
    else:
        table[path[-1]] = tomlkit.value(_written(value))
    return document.as_string()


def _members(tree: Tree, *path: str) -> dict[KeyPath, Tree]:
    table = get(tree, path)
    names = table if isinstance(table, dict) else ()
    return {(*path, name): table[name] for name in names if isinstance(table[name], dict)}


def _pairs(old: dict[KeyPath, Any], new: dict[KeyPath, Any]) -> Iterator[tuple[KeyPath, KeyPath]]:
    """Pair each path that goes with one that comes and has the same mark, which makes it a rename."""
    coming = {repr(mark): path for path, mark in new.items() if path not in old}
    for path, mark in old.items():
        if path not in new and repr(mark) in coming:
            yield path, coming.pop(repr(mark))


def _renamed_groups(old: Tree, new: Tree) -> Iterator[tuple[KeyPath, KeyPath]]:
    def marks(tree: Tree) -> dict[KeyPath, Any]:
        return {
            path: sorted(p[-1] for p in _members(tree, *path, "sources")) for path in _members(tree, "groups")
        }

    return _pairs(marks(old), marks(new))


def _moved_sources(old: Tree, new: Tree) -> Iterator[tuple[KeyPath, KeyPath]]:
    """A source is the same if it has the same id in another group, or the same address under another id."""
    before, after = (
        {
            path: table
            for group in _members(tree, "groups")
            for path, table in _members(tree, *group, "sources").items()
        }
        for tree in (old, new)
    )
    kept = {path[-1] for path in before} & {path[-1] for path in after}

    def marks(sources: dict[KeyPath, Tree]) -> dict[KeyPath, Any]:
        return {
            path: path[-1] if path[-1] in kept else [table.get(name) for name in ("host", "port", "location")]
            for path, table in sources.items()
        }

    return _pairs(marks(before), marks(after))
