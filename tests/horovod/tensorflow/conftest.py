"""One job serves this whole folder, since importing TensorFlow costs more than the tests."""

from pathlib import Path

import pytest
from harness.pool import Pools

_POOLS = Pools()


@pytest.fixture
def module_pools():
    return _POOLS


def pytest_runtest_teardown(nextitem):
    if nextitem is None or nextitem.path.parent != Path(__file__).parent:
        _POOLS.close()
