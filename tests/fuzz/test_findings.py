"""What the fuzzers have found, so that it stays mended."""

import io

import numpy as np
import pytest

from rpki_supervisor import InvalidInputError, Routes, read_routes
from rpki_supervisor.model.text.column_text import VECTORISED_FROM
from rpki_supervisor.model.validate.aspa_index import PathBatch
from rpki_supervisor.remote.http_wire import paths_from_bytes, paths_to_bytes


@pytest.mark.parametrize("start", ["", "0.", "0.0.", "0.0.0.", "192.0.2."])
def test_a_long_row_of_a_column_is_never_taken_for_an_ipv4_address(start):
    rows = [start + "5" * width + end for width in range(4, 300) for end in ("", "/24")]
    assert len(Routes.parse(rows, [1] * len(rows), "mark").errors) == len(rows) > VECTORISED_FROM


@pytest.mark.parametrize("path", ["7 -1", "8 1.05", "7 x"])
def test_the_peer_is_not_taken_for_the_origin_when_the_first_path_is_malformed(path):
    with pytest.raises(InvalidInputError, match="line 1"):
        read_routes(io.BytesIO(f"10.0.0.0/8|7|{path}\n10.0.0.0/8|7|7 8\n".encode()))


@pytest.mark.parametrize("asns", [[1, 0, 3], [1, 2, 0], [1, 1, 3]])
def test_a_binary_path_that_would_get_another_verdict_than_its_text_is_refused(asns):
    batch = PathBatch.read(["1 2 3", "3", "0", "0"], "provider", None, "raise")
    assert np.array_equal(paths_from_bytes(paths_to_bytes(batch, slice(0, 4))).paths.asns, [1, 2, 3, 3, 0, 0])
    batch.paths.asns[:3] = asns
    with pytest.raises(InvalidInputError, match="prepends, or AS0"):
        paths_from_bytes(paths_to_bytes(batch, slice(0, 4)))
