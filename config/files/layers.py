"""Where values come from, and how the layers merge.

Later layers win: defaults, files in order, the environment, the command line, memory. Tables merge key by
key; anything else, a list or a secret's reference too, is replaced whole.
"""

import codecs
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rpki_supervisor.config.files.disk import MAX_CONFIG_BYTES, FileContent
from rpki_supervisor.config.files.schema_versions import migrated
from rpki_supervisor.config.files.tree import (
    DOTTED,
    MAX_DEPTH,
    TOP,
    Changes,
    Tree,
    field_at,
    fields_in,
    form_at,
    get,
    is_table,
    leaves,
    parse_path,
    put,
)
from rpki_supervisor.config.files.vault import reference_in, within
from rpki_supervisor.config.schema.section import Form, KeyPath, unknown_name
from rpki_supervisor.config.schema.typed_text import from_text
from rpki_supervisor.model.errors import ConfigurationError, Problem, refusal
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.text.urls import refuse_url

ENV_PREFIX = "RPKI_SUPERVISOR_"
CONFIG_VARIABLE = "RPKI_SUPERVISOR_CONFIG"
PER_FILE = ("schema_version", "secret_key_file")

# tomllib takes time and memory by the square of the number of parts in a dotted key.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}""")


class Origin(NamedTuple):
    """The layer that a value came from. `name` is the path of the file, or the name of the variable."""

    layer: Literal["default", "file", "environment", "command line", "memory"]
    name: str = ""

    def __str__(self) -> str:
        return self.name if self.layer == "file" else f"{self.layer} {self.name}".strip()


@dataclass(frozen=True)
class FileLayer:
    """One config file, in the current schema version."""

    path: Path
    tree: Tree = field(repr=False)
    key_file: Path
    outdated: bool

    @classmethod
    def parse(cls, path: Path, content: FileContent) -> "FileLayer":
        """Raises `ConfigurationError` if the file cannot be read, is not TOML, or is of a newer version."""
        written = parse_toml(content, str(path))
        # An overlay may hold only comments. A file with nothing at all has probably been cut off.
        if not content.data.removeprefix(codecs.BOM_UTF8).strip():
            raise refusal((), "is empty; a file needs at least a comment or its schema_version", str(path))
        return cls.of(path, written)

    @classmethod
    def of(cls, path: Path, written: Tree) -> "FileLayer":
        tree = migrated(written, str(path))
        key_file = tree.get("secret_key_file", f"{path}.key")
        if not isinstance(key_file, str) or not key_file:
            raise refusal(("secret_key_file",), "should be the path of a file", str(path))
        outdated = written.get("schema_version", 1) != tree["schema_version"]
        return cls(path, tree, within(path.parent, key_file), outdated)


def parse_toml(content: FileContent, origin: str) -> Tree:
    if content.error:
        raise refusal((), f"cannot be read: {content.error}", origin)
    try:
        text = content.data.decode("utf-8-sig")
        if _ENDLESS_KEY.search(text):
            raise RecursionError
        tree = tomllib.loads(text)
        _check_depth(tree)
        return tree
    except UnicodeDecodeError:
        message = "is not UTF-8 text; save it as UTF-8"
    except RecursionError:
        message = "is nested too deeply"
    except ValueError as error:
        message = f"is not valid TOML: {printable(str(error))}"
    # The parser's own error holds the whole document, so it is not chained.
    raise refusal((), message, origin)


def _check_depth(value: Any, left: int = MAX_DEPTH) -> None:
    if isinstance(value, dict | list):
        if not left:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, left - 1)


def config_paths(
    paths: Iterable[str | os.PathLike[str]], env: Mapping[str, str], *, required: bool = True
) -> tuple[Path, ...]:
    """`paths`, or else those in the reserved variable, made absolute."""
    named = next((value for name, value in env.items() if name.upper() == CONFIG_VARIABLE), "")
    chosen = list(paths) or [name for name in named.split(os.pathsep) if name]
    if required and not chosen:
        raise refusal((), f"no config file is named; give its path, or set {CONFIG_VARIABLE}")
    for path in chosen:
        refuse_url(path, "a config file", ConfigurationError)
    return tuple(Path(path).absolute() for path in chosen)


def typed(path: KeyPath, text: str) -> Any:
    """Text as the value that `path` takes. A table or a reference is written as in TOML."""
    found, form = field_at(path), form_at(path)
    if found is None or form in (Form.FILE, Form.VALUE, Form.SOCKETS):
        return from_text(found.owner, found.declared.name, text) if found else text
    with suppress(ValueError, RecursionError):
        table = tomllib.loads(f"value = {text}")["value"]
        if is_table(path, table) or reference_in(table):
            return table
    return text


