"""One job serves this whole folder, since importing TensorFlow costs more than the tests."""

import pytest
from harness.pool import Pools

_POOLS = Pools()


@pytest.fixture
def module_pools():
    return _POOLS


def pytest_runtest_teardown(item, nextitem):
    if nextitem is None or nextitem.path.parent != item.path.parent:
        _POOLS.close()
