"""Which compiler and header wheels a build needs. The planner says what is installed already."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]

COMPONENTS = ("CUDA", "NCCL", "MPI", "SYCL", "ONECCL")
# The pinned nvcc makes code for no older driver.
DRIVER_NEEDED = 13000


def missing_tools() -> list[str]:
    return [*_nvidia(), *_mpi(), *_cmake()]


def _nvidia() -> list[str]:
    if _switch("CUDA") == "off":
        return []
    asked = "on" in (_switch("CUDA"), _switch("NCCL")) or _has_path("NCCL")
    if not asked and _driver_version() < DRIVER_NEEDED:
        return []
    nccl_is_open = _switch("NCCL") != "off" and not _has_path("NCCL")
    cuda = _verdict("CUDA")
    if not cuda["enabled"]:
        return _pinned("nvcc") + (_pinned("nccl") if nccl_is_open else [])
    if nccl_is_open and _switch("NCCL") == "on" and not _verdict("NCCL", "CUDA")["enabled"]:
        major = (cuda.get("version") or "").partition(".")[0]
        if major in ("12", "13"):
            return [pin.replace("-cu13", f"-cu{major}") for pin in _pinned("nccl")]
    return []


def _mpi() -> list[str]:
    return _pinned("mpich") if _switch("MPI") == "on" and not _verdict("MPI")["enabled"] else []


def _cmake() -> list[str]:
    """Goes by signs of oneAPI: a needless CMake costs less than compiling the planner to ask."""
    if _switch("SYCL") == _switch("ONECCL") == "off":
        return []
    prefixes = [sys.prefix, "/usr", "/usr/local", os.environ.get("CONDA_PREFIX", "")]
    prefixes += os.environ.get("CMAKE_PREFIX_PATH", "").split(os.pathsep)
    signs = [
        "on" in (_switch("SYCL"), _switch("ONECCL")),
        _has_path("ONECCL"),
        any(map(os.environ.get, ("ONEAPI_ROOT", "CCL_ROOT", "CMPLR_ROOT"))),
        "icpx" in os.environ.get("CXX", "") or "icx" in os.environ.get("CC", ""),
        shutil.which("icpx"),
        any(map(os.path.isdir, ("/opt/intel/oneapi", os.path.expanduser("~/intel/oneapi")))),
        any(os.path.isdir(f"{prefix}/include/oneapi/ccl") for prefix in prefixes if prefix),
    ]
    # It is run because the script of a CMake wheel is on PATH, but broken, under pip's isolation.
    works = any(signs) and _output([os.environ.get("CMAKE", "cmake"), "--version"]) is not None
    return _pinned("cmake") if any(signs) and not works else []


def _switch(component: str) -> str:
    return os.environ.get(f"ALCOLL_{component}", "").strip().lower()


def _has_path(component: str) -> bool:
    """Whether the user has said where it is. No wheel may then stand in for it."""
    return any(
        os.environ.get(f"{project}_{component}_{part}")
        for project in ("ALCOLL", "HOROVOD")
        for part in ("HOME", "INCLUDE", "LIB")
    )


def _verdict(component: str, *beside: str) -> dict[str, Any]:
    """The planner's entry for a component, with all but those `beside` it turned off."""
    others = [name for name in COMPONENTS if name not in (component, *beside)]
    hidden = tuple(f"{project}_{name}_" for project in ("ALCOLL", "HOROVOD") for name in others)
    env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    env |= {f"ALCOLL_{name}": "off" if name in others else "auto" for name in COMPONENTS}
    # As maturin sets it for the build.
    env["PYO3_PYTHON"] = sys.executable
    if not shutil.which("cargo"):
        # maturin installs Rust later. Until then only the user's word counts.
        return {"enabled": _has_path(component)}
    command = ["cargo", "run", "--quiet", "--package", "alcoll-build", "--", "plan", "--json"]
    plan = _output(command, env)
    if plan is None:
        # A bad setting is not mended by a download, and the build will explain it.
        return {"enabled": True}
    verdict: dict[str, Any] = json.loads(plan)["components"][component.lower()]
    return verdict


def _output(command: list[str], env: dict[str, str] | None = None) -> bytes | None:
    try:
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True)
    except OSError:
        return None
    return done.stdout if done.returncode == 0 else None


def _driver_version() -> int:
    """The newest CUDA that the driver supports; 0 with no driver, or with a stub for one."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return 0
    return 0 if failed else version.value


def _pinned(group: str) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    return list(project["dependency-groups"][group])
