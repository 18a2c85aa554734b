"""The release audit passes a sound wheel, and names each thing that is wrong with a spoilt one."""

import importlib
import json
import os
import platform
import subprocess
import sys
import zipfile

import pytest
from harness.building import build, dynamic, environment, run
from harness.toolchains import ENVS, ROOT

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="releases are for x86-64")

RELEASE = ROOT / "build_support/release"
TAG = "cp311-abi3-manylinux_2_28_x86_64"
EXTENSION, PLAN = "alcoll/_native.abi3.so", "alcoll/plugins/plan.json"
NCCL = "alcoll/plugins/libalcoll_nccl.so"
LICENCES = "alcoll-1.dist-info/licenses"
CALLER = "void f(void); void g(void) { f(); }"


@pytest.fixture
def audit(monkeypatch):
    monkeypatch.syspath_prepend(RELEASE)
    return importlib.import_module("audit")


def shared_object(path, source="", *flags):
    run(
        "cc",
        "-shared",
        "-fPIC",
        "-nostdlib",
        "-xc",
        "-",
        "-xnone",
        *flags,
        "-o",
        path,
        input=source,
    )
    return path


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    return shared_object(tmp_path_factory.mktemp("audit") / "empty.so").read_bytes()


@pytest.fixture
def wheel(audit, empty, tmp_path):
    """Makes a sound wheel but for `changes`, in which `None` removes a file."""

    def make(changes=None, tag=TAG):
        files = dict.fromkeys(audit.BINARIES, empty) | {
            PLAN: json.dumps({"plugins": [{"file": name} for name in audit.PLUGINS]}),
            "alcoll-1.dist-info/WHEEL": f"Tag: {TAG}\n",
        }
        for licence in audit.LICENCES:
            files[f"{LICENCES}/{licence.relative_to(ROOT)}"] = licence.read_bytes()
        path = tmp_path / f"alcoll-1-{tag}.whl"
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in (files | (changes or {})).items():
                if data is not None:
                    archive.writestr(name, data)
        return path

    return make


def user_of(folder, soname, version):
    """A shared object that calls a function of that version in a library of that name."""
    (folder / "map").write_text(f"{version} {{ global: f; }};")
    flags = f"-Wl,-soname={soname},--version-script={folder}/map"
    library = shared_object(folder / "library.so", "void f(void) {}", flags)
    return shared_object(folder / "user.so", CALLER, library).read_bytes()


@pytest.mark.parametrize(
    ("soname", "promised", "newer"),
    [
        ("libc.so.6", "GLIBC_2.28", "GLIBC_2.29"),
        ("libc.so.6", "GLIBC_2.3.4", "GLIBC_ABI_DT_RELR"),
        ("libstdc++.so.6", "GLIBCXX_3.4.24", "GLIBCXX_3.4.26"),
        ("libstdc++.so.6", "CXXABI_1.3.9", "CXXABI_1.3.13"),
        ("libgcc_s.so.1", "GCC_7.0.0", "GCC_12.0.0"),
    ],
)
def test_a_plugin_that_is_too_new_for_the_tag(audit, wheel, tmp_path, soname, promised, newer):
    assert list(audit.faults(wheel({NCCL: user_of(tmp_path, soname, promised)}))) == []
    [fault] = audit.faults(wheel({NCCL: user_of(tmp_path, soname, newer)}))
    assert fault.startswith(f"{NCCL} needs {newer},")


def test_only_its_own_plugin_may_need_a_vendors_library(audit, wheel, tmp_path):
    user = user_of(tmp_path, "libnccl.so.2", "NCCL_99")
    assert list(audit.faults(wheel({NCCL: user}))) == []
    assert list(audit.faults(wheel({EXTENSION: user}))) == [f"{EXTENSION} needs libnccl.so.2"]


