"""MPI's launchers, and the plugin that each needs."""

import contextlib
import os
import re
import shutil
import time
from pathlib import Path
from typing import Any

from alcoll._cli.doctor.child import Child

# What each plugin's launchers print for --version.
_BANNERS = {"mpi-openmpi": r"Open ?MPI|OpenRTE", "mpi-mpich": r"HYDRA|Intel\(R\) MPI|MVAPICH"}


def on_path() -> str | None:
    return shutil.which("mpiexec") or shutil.which("mpirun")


def prefix_of(launcher: str) -> str:
    return os.path.dirname(os.path.dirname(os.path.realpath(launcher)))


def plugin_for(launcher: str, timeout: float) -> str | None:
    out = err = ""
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        _, out, err = Child(stack, [launcher, "--version"]).finish(time.monotonic() + timeout)
    return next((name for name, words in _BANNERS.items() if re.search(words, out + err)), None)


def beside(name: str, plugin: dict[str, Any], timeout: float) -> str | None:
    """The launcher that came with a plugin's library."""
    if name == "mpi-abi":
        name = "mpi-openmpi" if "Open MPI" in plugin["version"] else "mpi-mpich"
    [library] = plugin["libraries"]
    libs = [folder for folder in Path(library).parents if folder.name in ("lib", "lib64")]
    # Debian's plain `mpiexec` may be of either family.
    programs = (name.replace("mpi-", "mpiexec."), "mpiexec")
    paths = (lib.with_name("bin") / program for lib in libs for program in programs)
    found = (str(path) for path in paths if path.exists())
    return next((path for path in found if plugin_for(path, timeout) == name), None)
