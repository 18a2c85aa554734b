"""The fixtures behind `harness.on_ranks`."""

import pytest
from harness.backends import BACKENDS
from harness.pool import Pools
from harness.toolchains import need


def _pools():
    pools = Pools()
    yield pools
    pools.close()


session_pools = pytest.fixture(_pools, scope="session", name="session_pools")
module_pools = pytest.fixture(_pools, scope="module", name="module_pools")
function_pools = pytest.fixture(_pools, scope="function", name="function_pools")


@pytest.fixture
def pool(request):
    backend, size, scope = request.param
    if BACKENDS[backend].needs:
        need(BACKENDS[backend].needs)
    return request.getfixturevalue(f"{scope}_pools").get(backend, size)
