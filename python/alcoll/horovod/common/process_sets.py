"""Process sets: groups of ranks that make collectives among themselves."""

import operator
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from alcoll.horovod import _job


class ProcessSet:
    """Ranks, or an mpi4py communicator. `init` or `add_process_set` makes it usable."""

    process_set_id: int | None = None
    ranks: list[int] | None = None
    mpi_comm: Any = None

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        if is_communicator(ranks_or_comm):
            self.mpi_comm = ranks_or_comm
        else:
            self.ranks = sorted(rank_list(ranks_or_comm))

    def size(self) -> int | None:
        """None for a set that is not registered."""
        if self.process_set_id is None:
            return None
        return len(_job.current().ranks_of(self.process_set_id))

    def rank(self) -> int | None:
        """This process's place in the set. A `root_rank` is not one of these, but a global rank."""
        if self.process_set_id is None:
            return None
        job = _job.current()
        ranks = job.ranks_of(self.process_set_id)
        if job.rank() not in ranks:
            raise ValueError("Process is not part of provided process set. Ask included() first.")
        return ranks.index(job.rank())

    def included(self) -> bool | None:
        return None if self.ranks is None else _job.current().rank() in self.ranks

    def __repr__(self) -> str:
        fields = f"process_set_id={self.process_set_id}, ranks={self.ranks}"
        return f"ProcessSet({fields}, mpi_comm={self.mpi_comm})"


class _GlobalProcessSet(ProcessSet):
    """Its ranks follow a regroup."""

    process_set_id = 0

    def __init__(self) -> None:
        pass

    @property
    def ranks(self) -> list[int]:  # type: ignore[override]
        return _job.job.ranks_of(0) if _job.job else []


global_process_set: ProcessSet = _GlobalProcessSet()

_registered: weakref.WeakSet[ProcessSet] = weakref.WeakSet()


def register(process_set: ProcessSet, number: int) -> None:
    process_set.process_set_id = number
    _registered.add(process_set)


def forget(number: int | None = None) -> None:
    """Of one set, or of all. Ids are used again, and would then mean other ranks."""
    for each in _registered:
        if number in (None, each.process_set_id):
            each.process_set_id = None


def is_communicator(thing: object) -> bool:
    return hasattr(thing, "Get_rank")


def rank_list(ranks: Any) -> list[int]:
    try:
        return [operator.index(rank) for rank in ranks]
    except TypeError:
        raise ValueError(
            f"expected a list of ranks or an mpi4py communicator, not {ranks!r}"
        ) from None


def check_ranks(ranks: list[int], size: int) -> None:
    if not ranks or len(set(ranks)) < len(ranks) or not all(0 <= rank < size for rank in ranks):
        raise ValueError(
            f"{ranks} is not a set of ranks. Name at least one, each once, from 0 to {size - 1}."
        )


def _check_dynamic() -> _job.Job:
    job = _job.current()
    if os.environ.get("HOROVOD_DYNAMIC_PROCESS_SETS", "0") in ("", "0"):
        raise ValueError(
            "Set HOROVOD_DYNAMIC_PROCESS_SETS=1, or call hvd.init(process_sets='dynamic'), to add "
            "and remove process sets while the job runs."
        )
    return job


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """Register a set of ranks that is not registered yet, and return it. All ranks call this."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.ranks is None:
        raise NotImplementedError(
            "a process set of an MPI communicator can only be passed to init. List its ranks."
        )
    job, ranks = _check_dynamic(), list(process_set.ranks)
    check_ranks(ranks, job.size())
    if ranks in (job.ranks_of(0), *job.sets.values()):
        raise ValueError(f"Attempted to add a duplicate process set: {process_set}")
    with _job.internal_errors():
        register(process_set, _job.add_set(ranks))
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Whether the set was registered, and is not the global one. All ranks call this."""
    number = process_set.process_set_id
    if not number:
        return False
    is_known = number in _check_dynamic().sets
    if is_known:
        with _job.internal_errors():
            _job.remove_set(number)
    forget(number)
    return is_known
