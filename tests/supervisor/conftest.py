from contextlib import ExitStack

import pytest

from rpki_supervisor import Supervisor
from rpki_supervisor.testing import ManualClock, RtrCache


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def cache(stack):
    """Makes caches."""
    return lambda *args, **fields: stack.enter_context(RtrCache(*args, **fields))


@pytest.fixture
def start(stack, clock):
    """Starts supervisors on the manual clock."""
    return lambda config, **options: stack.enter_context(Supervisor.start(config, clock=clock, **options))
