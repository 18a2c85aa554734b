"""The build requirements that the PEP 517 front asks for."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from harness.building import BUILDER_CARGO, assume_absent, builder, driver_double, environment, run
from harness.installing import FRAMEWORKS, Target
from harness.toolchains import ENVS, ROOT, need, nvidia

pytestmark = pytest.mark.slow

GROUPS = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
NVIDIA = GROUPS["nvcc"] + GROUPS["nccl"]
COMPILER = {12: GROUPS["nvrtc"], 13: GROUPS["nvcc"]}
NCCL = {12: GROUPS["nccl-cu12"], 13: GROUPS["nccl"]}

HOOK = """
import json, sys
sys.path.insert(0, "build_support/pep517")
import maturin
print(json.dumps(maturin.get_requires_for_build_wheel(json.loads(sys.argv[1]))))
"""


def requirements(env, config=None, python=sys.executable):
    # The hook runs `cargo run`, which then has nothing to compile.
    builder()
    env = env | BUILDER_CARGO
    return json.loads(run(python, "-c", HOOK, json.dumps(config), env=env, cwd=ROOT))


@pytest.fixture
def target(tmp_path: Path) -> Target:
    """Unlike the tests' own environment, it has no CUDA torch."""
    target = Target(tmp_path / "env")
    maturin = Path(importlib.util.find_spec("maturin").origin).parent
    (target.site / "maturin").symlink_to(maturin)
    return target


def downloads(target: Target, **settings: object) -> list[str]:
    return requirements(target.environment(**settings), python=target.python)


def test_nothing_is_asked_for_where_nothing_is_wanted():
    assert requirements(environment()) == []


@pytest.mark.parametrize(
    ("cuda", "nccl", "expected"),
    [("ON", "auto", NVIDIA), ("auto", "on", NVIDIA), ("on", "off", GROUPS["nvcc"])],
)
def test_cuda_without_a_toolkit(target, cuda, nccl, expected):
    assume_absent("CUDA")
    assert downloads(target, ALCOLL_CUDA=cuda, ALCOLL_NCCL=nccl) == expected


# test_target.py has every pair.
@pytest.mark.parametrize(("name", "cuda"), list(zip(FRAMEWORKS, [13, 12] * 2, strict=True)))
def test_a_cuda_framework_brings_its_compiler(target: Target, name: str, cuda: int) -> None:
    assume_absent("CUDA")
    target.add_framework(name, cuda)
    assert downloads(target) == COMPILER[cuda] + NCCL[cuda]
    target.add(f"nvidia_nccl_cu{cuda}")
    assert downloads(target) == COMPILER[cuda]
    assert downloads(target, ALCOLL_CUDA="off") == []


def test_without_a_cuda_framework_even_a_driver_brings_nothing(target: Target) -> None:
    target.add_framework("torch", None)
    assert downloads(target, LD_LIBRARY_PATH=driver_double(target.prefix / "driver", 13000)) == []


def test_there_is_nothing_to_download_for_cuda_11(target: Target) -> None:
    target.add_framework("torch", 11)
    assert downloads(target) == []


def test_the_major_version_can_be_stated(target: Target) -> None:
    assume_absent("CUDA")
    assert downloads(target, ALCOLL_CUDA_MAJOR=12) == COMPILER[12] + NCCL[12]
    target.add_framework("torch", 13)
    target.add("nvidia_nccl_cu13")
    assert downloads(target, ALCOLL_CUDA_MAJOR=12) == COMPILER[12] + NCCL[12]