def test_a_function_that_the_old_glibc_left_undefined(audit, wheel, tmp_path):
    source = "void gettid(void), Py_Exit(void); void g(void) { gettid(); Py_Exit(); }"
    [fault] = audit.faults(wheel({EXTENSION: shared_object(tmp_path / "a", source).read_bytes()}))
    assert "uses gettid" in fault


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
@pytest.mark.parametrize("folder", ["/home/me/nccl/lib", "lib"])
def test_an_rpath_that_does_not_move_with_the_wheel(audit, wheel, tmp_path, tags, folder):
    plugin = shared_object(tmp_path / "a", "", f"-Wl,{tags},-rpath=$ORIGIN/..:{folder}")
    found = audit.faults(wheel({NCCL: plugin.read_bytes()}))
    assert list(found) == [f"{NCCL} has the rpath {folder!r}"]


def test_wrong_contents(audit, wheel, empty):
    aarch64 = empty[:18] + (183).to_bytes(2, "little") + empty[20:]
    for changes, complaint in [
        ({NCCL: aarch64}, "is for EM_AARCH64"),
        ({NCCL: None}, f"it lacks {NCCL}"),
        ({PLAN: None}, f"it lacks {PLAN}"),
        ({"alcoll.libs/nccl.bin": empty}, "it bundles alcoll.libs/nccl.bin"),
        ({f"{LICENCES}/licenses/nvidia-cuda.txt": None}, "lacks the checkout's licenses/nvidia"),
        ({f"{LICENCES}/licenses/crates.txt": "older"}, "lacks the checkout's licenses/crates"),
        ({EXTENSION: empty + f"at{ROOT}/rust/a.rs".encode()}, f"{EXTENSION} names {ROOT}"),
        ({NCCL: empty + f"{ENVS}/cuda/include".encode()}, f"{NCCL} names "),
        ({"alcoll/sbom.json": f"path+file://{ROOT}/rust/python"}, "sbom.json names"),
        ({"alcoll/ballast": os.urandom(20_000_000)}, "the limit is 20,000,000"),
        ({"alcoll-1.dist-info/WHEEL": "Tag: cp311-abi3-linux_x86_64"}, "the one tag"),
    ]:
        [fault] = audit.faults(wheel(changes))
        assert complaint in fault
    [fault] = audit.faults(wheel(tag="cp311-abi3-manylinux_2_17_x86_64"))
    assert "the one tag" in fault


@pytest.mark.parametrize("text", ["/opt/mpi", "found at /opt/mpi (PATH)", "--sysroot=/opt/mpi"])
def test_a_path_in_the_plan(audit, wheel, text):
    plan = {"plugins": [{"file": name, "libraries": [text]} for name in audit.PLUGINS]}
    assert list(audit.faults(wheel({PLAN: json.dumps(plan)}))) == ["plan.json names /opt/mpi"]


@pytest.mark.slow
@pytest.mark.parametrize("portable", ["on", "off"])
def test_only_a_portable_build_names_no_folder(audit, wheel, tmp_path, portable):
    # Debug information has the folder of every source and header.
    env = environment("openmpi", ALCOLL_PORTABLE=portable, CFLAGS="-g")
    built = build(tmp_path / "out", env)
    plugin = built.plugin("mpi-openmpi")
    assert not dynamic(plugin, "RPATH", "RUNPATH")
    changes = {f"alcoll/plugins/{plugin.name}": plugin.read_bytes(), PLAN: json.dumps(built.plan)}
    naming = {fault.split()[0] for fault in audit.faults(wheel(changes)) if " names " in fault}
    assert naming == (set() if portable == "on" else {*changes, "plan.json"})


@pytest.mark.parametrize(("changes", "status"), [({}, 0), ({NCCL: None}, 1)])
def test_the_command_fails_on_a_fault(wheel, changes, status):
    command = [sys.executable, RELEASE / "audit.py", wheel(changes)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "it lacks" in done.stderr) == (status, bool(status))
