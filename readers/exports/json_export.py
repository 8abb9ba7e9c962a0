"""JSON exports. Members are known by name, so one reader serves every producer."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, TypeVar

import msgspec

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.records import Aspa, RecordClass, RouterKey
from rpki_supervisor.model.revision import SnapshotId
from rpki_supervisor.model.tables.aspa_table import AspaTable
from rpki_supervisor.model.tables.dataset import Dataset
from rpki_supervisor.model.tables.key_table import RouterKeyTable
from rpki_supervisor.model.tables.record_table import ObjectCount
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.model.text.times import parse_time
from rpki_supervisor.readers.exports.json_cursor import JsonCursor, too_deep
from rpki_supervisor.readers.exports.json_records import (
    AspaEntry,
    EntryDecoder,
    KeyEntry,
    RoaEntry,
    expiry_of,
    trust_anchor_of,
)
from rpki_supervisor.readers.exports.result import Document
from rpki_supervisor.readers.exports.tally import Tally
from rpki_supervisor.readers.exports.vrp_collector import VrpCollector, VrpSlice

T = TypeVar("T")

DIALECTS: Final = {
    "buildtime": "rpki-client",
    "generatedTime": "routinator",
    "valid": "gortr",
    "routerKeys": "routinator",
    "router-keys": "fort",
    "aspa": "fort",
}
"""The member, of the document or its metadata, that gives a producer away. Reading does not depend on it."""

_ROAS: Final = EntryDecoder(RoaEntry)
_KEYS: Final = EntryDecoder(KeyEntry)
_ASPAS: Final = EntryDecoder(AspaEntry)
_RAW_LIST: Final = msgspec.json.Decoder(list[msgspec.Raw])
_RAW_OBJECT: Final = msgspec.json.Decoder(dict[str, msgspec.Raw])
_OBJECT: Final = msgspec.json.Decoder(dict[str, Any])


def read_json(data: bytes, start: int, tally: Tally) -> Document:
    """The export that begins at `start`. Raises `InvalidInputError` or `ResourceLimitError`."""
    try:
        return _Reading(data, start, tally).document()
    except RecursionError:
        raise too_deep() from None


class _Reading:
    def __init__(self, data: bytes, start: int, tally: Tally) -> None:
        self._cursor = JsonCursor(data, start, tally.check)
        self._probe = JsonCursor(data, start, tally.check)
        self._tally = tally
        self._names: list[str] = []
        self._metadata: dict[str, Any] = {}
        self._listed: dict[RecordClass, int] = {}
        self._vrps = VrpCollector(tally)
        self._objects = ObjectCount()
        self._keys: list[RouterKey] = []
        self._aspas: list[Aspa] = []
        self._spoilt_customers: set[int] = set()

    def document(self) -> Document:
        if self._cursor.peek() == b"[":
            self._bare_array()
        else:
            for name in self._cursor.members():
                self._names.append(name)
                self._member(name)
        self._cursor.finish()
        if not self._listed:
            found = printable(", ".join(self._names), 80) or "no members"
            raise InvalidInputError(
                f"the JSON has no list that we know, such as roas, bgpsec_keys or aspas (found: {found})"
            )
        records = self._dataset()
        self._tally.finish()
        marks = {*self._names, *self._metadata}
        return Document(
            generated_at=self._time("generated") or self._time("generatedTime") or self._time("buildtime"),
            valid_until=self._time("valid"),
            snapshot_id=self._snapshot_id(),
            records=records,
            dialect=next((f"{name} json" for mark, name in DIALECTS.items() if mark in marks), "json"),
            skipped=self._tally.skipped,
            problems=tuple(self._tally.problems),
        )

    def _bare_array(self) -> None:
        """It has no name to go by, so its first entries tell the class."""
        first: list[msgspec.Raw] = next(self._probe.slices(_RAW_LIST.decode), [])
        for raw in first[:100]:
            try:
                names = _RAW_OBJECT.decode(raw)
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue
            for mark, read in ("prefix", self._roas), ("providers", self._aspa_list), ("ski", self._key_list):
                if mark in names:
                    return read("")
        raise InvalidInputError("the JSON array holds no VRPs, router keys or ASPAs")

    def _member(self, name: str) -> None:
        match name:
            case "roas":
                self._read(name, b"[", self._roas)
            case "bgpsec_keys" | "routerKeys" | "router-keys":
                self._read(name, b"[", self._key_list)
            case "aspas":
                self._read(name, b"[", self._aspa_list)
            case "provider_authorizations":
                self._read(name, b"{", self._aspa_families)
            case "aspa":
                self._read(name, b"{", self._aspa_map)
            case "metadata":
                self._read(name, b"{", self._read_metadata)
            case _:
                self._cursor.skip()

    def _read(self, name: str, opener: bytes, read: Callable[[str], None]) -> None:
        first = self._cursor.peek()
        if first == opener:
            read(name)
            return
        self._cursor.skip()
        if first != b"n":  # Go writes null for a list that it never filled
            raise InvalidInputError(
                f"the member {name} must be {'a list' if opener == b'[' else 'an object'}"
            )

    def _read_metadata(self, _: str) -> None:
        for part in self._cursor.slices(_OBJECT.decode):
            self._metadata |= {
                key: part[key] for key in ("generated", "snapshot_id", *DIALECTS) if key in part
            }

    def _time(self, key: str) -> float | None:
        """A time that was never set comes out as 1970 or the year 1, and counts as not stated."""
        if self._metadata.get(key) in (None, ""):
            return None
        try:
            return max(parse_time(self._metadata[key]), 0) or None
        except InvalidInputError as error:
            raise InvalidInputError(f"metadata.{key}: {error}") from None

    def _snapshot_id(self) -> SnapshotId | None:
        try:
            return SnapshotId.parse(str(self._metadata.get("snapshot_id")))
        except InvalidInputError:
            return None

    def _count(self, kind: RecordClass, records: int) -> None:
        self._listed[kind] = self._listed.get(kind, 0) + records
        self._tally.count(records)

    def _entries(
        self, name: str, kind: RecordClass, decode: EntryDecoder[T]
    ) -> Iterator[tuple[list[T], Callable[[int], str]]]:
        """The well-shaped entries of the next array, in slices, each with what names its rows."""
        self._count(kind, 0)
        offset = 0
        for entries, indices, faults in self._cursor.slices(decode):
            self._count(kind, len(entries) + len(faults))
            for index, fault in faults.items():
                self._tally.skip(f"{name}[{offset + index}]", fault)
            yield entries, _namer(name, offset, indices)
            offset += len(entries) + len(faults)

    def _roas(self, name: str) -> None:
        for roas, place in self._entries(name, RecordClass.VRPS, _ROAS):
            tas = [roa.ta for roa in roas]
            if not any(tas) and any(roa.source for roa in roas):
                roas, place = self._with_sources(roas, place)
                tas = [roa.ta for roa in roas]
            rows = VrpSlice(
                [roa.prefix for roa in roas],
                [roa.max_length for roa in roas],
                [roa.asn for roa in roas],
                tas,
                [roa.expires or 0 for roa in roas],
            )
            self._vrps.add(rows, place)

    def _with_sources(
        self, roas: list[RoaEntry], place: Callable[[int], str]
    ) -> tuple[list[RoaEntry], Callable[[int], str]]:
        kept = []
        for row, roa in enumerate(roas):
            try:
                roa.ta, roa.expires = trust_anchor_of(roa.source), roa.expires or expiry_of(roa.source)
                kept.append(row)
            except InvalidInputError as error:
                self._tally.skip(place(row), error)
        return [roas[row] for row in kept], lambda row: place(kept[row])

    def _key_list(self, name: str) -> None:
        for entries, place in self._entries(name, RecordClass.ROUTER_KEYS, _KEYS):
            for row, entry in enumerate(entries):
                try:
                    keys = entry.records()
                except InvalidInputError as error:
                    self._tally.skip(place(row), error)
                else:
                    self._tally.count(len(keys) - 1)
                    self._objects.add(*keys)
                    self._keys += keys

    def _aspa_list(self, name: str) -> None:
        for entries, place in self._entries(name, RecordClass.ASPAS, _ASPAS):
            for row, entry in enumerate(entries):
                self._aspa(entry, place(row))

    def _aspa_families(self, name: str) -> None:
        for family in self._cursor.members():
            if family in ("ipv4", "ipv6"):
                self._read(f"{name}.{family}", b"[", self._aspa_list)
            else:
                self._cursor.skip()

    def _aspa_map(self, name: str) -> None:
        self._count(RecordClass.ASPAS, 0)
        for pairs in self._cursor.slices(_pairs):
            self._count(RecordClass.ASPAS, len(pairs))
            for customer, providers in pairs:
                self._aspa(AspaEntry(customer=customer, providers=providers), f"{name}.{customer[:20]}")

    def _aspa(self, entry: AspaEntry, place: str) -> None:
        customer = None
        try:
            customer = entry.customer_asn()
            self._objects.add(aspa := entry.record())
            self._aspas.append(aspa)
        except InvalidInputError as error:
            self._tally.skip(place, error)
            if customer is not None:
                # Its other entries alone would be part of its providers, and make good paths invalid.
                self._spoilt_customers.add(customer)

    def _dataset(self) -> Dataset:
        vrps = self._vrps.table()
        keys = RouterKeyTable.of(self._keys)
        aspas = AspaTable.of(aspa for aspa in self._aspas if aspa.customer not in self._spoilt_customers)
        kept = {
            RecordClass.VRPS: len(vrps),
            RecordClass.ROUTER_KEYS: len(keys),
            RecordClass.ASPAS: len(aspas),
        }
        # A list of which nothing could be read is in a layout that we do not know. It is not an empty set.
        supplied = frozenset(kind for kind, listed in self._listed.items() if kept[kind] or not listed)
        return Dataset(vrps, keys, aspas).only(supplied)


def _namer(name: str, offset: int, indices: Sequence[int]) -> Callable[[int], str]:
    return lambda row: f"{name}[{offset + indices[row]}]"


def _pairs(text: bytes) -> list[tuple[str, Any]]:
    """An object's members, repeated names too: msgspec would keep only a customer's last list."""
    import json

    _OBJECT.decode(text)
    pairs: list[tuple[str, Any]] = json.loads(text, object_pairs_hook=tuple)
    return pairs
