import pytest

from rpki_supervisor import Aspa
from rpki_supervisor.testing import RtrCache
from tests.support.daemons import ADMIN, config_text
from tests.support.running import A


@pytest.fixture
def cache():
    with RtrCache([A], aspas=[Aspa(64496, [64497])]) as cache:
        yield cache


@pytest.fixture
def file(tmp_path, cache):
    path = tmp_path / "rpki.toml"
    path.write_text(config_text(cache, ADMIN))
    return path
