import pytest

from rpki_supervisor import AdminClient, LiveConfig, Supervisor
from rpki_supervisor.testing import RtrCache
from tests.support.daemons import ADMIN, config_text
from tests.support.running import A, all_healthy


@pytest.fixture
def cache():
    with RtrCache([A]) as cache:
        yield cache


@pytest.fixture
def file(tmp_path, cache):
    path = tmp_path / "rpki.toml"
    path.write_text(config_text(cache, ADMIN))
    return path


@pytest.fixture
def live(file):
    return LiveConfig(file, env={})


@pytest.fixture
def sup(live):
    with Supervisor.start(live.current.client) as sup:
        live.attach(sup)
        all_healthy(sup)
        yield sup


@pytest.fixture
def server(sup, live):
    return sup.serve_admin(live=live)


@pytest.fixture
def admin(server):
    with AdminClient(server.addresses[0], timeout=20) as admin:
        yield admin
