"""A `ClientConfig` as plain values and back, for another process. Secrets stay where they are.

The owner sends `to_tree(config)`, with placeholders. The other side edits `from_tree(tree)` and returns
`to_tree(edited, reveal=True)`, which the owner reads with `from_tree(tree, current=config)`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn
from urllib.parse import urlsplit

from rpki_supervisor.config.files.build import AGES, NEVER, Builder
from rpki_supervisor.config.files.tree import Tree, is_source
from rpki_supervisor.config.schema.client import ClientConfig, Source
from rpki_supervisor.config.schema.secret import Secret, redact_url
from rpki_supervisor.config.schema.section import Form, KeyPath, Section, settings_of, stated
from rpki_supervisor.model.errors import ConfigurationError, Problem, refusal
from rpki_supervisor.model.slurm.slurm_rules import Slurm

UNCHANGED = "<unchanged>"
"""Stands for a secret or an injected object. As the query of a URL, it stands for the URL's credentials."""

_NEVER_SENT = ("key_password", "context_provider")

Writer = Callable[[KeyPath, Form, Any], Any]


def kept_object() -> NoReturn:
    """Stands for an injected object that lives in another process."""
    raise ConfigurationError("this provider is a placeholder for one in another process")


def is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and (value == UNCHANGED or value.endswith(f"?{UNCHANGED}"))


def tree_of(part: Section, write: Writer, path: KeyPath = (), *, defaults: bool = False) -> Tree:
    """The tree of `part`, laid out as in a file. `write` gives the form of what is not a simple value."""
    tree: Tree = {"kind": part.kind} if isinstance(part, Source) else {}
    chosen = {declared.name for declared, _ in stated(part)}
    for name, declared in settings_of(type(part)).items():
        here, form, value = (*path, name), declared.form, getattr(part, name)
        is_required = form is Form.MEMBERS and name != "watch"
        wanted = name in chosen or is_required or (defaults and value is not None)
        if form is Form.ID or not wanted:
            continue
        if form is Form.MEMBERS:
            tree[name] = {m.id: tree_of(m, write, (*here, m.id), defaults=defaults) for m in value}
        elif form is Form.SECTION:
            tree[name] = tree_of(value, write, here, defaults=defaults)
        elif form is Form.HEADERS:
            tree[name] = {header: write((*here, header), Form.SECRET, value[header]) for header in value}
        elif form is Form.VALUE:
            tree[name] = NEVER if value is None and name in AGES else simple(value)
        else:
            tree[name] = write(here, form, value)
    return tree


def simple(value: Any) -> Any:
    """A value as JSON and TOML can hold it."""
    if isinstance(value, frozenset):
        return sorted(map(str, value))
    if isinstance(value, tuple):
        return list(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def to_tree(config: ClientConfig, *, reveal: bool = False) -> Tree:
    """Plain values, with placeholders for secrets and injected objects.

    With `reveal`, secrets are written out, and an injected object that is no placeholder is refused.
    """

    def write(path: KeyPath, form: Form, value: Any) -> Any:
        if form is Form.SLURM:
            return {"files": list(map(str, value.paths)), "rules": value.to_document()}
        if form is Form.INJECTED and reveal and value is not kept_object:
            raise refusal(path, "is an object of this process, and cannot be sent to another")
        if form is Form.SECRET and reveal:
            return value.reveal()
        if form is Form.LOCATION and not reveal and redact_url(value) != value:
            return f"{redact_url(value)}?{UNCHANGED}"
        return UNCHANGED if form in (Form.SECRET, Form.INJECTED) else value

    return tree_of(config, write)


def from_tree(tree: Tree, *, current: ClientConfig | None = None) -> ClientConfig:
    """The inverse of `to_tree`; `tree` may come from anyone. Reads no file. Raises `ConfigurationError`.

    Placeholders take their values from `current`, by source id. Without it they stay placeholders.
    """
    builder = _PlainBuilder(current)
    config = builder.client(tree)
    if config is None or builder.problems:
        raise ConfigurationError.of(builder.problems)
    if current is not None and (problems := list(misdirected(builder.kept, current, config))):
        raise ConfigurationError.of(problems)
    return config


def misdirected(kept: Mapping[KeyPath, str], old: ClientConfig, new: ClientConfig) -> Iterator[Problem]:
    """A problem for each placeholder that would send a credential to a server that it was not given for."""
    for path, placeholder in kept.items():
        if not is_source(path[:4]) or (path[4] != "headers" and path[-1] in _NEVER_SENT):
            continue
        before, after = old.sources.get(path[3]), new.sources.get(path[3])
        if before is None or after is None:
            continue
        named = placeholder in (UNCHANGED, f"{before.endpoint}?{UNCHANGED}")
        if not named or _origin(before) != _origin(after):
            yield Problem(path, "is marked as unchanged, but would go to another server; give it whole")


def _origin(source: Source) -> tuple[str, str]:
    url = urlsplit(source.endpoint.lower())
    return url.scheme, url.netloc


class _PlainBuilder(Builder):
    def __init__(self, current: ClientConfig | None) -> None:
        super().__init__()
        self._current = current
        self.kept: dict[KeyPath, str] = {}

    def resolve(self, path: KeyPath, form: Form, value: Any) -> Any:
        if form is Form.FILE or not is_placeholder(value):
            if form is Form.INJECTED:
                raise ValueError("can only be set from Python")
            return value
        if self._current is None:
            return kept_object if form is Form.INJECTED else value
        held = _held_at(self._current, path)
        if held is None or (
            form is Form.LOCATION and value not in (UNCHANGED, f"{redact_url(held)}?{UNCHANGED}")
        ):
            raise ValueError(
                "is marked as unchanged, but the running config has no such value; give it whole"
            )
        self.kept[path] = value
        return held

    def slurm(self, path: KeyPath, table: Any) -> Slurm | None:
        match table:
            case {"files": list(files), "rules": rules} if all(isinstance(name, str) for name in files):
                return Slurm.from_document(rules, files)
        raise ValueError("should be a table of files and rules")


def _held_at(config: ClientConfig, path: KeyPath) -> Any:
    held: Any = config
    if is_source(path[:4]):
        held, path = config.sources.get(path[3]), path[4:]
    for name in path:
        held = held.get(name) if isinstance(held, Mapping) else getattr(held, name, None)
    return held


def revealed(value: Any) -> Any:
    return value.reveal() if isinstance(value, Secret) else value