def parse_assignments(assignments: Iterable[str]) -> dict[KeyPath, Any]:
    """The changes that `PATH=VALUE` arguments stand for. Raises `ConfigurationError`."""
    changes = {}
    for number, assignment in enumerate(assignments, start=1):
        found = re.fullmatch(rf"\s*({DOTTED.pattern})\s*=(.*)", assignment, re.DOTALL)
        if found is None:
            raise refusal((), f"assignment {number} should be PATH=VALUE, such as groups.main.priority=1")
        path = parse_path(found[1])
        changes[path] = typed(path, found[2])
    return changes


def parse_patch(content: FileContent, origin: str) -> dict[KeyPath, Any]:
    """The changes that merge a piece of TOML or JSON into a config. JSON's top keys may be dotted."""
    if len(content.data) > MAX_CONFIG_BYTES:
        raise refusal((), f"is larger than the limit of {MAX_CONFIG_BYTES // 2**20} MiB", origin)
    if not content.data.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        return dict(leaves(parse_toml(content, origin)))
    try:
        patch = json.loads(content.data)
    except (ValueError, RecursionError) as error:
        message = str(error) if isinstance(error, json.JSONDecodeError) else "unreadable"
    else:
        paths = ((parse_path(key), value) for key, value in patch.items())
        return dict(leaf for path, value in paths for leaf in leaves({path[-1]: value}, path[:-1]))
    raise refusal((), f"is not valid JSON: {message}", origin)


class Merged:
    """The tree that the layers give together, and the origin of each value and table in it."""

    def __init__(self, files: Iterable[FileLayer]) -> None:
        self.tree: Tree = {}
        self.origins: dict[KeyPath, Origin] = {}
        self.problems: list[Problem] = []
        self.warnings: list[Problem] = []
        for file in files:
            shared = {name: value for name, value in file.tree.items() if name not in PER_FILE}
            self._add(leaves(shared), Origin("file", str(file.path)))

    def origin(self, path: KeyPath) -> Origin | None:
        """The origin of the value at `path`, or else of the nearest table that would hold it."""
        prefixes = (path[:length] for length in range(len(path), 0, -1))
        return next(
            (self.origins[p] for p in prefixes if get(self.tree, p) is not None and p in self.origins), None
        )

    def override(self, changes: Changes, origin: Origin) -> None:
        for key, value in changes.items():
            path = parse_path(key)
            if path[0] in PER_FILE:
                self.problems.append(Problem(path, "can only be set in a file", str(origin)))
            else:
                self._add(leaves({path[-1]: value}, path[:-1]), origin)

    def override_from(self, env: Mapping[str, str]) -> None:
        seen: dict[KeyPath, str] = {}
        for variable in sorted(env):
            if not variable.upper().startswith(ENV_PREFIX) or variable.upper() == CONFIG_VARIABLE:
                continue
            origin = Origin("environment", printable(variable))
            names = variable[len(ENV_PREFIX) :].lower().split("__")
            if len(names) == 1 and form_at((names[0],)) is None:
                # Kubernetes sets RPKI_SUPERVISOR_PORT and the like for a service of our name.
                message = "ignored: " + unknown_name(names[0], fields_in(TOP))
                self.warnings.append(Problem((), message, str(origin)))
                continue
            path = tuple(self._spelt(names, origin))
            if env[seen.setdefault(path, variable)] != env[variable]:
                self.problems.append(Problem(path, f"is set by {seen[path]} too", str(origin)))
            self.override({path: typed(path, env[variable])}, origin)

    def _spelt(self, names: list[str], origin: Origin) -> Iterator[str]:
        """`names` as the earlier layers spell them: a variable has no letter case, dots or dashes."""
        path: KeyPath = ()
        for name in names:
            table = get(self.tree, path)
            keys = [
                key for key in (table if isinstance(table, dict) else ()) if _folded(key) == _folded(name)
            ]
            if len(keys) > 1:
                self.problems.append(Problem(path, f"could mean {' or '.join(keys)}", str(origin)))
            new = name.replace("_", "-") if form_at(path) is Form.HEADERS else name
            path += (keys[0] if keys else new,)
            yield path[-1]

    def _add(self, values: Iterable[tuple[KeyPath, Any]], origin: Origin) -> None:
        for path, value in values:
            if value == {} and is_table(path, get(self.tree, path)):
                continue
            for length in range(1, len(path)):
                self.origins.setdefault(path[:length], origin)
            put(self.tree, path, dict(value) if isinstance(value, Mapping) else value)
            self.origins[path] = origin


def _folded(name: str) -> str:
    return name.lower().replace("-", "_").replace(".", "_")
