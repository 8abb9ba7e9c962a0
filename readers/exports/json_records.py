"""The records of JSON exports, under every producer's names for their members.

The structs are hidden from the garbage collector, because they hold no cycles, and come by the million.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Final, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.records import SKI_BYTES, Aspa, RouterKey
from rpki_supervisor.model.tables.key_table import from_base64
from rpki_supervisor.model.text.asns import parse_asn
from rpki_supervisor.model.text.times import LATEST, parse_time
from rpki_supervisor.readers.exports.parsed import Tally

Expiry = Annotated[int, Meta(ge=0, le=LATEST)] | None

_HEX_SKI: Final = 2 * SKI_BYTES

T = TypeVar("T")


class Period(Struct, gc=False):
    not_before: str | None = field(default=None, name="notBefore")
    not_after: str | None = field(default=None, name="notAfter")


class Source(Struct, gc=False):
    """One of the objects that a record of Routinator's `jsonext` came from."""

    tal: str | None = None
    chain: Period | None = field(default=None, name="chainValidity")


Sources = list[Source] | str | None


class RoaEntry(Struct, gc=False):
    prefix: str
    asn: int | str
    max_length: Annotated[int, Meta(ge=0, le=128)] | None = field(name="maxLength")
    """It may be null, but not absent: that would hide a max length under a name that we do not know."""
    ta: str | None = None
    expires: Expiry = None
    source: Sources = None
    not_before: str | None = field(default=None, name="notBefore")
    not_after: str | None = field(default=None, name="notAfter")

    def origins(self) -> Sources:
        """Its `source`. The RIPE NCC's extended export has one period in the entry itself instead."""
        period = self.not_before or self.not_after
        return [Source(chain=Period(self.not_before, self.not_after))] if period else self.source


class KeyEntry(Struct, gc=False):
    asn: int | str | None = None
    asns: list[int | str] = []
    ski: str = ""
    upper_ski: str = field(default="", name="SKI")
    pubkey: str = ""
    spki: str = ""
    router_public_key: str = field(default="", name="routerPublicKey")
    key_info: str = field(default="", name="subjectPublicKeyInfo")
    expires: Expiry = None
    source: Sources = None

    def records(self, tally: Tally) -> list[RouterKey]:
        """A key for each AS number, or none if it was not valid yet. Raises `InvalidInputError`."""
        written = self.ski or self.upper_ski
        ski = written if len(written) >= _HEX_SKI else _from_base64(written, "subject key identifier")
        key = _from_base64(self.pubkey or self.spki or self.router_public_key or self.key_info, "public key")
        if (sources := begun(self.source, tally)) is None:
            return []
        expires = self.expires or expiry_of(sources)
        asns = map(parse_asn, self.asns) if self.asns else [parse_asn(self.asn)]
        return [RouterKey(ski, asn, key, expires) for asn in asns]


class AspaEntry(Struct, gc=False):
    """An ASPA. It is loosely typed, so that the customer of a malformed one can still be told."""

    customer: Any = None
    customer_asid: Any = None
    providers: Any = None
    expires: Any = None
    source: Any = None

    def customer_asn(self) -> int:
        return parse_asn(self.customer_asid if self.customer is None else self.customer)

    def records(self, tally: Tally) -> list[Aspa]:
        """The ASPA, or none if it was not valid yet. Raises `InvalidInputError` unless it is read whole."""
        if not isinstance(self.providers, list) or not self.providers:
            raise InvalidInputError("providers must be a list of one or more AS numbers")
        try:
            expires = msgspec.convert(self.expires, Expiry, strict=False)
            sources = begun(msgspec.convert(self.source, Sources), tally)
        except msgspec.ValidationError as error:
            raise InvalidInputError(f"its expiry is malformed: {error}") from None
        if sources is None:
            return []
        return [Aspa(self.customer_asn(), self.providers, expires or expiry_of(sources))]


class EntryDecoder(Generic[T]):
    """Decodes a JSON array of entries. One of the wrong shape costs only itself."""

    def __init__(self, kind: type[T]) -> None:
        self._all = msgspec.json.Decoder(list[kind], strict=False)  # type: ignore[valid-type]
        self._one = msgspec.json.Decoder(kind, strict=False)
        self._split = msgspec.json.Decoder(list[msgspec.Raw])

    def __call__(self, text: bytes) -> tuple[list[T], Sequence[int], dict[int, str]]:
        """The entries, their indices in the array, and the fault at each other index."""
        try:
            entries: list[T] = self._all.decode(text)
            return entries, range(len(entries)), {}
        except msgspec.ValidationError:
            entries, indices, faults = [], [], {}
        for index, raw in enumerate(self._split.decode(text)):
            try:
                entries.append(self._one.decode(raw))
                indices.append(index)
            except msgspec.ValidationError as error:
                faults[index] = str(error)
        return entries, indices, faults


def begun(sources: Sources, tally: Tally) -> list[Source] | None:
    """Those of a record's sources that were valid by the time asked for. `None` if it has only later ones."""
    listed = sources if isinstance(sources, list) else []
    if tally.as_of is None or not listed:
        return listed
    starts = starts_of(listed)
    if tally.is_premature(min(starts)):
        return None
    return [each for each, start in zip(listed, starts, strict=True) if start <= tally.as_of]


def starts_of(sources: list[Source]) -> list[float]:
    return [parse_time((each.chain and each.chain.not_before) or 0) for each in sources]


def trust_anchor_of(sources: list[Source]) -> str | None:
    return next((each.tal for each in sources if each.tal), None)


def expiry_of(sources: list[Source]) -> int | None:
    """A record lasts as long as any of its sources does. A local exception has no end."""
    ends = [each.chain and each.chain.not_after for each in sources]
    return max(max(int(parse_time(end)) for end in ends), 1) if ends and all(ends) else None


def _from_base64(text: str, what: str) -> bytes:
    if not text:
        raise InvalidInputError(f"the {what} is missing")
    if not (decoded := from_base64(text)):
        raise InvalidInputError(f"the {what} is not base64")
    return decoded
