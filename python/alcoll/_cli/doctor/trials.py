"""Proves each backend by an allreduce on two ranks: a library that loads may still not work."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from alcoll._cli.doctor import mpiexec
from alcoll._cli.doctor.child import Child, describe_failure, python
from alcoll._cli.doctor.rank import BUSY, PROOF

Facts = dict[str, Any]

_RANK = "from alcoll._cli.doctor import rank; rank.main(*sys.argv[1:])"
_LAUNCH = "from alcoll import _native; sys.exit(_native.run_job(2, sys.argv[1:]))"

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


def run(plugins: Facts, on_path: Facts | None, is_in_job: bool, timeout: float) -> Facts:
    """By name: whether it `works`, or None if it was not tried, with a `detail`."""
    outcomes: Facts = {}
    # One at a time, since ranks spin.
    for name, command, detail, launcher in _trials(plugins, on_path, timeout):
        outcomes[name] = {"works": None, "detail": detail, "mpiexec": launcher, "output": None}
        if is_in_job:
            outcomes[name]["detail"] = "doctor runs as a rank of a job"
        elif command:
            outcomes[name] |= _attempt(command, timeout)
    return outcomes


def _attempt(command: list[str], timeout: float) -> Facts:
    env = {name: value for name, value in os.environ.items() if not _HIDDEN.match(name)}
    with contextlib.ExitStack() as stack:
        try:
            child = Child(stack, command, env | _LOCAL)
        except OSError as error:
            return {"works": False, "detail": f"did not start: {error}"}
        status, out, err = child.finish(time.monotonic() + timeout)
    if status == 0 and out.count(PROOF) == 2:
        return {"works": True}
    if BUSY in err:
        return {"detail": BUSY}
    return {"works": False, "detail": describe_failure(status, err or out), "output": out + err}


def _trials(plugins: Facts, on_path: Facts | None, timeout: float) -> Iterator[_Trial]:
    def here(backend: str, gpus: int = 0, detail: str = "") -> _Trial:
        return _Trial(backend, python(_LAUNCH, *python(_RANK, backend, str(gpus))), detail)

    loaded = {name: plugin for name, plugin in plugins.items() if plugin["loads"]}
    yield here("shm")
    yield here("tcp", detail="over loopback")
    for name in (name for name in loaded if name.startswith("mpi-")):
        [library] = loaded[name]["libraries"]
        if on_path and on_path["plugin"] == name:
            launcher = on_path["path"]
        else:
            launcher = mpiexec.beside(name, loaded[name], timeout)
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
