"""The CUDA and NCCL plugins, built with the real nvcc, cudart and NCCL."""

import ctypes.util
import os
import shlex
import shutil
import sys

import pytest
from doubles.cuda.build import plugins as shared_cudart_build
from harness.building import (
    DOUBLES,
    UNOPTIMISED,
    Build,
    build,
    describe,
    driver_double,
    dynamic,
    environment,
    gpu_code,
    plan_for,
    run,
    symbols,
)
from harness.installed import installed_build
from harness.toolchains import ENVS, need, nvidia

pytestmark = pytest.mark.slow

STUB_ERROR = "CUDA driver is a stub library"
CALLS_THAT_NEED_A_DEVICE = {"cuda": 16, "nccl": 3}


@pytest.fixture(scope="module")
def default():
    return installed_build("cuda", "nccl")


@pytest.fixture(scope="module")
def static_nccl(tmp_path_factory):
    """An NCCL installation with the real header and the double of the archive."""
    need("cuda")
    home = tmp_path_factory.mktemp("static_nccl")
    shutil.copytree(nvidia("nccl") / "include", home / "include")
    (home / "lib").mkdir()
    run("cc", "-c", "-fPIC", DOUBLES / "nccl_static.c", "-o", home / "nccl.o")
    run("ar", "rcs", home / "lib/libnccl_static.a", home / "nccl.o")
    (home / "lib/libnccl.so.2").symlink_to(nvidia("nccl") / "lib/libnccl.so.2")
    return home


def copy_of(tree, to):
    """A real folder, since a link would resolve to the path without spaces."""

    def copy(source, target):
        if source.endswith(".so.2"):
            return os.symlink(source, target)
        return shutil.copy2(source, target)

    return shutil.copytree(tree, to, copy_function=copy, ignore=shutil.ignore_patterns("cccl"))


@pytest.fixture(scope="module")
def in_odd_paths(tmp_path_factory):
    """The one build of the CUDA plugin here. Every toolchain has a space in its path."""
    env = environment("mpich", "cuda", "nccl", **UNOPTIMISED)
    top = tmp_path_factory.mktemp("odd") / "my tools"
    copy_of(ENVS / "mpich/include", top / "an mpi/include")
    (top / "an mpi/lib").symlink_to(ENVS / "mpich/lib")
    env["ALCOLL_MPI_HOME"] = str(top / "an mpi")
    env["ALCOLL_CUDA_HOME"] = str(copy_of(nvidia("cu13"), top / "cuda 13"))
    env["ALCOLL_NCCL_HOME"] = str(copy_of(nvidia("nccl"), top / "nccl 2"))
    yield build(top.with_name("out put"), env)
    shutil.rmtree(top)


def build_nccl(folder, env):
    """Leaves out the CUDA plugin, whose kernels take most of a build's time."""
    plan = plan_for(env)
    plan["plugins"] = [plugin for plugin in plan["plugins"] if plugin["name"] == "nccl"]
    return build(folder / "out", env | UNOPTIMISED, plan)


def device_outcomes(report, name):
    calls = report["without_a_device"]
    assert len(calls) == CALLS_THAT_NEED_A_DEVICE[name]
    return [report["device_count"], report["past_the_end"], *calls.values()]


def vendor_libraries(plugin):
    return [name for name in dynamic(plugin, "NEEDED") if name.startswith(("libcu", "libnccl"))]


def test_paths_with_spaces(in_odd_paths):
    for plugin in in_odd_paths.plan["plugins"]:
        assert all("/my tools/" in folder for folder in plugin["include_dirs"])
    assert len(in_odd_paths.files) == 5
    assert describe(in_odd_paths.plugin("nccl"))["running"] == 22809


def test_cudart_is_static_and_nccl_shared_by_default(default):
    assert vendor_libraries(default.plugin("cuda")) == []
    assert vendor_libraries(default.plugin("nccl")) == ["libnccl.so.2"]
    assert dynamic(default.plugin("nccl"), "RUNPATH") == [str(nvidia("nccl") / "lib")]
    assert default.plan["warnings"] == []


@pytest.mark.parametrize("name", ["cuda", "nccl"])
def test_cudart_is_linked_once_whole_and_hidden(default, in_odd_paths, name):
    link = shlex.split(in_odd_paths.log(name).split("\n$ ")[-1].splitlines()[0])
    [index] = [index for index, word in enumerate(link) if "cudart" in word.rpartition("/")[2]]
    assert [link[index - 1], link[index + 1]] == ["-Wl,--whole-archive", "-Wl,--no-whole-archive"]
    assert symbols(default.plugin(name), "defined") == ["alcoll_plugin_entry"]


