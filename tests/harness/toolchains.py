"""The toolchains that the Makefile installs into .envs, and the settings that select them.

As a program, it runs a command with every installed one selected.
"""

import os
import platform
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVS = (ROOT / ".envs").resolve()

MPIS = ("openmpi", "mpich", "impi")
X86_ONLY = ("impi", "icpx", "oneccl", "oneccl-2022", "dpctl")

# Where the CMake of the test environment is.
PATH_WITH_CMAKE = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def is_installed(name):
    return (ENVS / name / ".ready").exists()


def need(*names):
    """Skips the test without these toolchains, or fails it in CI."""
    import pytest

    for name in names:
        if name in X86_ONLY and platform.machine() != "x86_64":
            pytest.skip(f"{name} exists only for x86-64")
        if not is_installed(name):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not in .envs")


def nvidia(wheel):
    [folder] = ENVS.glob(f"cuda/lib/python*/site-packages/nvidia/{wheel}")
    return folder


def on_sycl():
    """The variables under which a process has dpctl and the SYCL CPU device."""
    need("icpx", "oneccl", "dpctl")
    [packages] = ENVS.glob("oneccl/lib/python*/site-packages")
    return {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(packages)]),
        "PYTHONWARNINGS": "ignore:dpctl.tensor is deprecated",
        "OCL_ICD_VENDORS": str(ENVS / "dpctl/vendors"),
        "ONEAPI_DEVICE_SELECTOR": "opencl:cpu",
        # Each kernel is then compiled once for all ranks, and four times as fast.
        "SYCL_CACHE_PERSISTENT": "1",
        "SYCL_CACHE_DIR": str(ROOT / "target/sycl-cache"),
        "CL_CONFIG_USE_VECTORIZER": "False",
    }


def selecting(*names):
    """The variables that demand these toolchains. "nccl" is in the environment of "cuda"."""
    settings = {}
    if mpis := [str(ENVS / name) for name in names if name in MPIS]:
        settings |= {"ALCOLL_MPI": "on", "ALCOLL_MPI_HOME": os.pathsep.join(mpis)}
    if "cuda" in names:
        settings |= {"ALCOLL_CUDA": "on", "ALCOLL_CUDA_HOME": str(nvidia("cu13"))}
    if "nccl" in names:
        settings |= {"ALCOLL_NCCL": "on", "ALCOLL_NCCL_HOME": str(nvidia("nccl"))}
    if "icpx" in names:
        settings |= {"ALCOLL_SYCL": "on", "CMPLR_ROOT": str(ENVS / "icpx")}
    if "oneccl" in names:
        settings |= {"ALCOLL_ONECCL": "on", "ALCOLL_ONECCL_HOME": str(ENVS / "oneccl")}
    return settings


if __name__ == "__main__":
    present = []
    for name in (*MPIS, "cuda", "icpx", "oneccl"):
        if is_installed(name):
            present += [name, "nccl"] if name == "cuda" else [name]
        else:
            print(f"Building without {name}, which is not in .envs", flush=True)
    os.execvpe(
        sys.argv[1], sys.argv[1:], os.environ | selecting(*present) | {"PATH": PATH_WITH_CMAKE}
    )
