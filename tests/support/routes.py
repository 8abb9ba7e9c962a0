"""Reading route files that are held in memory."""

import io
import subprocess
from unittest.mock import patch

from benchmarks.processes import find
from rpki_supervisor import iter_routes
from rpki_supervisor.readers.routes import route_bytes
from tests.support.peers import needed


def batches(content, block_size=route_bytes.BLOCK_BYTES, **options):
    with patch.object(route_bytes, "BLOCK_BYTES", block_size):
        return list(
            iter_routes(io.BytesIO(content.encode() if isinstance(content, str) else content), **options)
        )


def read(content, **options):
    """The prefix and origin of every row. An AS_SET is given as its text."""
    return [
        (prefix, batch.as_sets.get(row, origin))
        for batch in batches(content, **options)
        for row, (prefix, origin) in enumerate(batch.routes.pairs())
    ]


def read_paths(content, **options):
    """The prefix, peer and path of every row."""
    rows = []
    for batch in batches(content, **options):
        peers = [None] * len(batch) if batch.peer_asns is None else batch.peer_asns.tolist()
        rows += zip(batch.routes.prefixes.texts(), peers, batch.path_texts(), strict=True)
    return rows


def bgpdump_routes(path):
    """The prefix, peer and path of every route that `bgpdump` finds in a dump."""
    text = subprocess.run(
        [needed(find)("bgpdump"), "-m", path], capture_output=True, text=True, check=True
    ).stdout
    lines = (line.split("|") for line in text.splitlines())
    return [(f[5], int(f[4]), f[6 + f[0].endswith("_AP")]) for f in lines if f[2] in ("A", "B")]
