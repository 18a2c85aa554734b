"""Under an MPI launcher Horovod starts MPI, and programs that use mpi4py beside it count on that.

On one host alcoll needs no MPI, so it is started only for such a program.
"""

import atexit
import os
import sys

from alcoll import _exits, _native
from alcoll._imports import after_import

# Open MPI's, PMIx's and PMI's. Only a launcher's own children have them.
_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_SIZE")


def sees_the_job() -> bool:
    """Whether MPI_COMM_WORLD has the job's processes."""
    is_started_by_other = _native.identity()["launcher"] in ("alcoll run", "torchrun")
    return any(name in os.environ for name in _VARIABLES) and not is_started_by_other


def start_when_imported() -> None:
    if sees_the_job() or _native.size() == 1:
        after_import("mpi4py.MPI", _start)


def _start() -> None:
    """For a program that has set `mpi4py.rc.initialize = False`."""
    mpi = sys.modules["mpi4py.MPI"]
    if not mpi.Is_initialized():
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
        atexit.register(_finalize)


def _finalize() -> None:
    # It waits for all ranks. Without it, the launcher ends those that wait for one that has failed.
    mpi = sys.modules["mpi4py.MPI"]
    if not (mpi.Is_finalized() or _exits.is_failing()):
        mpi.Finalize()
