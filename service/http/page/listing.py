"""Lists of records of any length, as pages for the screen and as CSV for a download.

A page costs the same wherever it lies in the list, and a download is made piece by piece. So a list may be
the whole global set.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from rpki_supervisor.model.records import Aspa, Vrp
from rpki_supervisor.model.tables.dataset import Record
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.text.export import csv_cell

Records: TypeAlias = VrpTable | Sequence[Record]

PAGE_SIZE = 50
_ROWS_A_CHUNK = 5000
_RECORD_COLUMNS = ("class", "asn", "prefix", "max_length", "trust_anchor", "providers", "ski")


def paged(total: int, page: int, rows: Callable[[int, int], Iterable[Any]]) -> dict[str, Any]:
    """One page, counted from 1. A list may have shrunk since its link was sent, and then it is the last."""
    pages = max(-(-total // PAGE_SIZE), 1)
    page = min(page, pages)
    start = (page - 1) * PAGE_SIZE
    found = list(rows(start, min(start + PAGE_SIZE, total)))
    return {"total": total, "page": page, "pages": pages, "offset": start, "rows": found}


def between(records: Records, start: int, stop: int) -> Iterable[Record]:
    return records.page(start, stop) if isinstance(records, VrpTable) else records[start:stop]


def csv_chunks(parts: Iterable[tuple[Records, Sequence[str]]], more: Sequence[str] = ()) -> Iterator[bytes]:
    """Each part is some records, and the cells that all of them have in the columns `more`."""
    yield ",".join([*_RECORD_COLUMNS, *more]).encode() + b"\n"
    for records, cells in parts:
        tail = "".join(f",{csv_cell(cell, len(cell))}" for cell in cells)
        for start in range(0, len(records), _ROWS_A_CHUNK):
            some = between(records, start, start + _ROWS_A_CHUNK)
            yield "".join(f"{_csv_row(record)}{tail}\n" for record in some).encode()


def _csv_row(record: Record) -> str:
    if isinstance(record, Vrp):
        return f"vrp,AS{record.asn},{record.prefix},{record.max_length},{csv_cell(record.ta or '')},,"
    if isinstance(record, Aspa):
        return f"aspa,AS{record.customer},,,,{' '.join(f'AS{asn}' for asn in record.providers)},"
    return f"router_key,AS{record.asn},,,,,{record.ski.hex()}"
