"""Horovod's view of the job: its ranks, which may be some of alcoll's, and its process sets."""

import atexit
import contextlib
import functools
import os
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from alcoll import _exits, _native, _regroup, _uneven
from alcoll._native import Communicator, Error, PeerError
from alcoll.horovod._negotiator import Negotiator
from alcoll.horovod._requests import Framework
from alcoll.horovod.common.exceptions import HorovodInternalError

NOT_INITIALIZED = "Horovod has not been initialized; use hvd.init()."


@dataclass(frozen=True)
class Member:
    """This rank's part in a process set."""

    ranks: list[int]
    # For calls in program order.
    comm: Communicator
    negotiator: Negotiator


@dataclass(frozen=True)
class Place:
    host: int
    local_rank: int


class Job:
    def __init__(self, subset: list[int] | None) -> None:
        # alcoll's ranks that take part, if not all do.
        self.subset = subset
        # The ranks of each process set but the global one, by its id.
        self.sets: dict[int, list[int]] = {}
        # These two are empty until `connect`, and again after a regroup.
        self.members: dict[int, Member] = {}
        self.places: list[Place] = []

    def rank(self) -> int:
        return self.subset.index(_native.rank()) if self.subset else _native.rank()

    def size(self) -> int:
        return len(self.subset) if self.subset else _native.size()

    def ranks_of(self, number: int | None) -> list[int]:
        if number == 0:
            return list(range(self.size()))
        if number is None or number not in self.sets:
            raise ValueError(
                "Process set does not exist or has not been registered. Pass it to hvd.init() or "
                "hvd.add_process_set() first."
            )
        return self.sets[number]


job: Job | None = None
_lock = threading.RLock()
# These prepare what outlives a shutdown for the next `init`.
after_stop: list[Callable[[], object]] = []


def current() -> Job:
    if job is None:
        raise ValueError(NOT_INITIALIZED)
    return job


@contextlib.contextmanager
def internal_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise HorovodInternalError(error) from error


def start(subset: list[int] | None, sets: Sequence[list[int]]) -> None:
    """Collective. In an elastic job, what cannot be done yet is left to `connect`."""
    global job
    job = Job(subset)
    job.sets = dict(enumerate(sets, 1))
    try:
        # The next call raises this too, and may be one under hvd.elastic.run.
        with contextlib.suppress(PeerError):
            if not _native.is_newcomer():
                connect()
    except BaseException:
        job = None
        raise


def connect() -> None:
    """Collective in a new world, and free after that."""
    with _lock:
        ours = current()
        if ours.members:
            return
        comm = _own_ranks(ours)
        cards = comm.allgather_object((socket.gethostname(), _native.local_rank(), ours.sets))
        if any(sets != ours.sets for *_, sets in cards):
            raise ValueError(
                f"the ranks differ in their process sets; rank 0 has {list(cards[0][2].values())}. "
                "Pass the same ones, in the same order, on all ranks."
            )
        places = _places([(name, local_rank) for name, local_rank, _ in cards], ours.subset)
        members = {0: _member(comm, ours.ranks_of(0), places)}
        for number, ranks in ours.sets.items():
            if made := _split(comm, ranks, places):
                members[number] = made
        ours.places, ours.members = places, members


def _own_ranks(ours: Job) -> Communicator:
    """Ranks may pass lists that have none in common, and so form several jobs."""
    world = _native.world()
    subsets = world.allgather_object(ours.subset)
    if not any(subsets):
        return world
    everyone = list(range(world.size()))
    subset = ours.subset or everyone
    is_agreed = all((subsets[rank] or everyone) == subset for rank in subset)
    is_valid = is_agreed and world.rank() in subset
    comm = world.split(subset[0], subset.index(world.rank())) if is_valid else world.split(None)
    if not is_valid or comm.size() != len(subset):
        raise ValueError(
            f"rank {world.rank()} has called init with the ranks {subset}. The list must hold "
            "this rank, and all ranks in it must pass the same list."
        )
    return comm


