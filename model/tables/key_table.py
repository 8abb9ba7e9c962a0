"""An immutable set of BGPsec router keys."""

import base64
from typing import Any, ClassVar

from rpki_supervisor.model.packing import expect
from rpki_supervisor.model.records import RouterKey, is_record
from rpki_supervisor.model.tables.record_table import RecordTable, longer_lived
from rpki_supervisor.model.text.asns import AsnLike, parse_asn


def key_order(record: RouterKey) -> tuple[bytes, int, bytes, int]:
    """What router keys are sorted by, in a table and on the wire."""
    return record.ski, len(record.key), record.key, record.asn


class RouterKeyTable(RecordTable[RouterKey]):
    """A set of router keys in the order in which RTR sends them: by SKI, key length, key and AS number."""

    EMPTY: ClassVar["RouterKeyTable"]

    _key = staticmethod(key_order)

    def for_asn(self, asn: AsnLike) -> "RouterKeyTable":
        """The keys of the routers of `asn`. Raises `InvalidInputError`."""
        number = parse_asn(asn)
        return RouterKeyTable({order: key for order, key in self._by_key.items() if key.asn == number})

    def __contains__(self, key: Any) -> bool:
        """Raises `InvalidInputError` for anything but a record."""
        return is_record(key, RouterKey, "`for_asn`") and key_order(key) in self._by_key

    @staticmethod
    def _merge(first: RouterKey, second: RouterKey) -> RouterKey:
        return longer_lived(first, second)

    @staticmethod
    def _size(record: RouterKey) -> int:
        return 300 + len(record.key)

    @staticmethod
    def _to_row(record: RouterKey) -> list[Any]:
        return [record.ski, record.asn, record.key, int(record.expires or 0)]

    @staticmethod
    def _from_row(row: list[Any]) -> RouterKey:
        ski, asn, key, expires = row
        return RouterKey(expect(ski, bytes), asn, expect(key, bytes), expect(expires, int) or None)


RouterKeyTable.EMPTY = RouterKeyTable({})


def from_base64(text: str) -> bytes | None:
    """A key or an SKI in either alphabet, padded or not. None if it is not base64."""
    text = text.rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        return None
