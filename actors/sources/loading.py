"""One poll of a JSON source, from the request to the records.

It runs on a worker thread and changes no state, so the source's actor can give up on it at any time. Bytes
that the source already holds are recognised by their digest, and are not parsed again.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from rpki_supervisor.actors.context import Context, Meter
from rpki_supervisor.actors.keyed_semaphore import PARSING
from rpki_supervisor.config.schema.client import JsonSource, Limits
from rpki_supervisor.config.schema.sources import scrubbed
from rpki_supervisor.model.memory import LARGE
from rpki_supervisor.readers.compression import decompress
from rpki_supervisor.readers.exports.formats import document_of, read_document
from rpki_supervisor.readers.exports.parsed import Document
from rpki_supervisor.state.sources.freshness import Arrival, generation_of, with_record_expiry
from rpki_supervisor.state.sources.source_data import DocumentInfo
from rpki_supervisor.transports.budget import RetryLater, Validators
from rpki_supervisor.transports.cancel import Cancel
from rpki_supervisor.transports.fetch import fetch


def load(
    source: JsonSource,
    reader: Any,
    held: DocumentInfo | None,
    limits: Limits,
    context: Context,
    meter: Meter,
    cancel: Cancel,
) -> Arrival | DocumentInfo | RetryLater | None:
    """Fetch and parse the source's document. A server's request to come back later is returned, not raised.

    It returns `held` itself if the server says that nothing has changed, and a copy with the new validators
    if the server sends the same bytes again.
    """

    def progress(size: int) -> None:
        meter.bytes = size

    validators = held.validators if held is not None and isinstance(held.validators, Validators) else None
    most = limits.max_document_bytes
    try:
        fetched = fetch(source, validators=validators, max_bytes=most, cancel=cancel, progress=progress)
    except RetryLater as refusal:
        return refusal.with_traceback(None)
    if fetched is None:
        return held
    fetched_at, served_digest = context.clock.wall(), _digest_aside(fetched.data, context)
    if held is not None and served_digest() == held.served_digest:
        return replace(held, validators=fetched.validators)

    # A poll that was given up on gives its turn back at once, whatever its thread still does.
    with context.semaphores.take(PARSING, limits.max_parses, cancel) as release, cancel.waking(release):
        content = decompress(fetched.data, max_bytes=most, check=cancel.check)
        progress(len(content))
        digest = served_digest if content is fetched.data else _digest_aside(content, context)
        if reader is None:
            document = read_document(
                content, format=source.format, max_records=limits.max_records, check=cancel.check
            )
        else:
            release()  # nobody can say how long the user's code takes
            document = _read_custom(reader, content, limits, context, cancel)

    utc = context.clock.wall()
    generation = generation_of(digest(), document.generated_at, fetched.modified_at, fetched_at)
    arrival = Arrival(
        document.records,
        DocumentInfo(
            generation,
            served_digest(),
            document.dialect,
            document.skipped,
            context.clock.to_wall(0),
            fetched.validators,
            document.snapshot_id,
        ),
        len(content),
        tuple(scrubbed(problem, source) for problem in document.problems),
        valid_until=math.inf if document.valid_until is None else document.valid_until,
    )
    return arrival if source.ignore_expiry else with_record_expiry(arrival, utc)


def _read_custom(reader: Any, content: bytes, limits: Limits, context: Context, cancel: Cancel) -> Document:
    with context.semaphores.alone_with(reader, cancel):
        return document_of(reader.read(content), max_records=limits.max_records)


def _digest_aside(data: bytes, context: Context) -> Callable[[], str]:
    """A function that waits for the digest. Hashing needs no GIL, so a large document is parsed meanwhile."""
    digest = hashlib.sha256()
    if len(data) < LARGE:
        digest.update(data)
        return digest.hexdigest
    thread = context.workers.spawn("digest", partial(digest.update, data))

    def result() -> str:
        thread.join()
        return digest.hexdigest()

    return result
