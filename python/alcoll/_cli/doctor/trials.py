"""Proves each backend by an allreduce on two ranks: a library that loads may still not work."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from alcoll._cli.doctor.child import Child, describe_failure, python
from alcoll._cli.doctor.rank import PROOF

Facts = dict[str, Any]

_RANK = "from alcoll._cli.doctor import rank; rank.main(*sys.argv[1:])"
_LAUNCH = "from alcoll import _native; sys.exit(_native.run_job(2, sys.argv[1:]))"

# Debian's plain `mpiexec` may be of either family.
_MPIEXECS = {"mpi-openmpi": "mpiexec.openmpi", "mpi-mpich": "mpiexec.mpich", "mpi-abi": "mpiexec"}

# These are meant for the user's own job, whose hosts and files a trial must leave alone.
_HIDDEN = re.compile(
    r"SLURM_|PBS_|LSB_|PE_HOSTFILE|(I_MPI_)?HYDRA_HOST_FILE|MASTER_|ALCOLL_(BACKEND|JOB_ID|TRACE)$"
)
# Every mpiexec then starts two ranks here with no ssh, as root and on one core too.
_LOCAL = {
    "HYDRA_LAUNCHER": "fork",
    "I_MPI_HYDRA_BOOTSTRAP": "fork",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


class _Trial(NamedTuple):
    # That of the plugin for an MPI, and else of the backend.
    name: str
    # None if it cannot be tried, for the reason in `detail`.
    command: list[str] | None
    detail: str = ""
    mpiexec: str | None = None


def run(plugins: Facts, mpiexec: Facts | None, is_in_job: bool, timeout: float) -> Facts:
    """By name: whether it `works`, or None if it was not tried, a `detail`, and its `mpiexec`."""
    env = {name: value for name, value in os.environ.items() if not _HIDDEN.match(name)}
    outcomes: Facts = {}
    # One at a time, since ranks spin.
    for name, command, detail, launcher in _trials(plugins, mpiexec):
        if is_in_job or command is None:
            detail = "doctor runs as a rank of a job" if is_in_job else detail
            outcomes[name] = {"works": None, "detail": detail}
        else:
            failure = _failure(command, env | _LOCAL, timeout)
            outcomes[name] = {"works": not failure, "detail": failure or detail}
        outcomes[name]["mpiexec"] = launcher
    return outcomes


def _failure(command: list[str], env: dict[str, str], timeout: float) -> str | None:
    with contextlib.ExitStack() as stack:
        try:
            status, out, err = Child(stack, command, env).finish(time.monotonic() + timeout)
        except OSError as error:
            return f"did not start: {error}"
    if status == 0 and out.count(PROOF) == 2:
        return None
    return describe_failure(status, err or out)


def _trials(plugins: Facts, mpiexec: Facts | None) -> Iterator[_Trial]:
    def here(backend: str, gpus: int = 0, detail: str = "") -> _Trial:
        return _Trial(backend, python(_LAUNCH, *python(_RANK, backend, str(gpus))), detail)

    loaded = {name: plugin for name, plugin in plugins.items() if plugin["loads"]}
    yield here("shm")
    yield here("tcp", detail="over loopback")
    for name in filter(loaded.__contains__, _MPIEXECS):
        [library] = loaded[name]["libraries"]
        is_on_path = mpiexec and mpiexec["plugin"] == name
        launcher = mpiexec["path"] if mpiexec and is_on_path else _beside(library, name)
        if launcher is None:
            yield _Trial(name, None, f"there is no mpiexec for {library}")
        else:
            # Otherwise the same MPI's native library would be chosen.
            rank = python(_RANK, "mpi", "0", *[library] * (name == "mpi-abi"))
            command = [launcher, "-host", "localhost", "-n", "2", *rank]
            yield _Trial(name, command, f"under {launcher}", launcher)
    if "oneccl" in loaded:
        yield here("oneccl", detail="on host memory")
    if gpus := len(loaded.get("cuda", {}).get("devices") or []):
        yield here("host-transfer", gpus, "on CUDA memory")
        if "nccl" in loaded:
            yield here("nccl", gpus) if gpus > 1 else _Trial("nccl", None, "it needs two GPUs")


def _beside(library: str, plugin: str) -> str | None:
    libs = (folder for folder in Path(library).parents if folder.name in ("lib", "lib64"))
    bins = (lib.with_name("bin") for lib in libs)
    paths = (folder / name for folder in bins for name in (_MPIEXECS[plugin], "mpiexec"))
    return next((str(path) for path in paths if path.exists()), None)
