"""The configuration of a supervisor: its groups, limits and store.

Each class checks its own fields, and `ClientConfig` checks what concerns several groups, such as unique ids
and priorities. A bad value raises `ConfigurationError`, in `dataclasses.replace` too.
"""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Annotated, Any, Literal

from rpki_supervisor.config.schema import values as v
from rpki_supervisor.config.schema.locations import sources_at
from rpki_supervisor.config.schema.section import Effect, Form, Section, section, setting
from rpki_supervisor.config.schema.sources import JsonSource, RtrSource, Source, Ssh, SshCredentials, Tls
from rpki_supervisor.model.errors import Problem
from rpki_supervisor.model.records import RecordClass
from rpki_supervisor.model.slurm.slurm_rules import Slurm

__all__ = [
    "ClientConfig",
    "Group",
    "Guard",
    "Journal",
    "JsonSource",
    "Limits",
    "Persistence",
    "RtrSource",
    "Source",
    "Ssh",
    "SshCredentials",
    "Tls",
]

_MIB, _GIB = 2**20, 2**30


@section
class Group(Section):
    """Sources whose records are used together. One group answers at a time; the others stand by."""

    id: v.Id = setting(Effect.REGROUP, "Names the group in status and logs.", form=Form.ID, kw_only=False)
    priority: v.Whole = setting(
        Effect.REGROUP, "The healthy group with the lowest number answers.", kw_only=False
    )
    sources: tuple[Annotated[Source, v.instance_of(RtrSource, JsonSource)], ...] = setting(
        Effect.REGROUP,
        "The group's view is the union of these, or what a `quorum` of them has.",
        default=(),
        form=Form.MEMBERS,
        kw_only=False,
    )
    failback_delay: v.Delay = setting(
        Effect.REGROUP, "Seconds that the group must be healthy before it takes over again.", default=60.0
    )
    quorum: v.Count = setting(
        Effect.REGROUP, "How many of its sources must have a record. Supplements do not count.", default=1
    )
    partial: v.Flag = setting(
        Effect.REGROUP,
        "The group is meant to have fewer VRPs than the others, so it is never short.",
        default=False,
    )

    @property
    def supplements(self) -> frozenset[str]:
        """The ids of the sources that only add records, whether by their setting or by default."""
        has_validator = any(not is_hand_kept(source) and not source.supplement for source in self.sources)
        return frozenset(
            source.id
            for source in self.sources
            if source.supplement or (source.supplement is None and has_validator and is_hand_kept(source))
        )

    @property
    def capabilities(self) -> frozenset[RecordClass]:
        """The classes of record for which the group could be usable at best."""
        voters = [source for source in self.sources if source.id not in self.supplements]
        return frozenset(
            name for name in RecordClass if sum(name in s.capabilities for s in voters) >= self.quorum
        )

    def _problems(self) -> Iterator[Problem]:
        voters = len(self.sources) - len(self.supplements)
        if self.quorum > max(voters, 1):
            yield Problem(
                ("quorum",), f"should not be above the number of sources that vote, which is {voters}"
            )


def is_hand_kept(source: Source) -> bool:
    return source.kind == "json" and source.max_age is None


@section
class Guard(Section):
    """How far a source of 1,000 VRPs or more may shrink before it is taken to be wrong."""

    hold: v.Delay = setting(
        Effect.GUARD,
        "Seconds for which the withdrawals of a loss are held back. 0 holds nothing.",
        default=3600.0,
    )
    max_loss: v.Count = setting(
        Effect.GUARD,
        "A drop of this many VRPs within an hour is a loss, and so is a drop of a tenth of them.",
        default=500,
    )
    max_shortfall: v.Share = setting(
        Effect.GUARD,
        "A group is short when it has more than this share fewer VRPs than another.",
        default=0.02,
    )


@section
class Limits(Section):
    """Bounds on memory and work. The defaults admit ten times the global data."""

    max_sources: v.Count = setting(Effect.LIMITS, "Sources in all groups.", default=256)
    max_records: v.Count = setting(Effect.LIMITS, "Records of one source.", default=20_000_000)
    max_document_bytes: v.Count = setting(Effect.LIMITS, "One export, decompressed.", default=2 * _GIB)
    max_response_bytes: v.Count = setting(Effect.LIMITS, "One RTR response.", default=512 * _MIB)
    max_parses: v.Count = setting(Effect.LIMITS, "Exports that are parsed at once.", default=2)
    max_subscriptions: v.Count = setting(Effect.LIMITS, "Open subscriptions.", default=64)
    max_queued_events: v.Count = setting(Effect.LIMITS, "Unread events of one subscription.", default=1024)
    max_queued_bytes: v.Count = setting(Effect.LIMITS, "The size of those events.", default=512 * _MIB)
    max_retained_snapshots: v.Count = setting(
        Effect.LIMITS, "Snapshots that are kept to be asked for by id.", default=16
    )
    max_retained_bytes: v.Count = setting(Effect.LIMITS, "The size of those snapshots.", default=2 * _GIB)
    max_retained_seconds: v.Seconds = setting(
        Effect.LIMITS, "How long one of those is kept after it was last asked for.", default=600.0
    )
    max_retiring_workers: v.Count = setting(
        Effect.LIMITS, "Threads of removed or replaced sources that have not ended yet.", default=32
    )


