import pytest

from rpki_supervisor import Aspa, RemoteClient, RouterKey
from tests.supervisor.conftest import cache, clock, stack, start  # noqa: F401
from tests.support.http import serving
from tests.support.running import A, B, C, all_healthy, single


@pytest.fixture
def upstream(cache):  # noqa: F811
    return cache(
        [A, B, C], [RouterKey(bytes(20), 64496, b"0" * 91)], [Aspa(64496, [64497]), Aspa(64497, [0])]
    )


@pytest.fixture
def sup(start, upstream):  # noqa: F811
    supervisor = start(single(upstream.source("a")))
    all_healthy(supervisor)
    return supervisor


@pytest.fixture
def serve(stack):  # noqa: F811
    return lambda supervisor, **fields: stack.enter_context(serving(supervisor, **fields))


@pytest.fixture
def api(serve, sup):
    return serve(sup)


@pytest.fixture
def connect(stack, clock):  # noqa: F811
    return lambda url, **options: stack.enter_context(RemoteClient(url, clock=clock, **options))
