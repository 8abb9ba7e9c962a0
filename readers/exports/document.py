"""From the bytes of an export, in any known dialect, to its records."""

import re
from collections.abc import Callable
from typing import Final, Protocol, runtime_checkable

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.tables.dataset import Payload
from rpki_supervisor.model.text.times import parse_time
from rpki_supervisor.readers.exports.csv_export import read_csv
from rpki_supervisor.readers.exports.result import Document
from rpki_supervisor.readers.exports.tally import Tally, check_record_limit

__all__ = ["Document", "JsonReader", "document_of", "read_document"]

_HEAD_BYTES: Final = 1 << 20
_LEAD_IN: Final = re.compile(rb"(?:\xef\xbb\xbf)?\s*")


@runtime_checkable
class JsonReader(Protocol):
    """Reads a format of your own, for a `JsonSource` with `format="custom"`."""

    def read(self, data: bytes) -> Payload:
        """The records in `data`, which is decompressed already. Raise to refuse the document.

        It is called on a worker thread, and never twice at once.
        """


def read_document(
    data: bytes, *, format: str = "auto", max_records: int, check: Callable[[], None] = lambda: None
) -> Document:
    """Read a whole, decompressed export. `format` is "json", "csv", or "auto" to go by the content.

    It blocks, but lets other threads run, and calls `check` often, which may raise to cancel.
    Raises `InvalidInputError` or `ResourceLimitError` if the document is refused.
    """
    if format not in ("auto", "json", "csv"):
        raise ValueError(f"there is no built-in reader for the format {format!r}")
    head = _LEAD_IN.sub(b"", data[:_HEAD_BYTES], count=1)
    if not head:
        raise InvalidInputError("the document is empty")
    if b"\x00" in head[:8]:
        raise InvalidInputError("the document is not UTF-8 text: it is UTF-16, or an unknown binary format")
    tally = Tally(len(data), max_records, check)
    if format != "csv" and head.startswith((b"{", b"[")):
        from rpki_supervisor.readers.exports.json_export import read_json

        return read_json(data, min(len(data), _HEAD_BYTES) - len(head), tally)
    if head.startswith(b"<"):
        raise InvalidInputError("the document is HTML or XML, not an export")
    if format == "json":
        raise InvalidInputError("the document is not JSON: it starts with neither { nor [")
    return read_csv(data, tally)


def document_of(payload: Payload, *, max_records: int) -> Document:
    """What a user's reader returned, held to the same rules as our own readers.

    This runs the user's iterators. Raises `InvalidInputError` or `ResourceLimitError`.
    """
    if not isinstance(payload, Payload):
        raise InvalidInputError(f"a reader must return a Payload, not {type(payload).__name__}")
    records = payload.dataset()
    if not records.capabilities:
        raise InvalidInputError("the reader's Payload has no vrps, router_keys or aspas")
    check_record_limit(records.size, max_records)
    generated_at = None if payload.generated_at is None else parse_time(payload.generated_at)
    return Document(records=records, dialect="custom", generated_at=generated_at)
