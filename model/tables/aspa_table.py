"""An immutable set of ASPAs.

Path verification needs one list of providers for each customer, but sources may have several ASPAs for it. So
a table unites them, and the united record expires as soon as one of its parts does.
"""

from typing import Any, ClassVar

from rpki_supervisor.model.packing import expect
from rpki_supervisor.model.records import Aspa, RouterKey, Vrp
from rpki_supervisor.model.tables.record_table import RecordTable, longer_lived
from rpki_supervisor.model.text.asns import AsnLike, parse_asn


class AspaTable(RecordTable[Aspa]):
    """A set of ASPAs in the order of their customers. `of` and `union` unite the providers of a customer.

    In a `diff`, a changed list is the old record among the removed and the new one among the added.
    """

    EMPTY: ClassVar["AspaTable"]

    def get(self, customer: AsnLike) -> Aspa | None:
        """The ASPA of `customer`, or `None` if it has published none. Raises `InvalidInputError`."""
        return self._by_key.get(parse_asn(customer))

    def customers_of(self, provider: AsnLike) -> tuple[int, ...]:
        """The AS numbers, in order, whose ASPAs list `provider`. Raises `InvalidInputError`."""
        number = parse_asn(provider)
        return tuple(sorted(aspa.customer for aspa in self._by_key.values() if number in aspa.providers))

    def __contains__(self, item: Any) -> bool:
        """Whether the table holds this record or, given an AS number, an ASPA of that customer."""
        if isinstance(item, Vrp | RouterKey | Aspa):
            return isinstance(item, Aspa) and self.get(item.customer) == item
        return self.get(item) is not None

    @staticmethod
    def _key(record: Aspa) -> int:
        return record.customer

    @staticmethod
    def _merge(first: Aspa, second: Aspa) -> Aspa:
        if first == second:
            return longer_lived(first, second)
        # The united list is true only while both of its parts are.
        expires = min((part.expires for part in (first, second) if part.expires), default=None)
        return Aspa(first.customer, first.providers + second.providers, expires)

    @staticmethod
    def _size(record: Aspa) -> int:
        return 200 + 40 * len(record.providers)

    @staticmethod
    def _to_row(record: Aspa) -> list[Any]:
        return [record.customer, list(record.providers), int(record.expires or 0)]

    @staticmethod
    def _from_row(row: list[Any]) -> Aspa:
        customer, providers, expires = row
        return Aspa(customer, tuple(expect(providers, list)), expect(expires, int) or None)


AspaTable.EMPTY = AspaTable({})
