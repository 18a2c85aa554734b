"""The build script under cargo and pip, unoptimised. installs.py has the other ways to install."""

import json
import subprocess
from pathlib import Path

import pytest
from harness.building import describe, environment, run
from harness.installing import (
    CHEAP,
    installed_plugins,
    new_environment,
    run_job,
    run_spawn,
    unpacked_sdist,
)
from harness.toolchains import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def check_native(env):
    """The crates that cargo compiled, and the plugins that the build script left."""
    command = ["cargo", "check", "--release", "--package=alcoll-plugin", "--message-format=json"]
    messages = list(map(json.loads, run(*command, env=env, cwd=ROOT, timeout=800).splitlines()))
    compiled = [message["target"]["name"] for message in messages if message.get("fresh") is False]
    [out] = [m["out_dir"] for m in messages if "out_dir" in m and "plugin#" in m["package_id"]]
    plugins = Path(out, "plugins").glob("*.so")
    return compiled, {plugin.name: plugin.stat().st_mtime_ns for plugin in plugins}


def test_only_a_changed_setting_rebuilds():
    env = environment("mpich", **CHEAP)
    _, plugins = check_native(env)
    assert sorted(plugins) == ["libalcoll_mpi_abi.so", "libalcoll_mpi_mpich.so"]
    assert check_native(env) == ([], plugins)

    _, again = check_native(env | {"CFLAGS": "-g"})
    assert again.keys() == plugins.keys() and again != plugins
    assert list(check_native(environment("openmpi", **CHEAP))[1]) == ["libalcoll_mpi_openmpi.so"]
    assert check_native(environment(**CHEAP))[1] == {}


def files_in(folder: Path) -> set[Path]:
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in files if "__pycache__" not in path.parts}


@pytest.fixture
def prefix(tmp_path):
    return new_environment(tmp_path / "env")


def test_pip_shows_the_cause_of_a_failure_last(prefix, tmp_path):
    env = environment(ALCOLL_CUDA="on", ALCOLL_CUDA_HOME=tmp_path, **CHEAP)
    command = [prefix / "bin/pip", "install", ROOT]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=800)
    assert done.returncode != 0
    output, _, _ = done.stderr.partition("[end of output]")
    last = "\n".join(output.splitlines()[-8:])
    assert (
        "needs CUDA" in last
        and str(tmp_path) in last
        and "ALCOLL_CUDA_HOME= ALCOLL_CUDA=on pip install ." in last
    )


def test_pip_builds_the_sdist_in_an_empty_environment_and_fetches_mpi(prefix, tmp_path):
    source = unpacked_sdist(tmp_path)
    # This build compiles only one of the plugins, and runs no test.
    for folder in ("rust/plugin/plugins", "tests", "examples", "docs", "packaging", "licenses"):
        assert files_in(source / folder) == files_in(ROOT / folder)
    env = environment(ALCOLL_MPI="on", **CHEAP)
    run(prefix / "bin/pip", "install", f"{source}[mpi]", env=env, timeout=800)

    folder, plugins = installed_plugins(prefix)
    if mpi := plugins.get("mpi-mpich"):
        assert "MPICH" in describe(prefix / "lib/libmpi.so.12", folder / mpi["file"])["text"]
    else:
        assert plugins.keys() == {"mpi-openmpi"}
    run_job(prefix)
    run_spawn(prefix)
