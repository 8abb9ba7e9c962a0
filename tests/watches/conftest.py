from contextlib import ExitStack, contextmanager

import pytest

from rpki_supervisor import WatchService
from rpki_supervisor.service.watches import watches as watches_module
from rpki_supervisor.service.watches.watches import Watches
from rpki_supervisor.testing import wait_for_status
from tests.supervisor.conftest import cache, clock, stack, start  # noqa: F401
from tests.support.running import A, B
from tests.support.webhooks import Receiver, write_routes


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(watches_module, "FILE_POLL_SECONDS", 0.02)
    monkeypatch.setattr(watches_module, "RECOUNT_SECONDS", 0.02)


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def mine(tmp_path):
    return write_routes(tmp_path / "mine.txt", A, B)


@pytest.fixture
def watching(tmp_path, receiver, mine):
    """Run the watch `mine` on a supervisor during a block, which starts once it has checked its routes."""

    @contextmanager
    def watching(sup, checked=True, **fields):
        with ExitStack() as undo:
            watches = Watches(tmp_path / "rpki.toml")
            watches.join(sup.engine)
            undo.callback(watches.close)
            watches.configure(
                [WatchService(**{"id": "mine", "routes": [mine], "webhook": receiver.hook} | fields)]
            )
            wait_for_status(sup, lambda status: status.watches["mine"].counts or not checked)
            yield watches

    return watching
