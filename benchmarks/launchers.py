"""The command and the environment that start each library's ranks."""

import importlib.util
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

MPIS = ("openmpi", "mpich", "impi")
PEERS = (*MPIS, "gloo")

ENVS = Path(__file__).resolve().parent.parent / ".envs"

# The MPIs allocate a temporary for each large call. This saves them its page faults.
_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}

# The ranks bind themselves, so that all libraries get one policy.
_OPTIONS = {
    "openmpi": ["--oversubscribe", "--bind-to", "none"],
    "mpich": ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"],
    "impi": ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"],
}

# Shared memory and loopback only.
_SETTINGS = {
    "openmpi": {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm",
    },
    "mpich": {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm"},
    "impi": {"I_MPI_FABRICS": "shm", "I_MPI_PIN": "off"},
    "gloo": {"GLOO_SOCKET_IFNAME": "lo"},
}

# Where reading is denied. Open MPI would try it for every message, and MPICH would abort.
_WITHOUT_READS = {"openmpi": {"OMPI_MCA_smsc": "^cma"}, "mpich": {"MPIR_CVAR_CH4_CMA_ENABLE": "0"}}

# For more ranks than cores.
_YIELDING = {
    "openmpi": {"OMPI_MCA_mpi_yield_when_idle": "1"},
    # MPICH's wheel gives up its core only when throttled, and never in its shared-memory
    # collectives. With MPIR_CVAR_POLLS_BEFORE_YIELD instead, calls take many times as long.
    "mpich": {
        "MPIR_CVAR_DEVICE_COLLECTIVES": "none",
        "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
        "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "16",
    },
    "impi": {"I_MPI_WAIT_MODE": "1"},
}


@dataclass(frozen=True)
class Team:
    """The ranks of one library."""

    library: str
    ranks: int
    traced: bool = False
    # With a value for ALCOLL_CHECK, an MPI is driven by alcoll's backend and not by mpi4py.
    check: str = ""
    # Whether the system refuses process_vm_readv to its ranks.
    denied: bool = False

    @property
    def caller(self) -> str:
        """Whose calls are timed."""
        return "alcoll" if self.check else self.library


def cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def missing(peer: str) -> str | None:
    """What must be installed before `peer` can run, if anything."""
    if peer == "gloo":
        return None if importlib.util.find_spec("torch") else "gloo needs torch"
    if (ENVS / peer / "bin/mpiexec").exists():
        return None
    return f"{peer} needs a virtual environment with mpi4py, numpy and mpiexec in {ENVS / peer}"


def command(team: Team, script: list[str]) -> list[str]:
    run = [sys.executable, "-m", "alcoll", "run", "--bind", "none", "-n"]
    if team.library not in MPIS:
        return [*run, str(team.ranks), sys.executable, *script]
    tools = ENVS / team.library / "bin"
    mpiexec = [str(tools / "mpiexec"), *_OPTIONS[team.library], "-n", str(team.ranks)]
    # `alcoll run` ends all that descends from it; a killed mpiexec leaves its ranks spinning.
    return [*run, "1", *mpiexec, str(tools / "python"), *script]


def environment(team: Team, scratch: Path) -> dict[str, str]:
    env = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    env |= {"TMPDIR": str(scratch), "BENCHMARK_PATH": json.dumps(sys.path)}
    if team.traced:
        env["ALCOLL_TRACE"] = str(scratch / "trace.json")
    if team.denied:
        env |= {"BENCHMARK_DENIED": "1"} | _WITHOUT_READS.get(team.library, {})
    if team.check:
        env["ALCOLL_CHECK"] = team.check
    if team.check and team.library in MPIS:
        env |= {"ALCOLL_BACKEND": "mpi", "ALCOLL_MPI_HOME": str(ENVS / team.library)}
    if team.library in PEERS:
        env |= _MALLOC | _SETTINGS[team.library]
    if team.library in MPIS:
        env["PATH"] = f"{ENVS / team.library / 'bin'}{os.pathsep}{env.get('PATH', os.defpath)}"
        if team.ranks > len(cpus()):
            env |= _YIELDING[team.library]
    return env
