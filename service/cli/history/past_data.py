"""Finds the journal that a command is to answer from, and the moment that it was asked about."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rpki_supervisor.model.errors import DataUnavailableError, InvalidInputError
from rpki_supervisor.model.text.typed_times import moment_text, moment_with_zone, parse_moment
from rpki_supervisor.service.cli import output
from rpki_supervisor.service.cli.answers import Data
from rpki_supervisor.service.cli.daemon.find_daemon import has_config
from rpki_supervisor.service.cli.options import DataOptions, UsageError

if TYPE_CHECKING:
    from rpki_supervisor.config.schema.client import Journal
    from rpki_supervisor.store.journal.reader import PastSet


@dataclass(frozen=True, kw_only=True)
class PastData(Data):
    """The set of a past moment. No source was asked, so there is no status."""

    status: Any = None
    past: "PastSet"

    def describe(self) -> str:
        return f"{output.records(self.past.records.counts())} as of {moment_with_zone(self.past.moment)}"

    def provenance(self) -> dict[str, Any]:
        entry = self.past.entry
        return {
            "as_of": moment_text(self.past.moment),
            "as_of_local": moment_text(self.past.moment, local=True),
            "in_effect_since": moment_text(entry.time),
            "group": entry.group,
            "serial": entry.serial,
        }

    def trouble(self) -> None:
        return None


def moment_of(option: str, text: str) -> float:
    """The time that was given for an option. Raises `UsageError`."""
    try:
        return parse_moment(text)
    except InvalidInputError as error:
        raise UsageError(f"{option}: {error}") from None


def journal_of(configs: Sequence[Path] | None) -> "Journal | None":
    """The `[journal]` of the config files, if there are any and they have one."""
    from rpki_supervisor.config.files.document import load_config

    return load_config(*configs or ()).client.journal if has_config(configs) else None


def load_past(options: DataOptions) -> PastData | None:
    """The set that a journal has for `--as-of`. `None` if the options name no journal."""
    path = options.journal
    if path is None and not (options.sources or options.admin or options.direct):
        settings = journal_of(options.configs)
        path = None if settings is None else Path(settings.path)
    if path is None:
        return None
    if options.sources or options.admin or options.direct or options.slurm or options.ignore_expiry:
        raise UsageError(
            "a journal has the records as they were served, so it does not go with --source, --admin,"
            " --direct, --slurm or --ignore-expiry"
        )
    from rpki_supervisor.store.journal.entries import JournalReason
    from rpki_supervisor.store.journal.reader import JournalReader

    past = JournalReader(path).past_set(
        None if options.as_of is None else moment_of("--as-of", options.as_of)
    )
    entry, asked = past.entry, moment_with_zone(past.moment)
    if not entry.counts:
        raise DataUnavailableError(
            f"the supervisor had no usable data at {asked}; routers keep what they have until it expires"
        )
    if entry.reason is JournalReason.ARCHIVE:
        age = output.span(past.moment - entry.time)
        origin = f"the archive of {moment_text(entry.time)}, which was {age} old then"
    else:
        serial = "" if entry.serial is None else f", serial {entry.serial}"
        origin = f"the journal's entry of {moment_text(entry.time, local=True)} (group {entry.group}{serial})"
    output.warn(f"as of {asked}, from {origin}", label="note")
    return PastData(past.snapshot(), past=past)
