"""Records as the JSON and CSV of rpki-client, which other software reads too."""

import base64
import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rpki_supervisor.model.records import Aspa, RouterKey
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.tables.vrp_block import NEVER, Block
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.text.column_format import Padded, decimal, joined, padded, prefix_parts, small
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.text.times import utc_text

_CHUNK_ROWS = 16_384
_MAX_TA_LENGTH = 200


def json_chunks(
    records: Dataset, snapshot_id: SnapshotId, generated_at: float | None, expires_at: float | None
) -> Iterator[bytes]:
    """A class that is not supplied has no member, so that a reader does not take it for empty.

    Readers judge age by `buildtime`, so it is the date of the data and never that of the export.
    The deadline is `valid`, as in GoRTR's documents.
    """
    metadata = {
        **({} if generated_at is None else {"buildtime": utc_text(generated_at)}),
        **({} if expires_at is None else {"valid": int(expires_at)}),
        "snapshot_id": str(snapshot_id),
        "config_revision": str(snapshot_id.config_revision),
        **records.counts(),
    }
    yield b'{"metadata":' + _json(metadata)
    if records.vrps is not None:
        yield from _json_array(b"roas", map(_json_vrps, _chunks(records.vrps)))
    if records.router_keys is not None:
        yield from _json_array(b"bgpsec_keys", [b"".join(map(_json_key, records.router_keys))])
    if records.aspas is not None:
        yield from _json_array(b"aspas", [b"".join(map(_json_aspa, records.aspas))])
    yield b"}\n"


def csv_chunks(vrps: VrpTable) -> Iterator[bytes]:
    yield b"ASN,IP Prefix,Max Length,Trust Anchor,Expires\n"
    yield from map(_csv_vrps, _chunks(vrps))


def csv_cell(text: str) -> str:
    """Outside text as one CSV cell, which a spreadsheet will not take for a formula."""
    line = printable(text, _MAX_TA_LENGTH)
    out = io.StringIO()
    csv.writer(out).writerow(["'" + line if line.lstrip().startswith(("=", "+", "-", "@")) else line, ""])
    return out.getvalue().removesuffix(",\r\n")


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _json_array(name: bytes, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Every element comes with a comma before it."""
    yield b',\n"%b":[' % name
    for number, chunk in enumerate(filter(None, chunks)):
        yield chunk if number else chunk[1:]
    yield b"\n]"


def _json_element(members: dict[str, Any], expires: float | None) -> bytes:
    return b",\n" + _json(members | {"expires": int(expires)} if expires else members)


def _json_key(key: RouterKey) -> bytes:
    members = {"asn": key.asn, "ski": key.ski.hex().upper(), "pubkey": base64.b64encode(key.key).decode()}
    return _json_element(members, key.expires)


def _json_aspa(aspa: Aspa) -> bytes:
    return _json_element({"customer_asid": aspa.customer, "providers": aspa.providers}, aspa.expires)


def _chunks(vrps: VrpTable) -> Iterator[Block]:
    for block in vrps.blocks:
        for start in range(0, len(block), _CHUNK_ROWS):
            yield block.take(slice(start, start + _CHUNK_ROWS))


def _json_vrps(block: Block) -> bytes:
    rows = block.rows()
    prefix = prefix_parts(block.family, rows.address, rows.length)
    return joined(
        len(block),
        [b',\n{"asn":', decimal(rows.asn), b',"prefix":"', *prefix, b'","maxLength":'],
        [small(rows.max_length), *_anchors(block, lambda name: b',"ta":' + _json(name[:_MAX_TA_LENGTH]))],
        [*_expiries(block, b',"expires":'), b"}"],
    )


def _csv_vrps(block: Block) -> bytes:
    rows = block.rows()
    prefix = prefix_parts(block.family, rows.address, rows.length)
    return joined(
        len(block),
        [b"AS", decimal(rows.asn), b",", *prefix, b",", small(rows.max_length), b","],
        [*_anchors(block, lambda name: csv_cell(name).encode()), b",", *_expiries(block, b""), b"\n"],
    )


def _anchors(block: Block, cell: Callable[[str], bytes]) -> list[Padded]:
    if block.ta is None:
        return []
    used, codes = np.unique(block.ta, return_inverse=True)
    names = [block.ta_names[code] for code in used.tolist()]
    return [padded(np.array([b"" if name is None else cell(name) for name in names]).take(codes))]


def _expiries(block: Block, label: bytes) -> list[Padded]:
    if block.expires is None:
        return []
    stated = (block.expires != NEVER)[:, None]
    return [np.frombuffer(label, np.uint8) * stated, decimal(block.expires) * stated]
