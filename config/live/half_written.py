"""Telling a config file that its writer has not finished from an edit that removes something.

A file that is cut off between two tables is still valid, and loading it would remove sources. So each new
version is compared with the last good one, and a loss is believed only if the file looks finished.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

from rpki_supervisor.config.files.disk import FileContent, Files, is_open_for_writing
from rpki_supervisor.config.files.layers import FileLayer
from rpki_supervisor.config.files.loaded_config import LoadedConfig
from rpki_supervisor.config.files.tree import Tree, get, is_source, leaves
from rpki_supervisor.model.errors import Problem

_UNFINISHED = "is still being written: it lacks settings that it had, and a program has it open"
_LOST = "has lost all its sources; if that is meant, write groups = {}, or sources = {} in a group"


class Baseline:
    """The files as they were last loaded."""

    def __init__(self, loaded: LoadedConfig) -> None:
        self.loaded = loaded
        # Some network file systems always claim a writer, and a program may keep its own file open.
        self._closed = {path for path in loaded.layers if not is_open_for_writing(path)}

    def is_cut_short(self, files: Files) -> bool:
        """Whether one of `files` is the same file with only its beginning left."""
        return any(
            before.inode == (now := files[path]).inode
            and 0 < len(now.data) < len(before.data)
            and before.data.startswith(now.data)
            for path, before in self.loaded.files.items()
        )

    def unfinished(self, layers: Mapping[Path, FileLayer], files: Files) -> Iterator[Problem]:
        """The layers that have lost a setting, and whose writer is at work or was when they were read."""
        for path, layer in layers.items():
            if path in self._closed and files[path] != self.loaded.files[path]:
                lost = any(get(layer.tree, key) is None for key, _ in leaves(self.loaded.layers[path].tree))
                if lost and (is_open_for_writing(path) or FileContent.of(path) != files[path]):
                    yield Problem((), _UNFINISHED, str(path))

    def lost_sources(self, layers: Mapping[Path, FileLayer]) -> Iterator[Problem]:
        """A file that had sources and no longer speaks of any has most likely been cut off."""
        for path, layer in layers.items():
            groups = layer.tree.get("groups")
            names = groups if isinstance(groups, dict) else ()
            says_so = groups == {} or any(get(groups, (name, "sources")) is not None for name in names)
            if not says_so and _defines_sources(self.loaded.layers[path].tree):
                yield Problem((), _LOST, str(path))


def _defines_sources(tree: Tree) -> bool:
    return any(is_source(path[:-1]) and path[-1] == "kind" for path, _ in leaves(tree))
