"""The fixtures behind `harness.on_ranks`, and the order of the tests."""

import os
import signal

import pytest
from harness import schedule
from harness.backends import BACKENDS, SELECTED
from harness.long import is_long
from harness.pool import Pools
from harness.toolchains import need

_IS_LAST = pytest.StashKey()


def pytest_configure(config):
    config.addinivalue_line("markers", "left_out(applies, reason): see harness.host_only")
    config.addinivalue_line("markers", "orphans: lets ranks outlive their launcher for a moment")
    config.addinivalue_line("markers", "alone: `make test` runs it with no other test beside it")
    config.addinivalue_line("markers", "long: left to `make test-long`, by harness.long")
    config.addinivalue_line("markers", "shm_only(reason): a fault that backend tcp cannot have")
    # A script's background job ignores Ctrl-C. Children would inherit that, but not a handler.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)
    # Or every rank would compile the harness again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def _is_left_out(item):
    if schedule.pool_of(item) is None:
        return False
    name, size, _ = schedule.pool_of(item)
    marks = item.iter_markers("left_out")
    if "HARNESS_BACKENDS" in os.environ and name not in SELECTED:
        return True
    return any(mark.args[0](BACKENDS[name], size) for mark in marks)


# Before `-m` and pytest-xdist read the marks.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if _is_left_out(item)])
    batches = schedule.batches(item for item in items if not _is_left_out(item))
    items[:] = [item for batch in batches.values() for item in batch]
    for item in items:
        if item.path.is_relative_to(schedule.TESTS / "training"):
            item.add_marker(pytest.mark.slow)
        if is_long(item, schedule.pool_of(item)):
            item.add_marker(pytest.mark.long)
    if config.pluginmanager.hasplugin("xdist"):
        for name, batch in batches.items():
            for item in batch:
                item.add_marker(pytest.mark.xdist_group(name))


def pytest_collection_finish(session):
    # All jobs together do not fit in memory, so each ends with the last test of its batch.
    users = {(schedule.batch_of(item), schedule.pool_of(item)): item for item in session.items}
    for item in users.values():
        item.stash[_IS_LAST] = True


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
    pool = request.getfixturevalue(f"{scope}_pools").get(backend, size)
    yield pool
    if _IS_LAST in request.node.stash:
        pool.close()
