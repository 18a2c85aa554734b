"""Which compiler and header wheels a build needs. The planner says what is installed already."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

from alcoll_target import cuda_framework

ROOT = Path(__file__).parents[2]

COMPONENTS = ("CUDA", "NCCL", "MPI", "SYCL", "ONECCL")
# The dependency groups of the compiler and of NCCL, for each major version of CUDA.
NVIDIA_GROUPS = {"12": ("nvrtc", "nccl-cu12"), "13": ("nvcc", "nccl")}
DEFAULT_MAJOR = "13"


def missing_tools() -> list[str]:
    if _switch("PREFIXES"):
        return []
    return [*_nvidia(), *_mpi(), *_cmake()]


def _nvidia() -> list[str]:
    if _switch("CUDA") == "off":
        return []
    framework = cuda_framework()
    target = _switch("CUDA_MAJOR") or (str(framework.cuda) if framework else None)
    if not (target or "on" in (_switch("CUDA"), _switch("NCCL")) or _has_path("NCCL")):
        return []

    cuda = _verdict("CUDA")
    major = (cuda.get("version") or "").partition(".")[0]
    # The planner falls back on a toolkit that is older than the target, and loses NCCL with it.
    is_fallback = target in NVIDIA_GROUPS and major not in ("", target) and not _has_path("CUDA")
    has_toolkit = cuda["enabled"] and not is_fallback
    if not has_toolkit:
        driver = re.search(r"up to CUDA (\d+)", cuda.get("details", {}).get("driver", ""))
        major = target or ("12" if driver and driver[1] == "12" else DEFAULT_MAJOR)
    if major not in NVIDIA_GROUPS:
        return []
    compiler, nccl = map(_pinned, NVIDIA_GROUPS[major])

    if _switch("NCCL") == "off" or _has_path("NCCL"):
        lacks_nccl = False
    elif has_toolkit:
        is_wanted = target or _switch("NCCL") == "on"
        lacks_nccl = bool(is_wanted) and not _verdict("NCCL", "CUDA")["enabled"]
    else:
        # The planner judges an NCCL only beside a toolkit.
        lacks_nccl = not (framework and framework.nccl and str(framework.cuda) == major)
    return ([] if has_toolkit else compiler) + (nccl if lacks_nccl else [])


def _mpi() -> list[str]:
    """One wheel at most, since they share their files. Only its headers are used."""
    if _switch("MPI") != "on":
        return []
    mpi = _verdict("MPI")
    for attempt in mpi.get("tried", []):
        if runtime := re.fullmatch(r"it has (\S+) but no mpi\.h", attempt["rejected"] or ""):
            family = "mpich" if runtime[1].endswith(".so.12") else "openmpi"
            if f"mpi-{family}" not in mpi["details"]:
                return _pinned(family)
    return [] if mpi["enabled"] else _pinned("mpich")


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
    return (component == "CUDA" and bool(os.environ.get("CUDACXX"))) or any(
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


def _pinned(group: str) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    return list(project["dependency-groups"][group])
