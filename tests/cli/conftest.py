import pytest

from rpki_supervisor import Aspa, Vrp
from rpki_supervisor.testing import RtrCache
from tests.support.programs import free_port


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("RPKI_SUPERVISOR_CONFIG", "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cache():
    vrps = [Vrp("192.0.2.0/24", 24, 64496), Vrp("2001:db8::/32", 48, 64497)]
    with RtrCache(vrps, aspas=[Aspa(64496, [64500])]) as running:
        yield running


@pytest.fixture
def dead_url():
    return f"rtr://127.0.0.1:{free_port()}"
