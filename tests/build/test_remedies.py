"""Remedies suit the installation at hand. remedies.py runs them with the real installers."""

import json
import os
import re
import subprocess
import sys

import pytest
from harness.building import driver_double
from harness.installed import Copy
from harness.toolchains import ROOT

PIP = ["-m", "pip", "install"]
ANEW = ["--force-reinstall", "--no-deps", "--no-cache-dir"]
REBUILD = "Do so:\n  ALCOLL_MPI_HOME= MPICC= ALCOLL_MPI=on pip install ."


def add_wheel(copy, name, version="1.0", **files):
    record = copy.folder / f"{name}-{version}.dist-info"
    record.mkdir()
    for file, text in files.items():
        (record / file).write_text(text)


def localized(copy, text):
    """What a shell makes of the command: each step's settings, program and arguments."""
    program = "import sys, alcoll; sys.executable = 'py thon'\n"
    program += "print(alcoll._native.localize_remedy(sys.argv[1]))"
    sentence, command = copy.python("-c", program, text).stdout.splitlines()
    (copy.folder / "bin").mkdir(exist_ok=True)
    for name in ("py thon", "uv"):
        (copy.folder / "bin" / name).write_text(
            f"#!{sys.executable} -S\nimport json, os, sys\n"
            "own = {k: v for k, v in os.environ.items() if k.startswith(('ALCOLL', 'MPI'))}\n"
            "print(json.dumps([own, os.path.basename(sys.argv[0]), *sys.argv[1:]]))"
        )
        (copy.folder / "bin" / name).chmod(0o755)
    printed = subprocess.check_output(["/bin/sh", "-c", command], env={"PATH": copy.folder / "bin"})
    return sentence, [json.loads(line) for line in printed.splitlines()]


@pytest.fixture
def copy(tmp_path):
    copy = Copy(tmp_path)
    copy.plan |= {"settings": {}, "source": None}
    copy.save()
    return copy


def test_a_rebuild_keeps_the_other_settings_and_they_stay_text(copy):
    kept = {"ALCOLL_CUDA_HOME": "/a b/$(exit)'", "ALCOLL_SYCL": "off"}
    copy.plan["settings"] = kept | {"ALCOLL_MPI": "off", "ALCOLL_MPI_HOME": "/old"}
    copy.plan["source"] = str(ROOT)
    copy.save()
    settings = kept | {"ALCOLL_MPI": "on", "ALCOLL_MPI_HOME": ""}
    assert localized(copy, REBUILD) == ("Do so:", [[settings, "py thon", *PIP, *ANEW, str(ROOT)]])


@pytest.mark.parametrize(
    ("direct", "expected"),
    [
        (None, ["--no-binary", "alcoll", "alcoll==1.0"]),
        ({"url": f"file://{ROOT}", "dir_info": {}}, [str(ROOT)]),
        ({"url": f"file://{ROOT}", "dir_info": {"editable": True}}, ["--editable", str(ROOT)]),
        ({"url": "file:///a%20b/alcoll-1.0.tar.gz"}, ["file:///a%20b/alcoll-1.0.tar.gz"]),
        ({"url": "ssh://h/r", "vcs_info": {"vcs": "git", "commit_id": "c0"}}, ["git+ssh://h/r@c0"]),
        # Neither has a source, and an index's alcoll would be other code.
        ({"url": "file:///gone", "dir_info": {}}, ["."]),
        ({"url": "https://h/alcoll-1.0-cp311-abi3-linux_x86_64.whl"}, ["."]),
    ],
)
def test_a_rebuild_starts_from_what_was_installed(copy, direct, expected):
    add_wheel(copy, "alcoll", **{"direct_url.json": json.dumps(direct)} if direct else {})
    sentence, [step] = localized(copy, REBUILD)
    assert step[2:] == [*PIP, *ANEW, *expected]
    assert ("in a checkout" in sentence) == (expected == ["."])


def test_an_environment_of_uv_has_no_pip(copy):
    add_wheel(copy, "alcoll", INSTALLER="uv")
    _, steps = localized(copy, "Do so:\n  pip install 'x>=1' && pip install alcoll")
    uv = [{}, "uv", "pip", "install", "--python", "py thon"]
    assert steps == [[*uv, "x>=1"], [*uv, "--reinstall", "--no-deps", "--no-cache", "alcoll==1.0"]]


def test_a_wheel_that_came_after_the_build_is_not_overwritten(copy):
    remedy = "Install one:\n  pip install nvidia-nccl-cu12 && ALCOLL_NCCL=on pip install ."
    copy.plan["components"]["nccl"]["remedy"] = remedy
    copy.save()
    program = "import alcoll; print(alcoll._native.remedy_for('nccl'))"
    assert "nvidia-nccl-cu12" in copy.python("-c", program).stdout
    add_wheel(copy, "nvidia_nccl_cu13")
    printed = copy.python("-c", program).stdout
    assert "nvidia-nccl" not in printed and "ALCOLL_NCCL=on" in printed


@pytest.mark.parametrize(
    ("soname", "wheel", "expected"),
    [
        ("libnccl.so.2", None, "install nvidia-nccl-cu13"),
        ("libnccl.so.2", ("nvidia_cuda_runtime_cu12", "12.4.1"), "install nvidia-nccl-cu12"),
        ("libnccl.so.2", ("nvidia_nccl_cu12", "2.21.5"), "--no-deps nvidia-nccl-cu12==2.21.5"),
        ("libcudart.so.13", None, "install 'nvidia-cuda-runtime==13.*'"),
        ("libcudart.so.12", ("nvidia_cuda_runtime", "13.0"), "install nvidia-cuda-runtime-cu12"),
    ],
)
def test_a_missing_library_is_that_of_the_environments_cuda(copy, soname, wheel, expected):
    copy.plan["components"]["cuda"]["version"] = "13.0.88"
    vendor = copy.compile("vendor", "", f"-Wl,-soname,{soname}")
    copy.add_double("double", "", "-Wl,--no-as-needed", vendor)
    if wheel:
        add_wheel(copy, *wheel)
    error = copy.python("-c", "import alcoll; alcoll._native.inspect_plugin('double')").stderr
    if f"{soname}: cannot open" not in error:
        pytest.skip(f"this machine has {soname} of its own")
    assert error.endswith(f"{expected}\n")


def device_problem(copy, path):
    program = "import alcoll; print(alcoll._native.inspect_plugin('cuda')['device_problem'])"
    return copy.python("-c", program, LD_LIBRARY_PATH=path).stdout


def test_an_old_driver_is_not_mended_by_a_build_if_the_framework_needs_a_new_one(tmp_path):
    copy, driver = Copy(tmp_path, "cuda"), driver_double(tmp_path / "driver", 12080)
    assert "ALCOLL_CUDA_MAJOR=12" in device_problem(copy, driver)
    add_wheel(copy, "nvidia_cuda_runtime", "13.0.96")
    assert device_problem(copy, driver).endswith("wheels for CUDA 13 need too.\n")


def test_the_remedy_for_a_stub_leaves_the_other_folders(tmp_path):
    copy = Copy(tmp_path, "cuda")
    stubs, driver = driver_double(tmp_path / "stubs"), driver_double(tmp_path / "a b", 12080)
    problem = device_problem(copy, os.pathsep.join(["/first", str(stubs), str(driver)]))
    [command] = re.findall(r"stub library.*:\n  (.*)", problem)
    path = subprocess.check_output(f'{command}; printf %s "$LD_LIBRARY_PATH"', shell=True)
    assert path.decode() == f"/first:{driver}"
    assert "supports CUDA up to 12.8" in device_problem(copy, path)
