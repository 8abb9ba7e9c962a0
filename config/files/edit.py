"""Changing config files: tried out first, saved in one step, and undone if what follows fails.

An edit works out the new text of each file in memory, and loads the whole config from those texts before
anything is written. Other editors are locked out meanwhile. A secret is never written as plain text, and
neither a mask nor a placeholder is ever written over one.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from rpki_supervisor.config.files.disk import FileContent, Files, locked, write_private
from rpki_supervisor.config.files.layers import FileLayer, parse_toml
from rpki_supervisor.config.files.loaded_config import Inputs, LoadedConfig, holds_credential, map_paths
from rpki_supervisor.config.files.plain_config import is_placeholder, misdirected, revealed, simple
from rpki_supervisor.config.files.tree import (
    TOP,
    Changes,
    Tree,
    differences,
    field_at,
    fields_in,
    form_at,
    get,
    leaves,
    parse_path,
    put,
)
from rpki_supervisor.config.files.vault import Vault, reference_in
from rpki_supervisor.config.schema.secret import MASK
from rpki_supervisor.config.schema.section import Form, KeyPath, unknown_name
from rpki_supervisor.model.errors import ConfigurationConflictError, ConfigurationError, Problem, refusal
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.text.urls import is_mistyped_url


class Edit:
    """Changes that are worked out and not yet written. `result` is what the layers will give after them.

    A value goes into the last file that has it, or else into the last that has its nearest table. A removal
    applies to every file. `disk` is what was read, and `old` the layers that the changes were made to.
    """

    def __init__(self, inputs: Inputs, changes: Changes, base: Mapping[Path, FileContent]) -> None:
        self.disk = Files()
        self._files = Files({path: self.disk.read(path) for path in inputs.paths} | dict(base))
        self._inputs = inputs
        self._written: list[Path] = []
        self._kept: dict[KeyPath, str] = {}
        self.old = {p: FileLayer.of(p, parse_toml(self._files[p], str(p))) for p in inputs.paths}
        self._trees = {path: deepcopy(layer.tree) for path, layer in self.old.items()}
        self.paths = tuple(map(parse_path, changes))
        self.warnings: list[Problem] = []
        self.migrates = any(layer.outdated for layer in self.old.values())
        self._apply(dict(zip(self.paths, changes.values(), strict=True)))
        self._pending = self._new_keys() | dict(self._new_texts(every=not changes))
        self._files.update({path: FileContent(data) for path, data in self._pending.items()})
        self.result = LoadedConfig(inputs, self._files)
        self.warnings += self._overridden()
        if self._kept and self.result.client and (old := LoadedConfig(inputs, Files(self.disk)).client):
            self.result.problems += misdirected(self._kept, old, self.result.client)

    @property
    def files(self) -> tuple[Path, ...]:
        """The files that `save` writes."""
        return tuple(self._pending)

    def validate(self) -> None:
        """Raises `ConfigurationError` if the result is not valid."""
        if self.result.problems:
            raise ConfigurationError.of(self.result.problems)

    def save(self) -> None:
        """Write the files, valid or not. Blocks. Raises `ConfigurationError`."""
        if self.disk.again() != self.disk:
            raise ConfigurationConflictError("another program changed the config file meanwhile; try again")
        for path, data in self._pending.items():
            with _disk_errors(path):
                self._write(path, data)

    def _write(self, path: Path, data: bytes) -> None:
        is_layer = path in self.old
        if is_layer:
            self._written.append(path)
            if not self.disk[path].error:
                write_private(_backup(path), self.disk[path].data, owner_of=path)
        write_private(path.resolve(), data, owner_of=path if is_layer else self._inputs.paths[0])
        self._files[path] = FileContent(data, inode=path.stat().st_ino)

    def keep(self) -> None:
        """The change has taken effect: whatever fails from here on, the files stay."""
        written, self._written = self._written, []
        for path in written:
            with suppress(OSError):
                _backup(path).unlink()

    def _undo(self) -> None:
        for path in self._written:
            # What an editor has saved over our version meanwhile is not ours to take back.
            if FileContent.of(path) != FileContent(self._pending[path]):
                _backup(path).unlink(missing_ok=True)
            elif self.disk[path].error:
                path.resolve().unlink()
            else:
                os.replace(_backup(path), path.resolve())

    def _apply(self, changes: dict[KeyPath, Any]) -> None:
        problems: list[Problem] = []
        for path, value in changes.items():
            try:
                self._remove(path) if value is None else self._set(path, value)
            except ConfigurationError as error:
                problems += error.problems
        if problems:
            raise ConfigurationError.of(problems)

    def _remove(self, path: KeyPath) -> None:
        if all(get(tree, path) is None for tree in self._trees.values()):
            _check_known(path)
            self.warnings.append(Problem(path, "is in no file"))
        for tree in self._trees.values():
            put(tree, path, None)

    def _set(self, path: KeyPath, value: Any) -> None:
        prefixes = (path[:length] for length in range(len(path), -1, -1))
        file = next(f for p in prefixes for f in reversed(self._trees) if get(self._trees[f], p) is not None)
        stored: Tree = {}
        for here, leaf in leaves({path[-1]: value}, path[:-1]):
            _check_known(here)
            try:
                put(stored, here, self._stored(file, here, revealed(leaf)))
            except ValueError as error:
                raise refusal(here, str(error), str(file)) from None
        if (value := get(stored, path)) is None:
            return
        for other, tree in self._trees.items():
            if other != file and isinstance(value, dict) and not reference_in(value):
                put(tree, path, None)
        put(self._trees[file], path, value)

    def _stored(self, file: Path, path: KeyPath, value: Any) -> Any:
        """`value` as it is written in `file`."""
        form = form_at(path)
        if form in (Form.SECRET, Form.LOCATION) and is_placeholder(value):
            self._kept[path] = value
            held = (get(layer.tree, path) for layer in reversed(self.old.values()))
            return next((each for each in held if each is not None), None)
        if form is Form.SECRET and value in ("", MASK):
            raise ValueError("should be the secret itself, not its mask and not empty")
        if holds_credential(path, value):
            return self._sealed(file, value)
        if form in (Form.SECTION, Form.MEMBERS, Form.HEADERS, Form.SLURM) and value not in ({}, None):
            raise ValueError("should be a table")
        if form in (Form.SECRET, Form.LOCATION) and not isinstance(value, str | os.PathLike | None):
            if not reference_in(value):
                raise ValueError("should be text, or a reference to a file or a variable")
            return dict(value)
        return _relative(simple(value), file.parent, form)

    def _vault(self, file: Path) -> Vault:
        return Vault(
            file.parent, FileLayer.of(file, self._trees[file]).key_file, self._files, self._inputs.env
        )

    def _sealed(self, file: Path, text: str) -> dict[str, str]:
        vault = self._vault(file)
        # Encrypting again would give another token, and so a change where there is none.
        for _, held in leaves(self.old[file].tree):
            with suppress(ValueError):
                if reference_in(held) and "encrypted" in held and vault.open(held) == text:
                    return dict(held)
        return vault.seal(text)

    def _new_keys(self) -> dict[Path, bytes]:
        others = {path: content for path, content in self._files.items() if path not in self.old}
        made = {p: c.data for p, c in others.items() if not c.error and not os.path.lexists(p)}
        self.disk.update({path: FileContent.of(path) for path in made})
        return made

    def _new_texts(self, *, every: bool) -> Iterator[tuple[Path, bytes]]:
        from rpki_supervisor.config.files.toml_text import rewrite

        for path, tree in self._trees.items():
            data = self._files[path].data
            if every or any(differences(self.old[path].tree, tree)):
                try:
                    data = rewrite(data.decode(), {"schema_version": tree["schema_version"]} | tree).encode()
                except Exception:
                    # The libraries' errors may quote the file, secrets included.
                    data = b""
                if not data:
                    raise refusal((), "cannot be rewritten with these values; use an editor", str(path))
            if data != self.disk[path].data:
                yield path, data

    def _overridden(self) -> Iterator[Problem]:
        for path in self.paths:
            origin = self.result.merged.origins.get(path)
            if origin and origin.layer != "file":
                yield Problem(path, f"is saved, but overridden by {origin}")


def _backup(path: Path) -> Path:
    """The path of our backup. It is hidden, so that it never replaces one that the operator has made."""
    return path.resolve().with_name(f".{path.resolve().name}.bak")


@contextmanager
def _disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise refusal((), f"cannot be saved: {error.strerror}", str(path)) from error


def _relative(value: Any, folder: Path, form: Form | None) -> Any:
    def shortened(name: str) -> str:
        short = str(Path(name).relative_to(folder)) if Path(name).is_relative_to(folder) else name
        return f"./{short}" if is_mistyped_url(short) else short

    return map_paths(form, value, shortened)


def _check_known(path: KeyPath) -> None:
    """Refuse an unknown path, even under `--force`: a secret under a misspelt name would not be encrypted."""
    for length in range(1, len(path) + 1):
        if form_at(path[:length]) is None:
            parent = field_at(path[: length - 1])
            names = fields_in(parent.holds if parent else TOP)
            message = unknown_name(path[length - 1], names) if names else "is inside a value, not a table"
            if 3 <= length < len(path) and path[length - 3] in ("groups", "sources"):
                message += """. An id with a dot needs quotes that reach us: 'groups."a.b".priority=1'"""
            raise refusal(tuple(printable(name, 80) for name in path[:length]), message)


@contextmanager
def editing(
    inputs: Inputs, changes: Changes, *, base: Mapping[Path, FileContent] | None = None
) -> Iterator[Edit]:
    """Work out `changes` on the files as they are now (or on `base`), with other editors kept out.

    Nothing is written before `Edit.save`. An exception that leaves the block restores the files, unless
    `Edit.keep` was called. No changes at all migrates the files to the current schema version.
    Blocks; raises `ConfigurationError`, or `ResourceLimitError` if another edit does not end.
    """
    with ExitStack() as stack:
        with _disk_errors(inputs.paths[0]):
            stack.enter_context(locked(inputs.paths))
        edit = Edit(inputs, changes, base or {})
        try:
            yield edit
        except BaseException:
            edit._undo()
            raise
        edit.keep()
