from faults.conftest import pytest_generate_tests, ranks  # noqa: F401
from launch.processes import jobs  # noqa: F401
