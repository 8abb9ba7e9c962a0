"""The binary batches of the HTTP API: refused, or answered as the same rows are one at a time."""

from contextlib import suppress
from itertools import pairwise

from rpki_supervisor import InvalidInputError, Routes
from rpki_supervisor.model.validate.aspa import Role
from rpki_supervisor.model.validate.aspa_index import PathBatch
from rpki_supervisor.remote import http_wire
from tests.rtr.wire import ASPA, A, B, C, D
from tests.support.snapshots import snapshot_of

SNAPSHOT = snapshot_of([A, B, C, D, ASPA])
WORDS = [b"\xc4\0", b"\xff" * 8, bytes(4), b"\x90", b"\xc0"]


def seeds():
    yield http_wire.routes_to_bytes(Routes.parse([A.prefix, D.prefix, "::/0"], [A.asn, D.asn, None]))
    paths = PathBatch.read(["64497 64496", "1 2 64496"], ["customer", "provider"], [64497, None], "raise")
    yield http_wire.paths_to_bytes(paths, slice(0, 2))


def check(data):
    routes = batch = None
    with suppress(InvalidInputError):
        routes = http_wire.routes_from_bytes(data)
    with suppress(InvalidInputError):
        batch = http_wire.paths_from_bytes(data)
    if routes is not None:
        origins = [None if origin < 0 else origin for origin in routes.origins.tolist()]
        singly = map(SNAPSHOT.validate, routes.prefixes.texts(), origins)
        assert list(SNAPSHOT.validate_many(routes)) == list(singly)
    if batch is not None:
        paths = [batch.paths.asns[start:end] for start, end in pairwise(batch.paths.offsets)]
        roles = [list(Role)[role] for role in batch.roles]
        neighbors = [None if neighbor < 0 else neighbor for neighbor in batch.neighbors.tolist()]
        expected = SNAPSHOT.verify_paths(paths, roles, neighbors).codes
        assert SNAPSHOT.view.aspa_index.codes(batch).tolist() == expected.tolist()
