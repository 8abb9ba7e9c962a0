"""The harnesses work without a fuzzer."""

import importlib
from contextlib import nullcontext

import pytest

from tests.fuzz import HARNESSES


@pytest.mark.parametrize("name", HARNESSES)
def test_seeds_pass_whole_and_cut_short(name):
    harness = importlib.import_module(f"tests.fuzz.{name}")
    with getattr(harness, "running", nullcontext)():
        for seed in harness.seeds():
            harness.check(seed)
            harness.check(seed[: len(seed) * 2 // 3])
