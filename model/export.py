"""Records as the JSON and CSV of rpki-client, which other software reads too.

VRPs are written without a Python step each: the cells of many rows are laid side by side in a matrix of
bytes, padded with NULs, and the NULs are then taken out.
"""

import base64
import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.dataset import Dataset
from rpki_supervisor.model.records import Aspa, RouterKey
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.text import printable
from rpki_supervisor.model.times import utc_text
from rpki_supervisor.model.vrp_block import NEVER, Block
from rpki_supervisor.model.vrp_table import VrpTable

_Cells: TypeAlias = NDArray[np.uint8]
"""A row of bytes for each VRP."""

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
    return _joined(
        len(block),
        [b',\n{"asn":', _decimal(rows.asn), b',"prefix":"', *_prefixes(block), b'","maxLength":'],
        [_small(rows.max_length), *_anchors(block, lambda name: b',"ta":' + _json(name[:_MAX_TA_LENGTH]))],
        [*_expiries(block, b',"expires":'), b"}"],
    )


def _csv_vrps(block: Block) -> bytes:
    rows = block.rows()
    return _joined(
        len(block),
        [b"AS", _decimal(rows.asn), b",", *_prefixes(block), b",", _small(rows.max_length), b","],
        [*_anchors(block, lambda name: csv_cell(name).encode()), b",", *_expiries(block, b""), b"\n"],
    )


def _joined(rows: int, *groups: Sequence[bytes | _Cells]) -> bytes:
    parts = [
        np.frombuffer(part, np.uint8) if isinstance(part, bytes) else part
        for group in groups
        for part in group
    ]
    matrix = np.concatenate([np.broadcast_to(part, (rows, part.shape[-1])) for part in parts], axis=1)
    return matrix.tobytes().translate(None, b"\0")


def _cells(texts: NDArray[np.bytes_]) -> _Cells:
    return texts.view(np.uint8).reshape(len(texts), -1)


@cache
def _numerals() -> NDArray[np.bytes_]:
    """The numbers below 10,000, then the same with leading zeros, then nothing."""
    return np.array([form % number for form in (b"%d", b"%04d") for number in range(10_000)] + [b""])


def _small(numbers: NDArray[Any]) -> _Cells:
    return _cells(_numerals().take(numbers))[:, :3]


def _decimal(column: NDArray[Any]) -> _Cells:
    numbers = column.astype(np.int64)
    leading = numbers[:, None] // np.array([10**8, 10**4, 1])
    groups = np.where(leading >= 10_000, leading % 10_000 + 10_000, leading)
    groups[:, :2][leading[:, :2] == 0] = -1
    return _cells(_numerals().take(groups))


def _prefixes(block: Block) -> list[bytes | _Cells]:
    if block.family == 6:
        return [_cells(np.array(block.prefixes().texts(), np.bytes_))]
    rows = block.rows()
    a, b, c, d = (_small(rows.address >> shift & 255) for shift in (24, 16, 8, 0))
    return [a, b".", b, b".", c, b".", d, b"/", _small(rows.length)]


def _anchors(block: Block, cell: Callable[[str], bytes]) -> list[_Cells]:
    if block.ta is None:
        return []
    used, codes = np.unique(block.ta, return_inverse=True)
    names = [block.ta_names[code] for code in used.tolist()]
    return [_cells(np.array([b"" if name is None else cell(name) for name in names]).take(codes))]


def _expiries(block: Block, label: bytes) -> list[_Cells]:
    if block.expires is None:
        return []
    stated = (block.expires != NEVER)[:, None]
    return [np.frombuffer(label, np.uint8) * stated, _decimal(block.expires) * stated]
