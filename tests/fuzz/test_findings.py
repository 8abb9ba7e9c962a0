"""What the fuzzers have found, so that it stays mended."""

import pytest

from rpki_supervisor import Routes
from rpki_supervisor.model.column_text import VECTORISED_FROM


@pytest.mark.parametrize("start", ["", "0.", "0.0.", "0.0.0.", "192.0.2."])
def test_a_long_row_of_a_column_is_never_taken_for_an_ipv4_address(start):
    rows = [start + "5" * width + end for width in range(4, 300) for end in ("", "/24")]
    assert len(Routes.parse(rows, [1] * len(rows), "mark").errors) == len(rows) > VECTORISED_FROM
