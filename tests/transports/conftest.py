from types import SimpleNamespace

import pytest

from tests.support.secure import HOST, NAME, VRPS, Authority, SshKey, openssh, secure_stayrtr

KINDS = ("ed25519", "ecdsa", "rsa")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("secure")


@pytest.fixture(scope="session")
def ca(folder):
    return Authority(folder / "ca")


@pytest.fixture(scope="session")
def other_ca(folder):
    return Authority(folder / "other")


@pytest.fixture(scope="session")
def keys(folder):
    hosts = {kind: SshKey(folder / f"host-{kind}", kind) for kind in KINDS}
    users = {kind: SshKey(folder / f"user-{kind}", kind) for kind in KINDS}
    stranger = SshKey(folder / "stranger")
    return SimpleNamespace(
        hosts=hosts, host=hosts["ed25519"], users=users, user=users["ed25519"], stranger=stranger
    )


@pytest.fixture(scope="module")
def stayrtr(folder, ca, keys):
    certificate = ca.issue(NAME, HOST)
    with secure_stayrtr(folder, VRPS, certificate, keys.host, keys.users.values()) as server:
        server.certificate = certificate
        yield server


@pytest.fixture(scope="module")
def sshd(folder, keys, stayrtr):
    with openssh(folder, keys.hosts.values(), keys.users.values(), cache_port=stayrtr.port) as server:
        yield server


@pytest.fixture(scope="module")
def jump_host(folder, keys, sshd):
    """It has no subsystem, and forwards only to `sshd`."""
    with openssh(folder, [keys.host], [keys.user], forward_to=sshd.port) as server:
        yield server
