"""The peers of `benchmarks.peers` for tests: one that is missing skips the test, or fails it in CI."""

import functools
import os

import pytest

from benchmarks import peers
from benchmarks.peers import triples
from benchmarks.processes import MissingPeerError, Process

__all__ = ["Bird", "Process", "StayRtr", "needed", "rtrclient", "rtrdump", "triples"]


def needed(peer):
    @functools.wraps(peer, updated=())
    def call(*arguments, **options):
        try:
            return peer(*arguments, **options)
        except MissingPeerError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))

    return call


StayRtr = needed(peers.StayRtr)
Bird = needed(peers.Bird)
rtrdump = needed(peers.rtrdump)
rtrclient = needed(peers.rtrclient)
