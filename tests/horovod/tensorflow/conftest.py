from training.tensorflow.conftest import module_pools, pytest_runtest_teardown  # noqa: F401
