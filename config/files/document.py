"""A configuration as it was loaded from files, and the ways to save it.

A `ConfigDocument` never changes. It remembers how it was loaded, so that saving writes only what the program
has changed since. That keeps the edits of others, and keeps overrides and secrets out of the files.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from rpki_supervisor.config.files.build import Disabled, SourceCheck
from rpki_supervisor.config.files.disk import FileContent
from rpki_supervisor.config.files.edit import editing
from rpki_supervisor.config.files.layers import Origin
from rpki_supervisor.config.files.loaded_config import Inputs, LoadedConfig
from rpki_supervisor.config.files.saving import edits_since, stored_values
from rpki_supervisor.config.files.tree import Changes, form_at, get, parse_path, put
from rpki_supervisor.config.schema.client import ClientConfig
from rpki_supervisor.config.schema.section import KeyPath
from rpki_supervisor.config.schema.service import ServiceConfig
from rpki_supervisor.model.errors import ConfigurationError, Problem, refusal


@dataclass(frozen=True)
class ConfigDocument:
    """A supervisor's config and the daemon's, with where each value came from. It never changes.

    To edit it, `dataclasses.replace` its `client` or `service` and `save` the result, or call `patch`.
    """

    client: ClientConfig
    service: ServiceConfig = field(default_factory=ServiceConfig)
    loaded: LoadedConfig | None = field(default=None, repr=False, compare=False, kw_only=True)
    """How it was loaded; `None` if it was made in memory."""

    @classmethod
    def of(cls, loaded: LoadedConfig) -> "ConfigDocument":
        """Raises `ConfigurationError` if `loaded` has problems."""
        if loaded.problems or loaded.client is None or loaded.service is None:
            raise ConfigurationError.of(loaded.problems)
        return cls(loaded.client, loaded.service, loaded=loaded)

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files that it was loaded from, in the order of their layers."""
        return self.loaded.inputs.paths if self.loaded else ()

    @property
    def warnings(self) -> tuple[Problem, ...]:
        """What is doubtful in it, but no reason to refuse it."""
        return tuple(self.loaded.warnings) if self.loaded else ()

    @property
    def disabled(self) -> tuple[Disabled, ...]:
        """The sources and listeners that `allow_degraded` has left off, and why."""
        return tuple(self.loaded.disabled) if self.loaded else ()

    def origin(self, path: str | KeyPath) -> Origin:
        """The layer that gave the value at a dotted path when it was loaded. Raises `ConfigurationError`."""
        names = parse_path(path)
        if form_at(names) is None:
            raise refusal(names, "unknown setting")
        if self.loaded is None:
            return Origin("memory")
        merged = self.loaded.merged
        return Origin("default") if get(merged.tree, names) is None else merged.origins[names]

    def patch(self, changes: Changes) -> "ConfigDocument":
        """Apply `changes` (values by dotted path; `None` removes) to the files as they are now.

        Returns what they then give. Blocks. On `ConfigurationError` the files are as they were.
        """
        if self.loaded is None:
            raise refusal((), "this config was not loaded from a file; give save() a path")
        return _commit(self.loaded.inputs, changes)

    def save(self, path: str | os.PathLike[str] | None = None) -> "ConfigDocument":
        """Write what differs from the config as it was loaded; what others saved meanwhile stays.

        A `path` that it was not loaded from gets the whole config, and must not exist. Overrides are not
        written. Returns what the files then give. Blocks. On `ConfigurationError` they are as they were.
        """
        if path is None or self._is_own(path):
            return self.patch(edits_since(self.loaded, self.client, self.service))
        return self._save_as(Path(path).absolute(), replacing=False)

    def force_save(self, path: str | os.PathLike[str] | None = None) -> "ConfigDocument":
        """As `save`, but over whatever is in the file now.

        A bare name of an existing file is refused, since which file it means depends on the working
        directory: write `"./name"`.
        """
        if path is not None and not self._is_own(path):
            return self._save_as(Path(path).absolute(), replacing=bool(os.path.dirname(path)))
        if self.loaded is None:
            return self.save()
        loaded = {file: self.loaded.files[file] for file in self.paths}
        return _commit(self.loaded.inputs, edits_since(self.loaded, self.client, self.service), loaded)

    def _is_own(self, path: str | os.PathLike[str]) -> bool:
        return Path(path).resolve() in {file.resolve() for file in self.paths}

    def _save_as(self, path: Path, *, replacing: bool) -> "ConfigDocument":
        whole = stored_values(self.loaded) if self.loaded else {}
        for key, value in edits_since(self.loaded, self.client, self.service).items():
            put(whole, key, value)
        if not whole.get("service"):
            whole.pop("service", None)
        inputs = replace(self.loaded.inputs, paths=(path,)) if self.loaded else Inputs((path,), {})
        with editing(inputs, {(name,): whole[name] for name in whole}, base={path: FileContent(b"")}) as edit:
            if os.path.lexists(path) and not replacing:
                advice = "force_save() overwrites it, if given its folder too, as in './name'"
                raise refusal((), f"exists, and this config was not loaded from it; {advice}", str(path))
            document = ConfigDocument.of(edit.result)
            edit.save()
        return document


def _commit(
    inputs: Inputs, changes: Changes, base: Mapping[Path, FileContent] | None = None
) -> ConfigDocument:
    with editing(inputs, changes, base=base) as edit:
        document = ConfigDocument.of(edit.result)
        edit.save()
    return document


def load_config(
    *paths: str | os.PathLike[str],
    env: Mapping[str, str] | None = None,
    assignments: Iterable[str] = (),
    overrides: Changes | None = None,
    allow_degraded: bool = False,
    check: SourceCheck | None = None,
) -> ConfigDocument:
    """Read TOML files, by default those in `RPKI_SUPERVISOR_CONFIG`. Blocks on the disk.

    Later layers win: the files in order, `env` (by default the process's), `assignments` (`PATH=VALUE`
    texts, from a command line), `overrides` (values by dotted path). `check` looks further at each source.
    Raises one `ConfigurationError` with every problem. With `allow_degraded`, a source or listener that has
    a problem is left off instead, and named in `disabled`.
    """
    inputs = Inputs.of(
        *paths,
        env=env,
        assignments=assignments,
        overrides=overrides,
        allow_degraded=allow_degraded,
        check=check,
    )
    return ConfigDocument.of(LoadedConfig(inputs))
