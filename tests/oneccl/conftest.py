import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from faults.conftest import ranks  # noqa: F401
from harness.building import build, environment
from harness.installed import Copy, installed_build, need_plugins
from harness.toolchains import ENVS, need
from launch.processes import jobs as any_jobs  # noqa: F401


@pytest.fixture
def jobs(any_jobs):  # noqa: F811
    """Every process of these tests asks for oneCCL, and has none of Intel's variables."""
    need_plugins("oneccl")
    any_jobs.env.pop("LD_LIBRARY_PATH", None)
    any_jobs.env |= {"ALCOLL_BACKEND": "oneccl", "OPENBLAS_NUM_THREADS": "1"}
    return any_jobs


def release_of(plan, **env):
    [library] = [it["libraries"][0] for it in plan["plugins"] if it["name"] == "oneccl"]
    return SimpleNamespace(lib=Path(library).parent, env=env)


@pytest.fixture(scope="session")
def installed():
    """The folder of the wheel's own oneCCL, and the variables under which ranks use it."""
    return release_of(installed_build("oneccl").plan)


@pytest.fixture(scope="session")
def of_2022(tmp_path_factory):
    """The same for a copy of the package whose one plugin is built with g++ for oneCCL 2022."""
    need("oneccl-2022")
    folder = tmp_path_factory.mktemp("oneccl-2022")
    env = environment(ALCOLL_ONECCL="on", ALCOLL_ONECCL_HOME=ENVS / "oneccl-2022")
    built, copy = build(folder / "out", env), Copy(folder / "copy")
    built.plugin("oneccl").replace(copy.plugins / "libalcoll_oneccl.so")
    copy.plan = built.plan
    copy.save()
    paths = [copy.folder, Path(__file__).parents[1]]
    return release_of(copy.plan, PYTHONPATH=os.pathsep.join(map(str, paths)))


@pytest.fixture(params=["installed", "of_2022"])
def release(request):
    return request.getfixturevalue(request.param)