@pytest.mark.parametrize(("toolkit", "cuda"), [(12, 12), (12, 13), (13, 12), (13, 13)])
def test_a_toolkit_serves_a_framework_of_its_cuda(target: Target, toolkit: int, cuda: int) -> None:
    assume_absent("CUDA")
    home = target.prefix / "toolkit"
    files = {
        "bin/nvcc": f"#!/bin/sh\necho release {toolkit}.0",
        "include/cuda_runtime_api.h": "",
        "include/crt/host_config.h": "",
        "lib/libcudart_static.a": "",
    }
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    (home / "bin/nvcc").chmod(0o755)
    target.add_framework("torch", cuda)
    expected = [] if toolkit == cuda else COMPILER[cuda]
    assert downloads(target, CUDA_HOME=home) == expected + NCCL[cuda]
    assert downloads(target, ALCOLL_CUDA_HOME=home) == NCCL[toolkit]


def test_only_what_is_missing_is_asked_for(target):
    need("cuda")
    found = {"ALCOLL_CUDA": "on", "ALCOLL_NCCL": "on", "CUDA_HOME": nvidia("cu13")}
    assert downloads(target, **found, NCCL_HOME=nvidia("nccl")) == []
    assume_absent("CUDA")
    assert downloads(target, **found) == GROUPS["nccl"]


def test_a_wrong_path_is_not_papered_over(tmp_path):
    assert requirements(environment(ALCOLL_CUDA="on", ALCOLL_CUDA_HOME=tmp_path)) == []
    assert requirements(environment(ALCOLL_MPI="on", ALCOLL_MPI_HOME=tmp_path)) == []


def test_mpi_by_variable_or_config_setting():
    need("openmpi")
    assert requirements(environment(ALCOLL_MPI="on", MPI_HOME=ENVS / "openmpi")) == []
    assume_absent("MPI")
    assert requirements(environment(ALCOLL_MPI="auto")) == []
    assert requirements(environment(ALCOLL_MPI="on")) == GROUPS["mpich"]
    assert requirements(environment(), {"ALCOLL_MPI": "on"}) == GROUPS["mpich"]


def test_an_mpi_without_headers_gets_those_of_its_family(tmp_path):
    need("openmpi", "mpich")
    assume_absent("MPI")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libmpi.so.40").symlink_to(ENVS / "openmpi/lib/libmpi.so.40")
    for other, expected in [("mpich", GROUPS["openmpi"]), ("openmpi", [])]:
        env = environment(ALCOLL_MPI="on", MPI_HOME=f"{tmp_path}:{ENVS / other}")
        assert requirements(env) == expected


def test_without_a_framework_the_driver_decides(target):
    assume_absent("CUDA")
    folder = driver_double(target.prefix / "driver", 12080)
    (folder / "libcuda.so.1").rename(folder / "libcuda.so.570.86.15")
    (folder / "libcuda.so.1").symlink_to("libcuda.so.570.86.15")
    assert downloads(target, ALCOLL_NCCL="on", LD_LIBRARY_PATH=folder) == COMPILER[12] + NCCL[12]


def test_listed_prefixes_allow_no_download(target):
    target.add_framework("torch", 13)
    assert downloads(target, ALCOLL_PREFIXES=target.prefix, ALCOLL_MPI="on") == []


def test_cmake_where_oneapi_needs_it(tmp_path):
    env = environment("oneccl")
    assert requirements(env) == []
    broken = tmp_path / "cmake"
    broken.symlink_to(Path(shutil.which("false")))
    env["PATH"] = f"{tmp_path}:{env['PATH']}"
    assert requirements(env) == GROUPS["cmake"]
    assert requirements(env | {"ALCOLL_ONECCL": "off"}) == []


def test_maturin_takes_the_backend_for_its_own(tmp_path):
    env = {name: value for name, value in os.environ.items() if "MATURIN" not in name}
    maturin = Path(sys.executable).with_name("maturin")
    command = [maturin, "pep517", "write-dist-info", "--metadata-directory", tmp_path]
    command += ["--interpreter", sys.executable]
    printed = subprocess.check_output(command, cwd=ROOT, env=env, stderr=subprocess.STDOUT)
    assert b"Warning" not in printed


def test_without_maturin_the_backend_says_so(tmp_path):
    command = [Target(tmp_path).python, "-c", HOOK, "null"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.endswith("pip install maturin\n")
