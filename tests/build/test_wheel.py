"""The build script under cargo, pip and uv. Unoptimised, since no test here runs a collective."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from harness.building import describe, dynamic, environment, run
from harness.toolchains import ENVS, ROOT, need

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TOOLS = Path(sys.executable).parent
CHEAP = {
    "CARGO_TARGET_DIR": ROOT / "target/build-tests",
    "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
    "CARGO_PROFILE_RELEASE_LTO": "off",
    "CARGO_PROFILE_RELEASE_CODEGEN_UNITS": "16",
    "CARGO_PROFILE_DEV_DEBUG": "0",
}


def check_native(env):
    """The crates that cargo compiled, and the plugins that the build script left."""
    command = ["cargo", "check", "--release", "--package=alcoll-native", "--message-format=json"]
    messages = list(map(json.loads, run(*command, env=env, cwd=ROOT, timeout=800).splitlines()))
    compiled = [message["target"]["name"] for message in messages if message.get("fresh") is False]
    [out] = [m["out_dir"] for m in messages if "out_dir" in m and "native#" in m["package_id"]]
    plugins = Path(out, "plugins").glob("*.so")
    return compiled, {plugin.name: plugin.stat().st_mtime_ns for plugin in plugins}


def test_only_a_changed_setting_rebuilds():
    env = environment("mpich", **CHEAP)
    _, plugins = check_native(env)
    assert list(plugins) == ["libalcoll_mpi_mpich.so"]
    assert check_native(env) == ([], plugins)

    _, again = check_native(env | {"CFLAGS": "-g"})
    assert again.keys() == plugins.keys() and again != plugins
    assert list(check_native(environment("openmpi", **CHEAP))[1]) == ["libalcoll_mpi_openmpi.so"]
    assert check_native(environment(**CHEAP))[1] == {}


def installed_plugins(prefix):
    [folder] = prefix.glob("lib/python*/site-packages/alcoll/plugins")
    plan = json.loads((folder / "plan.json").read_text())
    files = {plugin["file"] for plugin in plan["plugins"]}
    assert {path.name for path in folder.iterdir()} == files | {"plan.json"}
    extension = folder.parent / "_native.abi3.so"
    assert {name.partition(".")[0] for name in dynamic(extension, "NEEDED")} <= {
        *("libc", "libm", "libdl", "librt", "libpthread", "libutil", "libgcc_s"),
        *("ld-linux-x86-64", "ld-linux-aarch64"),
    }
    run(prefix / "bin/python", "-c", "import alcoll", cwd=prefix)
    return folder, {plugin["name"]: plugin for plugin in plan["plugins"]}


@pytest.fixture
def prefix(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    return tmp_path / "env"


def test_pip_builds_with_icx_and_fetches_cmake_and_mpi(prefix):
    need("icpx")
    intel = {"CC": "icx", "CXX": "icpx", "PATH": f"{os.environ['PATH']}:{ENVS}/icpx/bin"}
    env = environment("oneccl", ALCOLL_SYCL=None, ALCOLL_MPI="on", **intel, **CHEAP)
    run(prefix / "bin/pip", "install", f"{ROOT}[mpi]", env=env, timeout=800)

    folder, plugins = installed_plugins(prefix)
    assert {"sycl", "oneccl"} < plugins.keys()
    assert "host and SYCL" in describe(folder / plugins["oneccl"]["file"])["text"]
    mpi = plugins.get("mpi-mpich") or plugins["mpi-openmpi"]
    assert mpi["tool"]["compiler"]["family"] == "intel"
    if mpi["name"] == "mpi-mpich":
        assert "MPICH" in describe(prefix / "lib/libmpi.so.12", folder / mpi["file"])["text"]


def test_uv_builds_the_sdist_and_fetches_nvcc_and_nccl(prefix, tmp_path):
    env = environment(ALCOLL_CUDA=None, ALCOLL_NCCL=None, **CHEAP)
    run(TOOLS / "uv", "build", "--sdist", "--out-dir", tmp_path, ROOT, env=env)
    [sdist] = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path / "un packed", filter="data")
    [source] = (tmp_path / "un packed").iterdir()
    # Otherwise cargo would take the checkout's artifacts in the shared folder for up to date.
    for path in source.rglob("*"):
        path.touch()
    install = [TOOLS / "uv", "pip", "install", "--python", prefix / "bin/python"]
    run(*install, "-C", "ALCOLL_NCCL=on", f"alcoll[cuda] @ {source.as_uri()}", env=env, timeout=800)

    folder, plugins = installed_plugins(prefix)
    assert plugins.keys() == {"cuda", "nccl"}
    assert describe(folder / "libalcoll_cuda.so")["versions"] == "OK"
    assert all(map(os.path.isdir, dynamic(folder / "libalcoll_nccl.so", "RUNPATH")))
    [nccl] = folder.parents[1].glob("nvidia/nccl/lib/libnccl.so.2")
    assert describe(nccl, folder / "libalcoll_nccl.so")["text"].startswith("NCCL 2.")


def test_pip_shows_the_cause_of_a_failure_last(prefix, tmp_path):
    env = environment(ALCOLL_CUDA="on", ALCOLL_CUDA_HOME=tmp_path, **CHEAP)
    command = [prefix / "bin/pip", "install", ROOT]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=800)
    assert done.returncode != 0
    output, _, _ = done.stderr.partition("[end of output]")
    last = "\n".join(output.splitlines()[-8:])
    assert "needs CUDA" in last and str(tmp_path) in last and "pip install 'cuda-toolkit" in last
