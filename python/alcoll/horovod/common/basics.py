"""Starting and ending, a rank's place, and what the installation can do."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

from alcoll import _native
from alcoll._plan import build_info
from alcoll.horovod import _environment, _job, _mpi4py
from alcoll.horovod._timeline import start_timeline as start_timeline
from alcoll.horovod._timeline import stop_timeline as stop_timeline
from alcoll.horovod.common import process_sets as _sets
from alcoll.horovod.common.exceptions import HorovodInternalError
from alcoll.horovod.common.process_sets import ProcessSet

Average, Sum, Adasum, Min, Max, Product = range(6)
_OPS = {Average: "avg", Sum: "sum", Adasum: "adasum", Min: "min", Max: "max", Product: "prod"}


def op_name(op: int | None, average: bool | None = None) -> str:
    """alcoll's name for it."""
    if average is not None:
        if op is not None:
            raise ValueError("The op parameter supersedes average. Pass only one of them.")
        message = "Parameter `average` has been replaced with `op`: pass op=hvd.Average or hvd.Sum."
        warnings.warn(message, DeprecationWarning, stacklevel=4)
        return "avg" if average else "sum"
    try:
        return "avg" if op is None else _OPS[op]
    except (KeyError, TypeError):
        raise HorovodInternalError(
            f"op must be hvd.Average, Sum, Adasum, Min, Max or Product, not {op!r}"
        ) from None


def init(
    comm: Sequence[int] | Any = None, process_sets: Sequence[ProcessSet] | str | None = None
) -> None:
    """Join the job, and wait for all its processes. A repeat does nothing.

    `comm` lists the job's ranks that are to be Horovod's, or is an mpi4py communicator of them.
    `process_sets` are registered, and "dynamic" in their place allows `add_process_set`.
    """
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise ValueError(f"process_sets must be a list or 'dynamic', not {process_sets!r}")
        os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"
        process_sets = None
    sets = list(process_sets or ())
    mpi_comm = comm if _sets.is_communicator(comm) else None
    subset = None if comm is None or mpi_comm is not None else _sets.rank_list(comm) or None
    if mpi_comm is None and any(each.ranks is None for each in sets):
        raise NotImplementedError(
            "process sets of MPI communicators need one for all ranks too: pass comm= to init."
        )
    ranks = [_ranks_of(each, mpi_comm) for each in sets]
    if _job.job is None:
        _environment.apply()
        _sets.forget()
        with _job.internal_errors():
            _start(mpi_comm, subset, sets, ranks)
        _sets.global_process_set.mpi_comm = mpi_comm
    known = {tuple(members): number for number, members in _job.current().sets.items()}
    for each, members in zip(sets, ranks, strict=True):
        if tuple(members) not in known:
            raise ValueError(f"Horovod is running without {each}. Call hvd.shutdown() first.")
        each.ranks = members
        _sets.register(each, known[tuple(members)])


def _ranks_of(process_set: ProcessSet, whole: Any) -> list[int]:
    if process_set.mpi_comm is None or whole is None:
        return list(process_set.ranks or ())
    return sorted(process_set.mpi_comm.Get_group().Translate_ranks(None, whole.Get_group()))


def _start(
    mpi_comm: Any, subset: list[int] | None, sets: list[ProcessSet], ranks: list[list[int]]
) -> None:
    _native.init(comm=mpi_comm)
    _mpi4py.start_when_imported()
    if subset:
        _sets.check_ranks(subset, _native.size())
    size = len(subset) if subset else _native.size()
    registered: list[list[int]] = []
    for index, (each, ours) in enumerate(zip(sets, ranks, strict=True)):
        _sets.check_ranks(ours, size)
        # One `Split` makes several communicators, of which a rank knows only its own.
        parts = [ours] if each.mpi_comm is None else _native.allgather_object(ours)
        if len(ours) == size or any(part in registered for part in parts):
            raise ValueError(f"process_sets entry number {index} is a duplicate: {each}")
        registered += map(list, dict.fromkeys(map(tuple, parts)))
    _job.start(subset, registered)


def shutdown() -> None:
    """Finish this rank's async calls, and leave the job."""
    if _job.job is not None:
        with _job.internal_errors():
            _job.stop()


def is_initialized() -> bool:
    return _job.job is not None


def rank() -> int:
    return _job.current().rank()


def size() -> int:
    return _job.current().size()


def local_rank() -> int:
    """This process's number among those on its host."""
    job = _job.current()
    return job.places[job.rank()].local_rank if job.subset and job.places else _native.local_rank()


def local_size() -> int:
    job = _job.current()
    if not (job.subset and job.places):
        return _native.local_size()
    return sum(place.host == job.places[job.rank()].host for place in job.places)


def _local_ranks() -> list[int]:
    """Every rank's. Between worlds they are not known, and hosts are taken to be alike."""
    job = _job.current()
    known = [place.local_rank for place in job.places]
    return known or [each % local_size() for each in range(job.size())]


def cross_rank() -> int:
    """This process's number among those with its local rank."""
    return _local_ranks()[: rank()].count(local_rank())


def cross_size() -> int:
    """The number of hosts that have a process with this one's local rank."""
    return _local_ranks().count(local_rank())


def is_homogeneous() -> bool:
    """Whether all hosts have the same number of ranks."""
    return len(set(Counter(_local_ranks()).values())) == 1


def _is_built(component: str) -> bool:
    return bool(build_info()["components"][component]["enabled"])


def mpi_built() -> bool:
    return _is_built("mpi")


def gloo_built() -> bool:
    """Always true: the backends `shm` and `tcp` have Gloo's part, of needing no MPI."""
    return True


def nccl_built() -> int:
    """NCCL's version code, or 0."""
    nccl = build_info()["components"]["nccl"]
    return int(nccl["details"]["version code"]) if nccl["enabled"] else 0


def cuda_built() -> bool:
    return _is_built("cuda")


def ccl_built() -> bool:
    return _is_built("oneccl")


def ddl_built() -> bool:
    return False


def rocm_built() -> bool:
    return False


def _properties() -> dict[str, Any]:
    world = _native.Groups.running() if _job.job else None
    return _native.properties(world) if world else {}


def mpi_enabled() -> bool:
    """Whether a job runs whose processes are an MPI's, whichever backend moves its data."""
    return is_initialized() and (_properties().get("backend") == "mpi" or _mpi4py.sees_the_job())


def gloo_enabled() -> bool:
    """Whether a job runs that has no MPI."""
    return is_initialized() and not mpi_enabled()


def mpi_threads_supported() -> bool:
    """Whether the program may use MPI beside the collectives."""
    if size() > 1 and not mpi_enabled():
        raise ValueError(
            "Horovod MPI is not enabled. Start the job with mpirun or horovodrun --mpi."
        )
    return bool(_properties().get("allows_threads", True))
