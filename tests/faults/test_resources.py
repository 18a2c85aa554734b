"""Descriptors, threads, mappings and counters: no leaks, and clear errors when they run out."""

import os
import resource

import numpy as np
import pytest
from faults import calls
from faults.job import slow
from faults.rank import (
    check_world,
    entering,
    joined,
    loses,
    mark,
    raises,
    read,
    spare_descriptors,
    until,
)
from launch.steps import post, wait_for

import alcoll

pytestmark = pytest.mark.timeout(60)


def shared_mappings():
    return [line for line in read("/proc/self/maps").splitlines() if "memfd:" in line]


def holdings():
    folders = [len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")]
    return [*folders, len(shared_mappings())]


def exercise(comm):
    peer = 1 - comm.rank()
    assert set(comm.allreduce(bytes([1]) * 100_000, async_op=True).wait()) == {2}
    assert comm.sendrecv(b"x", peer, bytearray(1), peer) == b"x"


def test_repeated_init_and_shutdown_leak_nothing(ranks):
    def main(rank):
        before, mappings = holdings(), []
        for _ in range(25):
            alcoll.init()
            exercise(alcoll.world())
            exercise(alcoll.world().dup())
            alcoll.shutdown()
            alcoll.shutdown()
            # A joined thread stays in /proc for a moment.
            until(lambda: holdings() == before)
            mappings.append(read("/proc/self/maps").count("\n"))
        assert mappings[-1] - mappings[9] < 10, mappings

    ranks.run(2, main, {"ALCOLL_TRACE": "trace.json"})


@pytest.mark.parametrize("how", ["closed", "collected"])
def test_repeated_dup_and_split_leak_nothing(ranks, how):
    def main(rank):
        exercise(alcoll.world())
        before, kept = holdings(), []
        for index in range(20):
            comm = alcoll.world().dup() if index % 2 else alcoll.world().split(0, key=-rank)
            exercise(comm)
            if how == "closed":
                comm.close()
                kept.append(comm)
            del comm
        until(lambda: holdings() == before)

    ranks.run(2, main)


def test_failed_start_ups_leak_nothing(ranks):
    def main(rank):
        before = holdings()
        for _ in range(3):
            with raises(alcoll.CollectiveTimeout):
                alcoll.init(timeout=0.01)
        assert holdings() == before

    job = ranks.job(2, main)
    job.start(0)
    job.finish()


@pytest.mark.shm_only("tests/cluster/test_tcp.py has its limits")
def test_a_communicator_takes_one_descriptor_and_bounded_memory(ranks):
    def main(rank):
        descriptors = holdings()[0]
        alcoll.allreduce_(bytearray(32 << 20))
        # The other is the job's listener for regroups.
        assert holdings()[0] == descriptors + 2
        spans = [line.split()[0].split("-") for line in shared_mappings()]
        assert 0 < sum(int(end, 16) - int(start, 16) for start, end in spans) <= 3 * 4.5 * 2**20
        with alcoll.world().dup():
            assert holdings()[0] == descriptors + 3

    ranks.run(3, main)


@pytest.mark.parametrize("first", [0, 1], ids=["first_to_come", "second_to_come"])
def test_start_up_without_descriptors_can_be_repeated(ranks, first):
    def main(rank):
        if rank == 0:
            if first == 1:
                joined(1)
            for spare in (0, 1):
                with raises(alcoll.BackendError, "ulimit -n"), spare_descriptors(spare):
                    alcoll.init()
            post("refused")
        elif first == 0:
            wait_for("refused")
        entering(rank)
        check_world()

    ranks.run(2, main)


@pytest.mark.parametrize("spare", [0, 1])
@pytest.mark.shm_only("a split needs no descriptor")
def test_a_split_without_descriptors_fails_on_all_ranks(ranks, spare):
    def main(rank):
        comm = alcoll.world().dup()
        if rank == 1:
            mark("fault")
            with raises(alcoll.BackendError, "ulimit -n"), spare_descriptors(spare):
                comm.split(0)
        else:
            with loses(1, "ulimit -n"):
                comm.split(0)
        check_world()

    ranks.run(3, main)


def test_a_result_that_does_not_fit_in_memory_fails_on_all_ranks(ranks):
    def main(rank):
        x = np.zeros(1 << 28, np.uint8)
        alcoll.barrier(async_op=True).wait()
        if rank == 1:
            used = int(read("/proc/self/statm").split()[0]) * resource.getpagesize()
            hard = resource.getrlimit(resource.RLIMIT_AS)[1]
            resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 27), hard))
        with raises(MemoryError if rank == 1 else alcoll.MismatchError):
            alcoll.allreduce(x)
        check_world()
        with raises(MemoryError if rank == 1 else alcoll.PeerError):
            alcoll.allgather(x)

    ranks.run(2, main)


@pytest.mark.parametrize("size", [6, *slow(300_000)])
def test_the_step_counter_wraps_in_a_call_of_any_kind(ranks, size):
    """A new communicator's counter is 100 steps short of the wrap."""

    def main(rank):
        x = np.arange(size, dtype=np.float32) + rank
        for call in calls.TENSOR_CALLS.values():
            expected = call(alcoll.world(), x)
            with alcoll.world().dup() as comm:
                for _ in range(96):
                    comm.barrier()
                for _ in range(6):
                    assert np.array_equal(call(comm, x), expected)

    ranks.run(3, main)


def test_the_message_counter_wraps_at_any_offset(ranks):
    """A new communicator's counters are 64 KiB short of the wrap."""

    def main(rank):
        data = np.random.default_rng(0).bytes(300_000)
        for lead in [*range(65_536 - 256, 65_536 + 16, 8), 1, 200_000]:
            with alcoll.world().dup() as comm:
                for size in (lead, 0, 1, 63, 70_001):
                    sent, expected = data[rank:][:size], data[1 - rank :][:size]
                    assert comm.sendrecv(sent, 1 - rank, bytearray(size), 1 - rank) == expected

    ranks.run(2, main)
