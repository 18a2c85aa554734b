"""Survivors go on with their devices."""

import os

import pytest
from device.rig import ROUTES, check_sum, lose_with_call_queued, ones, started
from faults.job import KILLED
from faults.rank import kill, raises, since
from launch.steps import post, wait_for

import alcoll

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("when", ["before the launch", "with streams blocked"])
def test_device_calls_work_after_each_regroup(ranks, route, when):
    def main(rank):
        comm = started(rank)
        for victim in (0, 1):
            x = ones(rank)
            if when == "with streams blocked":
                os.makedirs(str(victim), exist_ok=True)
                os.chdir(str(victim))
                lose_with_call_queued(comm, x, victim)
            elif comm.rank() == victim:
                kill()
            with raises(alcoll.PeerError, f"rank {victim}"):
                comm.allreduce_(x)
            assert alcoll.regroup().lost == [victim]
            assert since("fault") < 3
            comm = alcoll.world()
            check_sum(comm, rank)
            post(f"summed-{victim}-{comm.rank()}")
            wait_for(*(f"summed-{victim}-{each}" for each in range(comm.size())))

    ranks.run(4, main, {"ALCOLL_BACKEND": route}, statuses={0: KILLED, 2: KILLED})


@pytest.mark.parametrize("timeout", [None, 0.5], ids=["awaited", "dropped"])
def test_a_regroup_feeds_no_garbage_to_a_rank_that_has_not_noticed(ranks, timeout):
    def main(rank):
        comm, x = started(rank), ones(rank)
        lose_with_call_queued(comm, x, 2)
        if rank == 1:
            post("checkpoint", x.copy().get())
        with raises(alcoll.PeerError, "rank 2"):
            comm.barrier()
        assert alcoll.regroup(timeout).lost == [1, 2]
        check_sum(alcoll.world(), rank)

    ranks.run(3, main, statuses={1: 1, 2: KILLED})
    assert not os.path.exists("checkpoint")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("waiters", [[1], [0, 1]], ids=["one rank", "all ranks"])
def test_a_rank_that_waits_for_its_device_raises_before_it_can_use_garbage(ranks, route, waiters):
    def main(rank):
        comm, x = started(rank), ones(rank)
        with raises(alcoll.PeerError, "rank 2"), alcoll._native.Rescue():
            lose_with_call_queued(comm, x, 2)
            if rank in waiters:
                post("checkpoint", x.copy().get())
            comm.barrier()
        assert alcoll.regroup().lost == [2]
        assert since("fault") < 3
        check_sum(alcoll.world(), rank)

    ranks.run(3, main, {"ALCOLL_BACKEND": route}, statuses={2: KILLED})
    assert not os.path.exists("checkpoint")
