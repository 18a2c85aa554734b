"""The backends under test. A new entry here puts a backend through the whole suite."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass

from harness.seccomp import deny_direct_reads
from harness.toolchains import ENVS


def alcoll_run(size):
    return [sys.executable, "-m", "alcoll", "run", "-n", str(size)]


@dataclass(frozen=True)
class Backend:
    env: dict[str, str]
    # The words before a rank's command, for a number of ranks.
    launcher: Callable[[int], list[str]] = alcoll_run
    # Runs in each rank before `alcoll.init()`.
    prepare: Callable[[], None] = lambda: None
    # What start-up must log, to show that the ranks run what the entry stands for.
    logs: str = ""
    # A variant that differs only in how bulk data moves runs only those tests, at these sizes.
    bulk_only: tuple[int, ...] | None = None
    # The toolchain that it needs. Such a backend is left out of the quick tests.
    needs: str | None = None
    # The most ranks worth the time, unless a test has no smaller size.
    most: int = sys.maxsize

    def sizes(self, wanted, bulk):
        if self.bulk_only is not None:
            return [size for size in wanted if bulk and size in self.bulk_only]
        return [size for size in wanted if size <= max(self.most, min(wanted))]


def mpi(name, options, env, **more):
    """Backend mpi under one library's mpiexec, on shared memory and loopback only."""
    return Backend(
        {"ALCOLL_BACKEND": "mpi", "PATH": f"{ENVS / name / 'bin'}:{os.environ['PATH']}"} | env,
        launcher=lambda size: [ENVS / name / "bin/mpiexec", *options, "-n", str(size)],
        logs=f'runs on ["{ENVS / name}/',
        needs=name,
        **more,
    )


HYDRA = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]

BACKENDS = {
    "shm": Backend({"ALCOLL_BACKEND": "shm"}),
    "shm-denied": Backend(
        {"ALCOLL_BACKEND": "shm"},
        prepare=deny_direct_reads,
        logs="direct reads are denied",
        bulk_only=(2, 3, 7),
    ),
    "openmpi": mpi(
        "openmpi",
        ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
        {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"},
    ),
    "mpich": mpi(
        "mpich", HYDRA, {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm"}, most=3
    ),
    "impi": mpi("impi", HYDRA, {"I_MPI_FABRICS": "shm", "I_MPI_PIN": "off"}, most=3),
}
