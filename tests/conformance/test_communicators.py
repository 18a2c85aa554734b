"""split, dup and close."""

import os
import time

import numpy as np
from harness import (
    ALGORITHMS,
    COLLECTIVES,
    GROUPS,
    Case,
    equal,
    host_only,
    on_ranks,
    raises,
    runs_ahead_of_peers,
    same,
)

import alcoll


def check_members(comm, members, case):
    """`members` are ranks of the world."""
    equal((comm.rank(), comm.size()), (members.index(alcoll.rank()), len(members)), case)
    equal(comm.allgather(alcoll.rank()), members, case)


@on_ranks()
def test_split_orders_by_key_and_then_by_rank(comm):
    choices = {
        "one group": lambda rank: (0, 0),
        "reversed": lambda rank: (5, -rank),
        "alone": lambda rank: (rank, 0),
        "by parity": lambda rank: (rank % 2, 0),
        "tied keys": lambda rank: (rank // 4, rank % 2),
        "wide values": lambda rank: (rank % 2 << 40, -rank << 40),
        "some left out": lambda rank: (0 if rank % 3 else None, 0),
    }
    for label, choose in choices.items():
        color, key = choose(comm.rank())
        part = comm.split(color, key=key)
        if color is None:
            equal(part, None, label)
            continue
        alike = [rank for rank in range(comm.size()) if choose(rank)[0] == color]
        with part:
            assert isinstance(part, alcoll.Communicator), f"{label}: gave {part!r}"
            check_members(part, sorted(alike, key=lambda rank: choose(rank)[1]), label)


@on_ranks(3, 4, 7, bulk=True)
def test_every_call_works_on_a_part(comm):
    color = comm.rank() % 2
    with comm.split(color, -comm.rank()) as part:
        rank, size = part.rank(), part.size()
        for name in COLLECTIVES:
            for shape in [(5,), (70_001,)]:
                Case(name, shape=shape, root=size - 1, seed=color).check(part)
        for name, algorithms in ALGORITHMS.items():
            for algorithm in algorithms:
                Case(name, root=size - 1, algorithm=algorithm, seed=color).check(part)
        x = np.array(rank)
        part.sendrecv(x, (rank + 1) % size, x, (rank - 1) % size)
        equal(x, (rank - 1) % size, "sendrecv")
        with raises(ValueError, "a root of the world only"):
            part.broadcast(x, root=size)


@host_only("it moves only Python numbers, on more ranks than any other test")
@on_ranks(4, 7)
def test_nested_splits_outlive_their_parents(comm):
    part, members = comm.dup(), list(range(comm.size()))
    while len(members) > 1:
        with part as parent:
            members = members[parent.rank() % 2 :: 2][::-1]
            part = parent.split(parent.rank() % 2, -parent.rank())
        check_members(part, members, "a nested split")
    part.close()


@runs_ahead_of_peers
@on_ranks(*GROUPS, bulk=True)
def test_ranks_start_and_wait_in_opposite_orders(comm):
    with comm.dup() as first, comm.dup() as second:
        for name, algorithm in [("allreduce", None), ("allreduce", "ring"), ("alltoall", None)]:
            work = [
                (each, Case(name, shape=(100_003,), algorithm=algorithm, seed=seed))
                for seed, each in enumerate([comm, first, second])
            ][:: -1 if comm.rank() % 2 else 1]
            handles = [case.start(each, case.input(each)) for each, case in work[:-1]]
            work[-1][1].check(work[-1][0])
            for (each, case), handle in zip(work, handles, strict=False):
                case.verify(each, handle.wait())


@on_ranks(2)
def test_a_stalled_communicator_holds_up_no_other(comm):
    with comm.dup() as stalled:
        handle = stalled.allreduce(1, async_op=True) if comm.rank() == 0 else None
        Case("allreduce", shape=(100_003,)).check(comm)
        same(handle.wait() if handle else stalled.allreduce(1), 2, "the stalled call")


@on_ranks(2)
def test_messages_stay_in_their_communicator(comm):
    with comm.dup() as other:
        if comm.rank() == 0:
            comm.send(np.array(1), 1)
            other.send(np.array(2), 1)
        else:
            equal([each.recv(np.array(0), 0) for each in (other, comm)], [2, 1], "one tag")
        other.barrier()


@on_ranks(1, 2)
def test_a_closed_communicator_refuses_calls(comm):
    with comm.dup() as closed:
        closed.barrier()
    closed.close()
    for call in (
        closed.barrier,
        closed.dup,
        lambda: closed.send(1, 0),
        lambda: closed.allreduce(1),
    ):
        with raises(alcoll.Error, call, "closed"):
            call()
    Case("allreduce").check(comm)


@on_ranks(3, bulk=True)
def test_calls_in_flight_survive_close(comm):
    case = Case("alltoall", shape=(300_001,))
    with comm.dup() as other:
        expected = case.expected(other)
        handle = case.start(other, case.input(other))
    same(handle.wait(), expected, case)


@on_ranks(3)
def test_leaving_fails_only_that_communicator(comm):
    for how in ("close", "drop"):
        other = comm.dup()
        if comm.rank() != 1:
            with raises(alcoll.PeerError, how, "rank 1"):
                other.barrier()
        elif how == "close":
            other.close()
        else:
            del other
        Case("allreduce").check(comm)


@on_ranks(2)
def test_closing_gives_descriptors_back(comm):
    def count():
        comm.barrier()
        return len(os.listdir("/proc/self/fd"))

    before = count()
    for _ in range(20):
        with comm.dup() as other:
            other.allreduce(1, async_op=True).wait()
    # The progress thread may still be letting go of the last one, and oneCCL does so on a thread.
    deadline = time.monotonic() + 5
    while comm.allreduce(int(count() > before + 2 and time.monotonic() < deadline)):
        time.sleep(0.01)
    after = count()
    assert after <= before + 2, f"{before} descriptors became {after}"
