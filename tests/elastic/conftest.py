import pytest
from faults.job import Starter
from launch.processes import jobs  # noqa: F401


@pytest.fixture
def ranks(jobs, monkeypatch):  # noqa: F811
    monkeypatch.chdir(jobs.folder)
    return Starter(jobs)
