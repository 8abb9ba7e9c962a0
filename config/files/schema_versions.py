"""Brings a config file of an older schema version up to the present one.

The steps work on a copy in memory, so loading never rewrites a file. A file of a newer version is refused,
because this release cannot know what its settings mean.
"""

from collections.abc import Callable
from copy import deepcopy

from rpki_supervisor.config.files.tree import Tree
from rpki_supervisor.model.errors import refusal

MIGRATIONS: list[Callable[[Tree], None]] = []
"""The first step changes a file's tree of version 1 into version 2, in place, and so on.

A file may be one layer of several, so a step cannot count on any key being there.
"""


def schema_version() -> int:
    """The version that this release writes."""
    return len(MIGRATIONS) + 1


def migrated(tree: Tree, origin: str) -> Tree:
    """A copy of one file's tree in the current version. Raises `ConfigurationError` for a newer one."""
    version = tree.get("schema_version", 1)
    if type(version) is not int or version < 1:
        raise refusal(("schema_version",), f"should be a whole number, such as {schema_version()}", origin)
    if version > schema_version():
        message = f"{version} is newer than this release reads ({schema_version()}); upgrade rpki-supervisor"
        raise refusal(("schema_version",), message, origin)
    tree = deepcopy(tree)
    for step in MIGRATIONS[version - 1 :]:
        step(tree)
    return tree | {"schema_version": schema_version()}
