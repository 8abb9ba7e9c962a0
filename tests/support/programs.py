"""Finding the peers that tests run."""

from benchmarks.processes import find, free_port
from tests.support.peers import needed

__all__ = ["free_port", "need"]

# The path of a peer. Without it the test skips on a user's machine, and fails in CI.
need = needed(find)
