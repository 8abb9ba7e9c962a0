"""Finding the peers that tests run."""

import os
import shutil
import socket

import pytest


def need(program):
    """The path of a peer. Without it the test skips on a user's machine, and fails in CI."""
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path


def free_port():
    """A loopback port for a program that cannot be told to pick its own."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
