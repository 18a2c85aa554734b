import pytest
from faults.job import Starter
from launch.processes import jobs  # noqa: F401


@pytest.fixture
def ranks(request, jobs, monkeypatch):  # noqa: F811
    # Tests use the same files as their ranks to keep in step.
    monkeypatch.chdir(jobs.folder)
    return Starter(jobs, getattr(request, "param", "shm"))


def pytest_generate_tests(metafunc):
    if "ranks" in metafunc.fixturenames and not metafunc.definition.get_closest_marker("shm_only"):
        backends = ["shm", pytest.param("tcp", marks=pytest.mark.slow)]
        metafunc.parametrize("ranks", backends, indirect=True)