@pytest.mark.parametrize(
    ("name", "text", "code"), [("cuda", "CUDA 13.0", 13000), ("nccl", "NCCL 2.28.9", 22809)]
)
def test_versions_need_no_driver(default, name, text, code):
    report = describe(default.plugin(name))
    assert [report[key] for key in ("text", "built", "running")] == [text, code, code]


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
@pytest.mark.parametrize("name", ["cuda", "nccl"])
def test_a_missing_driver_is_named(default, name):
    report = describe(default.plugin(name))
    for outcome in device_outcomes(report, name):
        assert outcome.startswith("NO_DRIVER: no NVIDIA driver")
    assert (report["count"], report["driver"]) == (0, 0)


@pytest.mark.parametrize("name", ["cuda", "nccl"])
@pytest.mark.parametrize(
    ("version", "status", "words"),
    [(None, "STUB_DRIVER", STUB_ERROR), (12020, "OLD_DRIVER", "supports CUDA up to 12.2")],
)
def test_stub_and_old_drivers_are_told_apart(default, tmp_path, name, version, status, words):
    driver = driver_double(tmp_path / "driver", version)
    report = describe(default.plugin(name), LD_LIBRARY_PATH=driver)
    assert report["driver"] == (version or 0)
    for outcome in device_outcomes(report, name):
        assert outcome.startswith(status)
        assert words in outcome and "built with CUDA 13.0" in outcome


def test_shared_cudart_with_shared_nccl():
    # The tests on the double need this build in any case.
    built = Build(shared_cudart_build(), 0, "")
    planned = plan_for(environment("cuda", "nccl", ALCOLL_CUDART_LINK="Dynamic"))
    assert planned["plugins"] == built.plan["plugins"]
    assert vendor_libraries(built.plugin("cuda")) == ["libcudart.so.13"]
    assert vendor_libraries(built.plugin("nccl")) == ["libnccl.so.2", "libcudart.so.13"]
    assert describe(built.plugin("nccl"))["running"] == 22809
    assert built.plan["warnings"] == []


def test_shared_cudart_with_static_nccl_warns_of_the_error_that_follows(tmp_path, static_nccl):
    links = {"ALCOLL_CUDART_LINK": "shared", "ALCOLL_NCCL_LINK": "STATIC"}
    env = environment("cuda", "nccl", ALCOLL_NCCL_HOME=static_nccl, **links)
    built = build_nccl(tmp_path, env)
    assert vendor_libraries(built.plugin("nccl")) == ["libcudart.so.13"]
    [warning] = built.plan["warnings"]
    assert STUB_ERROR in warning and "ALCOLL_CUDART_LINK=static" in warning
    assert [plugin["warnings"] for plugin in plan_for(env)["plugins"]] == [[], [warning]]
    assert STUB_ERROR in " ".join(built.printed.split())
    assert describe(built.plugin("nccl"))["versions"] == f"FAILED: ncclGetVersion: {STUB_ERROR}"


def test_static_cudart_with_static_nccl_is_sound(tmp_path, static_nccl):
    env = environment("cuda", "nccl", ALCOLL_NCCL_HOME=static_nccl, ALCOLL_NCCL_LINK="static")
    built = build_nccl(tmp_path, env)
    assert vendor_libraries(built.plugin("nccl")) == []
    assert built.plan["warnings"] == []
    assert describe(built.plugin("nccl"))["versions"] == "OK"


@pytest.mark.parametrize(("whole", "result"), [(False, "1"), (True, "0")])
def test_whole_archive_cures_a_cudart_that_comes_first(tmp_path, static_nccl, whole, result):
    cudart = [nvidia("cu13") / "lib/libcudart_static.a"]
    if whole:
        cudart = ["-Wl,--whole-archive", *cudart, "-Wl,--no-whole-archive"]
    library = tmp_path / "library.so"
    nccl = ["-Wl,--undefined=ncclGetVersion", static_nccl / "lib/libnccl_static.a"]
    run("c++", "-shared", *cudart, *nccl, "-ldl", "-lrt", "-lpthread", "-o", library)
    # Lazily, since nothing may have pulled cudart in at all.
    program = """
import ctypes, os, sys
libc = ctypes.CDLL(None)
libc.dlopen.restype = ctypes.c_void_p
library = ctypes.CDLL(None, handle=libc.dlopen(os.fsencode(sys.argv[1]), os.RTLD_LAZY))
print(library.ncclGetVersion(ctypes.byref(ctypes.c_int())))
"""
    assert run(sys.executable, "-c", program, library).strip() == result


def test_the_default_architectures_compile(default):
    assert gpu_code(default.plugin("cuda")) >= {"sm_75", "sm_90", "sm_120", "compute_120"}
    assert describe(default.plugin("cuda"))["versions"] == "OK"
