"""The CUDA and NCCL plugins, built with the real nvcc, cudart and NCCL."""

import ctypes.util
import shutil
import sys

import pytest
from harness.building import (
    DOUBLES,
    build,
    describe,
    driver_double,
    dynamic,
    environment,
    run,
    symbols,
)
from harness.toolchains import need, nvidia

pytestmark = pytest.mark.slow

STUB_ERROR = "CUDA driver is a stub library"


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    return build(tmp_path_factory.mktemp("default"), environment("cuda", "nccl"))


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


def vendor_libraries(plugin):
    return [name for name in dynamic(plugin, "NEEDED") if name.startswith(("libcu", "libnccl"))]


def test_cudart_is_static_and_nccl_shared_by_default(default):
    assert vendor_libraries(default.plugin("cuda")) == []
    assert vendor_libraries(default.plugin("nccl")) == ["libnccl.so.2"]
    assert dynamic(default.plugin("nccl"), "RUNPATH") == [str(nvidia("nccl") / "lib")]
    assert default.plan["warnings"] == []


@pytest.mark.parametrize("name", ["cuda", "nccl"])
def test_cudart_is_linked_once_whole_and_hidden(default, name):
    link = default.log(name).split("\n$ ")[-1].replace("'", "").split()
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
    assert report["device_count"].startswith("NO_DRIVER: no NVIDIA driver")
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
    for call in ["device_count", "past_the_end"] + ["stream_create"] * (name == "cuda"):
        assert report[call].startswith(status)
        assert words in report[call] and "built with CUDA 13.0" in report[call]


def test_shared_cudart_with_shared_nccl(tmp_path):
    built = build(tmp_path, environment("cuda", "nccl", ALCOLL_CUDART_LINK="Dynamic"))
    assert vendor_libraries(built.plugin("cuda")) == ["libcudart.so.13"]
    assert vendor_libraries(built.plugin("nccl")) == ["libnccl.so.2", "libcudart.so.13"]
    assert describe(built.plugin("nccl"))["running"] == 22809
    assert built.plan["warnings"] == []


def test_shared_cudart_with_static_nccl_warns_of_the_error_that_follows(tmp_path, static_nccl):
    links = {"ALCOLL_CUDART_LINK": "shared", "ALCOLL_NCCL_LINK": "STATIC"}
    built = build(tmp_path, environment("cuda", "nccl", ALCOLL_NCCL_HOME=static_nccl, **links))
    assert vendor_libraries(built.plugin("nccl")) == ["libcudart.so.13"]
    [warning] = built.plan["warnings"]
    assert STUB_ERROR in warning and "ALCOLL_CUDART_LINK=static" in warning
    assert [plugin["warnings"] for plugin in built.plan["plugins"]] == [[], [warning]]
    assert STUB_ERROR in " ".join(built.printed.split())
    assert describe(built.plugin("nccl"))["versions"] == f"FAILED: ncclGetVersion: {STUB_ERROR}"


def test_static_cudart_with_static_nccl_is_sound(tmp_path, static_nccl):
    env = environment("cuda", "nccl", ALCOLL_NCCL_HOME=static_nccl, ALCOLL_NCCL_LINK="static")
    built = build(tmp_path, env)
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


def test_the_default_architectures_compile(tmp_path):
    built = build(tmp_path, environment("cuda", ALCOLL_CUDA_ARCHS=None))
    log = built.log("cuda")
    assert all(f"code={code}" in log for code in ("sm_75", "sm_90", "sm_120", "compute_120"))
    assert describe(built.plugin("cuda"))["versions"] == "OK"
