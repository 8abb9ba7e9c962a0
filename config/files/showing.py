"""Lists each value of a loaded config with its origin, for `config show`.

It works on an invalid config too. Secrets are masked, and so is any value under an unknown name, since that
may be a secret whose name was misspelt.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rpki_supervisor.config.files.layers import Origin
from rpki_supervisor.config.files.loaded_config import LoadedConfig
from rpki_supervisor.config.files.plain_config import tree_of
from rpki_supervisor.config.files.tree import form_at, get, leaves
from rpki_supervisor.config.files.vault import reference_in
from rpki_supervisor.config.schema.secret import MASK, redact_url
from rpki_supervisor.config.schema.section import Form, KeyPath


class Shown(NamedTuple):
    path: KeyPath
    value: Any
    origin: Origin


def shown_values(loaded: LoadedConfig, *, defaults: bool = False) -> Iterator[Shown]:
    """The values as their layers wrote them; with `defaults`, also those that no layer sets."""
    for path, value in leaves(loaded.merged.tree):
        yield Shown(path, _masked(path, value), loaded.merged.origins[path])
    if defaults and loaded.client and loaded.service:
        whole = tree_of(loaded.client, lambda *_: None, defaults=True)
        whole["service"] = tree_of(loaded.service, lambda *_: None, defaults=True)
        for path, value in leaves(whole):
            if form_at(path) is Form.VALUE and get(loaded.merged.tree, path) is None:
                yield Shown(path, value, Origin("default"))


def _masked(path: KeyPath, value: Any) -> Any:
    form = form_at(path)
    if value == {}:
        return value
    if form in (Form.SECRET, Form.LOCATION) and reference_in(value):
        return {"encrypted": MASK} if "encrypted" in value else value
    # What is under a misspelt name, or is of the wrong shape, may be a secret too.
    if form not in (Form.VALUE, Form.FILE, Form.SOCKETS, Form.LOCATION) or isinstance(value, dict):
        return MASK
    if isinstance(value, list):
        return [_masked(path, item) for item in value]
    if isinstance(value, str) and form is not Form.SOCKETS and redact_url(value) != value:
        return f"{redact_url(value)}?{MASK}"
    return value if isinstance(value, int | float) else str(value)
