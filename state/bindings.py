"""Keeps the user's own transports and readers, by the id of the source that uses each.

These are live objects, which a config file cannot hold, so they travel beside the config. They are compared
by identity and are never called here. The working directory in which each source was configured is kept with
them, so that a later `chdir` does not move the source's files.
"""

import os
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from rpki_supervisor.config.schema.client import ClientConfig, JsonSource, Source
from rpki_supervisor.config.schema.section import anchored
from rpki_supervisor.model.errors import Problem
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.transports.custom import ConnectedTransport

_KINDS = (("transports", "rtr", "connect"), ("readers", "json", "read"))
_LEFT_ON_TCP = (
    "this source has a trust_profile_id, and would lose its transport and connect over plain TCP. A mapping"
    " replaces all transports, so include those of get_bindings(); or remove the trust_profile_id"
)


@dataclass(frozen=True, eq=False, repr=False)
class Bindings:
    """Your own transports and readers, by the id of the source that each is bound to. They are read-only.

    A mapping in a change replaces all bindings of its kind. To add one and keep the others, pass
    `{**sup.get_bindings().transports, "new": factory}`.
    """

    transports: Mapping[str, Any] = field(default_factory=dict)
    readers: Mapping[str, Any] = field(default_factory=dict)
    folders: Mapping[str, str] = field(default_factory=dict)
    """The working directory in which each source was configured."""

    def located(self, source: Source) -> Source:
        """`source` with file names that a later change of directory leaves as they are."""
        return anchored(source, self.folders.get(source.id, ""))

    def of(self, source_id: str) -> Any:
        return self.transports.get(source_id, self.readers.get(source_id))

    def transport_of(self, source: Source) -> str:
        """How the bytes of `source` arrive, in the words of `SourceStatus.transport`."""
        if isinstance(source, JsonSource):
            return source.location.partition(":")[0].strip().lower() if source.is_url else "file"
        if source.id in self.transports:
            return "custom"
        return "tls" if source.tls else "ssh" if source.ssh else "tcp"

    def lost_since(self, old: "Bindings", config: ClientConfig) -> tuple[str, ...]:
        """The sorted ids of the sources of `config` that had a binding in `old`, and have none now."""
        return tuple(sorted(id for id in config.sources if old.of(id) is not None and self.of(id) is None))


def rebind(
    old: Bindings,
    config: ClientConfig,
    transports: Mapping[str, Any] | None,
    readers: Mapping[str, Any] | None,
) -> Bindings:
    """The bindings after a change. A mapping replaces all of its kind, and `None` keeps those that apply."""
    sources = config.sources
    if transports is None:
        transports = {
            id: t for id, t in old.transports.items() if id in sources and sources[id].kind == "rtr"
        }
    if readers is None:
        readers = {id: r for id, r in old.readers.items() if _needs_reader(sources.get(id))}
    return Bindings(MappingProxyType(transports), MappingProxyType(readers))


def with_folders(bindings: Bindings, old: Bindings, ids: Iterable[str], kept: Container[str]) -> Bindings:
    here = ""
    with suppress(OSError):  # it has been deleted, which matters only to a source with a relative path
        here = os.getcwd()
    return replace(bindings, folders={id: old.folders[id] if id in kept else here for id in ids})


def binding_problems(
    bindings: Bindings, old: Bindings, config: ClientConfig, starting: set[str]
) -> list[Problem]:
    """What is wrong with `bindings`, given the sources that get a new incarnation. Calls none of them."""
    problems = []
    for name, kind, method in _KINDS:
        for id, bound in getattr(bindings, name).items():
            path, source = (name, printable(str(id))), config.sources.get(id)
            if source is None:
                problems.append(Problem(path, "there is no source with this id"))
            elif source.kind != kind:
                problems.append(Problem(path, f"the source is of kind {source.kind}, not {kind}"))
            elif isinstance(bound, type) or not callable(getattr(bound, method, None)):
                problems.append(Problem(path, f"needs an object with a {method}() method"))
            elif kind == "json" and not _needs_reader(source):
                problems.append(Problem(path, 'a source with a reader needs format="custom"'))
    problems += [
        Problem(("readers", id), 'a source with format="custom" needs a reader')
        for id, source in config.sources.items()
        if _needs_reader(source) and id not in bindings.readers
    ]
    problems += [
        Problem(("transports", id), _LEFT_ON_TCP)
        for id in bindings.lost_since(old, config)
        if config.sources[id].trust_profile_id and bindings.transport_of(config.sources[id]) == "tcp"
    ]
    streams = [(id, t) for id, t in bindings.transports.items() if isinstance(t, ConnectedTransport)]
    for id, stream in streams:
        if sum(other is stream for _, other in streams) > 1:
            problems.append(Problem(("transports", id), "a ConnectedTransport serves one source only"))
        elif id in starting and (not stream.usable or any(t is stream for t in old.transports.values())):
            message = "this ConnectedTransport is used or closed; a new incarnation needs a new one"
            problems.append(Problem(("transports", id), message))
    return problems


def _needs_reader(source: object) -> bool:
    return isinstance(source, JsonSource) and source.format == "custom"
