import pytest

from rpki_supervisor import Persistence, SharedSnapshotClient
from tests.supervisor.conftest import cache, clock, stack, start
from tests.support.running import single

__all__ = ["cache", "clock", "stack", "start"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.db"


@pytest.fixture
def stored(path):
    """Makes a config of one group, with the store."""
    return lambda *sources, **fields: single(
        *sources, persistence=Persistence(path), cleanup_timeout=20, **fields
    )


@pytest.fixture
def follow(stack, clock, path):
    """Opens readers of the store on the manual clock."""
    return lambda at=path, **options: stack.enter_context(
        SharedSnapshotClient(at, **{"clock": clock, "poll_interval": 0.01, **options})
    )