@section
class Persistence(Section):
    """Keeps the newest state on disk, for a restart without a gap and for readers in other processes."""

    path: v.File = setting(Effect.RESTART, "The SQLite file.", form=Form.FILE, kw_only=False)
    mode: Literal["best_effort", "required"] = setting(
        Effect.RESTART,
        "If the store cannot be opened, `best_effort` reports it in status and `required` stops the start.",
        default="best_effort",
        kw_only=False,
    )
    flush_timeout: v.Seconds = setting(
        Effect.TIMEOUTS, "Seconds that `flush` waits.", default=30.0, kw_only=False
    )
    backend: Any = setting(
        Effect.RESTART,
        "A store of your own, in place of SQLite.",
        default=None,
        form=Form.INJECTED,
        kw_only=False,
    )


@section
class Journal(Section):
    """Records every change of the effective set, to answer later what the routers had at any moment."""

    path: v.File = setting(
        Effect.RESTART, "The SQLite file. It is not the file of the store.", form=Form.FILE, kw_only=False
    )
    keep: v.Seconds = setting(
        Effect.RETENTION,
        "Seconds for which the past is kept. The default is 90 days.",
        default=90 * 86_400.0,
        kw_only=False,
    )
    max_bytes: v.Count = setting(
        Effect.RETENTION, "Past this size of the file, the oldest is dropped.", default=_GIB, kw_only=False
    )


@section
class ClientConfig(Section):
    """All that a supervisor is told. The order of groups and sources does not count, in `==` either."""

    groups: tuple[Annotated[Group, v.instance_of(Group)], ...] = setting(
        Effect.REGROUP,
        "The groups of sources. There may be none.",
        default=(),
        form=Form.MEMBERS,
        kw_only=False,
    )
    required: frozenset[RecordClass] = setting(
        Effect.DEFAULTS,
        "The classes of record that a group must supply to be usable.",
        default=frozenset({RecordClass.VRPS}),
    )
    startup_timeout: v.Delay = setting(
        Effect.DEFAULTS,
        "Seconds that `wait_ready` waits by default, and in which a new group needs no failback delay.",
        default=30.0,
    )
    cleanup_timeout: v.Delay = setting(
        Effect.TIMEOUTS, "Seconds that `close` waits for threads before it names those left.", default=0.8
    )
    clock_tolerance: v.Delay = setting(
        Effect.RESTART, "Seconds that another's time stamp may be ahead of our clock.", default=300.0
    )
    limits: Annotated[Limits, v.instance_of(Limits)] = setting(
        Effect.LIMITS, "Bounds on memory and work.", default_factory=Limits, form=Form.SECTION
    )
    guard: Annotated[Guard, v.instance_of(Guard)] = setting(
        Effect.GUARD, "Protection from a source that is wrong.", default_factory=Guard, form=Form.SECTION
    )
    slurm: Annotated[Slurm, v.instance_of(Slurm)] | None = setting(
        Effect.SLURM, "Local filters and assertions (RFC 8416).", default=None, form=Form.SLURM
    )
    persistence: Annotated[Persistence, v.instance_of(Persistence)] | None = setting(
        Effect.RESTART, "Keep state on disk.", default=None, form=Form.SECTION
    )
    journal: Annotated[Journal, v.instance_of(Journal)] | None = setting(
        Effect.RESTART, "Record the past on disk.", default=None, form=Form.SECTION
    )

    @classmethod
    def of(cls, *locations: str | os.PathLike[str] | Source, **fields: Any) -> "ClientConfig":
        """One group for each location, in order of preference. `fields` are those of the class.

        A location is `rtr://host:port`, `rtr+tls://host`, `rtr+ssh://user@host`, an http(s) URL, a path, or
        a source. The query of an RTR URL sets fields of the source and of its TLS or SSH, as in
        `rtr+tls://host?ca_file=ca.pem`; that of an http(s) URL belongs to the server.
        Raises `ConfigurationError`.
        """
        sources = enumerate(sources_at(locations), start=1)
        return cls(groups=tuple(Group(id=s.id, priority=rank, sources=(s,)) for rank, s in sources), **fields)

    @property
    def sources(self) -> Mapping[str, Source]:
        """The sources of all groups, by id."""
        return MappingProxyType(self._sources)

    @cached_property
    def _sources(self) -> dict[str, Source]:
        return {source.id: source for group in self.groups for source in group.sources}

    def _problems(self) -> Iterator[Problem]:
        yield from self._clashes()
        if self.journal and self.persistence and self.journal.path == self.persistence.path:
            yield Problem(("journal", "path"), "should differ from persistence.path")
        has_voters = any(len(group.sources) > len(group.supplements) for group in self.groups)
        if not self.required:
            yield Problem(("required",), "should name at least one class of record")
        elif has_voters and not any(self.required <= group.capabilities for group in self.groups):
            yield Problem(
                ("required",),
                f"no group can supply {' and '.join(sorted(self.required))}: router keys need RTR version 1,"
                " ASPAs version 2, and CSV holds VRPs only;"
                " a supplement does not count, and a quorum needs that many sources",
            )

    def _clashes(self) -> Iterator[Problem]:
        ids: set[str] = set()
        ranks: dict[int, str] = {}
        homes: dict[str, str] = {}
        for group in self.groups:
            path = ("groups", group.id)
            if group.id in ids:
                yield Problem(path, "two groups have this id")
            if group.priority in ranks:
                yield Problem(
                    (*path, "priority"), f"should differ from that of group {ranks[group.priority]!r}"
                )
            ids.add(group.id)
            ranks.setdefault(group.priority, group.id)
            for source in group.sources:
                if source.id in homes:
                    message = f"a source of group {homes[source.id]!r} has this id already"
                    yield Problem((*path, "sources", source.id), message)
                homes.setdefault(source.id, group.id)
