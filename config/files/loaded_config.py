"""Loading all the layers once, which gives a configuration or everything that is wrong with it.

Loading raises nothing, so that `config show` and `config set` can work on an invalid config. It remembers
the bytes of every file that it used, which is how `LiveConfig` later sees that one has changed.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rpki_supervisor.config.files.build import Builder, Disabled, SourceCheck
from rpki_supervisor.config.files.disk import Files
from rpki_supervisor.config.files.layers import FileLayer, Merged, Origin, config_paths, parse_assignments
from rpki_supervisor.config.files.tree import Changes, SlurmFiles, form_at, leaves, parse_path
from rpki_supervisor.config.files.vault import Vault, within
from rpki_supervisor.config.schema.client import ClientConfig
from rpki_supervisor.config.schema.secret import redact_url
from rpki_supervisor.config.schema.section import Form, KeyPath
from rpki_supervisor.config.schema.service import ServiceConfig
from rpki_supervisor.model.errors import ConfigurationError, Problem
from rpki_supervisor.model.slurm.slurm_rules import MAX_FILE_BYTES, Slurm
from rpki_supervisor.model.text.urls import is_mistyped_url, is_url


@dataclass(frozen=True, repr=False)
class Inputs:
    """All that loading depends on, except the content of files."""

    paths: tuple[Path, ...]
    env: Mapping[str, str]
    command_line: Mapping[KeyPath, Any] = field(default_factory=dict)
    memory: Mapping[KeyPath, Any] = field(default_factory=dict)
    may_disable: Callable[[KeyPath], bool] = lambda path: False
    check: SourceCheck | None = None
    cwd: Path = field(default_factory=Path.cwd)

    @classmethod
    def of(
        cls,
        *paths: str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        assignments: Iterable[str] = (),
        overrides: Changes | None = None,
        allow_degraded: bool = False,
        check: SourceCheck | None = None,
    ) -> "Inputs":
        """From the arguments of `load_config`."""
        env = dict(os.environ if env is None else env)
        memory = {parse_path(path): value for path, value in (overrides or {}).items()}
        command_line = parse_assignments(assignments)
        # A command line that gives all the groups is a config by itself.
        files = config_paths(paths, env, required=("groups",) not in command_line)
        return cls(files, env, command_line, memory, lambda path: allow_degraded, check)


def holds_credential(path: KeyPath, value: Any) -> bool:
    """Whether `value` is the plain text of a secret, or a URL with a password or a query."""
    form = form_at(path)
    return isinstance(value, str) and (
        form is Form.SECRET or (form is Form.LOCATION and redact_url(value) != value)
    )


def map_paths(form: Form | None, value: Any, convert: Callable[[str], Any]) -> Any:
    """`value` with `convert` applied to each file name in it."""
    if isinstance(value, list | tuple):
        return [map_paths(form, item, convert) for item in value]
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip():
        return value
    if form is Form.SOCKETS and text.startswith("ipc://") and text[6:7] not in ("", "@", "*"):
        return f"ipc://{convert(text[6:])}"
    # A mistyped URL stays as it is, for the schema to refuse. With a folder in front it would pass.
    is_file = form in (Form.FILE, Form.LOCATION) and not (is_url(text) or is_mistyped_url(text))
    return convert(text) if is_file else value


class LoadedConfig:
    """Reads, merges and validates; blocks on the disk. What is wrong goes into `problems` and is not raised.

    Files that are in `files` already are taken from there, which is how an edit is tried before it is saved.
    """

    def __init__(self, inputs: Inputs, files: Files | None = None) -> None:
        self.inputs = inputs
        self.files = Files() if files is None else files
        self.client: ClientConfig | None = None
        self.service: ServiceConfig | None = None
        self.disabled: list[Disabled] = []
        self.problems: list[Problem] = []
        self.layers: dict[Path, FileLayer] = {}
        self._read_files()
        self.readable = not self.problems
        self.merged = self._merge()
        self.problems += self.merged.problems
        self.warnings = [*self.merged.warnings, *self._file_warnings()]
        if self.readable:
            self._build()

    def folder_of(self, origin: Origin | None) -> Path:
        """What relative paths of that layer are relative to."""
        return Path(origin.name).parent if origin and origin.layer == "file" else self.inputs.cwd

    def vault_of(self, origin: Origin | None) -> Vault:
        layer = self.layers[Path(origin.name)] if origin and origin.layer == "file" else None
        return Vault(self.folder_of(origin), layer.key_file if layer else None, self.files, self.inputs.env)

    def _read_files(self) -> None:
        for path in self.inputs.paths:
            try:
                self.layers[path] = FileLayer.parse(path, self.files.read(path))
            except ConfigurationError as error:
                self.problems += [problem._replace(origin=str(path)) for problem in error.problems]

    def _merge(self) -> Merged:
        merged = Merged(self.layers.values())
        merged.override_from(self.inputs.env)
        merged.override(self.inputs.command_line, Origin("command line"))
        merged.override(self.inputs.memory, Origin("memory"))
        return merged

    def _file_warnings(self) -> list[Problem]:
        return [
            Problem(path, "is saved in plain text; 'config set' would encrypt it", str(layer.path))
            for layer in self.layers.values()
            for path, value in leaves(layer.tree)
            if isinstance(value, str) and form_at(path) is Form.SECRET
        ]

    def _build(self) -> None:
        builder = _LayerBuilder(self)
        tree = dict(self.merged.tree)
        self.service = builder.service(tree.pop("service", {}))
        for listener in (self.service.http, self.service.rtr) if self.service else ():
            for path in listener.files.values() if listener else ():
                self.files.read(path)  # so that a renewed certificate shows as a change
        self.client = builder.client(tree)
        self.problems += map(self._placed, builder.problems)
        self.disabled = [
            Disabled(off.path, tuple(map(self._placed, off.problems))) for off in builder.disabled
        ]

    def _placed(self, problem: Problem) -> Problem:
        last = self.inputs.paths[-1] if self.inputs.paths else Origin("command line")
        return problem._replace(origin=str(self.merged.origin(problem.path) or last))


class _LayerBuilder(Builder):
    def __init__(self, loaded: LoadedConfig) -> None:
        super().__init__(may_disable=loaded.inputs.may_disable, check=loaded.inputs.check)
        self._loaded = loaded

    def resolve(self, path: KeyPath, form: Form, value: Any) -> Any:
        origin = self._loaded.merged.origin(path)
        if form is Form.INJECTED and not (origin and origin.layer == "memory"):
            raise ValueError("can only be set from Python")
        if form in (Form.SECRET, Form.LOCATION) and isinstance(value, Mapping):
            value = self._loaded.vault_of(origin).open(value)
            if form is Form.LOCATION and not is_url(value):
                # Were it taken for a file's path, it would be shown in status.
                raise ValueError("should be a URL when it is encrypted or referred to")
        return map_paths(form, value, lambda name: str(within(self._loaded.folder_of(origin), name)))

    def slurm(self, path: KeyPath, table: Any) -> Slurm | None:
        named = self.section(SlurmFiles, path, table)
        if named is None or not named.files:
            return None
        for name in named.files:
            # Noted before they are loaded, so that an edit in between shows as a change.
            self._loaded.files.read(Path(name), MAX_FILE_BYTES)
        return Slurm.load(*named.files)
