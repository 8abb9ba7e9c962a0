"""A snapshot straight from an archived export."""

import hashlib
import logging
import os
import warnings
from datetime import datetime

from rpki_supervisor.config.schema.client import Limits
from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.freshness import outlived
from rpki_supervisor.model.revision import ConfigRevision, SnapshotId
from rpki_supervisor.model.snapshot import Snapshot
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.text.times import parse_time
from rpki_supervisor.model.view import build_view
from rpki_supervisor.readers.compression import decompress
from rpki_supervisor.readers.exports.document import read_document
from rpki_supervisor.readers.exports.result import Document
from rpki_supervisor.transports.fetch import Budget, read_file

log = logging.getLogger(__name__)


def load_snapshot(
    path: str | os.PathLike[str], as_of: datetime | str | float | None = None, *, limits: Limits | None = None
) -> Snapshot:
    """Read an export of any known dialect, compressed or not, into a snapshot that never expires.

    `as_of` (a datetime, ISO 8601 text or Unix seconds; UTC if it names no zone) drops the records that had
    expired by then, with a `UserWarning` if those are many. Without it none is dropped. The same records
    get the same `snapshot_id`.

    Blocks, and starts no thread. Malformed records are skipped and logged as a warning. Raises
    `TransportError` if the file cannot be read, `InvalidInputError` if it is refused, and
    `ResourceLimitError` past `limits`.
    """
    moment = None if as_of is None else parse_time(as_of)
    document = _read(path, limits or Limits())
    records = document.records
    if moment is not None:
        records = records.without_expired(moment)
        if warning := outlived(document.records, records):
            # Not the log, which is silent in a notebook.
            warnings.warn(f"{printable(os.fspath(path))}: {warning}", stacklevel=2)
    revision = ConfigRevision("archive", hashlib.sha256(records.to_bytes()).hexdigest()[:16], 1)
    source = os.path.basename(path)
    return Snapshot(
        build_view([records], None),
        SnapshotId.of(revision, 1),
        source_ids=(source,),
        generated_at=document.generated_at,
    )


def _read(path: str | os.PathLike[str], limits: Limits) -> Document:
    name, max_bytes = printable(os.fspath(path)), limits.max_document_bytes
    try:
        data = decompress(read_file(path, Budget(max_bytes)).data, max_bytes=max_bytes)
        document = read_document(data, max_records=limits.max_records)
    except InvalidInputError as error:
        raise InvalidInputError(f"{name}: {error}") from None
    if document.skipped:
        problems = "; ".join(document.problems)
        log.warning("%s: skipped %d malformed records: %s", name, document.skipped, problems)
    return document