def _places(cards: list[tuple[str, int]], subset: list[int] | None) -> list[Place]:
    # Containers on several hosts may have one name. Their local ranks then repeat.
    repeats: Counter[tuple[str, int]] = Counter()
    hosts: dict[tuple[str, int], int] = {}
    counts: Counter[int] = Counter()
    places = []
    for card in cards:
        host = hosts.setdefault((card[0], repeats[card]), len(hosts))
        places.append(Place(host, counts[host] if subset else card[1]))
        repeats[card] += 1
        counts[host] += 1
    return places


def _member(comm: Communicator, ranks: list[int], places: list[Place]) -> Member:
    hosts = [places[rank].host for rank in ranks]
    return Member(ranks, comm, Negotiator(comm.dup(), ranks, hosts, _has_several_communicators))


def _has_several_communicators() -> bool:
    return bool(job and len(job.members) > 1) or _uneven.has_participants()


def _split(comm: Communicator, ranks: list[int], places: list[Place]) -> Member | None:
    # A regroup may have left too few ranks for a set.
    is_member = comm.rank() in ranks and ranks[-1] < comm.size()
    part = comm.split(0 if is_member else None)
    return part and _member(part, ranks, places)


def member(number: int | None) -> Member:
    try:
        return job.members[number]  # type: ignore[union-attr,index]
    except (AttributeError, KeyError):
        pass
    ours = current()
    ranks = ours.ranks_of(number)
    connect()
    if number is None or number not in ours.members:
        raise ValueError(
            f"Rank {ours.rank()} is not a member of the provided process set {ranks}. Make the "
            "call only where process_set.included() is true."
        )
    return ours.members[number]


def _agree(action: str, subject: Any) -> None:
    theirs = member(0).comm.allgather_object((action, subject))
    if any(each != theirs[0] for each in theirs):
        raise ValueError(
            f"the ranks differ in a change of process sets: {theirs[:8]}. All ranks must make the "
            "same one, even those that are not in the set."
        )


def add_set(ranks: list[int]) -> int:
    """Collective. Gives the lowest free id."""
    ours = current()
    _agree("add", ranks)
    number = next(n for n in range(1, len(ours.sets) + 2) if n not in ours.sets)
    if made := _split(ours.members[0].comm, ranks, ours.places):
        ours.members[number] = made
    ours.sets[number] = ranks
    return number


def remove_set(number: int) -> None:
    """Collective."""
    ours = current()
    if leaving := ours.members.get(number):
        leaving.negotiator.drain()
    _agree("remove", number)
    del ours.sets[number]
    if leaving := ours.members.pop(number, None):
        leaving.negotiator.close(Error("the process set has been removed"))


def join(framework: Framework) -> int:
    whole = member(0)
    wait = functools.partial(whole.negotiator.join, framework)
    return _uneven.join(whole.comm, framework, wait, is_whole=True)


def _drain() -> None:
    for each in list(job.members.values()) if job else ():
        each.negotiator.drain()


def _disconnect(reason: Error) -> None:
    if job:
        members, job.members, job.places = job.members, {}, []
        for each in members.values():
            each.negotiator.close(reason)


def stop() -> None:
    global job
    try:
        if sys.exc_info()[1] is None and not _exits.is_failing():
            _drain()
    finally:
        _disconnect(Error("Horovod has been shut down. Call hvd.init() again."))
        job = None
        _native.shutdown()
        for action in after_stop:
            action()


def _forget_in_child() -> None:
    """The negotiators' threads are gone there. A call then gets alcoll's error for a child."""
    if job:
        job.members = {}


@atexit.register
def _at_exit() -> None:
    """Comes before alcoll's own handler. A rank that is failing must not wait for others."""
    if not _exits.is_failing():
        _drain()


os.register_at_fork(after_in_child=_forget_in_child)
_regroup.after_each(
    lambda: _disconnect(PeerError("the ranks have regrouped since this call began"))
)
