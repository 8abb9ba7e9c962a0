"""SLURM's prefix filters, applied to a whole table at once.

"Does a filter's prefix cover this VRP's, and are the AS numbers equal?" is origin validation with the
roles swapped. So the filters are indexed as VRPs of the greatest max length, and the table is asked as
routes.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.records import Vrp
from rpki_supervisor.model.slurm.slurm_document import PrefixFilter
from rpki_supervisor.model.tables.vrp_block import Block
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.model.validate.rov import VrpIndex
from rpki_supervisor.model.validate.verdicts import NOT_FOUND_CODE, VALID_CODE


class VrpFilter:
    def __init__(self, filters: list[PrefixFilter]) -> None:
        self._asns = np.array([asn for prefix, asn in filters if prefix is None], np.int64)
        self._any_asn = _index((prefix, 0) for prefix, asn in filters if prefix and asn is None)
        self._same_asn = _index((prefix, asn) for prefix, asn in filters if prefix and asn)
        # To validation AS0 matches nothing, whereas to a filter it is a number like any other.
        self._as0 = _index((prefix, 0) for prefix, asn in filters if prefix and asn == 0)

    def matching(self, table: VrpTable) -> VrpTable:
        """The VRPs of `table` that some filter names."""
        return VrpTable(
            *(block.take(np.flatnonzero(self._mask(block))) if block else block for block in table.blocks)
        )

    def _mask(self, block: Block) -> NDArray[np.bool_]:
        routes = Routes(block.prefixes(), block.rows().asn.astype(np.int64))
        named = np.isin(routes.origins, self._asns)
        if self._any_asn.table:
            named |= self._any_asn.codes(routes) != NOT_FOUND_CODE
        if self._same_asn.table:
            named |= self._same_asn.codes(routes) == VALID_CODE
        if self._as0.table:
            named |= (self._as0.codes(routes) != NOT_FOUND_CODE) & (routes.origins == 0)
        return named


def _index(filters: Iterable[tuple[str, int]]) -> VrpIndex:
    return VrpIndex(VrpTable.of(Vrp(prefix, 128 if ":" in prefix else 32, asn) for prefix, asn in filters))
