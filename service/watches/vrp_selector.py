"""Which VRPs a watch follows by its `prefixes` and `asns`, whether or not they change a verdict."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rpki_supervisor.model.tables.vrp_block import Block
from rpki_supervisor.model.tables.vrp_table import VrpTable
from rpki_supervisor.model.validate.routes import Routes
from rpki_supervisor.model.validate.rov import VrpIndex
from rpki_supervisor.model.validate.verdicts import NOT_FOUND_CODE


class VrpSelector:
    """Selects the VRPs that name one of the AS numbers, and those that overlap one of the prefixes.

    One prefix lies within another exactly if a route for the first is covered by a VRP for the second. So the
    index that validates routes also finds the overlaps, in both directions.
    """

    def __init__(self, prefixes: Iterable[str], asns: Iterable[int | str]) -> None:
        self.prefixes, self.asns = sorted(set(prefixes)), sorted(set(map(int, asns)))
        self._as_routes = Routes.parse(self.prefixes, [0] * len(self.prefixes))
        parsed = self._as_routes.prefixes
        self._as_vrps = VrpIndex(VrpTable.from_prefixes(parsed, parsed.length, self._as_routes.origins))

    def select(self, vrps: VrpTable) -> VrpTable:
        if not vrps or not (self.prefixes or self.asns):
            return VrpTable.EMPTY
        within = VrpTable(*(block.take(self._rows(block)) for block in vrps.blocks))
        return VrpTable.union([within, self._around(vrps)]) if self.prefixes else within

    def _rows(self, block: Block) -> NDArray[np.intp]:
        asns = block.rows().asn.astype(np.int64)
        chosen = np.isin(asns, self.asns)
        if self.prefixes and len(block):
            chosen |= self._as_vrps.codes(Routes(block.prefixes(), asns)) != NOT_FOUND_CODE
        return np.flatnonzero(chosen)

    def _around(self, vrps: VrpTable) -> VrpTable:
        index = VrpIndex(vrps)
        covered = np.flatnonzero(index.codes(self._as_routes) != NOT_FOUND_CODE).tolist()
        return VrpTable.of({vrp for row in covered for vrp in index.covering(self.prefixes[row])})
