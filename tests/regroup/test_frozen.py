"""A rank is alive and does not come."""

import os
import signal
import time

import pytest
from faults.job import KILLED
from faults.rank import blocked, entering, gone, mark, raises, read, since, stop
from launch.steps import post, wait_for
from regroup.rank import check_members, lose

import alcoll


def hurry():
    """Start-up takes as long as it takes."""
    alcoll.barrier()
    alcoll.init(timeout=1)


@pytest.mark.parametrize("frozen", [0, 2])
@pytest.mark.parametrize("wakes", ["beside the others", "after their end"])
def test_a_frozen_rank_is_dropped_and_raises_when_it_wakes(ranks, frozen, wakes):
    def main(rank):
        members = [each for each in range(3) if each != frozen]
        hurry()
        entering(rank)
        if rank == frozen:
            os.kill(os.getpid(), signal.SIGSTOP)
            with raises(alcoll.Error):
                alcoll.barrier()
            for _ in range(2):
                with raises(alcoll.RegroupError, f"rank {frozen} was dropped"):
                    alcoll.regroup()
            with raises(alcoll.Error):
                alcoll.barrier()
            return post("raised")
        with raises(alcoll.CollectiveTimeout):
            alcoll.barrier()
        assert alcoll.regroup(timeout=600).lost == [frozen]
        alcoll.init(timeout=60)
        if wakes == "beside the others":
            post("wake")
            while not alcoll.allreduce(int(os.path.exists("raised"))):
                time.sleep(0.01)
        check_members(rank, members)

    job = ranks.start(3, main)
    others = [process for rank, process in enumerate(job.processes) if rank != frozen]
    ranks.jobs.until(lambda: os.path.exists("wake") or all(p.poll() is not None for p in others))
    job.processes[frozen].send_signal(signal.SIGCONT)
    job.finish()


def test_a_rank_that_is_stuck_in_its_own_code_is_dropped(ranks):
    def main(rank):
        hurry()
        if rank == 1:
            wait_for("regrouped")
            with raises(alcoll.RegroupError, "rank 1 was dropped"):
                alcoll.regroup()
            return
        with raises(alcoll.CollectiveTimeout, "rank 1"):
            alcoll.barrier()
        assert alcoll.regroup().lost == [1]
        if rank == 0:
            post("regrouped")

    ranks.run(3, main)


def test_a_rank_that_waits_behind_the_frozen_one_is_not_taken_for_it(ranks):
    def main(rank):
        pair = alcoll.world().split(rank // 2)
        hurry()
        if rank == 3:
            return wait_for("regrouped")
        with raises(alcoll.CollectiveTimeout):
            (pair if rank == 2 else alcoll).barrier()
        if rank == 2:
            # As if it saved a checkpoint. The others have waited for it until their timeout.
            time.sleep(3.5)
        assert alcoll.regroup(timeout=60).lost == [3]
        if rank == 0:
            post("regrouped")

    ranks.run(4, main)


def test_a_leader_that_freezes_in_the_regroup_is_replaced(ranks):
    def main(rank):
        lose(rank, [1])
        entering(rank)
        if rank == 0:
            with raises(alcoll.RegroupError, "rank 0 was dropped"):
                alcoll.regroup()
            return
        if rank == 3:
            blocked(2)
            time.sleep(0.3)
            stop(blocked(0))
        assert alcoll.regroup().lost == [0, 1]
        os.kill(int(read("entering-0")), signal.SIGCONT) if rank == 3 else gone(0)
        check_members(rank, [2, 3])

    ranks.run(4, main, {"ALCOLL_LINK_TIMEOUT": "3"}, statuses={1: KILLED})


@pytest.mark.parametrize("absent", [[0], [1], [0, 1], [1, 2]], ids=str)
def test_a_side_must_outnumber_those_that_may_be_alive_or_have_the_lowest_rank(ranks, absent):
    size = len(absent) + 1

    def main(rank):
        alcoll.barrier()
        if rank in absent:
            return wait_for("decided")
        mark("began")
        if absent == [1]:
            assert alcoll.regroup(timeout=0.5).lost == [1]
        else:
            with raises(alcoll.RegroupError, f"rank {rank} cannot go on without", "may be alive"):
                alcoll.regroup(timeout=0.5)
        assert 0.5 <= since("began") < 10
        post("decided")

    ranks.run(size, main)
