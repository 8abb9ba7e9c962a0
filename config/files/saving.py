"""The changes to files that make them say what a config in memory says.

The config in memory holds secrets in the clear and paths made absolute. What is saved must not: a secret
that came from a file or a variable is written back as that reference, even if it has moved to another
source.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rpki_supervisor.config.files.layers import Merged, Origin
from rpki_supervisor.config.files.loaded_config import LoadedConfig, holds_credential, map_paths
from rpki_supervisor.config.files.plain_config import revealed, tree_of
from rpki_supervisor.config.files.tree import Tree, differences, form_at, get, leaves, put
from rpki_supervisor.config.files.vault import reference_in, within
from rpki_supervisor.config.schema.client import ClientConfig
from rpki_supervisor.config.schema.section import Form, KeyPath
from rpki_supervisor.config.schema.service import ServiceConfig
from rpki_supervisor.model.errors import refusal


def edits_since(
    loaded: LoadedConfig | None, client: ClientConfig, service: ServiceConfig
) -> dict[KeyPath, Any]:
    """The values that differ from `loaded`. An override is part of `loaded`, so it is never among them."""
    before = _tree(loaded.client, loaded.service) if loaded and loaded.client and loaded.service else {}
    references = dict(_references(loaded, before)) if loaded else {}
    changes = {}
    for path, value in differences(before, _tree(client, service)):
        whole: Tree = {}
        for here, leaf in leaves({path[-1]: value}, path[:-1]):
            put(whole, here, references.get(leaf, leaf) if holds_credential(here, leaf) else leaf)
        changes[path] = get(whole, path)
    return changes


def stored_values(loaded: LoadedConfig) -> Tree:
    """What the files of `loaded` say together, in a form that holds in any other file."""
    stored = Merged(loaded.layers.values())
    tree: Tree = {}
    for path, value in leaves(stored.tree):
        put(tree, path, _portable(loaded, stored.origins[path], path, value))
    return tree


def _portable(loaded: LoadedConfig, origin: Origin, path: KeyPath, value: Any) -> Any:
    folder = loaded.folder_of(origin)
    match reference_in(value):
        case ("file", name):
            return {"file": str(within(folder, name))}
        case ("encrypted", _):
            try:
                return loaded.vault_of(origin).open(value)
            except ValueError as error:
                raise refusal(path, str(error), str(origin)) from None
    return map_paths(form_at(path), value, lambda name: str(within(folder, name)))


def _references(loaded: LoadedConfig, resolved: Tree) -> Iterator[tuple[str, Any]]:
    """The secrets that come from outside the config files, each with the reference that gives it."""
    for path, secret in leaves(resolved):
        if not holds_credential(path, secret):
            continue
        value, origin = get(loaded.merged.tree, path), loaded.merged.origins[path]
        if reference_in(value) and "encrypted" not in value:
            yield secret, _portable(loaded, origin, path, value)
        elif origin.layer == "environment":
            yield secret, {"env": origin.name}


def _tree(client: ClientConfig, service: ServiceConfig) -> Tree:
    return tree_of(client, _write) | {"service": tree_of(service, _write, ("service",))}


def _write(path: KeyPath, form: Form, value: Any) -> Any:
    if form is Form.INJECTED:
        # Equal for the same object only; an edit refuses it, since no file can hold it.
        return id(value)
    if form is Form.SLURM:
        if not value.paths:
            raise refusal(path, "these rules were not read from files, so a config file cannot name them")
        return {"files": [str(name.absolute()) for name in value.paths]}
    return map_paths(form, revealed(value), lambda name: str(Path(name).absolute()))
