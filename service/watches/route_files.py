"""The route files of a watch, read again when they change.

A router writes its dump over many seconds, and half of a text file looks like a whole one. So a changed file
is read only once it has held still from one look to the next and nobody has it open for writing. A file that
cannot be used keeps its last good routes, since forgetting routes would end the warnings about them.
"""

import io
import logging
import os
import stat
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rpki_supervisor.config.files.disk import is_open_for_writing
from rpki_supervisor.config.schema.watch_settings import WatchService
from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.text.printable import describe_disk_failure, printable
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.model.validate.watch import WatchedRoutes
from rpki_supervisor.model.validate.watch_results import RouteFileStatus
from rpki_supervisor.transports.cancel import Cancel

if TYPE_CHECKING:
    from rpki_supervisor.readers.routes.route_rows import RouteRows

log = logging.getLogger(__name__)

_LOOKS_AT_AN_OPEN_FILE = 30
"""A file that has held still for this many looks is read even if its writer never closes it."""


class LoadedRoutes(NamedTuple):
    """The distinct routes of all files, and the state of each file."""

    watched: WatchedRoutes
    files: tuple[RouteFileStatus, ...]


@dataclass
class _File:
    status: RouteFileStatus
    routes: Routes | None = None
    seen: object = None
    """The version at the last look. It had been the same for `still` looks before."""
    still: int = 0
    tried: object = None
    """The version that was read last, with or without success."""
    notes: list[str] = field(default_factory=list)


class RouteFiles:
    """The route files of one watch. Only one thread may use it.

    The routes in `remembered` stand in for the files until each of them has been read once.
    """

    def __init__(self, remembered: Routes | None) -> None:
        self._remembered = remembered
        self._files: dict[tuple[str, object], _File] = {}
        self._parts: list[Routes] = []
        self._watched: WatchedRoutes | None = None

    def look(self, service: WatchService, cancel: Cancel) -> LoadedRoutes:
        """Read the files that have changed. Blocks on the disk, and raises only `Cancelled`."""
        keys = [(os.fspath(path), (service.local_asn, service.columns)) for path in service.routes]
        self._files = {key: self._files.get(key) or _File(RouteFileStatus(path=key[0])) for key in keys}
        for file in self._files.values():
            _refresh(file, service, cancel)
        parts = [file.routes for file in self._files.values() if file.routes is not None]
        if len(parts) == len(self._files):
            self._remembered = None
        elif self._remembered is not None:
            parts.append(self._remembered)
        if self._watched is None or parts != self._parts:
            self._watched = WatchedRoutes(parts[0] if len(parts) == 1 else Routes.concat(parts).distinct())
            self._parts = parts
        return LoadedRoutes(self._watched, tuple(file.status for file in self._files.values()))


def _refresh(file: _File, service: WatchService, cancel: Cancel) -> None:
    path = Path(file.status.path)
    is_first, version = file.seen is None, _version(path)
    file.seen, file.still = version, file.still + 1 if version == file.seen else 0
    if version == file.tried or not (is_first or file.still):
        return
    if file.still < _LOOKS_AT_AN_OPEN_FILE and path.is_file() and is_open_for_writing(path):
        return
    notes: list[str] = []
    try:
        routes, found = _read(path, service, notes, cancel)
        status = RouteFileStatus(path=file.status.path, routes=len(routes), modified_at=found.st_mtime)
        # If the next dump has been moved into place meanwhile, the one that was read is still whole.
        held_still = isinstance(version, tuple) and version[0] == _content(found)
    except Exception as error:
        cancel.check()
        cause = describe_disk_failure(error)
        problem = printable(cause.replace("--columns", "the setting `columns`"), 500)
        routes, status, held_still = None, replace(file.status, error=problem), _version(path) == version
    if not held_still:
        return
    for note in notes if notes != file.notes else ():
        log.warning("watch %s: %s: %s", service.id, path, note)
    file.tried, file.status, file.notes = version, status, notes
    if routes is not None:
        file.routes = routes


def _version(path: Path) -> object:
    """A value that changes whenever the file is written, replaced, removed or given other permissions."""
    try:
        found = path.stat()
    except OSError as error:
        return str(error)
    return _content(found), found.st_ctime_ns


def _content(found: os.stat_result) -> tuple[int, ...]:
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns


def _read(
    path: Path, service: WatchService, notes: list[str], cancel: Cancel
) -> tuple[Routes, os.stat_result]:
    """The routes, and the state of the file that they came from once it had been read."""
    from rpki_supervisor.readers.routes.current_routes import current_routes
    from rpki_supervisor.readers.routes.route_file import iter_routes

    if not stat.S_ISREG(path.stat().st_mode):
        raise InvalidInputError("it is not a regular file")
    with _CancellableFile(path, cancel) as raw, io.BufferedReader(raw) as file:
        batches = iter_routes(
            file, columns=service.columns, local_asn=service.local_asn, on_note=notes.append
        )
        with closing(batches):
            return current_routes(batches, _refuse_unknown_origins), os.fstat(raw.fileno())


def _refuse_unknown_origins(rows: "RouteRows") -> None:
    """A router's own routes would otherwise be checked as routes of AS0, and be reported as invalid."""
    if len(rows.without_known_origin()):
        raise InvalidInputError("it has routes that the router made itself; set local_asn to the router's AS")


class _CancellableFile(io.FileIO):
    """Lets the daemon stop in the middle of a dump that takes minutes to read."""

    def __init__(self, path: Path, cancel: Cancel) -> None:
        super().__init__(path)
        self._cancel = cancel

    def readinto(self, buffer: Any) -> int:
        self._cancel.check()
        return super().readinto(buffer) or 0
