"""Opens a journal for questions, and imports archived exports into one.

An import may be given years of files. They are read one at a time, in the order of the dates in their
paths, and written in batches of bounded size, so memory does not grow with their number. A moment that is
spread over several files is imported whole or not at all, since a part would look like a loss of records.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from itertools import groupby
from typing import Final, NamedTuple, NoReturn

from rpki_supervisor._archive import read_export
from rpki_supervisor.config.schema.client import Limits
from rpki_supervisor.model.concurrency.closing import Closing
from rpki_supervisor.model.errors import InvalidInputError, PersistenceError, RpkiError, TransportError
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.text.times import utc_text
from rpki_supervisor.model.text.urls import refuse_url
from rpki_supervisor.readers.exports.parsed import Document
from rpki_supervisor.store.journal.journal_writer import Archive, JournalWriter
from rpki_supervisor.store.journal.reader import JournalReader, failure

AnyPath = str | os.PathLike[str]

_DATE: Final = re.compile(
    r"(?<![0-9])(?P<year>20[0-9]{2})(?P<between>[-/\\_.]?)(?P<month>[01][0-9])(?P=between)(?P<day>[0-3][0-9])"
    r"(?:[-T_. ]?(?P<hour>[012][0-9])[-:_]?(?P<minute>[0-5][0-9])(?:[-:_]?(?P<second>[0-5][0-9]))?)?(?![0-9])"
)
_ONE_TRUST_ANCHOR: Final = re.compile(r"\.tal[/\\]")
_TARBALL: Final = re.compile(r"\.(tgz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)
_IN_A_FOLDER: Final = re.compile(r"\.(tgz|tar\.gz|(csv|json)(\.(gz|bz2|xz))?)$", re.IGNORECASE)
_IN_A_TARBALL: Final = re.compile(r"(^|/)(output/[^/]+|rpki-client|vrps|roas|export)\.(?P<kind>json|csv)$")
_BATCH_RECORDS, _BATCH_MOMENTS = 200_000, 1000
_REFUSALS_NAMED: Final = 20


class ImportReport(NamedTuple):
    """How many files an import read, and how many moments they gave."""

    files: int
    moments: int


class JournalFile(JournalReader, Closing):
    """A journal, as `open_journal` returns it. It holds no lock or descriptor between calls.

    Any thread may use it, also while a supervisor writes the file. Every call blocks on the disk. A time is
    a datetime, Unix seconds, or text such as `2026-01-31T12:00:00Z`, `03:12` or `2h ago`. Calls raise
    `PersistenceError` if the file is missing, damaged or of a newer format, and `InvalidInputError` for
    malformed input.
    """

    def import_exports(
        self,
        paths: AnyPath | Iterable[AnyPath],
        *,
        limits: Limits | None = None,
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> ImportReport:
        """Add archived exports, in any order. It creates the journal if need be, and may be repeated.

        A path names an export, a tarball with one inside, or a folder of them. A file's time is the one that
        it states, or else a date in its path. Files of the same moment are united. `progress` is called with
        the number of files that are done and their total.

        If some files cannot be read or have no date, the others are imported, and then `InvalidInputError`
        names those that were not. A supervisor must not be recording to the journal meanwhile.
        """
        listed = sorted(
            ((_date_in(path), path) for path in set(_files(paths))), key=lambda f: (f[0] or 0, f[1])
        )
        reading = _Reading(limits or Limits(), lambda done: progress(done, len(listed)))
        moments: set[float] = set()
        try:
            with closing(JournalWriter(self.path)) as writer:
                writer.open()
                writer.insert([])
                for batch in _batches(reading.archives(listed)):
                    moments.update(batch)
                    for archive in writer.insert(batch.values()):
                        moments.remove(archive.time)
                        why = f"left out, because the journal has its own record of {utc_text(archive.time)}"
                        warnings.warn(f"{', '.join(archive.names)}: {why}", stacklevel=2)
                    batch.clear()
        except (PersistenceError, OSError) as error:
            raise PersistenceError(failure(self.path, "written", error)) from error
        if refused := reading.refused:
            lines = [
                f"{len(refused):,} of {len(listed):,} files were not imported",
                *refused[:_REFUSALS_NAMED],
            ]
            raise InvalidInputError("\n  ".join(lines + ["..."] * (len(refused) > _REFUSALS_NAMED)))
        return ImportReport(len(listed), len(moments))

    def close(self) -> None:
        """There is nothing to release, so calls still work afterwards."""


def open_journal(path: str | os.PathLike[str]) -> JournalFile:
    """Open the journal that a supervisor records, or that `import_exports` is to create.

    Raises `PersistenceError` if there is a file at `path` that this release cannot read as a journal, and
    `InvalidInputError` if `path` looks like a URL.
    """
    journal = JournalFile(path)
    if os.path.exists(path):
        journal.coverage()
    return journal


def _files(paths: AnyPath | Iterable[AnyPath]) -> Iterator[str]:
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        refuse_url(given, "an archived export", InvalidInputError)
        path = os.fspath(given)
        found = list(_in_folder(path)) if os.path.isdir(path) else []
        if os.path.isdir(path) and not found:
            raise InvalidInputError(f"the folder {printable(path)} has no .json, .csv or .tgz file")
        yield from found or [path]


def _in_folder(path: str) -> Iterator[str]:
    """No subfolder is passed over, since a trust anchor that is left out would look like a loss."""

    def refuse(error: OSError) -> NoReturn:
        raise InvalidInputError(printable(f"cannot read the folder {error.filename}: {error.strerror}"))

    seen = set()
    for folder, subfolders, names in os.walk(path, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
        else:
            seen.add(real)
            subfolders.sort(key=lambda name: os.path.islink(os.path.join(folder, name)))
            yield from (os.path.join(folder, name) for name in filter(_IN_A_FOLDER.search, names))


def _date_in(path: str) -> float | None:
    """The last date in a path, such as `2026/01/31` or `20260131T120000Z`, taken as UTC."""
    for found in reversed(list(_DATE.finditer(path))):
        with suppress(ValueError):
            year, month, day, hour, minute, second = (
                int(found[name] or 0) for name in ("year", "month", "day", "hour", "minute", "second")
            )
            return datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
    return None


def _batches(archives: Iterable[Archive]) -> Iterator[dict[float, Archive]]:
    """Gather the archives into batches, by moment. A transaction for each small file would be too slow."""
    batch: dict[float, Archive] = {}
    size = 0
    for archive in archives:
        held = batch.get(archive.time)
        if held is None and (len(batch) >= _BATCH_MOMENTS or size >= _BATCH_RECORDS):
            yield batch
            batch, size = {}, 0
        batch[archive.time] = archive if held is None else held.united(archive)
        size += archive.records.size
    yield batch


class _Reading:
    """Turns files into archives, and notes those that it refuses."""

    def __init__(self, limits: Limits, progress: Callable[[int], object]) -> None:
        self.refused: list[str] = []
        self._limits, self._progress = limits, progress

    def archives(self, files: list[tuple[float | None, str]]) -> Iterator[Archive]:
        for date, same_date in groupby(enumerate(files, 1), key=lambda item: item[1][0]):
            # The files that belong together by their paths, as the five of a day in the RIPE NCC's archive.
            united: Archive | None = None
            parts, broken = [], None
            for done, (_, path) in same_date:
                try:
                    archive, stands_alone = self._read(path, date)
                except RpkiError as error:
                    self.refused.append(str(error))
                    broken = broken if _TARBALL.search(path) else path
                else:
                    if stands_alone:
                        yield archive
                    else:
                        parts.append(path)
                        united = archive if united is None else united.united(archive)
                self._progress(done)
            if broken is not None:
                self.refused += [printable(f"{path}: it is incomplete without {broken}") for path in parts]
            elif united is not None:
                yield united

    def _read(self, path: str, date: float | None) -> tuple[Archive, bool]:
        name = printable(path)
        if _TARBALL.search(path):
            document = self._from_tarball(path, name, date or 0)
        else:
            document = read_export(path, name, self._limits, dated=date or 0)
        time = date if document.generated_at is None else document.generated_at
        if time is None:
            raise InvalidInputError(
                f"{name}: it states no time, and its path has no date such as 2026-01-31 or 2026/01/31"
            )
        if document.skipped:
            problems = "; ".join(document.problems)
            warnings.warn(f"{name}: skipped {document.skipped:,} malformed records: {problems}", stacklevel=5)
        records = document.records.without_expired(time)
        if not records.size:
            raise InvalidInputError(f"{name}: it has no record that was still valid at {utc_text(time)}")
        day = utc_text(date).removesuffix("T00:00:00Z") if date and _ONE_TRUST_ANCHOR.search(path) else ""
        stands_alone = document.generated_at is not None and not day
        return Archive(time, records, (_short_name(name),), document.not_before, day), stands_alone

    def _from_tarball(self, path: str, name: str, date: float) -> Document:
        """The JSON export inside, or else the CSV. Nothing is extracted to the disk."""
        import lzma
        import tarfile
        import zlib

        found = None
        try:
            with tarfile.open(path, "r|*") as tarball:
                while (member := tarball.next()) is not None:
                    # It would remember each member, and these hold a whole RPKI repository.
                    tarball.members = []  # type: ignore[attr-defined]
                    match = _IN_A_TARBALL.search(member.name)
                    if match and member.isfile() and (match["kind"] == "json" or found is None):
                        file = tarball.extractfile(member)
                        assert file is not None
                        found = read_export(file, name, self._limits, dated=date)
                        if match["kind"] == "json":
                            break
        except (OSError, EOFError, tarfile.TarError, lzma.LZMAError, zlib.error) as error:
            raise TransportError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
        if found is None:
            raise InvalidInputError(f"{name}: the tarball has no export, such as output/rpki-client.json")
        return found


def _short_name(path: str) -> str:
    """Without the folders that say only where the archive was kept."""
    parts = re.split(r"[/\\]", path)
    first = next((at for at, part in enumerate(parts) if part.endswith(".tal")), -1)
    return "/".join(parts[first:])
