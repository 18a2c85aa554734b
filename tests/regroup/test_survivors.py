"""Ranks on one host are killed, and the others go on."""

import multiprocessing
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from faults.job import KILLED
from faults.rank import (
    blocked,
    check_world,
    entering,
    gone,
    kill,
    raises,
    side_by_side,
    since,
    spare_descriptors,
    until,
)
from launch.steps import post, wait_for
from regroup.rank import check_members, lose, thread_names, usage

import alcoll


def killed(*victims):
    return dict.fromkeys(victims, KILLED)


@pytest.mark.parametrize("victims", [[0], [2], [0, 1, 3]], ids=str)
def test_the_survivors_go_on_in_their_old_order(ranks, victims):
    def main(rank):
        old, part = alcoll.world(), alcoll.world().split(rank % 2)
        lose(rank, victims)
        change = alcoll.regroup()
        assert (change.lost, change.joined, change.epoch) == (victims, [], 1)
        check_members(rank, [each for each in range(4) if each not in victims])
        assert (alcoll.local_rank(), alcoll.local_size()) == (alcoll.rank(), alcoll.size())
        assert alcoll.world() is not old and alcoll.world().size() == alcoll.size()
        assert alcoll.world().dup().allreduce(1) == alcoll.size()
        for communicator in (old, part):
            with raises(alcoll.PeerError, "from before a regroup"):
                communicator.barrier()

    outputs = ranks.run(4, main, statuses=killed(*victims))
    assert outputs == [""] * 4


def test_one_rank_after_another_is_lost(ranks):
    def main(rank):
        members = [0, 1, 2, 3]
        for epoch, victim in enumerate([1, 0, 3], 1):
            lose(rank, [victim])
            change = alcoll.regroup()
            assert (change.lost, change.epoch) == ([members.index(victim)], epoch)
            members.remove(victim)
            check_members(rank, members)

    ranks.run(4, main, statuses=killed(0, 1, 3))


@pytest.mark.parametrize("second", [0, 2], ids=["the leader", "a follower"])
def test_one_more_is_lost_during_the_regroup(ranks, second):
    def main(rank):
        lose(rank, [1])
        if rank == 3:
            os.kill(blocked(second), 9)
            gone(second)
        entering(rank)
        assert alcoll.regroup().lost == sorted([1, second])
        check_members(rank, [2 - second, 3])

    ranks.run(4, main, statuses=killed(1, second))


def test_one_that_is_lost_while_the_new_world_starts_costs_another_regroup(ranks):
    def main(rank):
        lose(rank, [0])
        if rank == 2:
            # These run once the ranks have agreed, and before the new world starts.
            alcoll._native.before_eager(kill)
        assert alcoll.regroup().lost == [0]
        assert (alcoll.rank(), alcoll.size()) == (rank - 1, 3)
        with raises(alcoll.PeerError):
            alcoll.barrier()
        assert alcoll.regroup().lost == [1]
        assert since("fault") < 5
        check_members(rank, [1, 3])

    ranks.run(4, main, statuses=killed(0, 2))


def test_a_rank_that_exits_or_shuts_down_counts_as_lost(ranks):
    def main(rank):
        alcoll.barrier()
        if rank == 0:
            alcoll.shutdown()
            with raises(alcoll.RegroupError, "in place of shutdown"):
                alcoll.regroup()
            return wait_for("regrouped")
        if rank == 1:
            return
        with raises(alcoll.PeerError):
            alcoll.barrier()
        assert alcoll.regroup().lost == [0, 1]
        check_members(rank, [2])
        post("regrouped")

    ranks.run(3, main)


@pytest.mark.parametrize("where", ["a receive", "a handle", "calls in a row", "messages in a row"])
def test_survivors_that_do_not_need_the_lost_rank_are_told(ranks, where):
    def main(rank):
        pair, x = alcoll.world().split(rank // 2), np.zeros(3)
        alcoll.barrier()
        if rank == 0:
            wait_for("entering-2", "entering-3")
            kill()
        entering(rank)
        with raises(alcoll.PeerError, "rank 0"):
            if rank == 1:
                pair.barrier()
            elif where == "a receive":
                alcoll.recv(x, 5 - rank)
            elif where == "a handle":
                pair.recv(x, 3 - rank, async_op=True).wait()
            while where == "calls in a row":
                pair.allreduce_(x)
            while True:
                alcoll.sendrecv(x, 5 - rank, x.copy(), 5 - rank)
        assert alcoll.regroup().lost == [0]
        assert since("fault") < 3
        check_members(rank, [1, 2, 3])

    ranks.run(4, main, statuses=killed(0))


@pytest.mark.parametrize("busy", [0, 2], ids=["the leader", "a follower"])
def test_a_survivor_that_computes_is_waited_for(ranks, busy):
    def main(rank):
        lose(rank, [1])
        if rank == busy:
            # Longer than any limit of a regroup but the timeout.
            time.sleep(5.5)
        assert alcoll.regroup().lost == [1]
        check_members(rank, [0, 2, 3])

    ranks.run(4, main, {"ALCOLL_LINK_TIMEOUT": "3"}, statuses=killed(1))


def test_calls_in_flight_fail_and_cost_no_exit_status(ranks):
    def main(rank):
        alcoll.barrier()
        if rank == 1:
            wait_for("entering-0", "entering-2")
            kill()
        kept, *dropped = [alcoll.allreduce(np.ones(9), async_op=True) for _ in range(3)]
        entering(rank)
        wait_for("fault")
        assert alcoll.regroup().lost == [1]
        del dropped
        with raises(alcoll.PeerError):
            kept.wait()
        check_members(rank, [0, 2])

    ranks.run(3, main, statuses=killed(1))


def test_threads_that_regroup_together_do_so_once(ranks):
    def regroup(thread):
        entering(thread)
        assert alcoll.regroup().epoch == 1

    def main(rank):
        lose(rank, [2])
        if rank == 0:
            side_by_side(regroup, ["a", "b"])
        else:
            blocked("a"), blocked("b")
            alcoll.regroup()
        check_members(rank, [0, 1])

    ranks.run(3, main, statuses=killed(2))


def test_a_forked_child_hides_no_death(ranks):
    def main(rank):
        alcoll.barrier()
        if rank == 0 and os.fork() == 0:
            wait_for("regrouped")
            os._exit(0)
        lose(rank, [0])
        assert alcoll.regroup().lost == [0]
        post("regrouped")

    ranks.run(2, main, statuses=killed(0))


def test_workers_and_a_later_start_get_the_new_place(ranks):
    def forked(place):
        assert (alcoll.rank(), alcoll.size(), alcoll.local_size()) == (place, 2, 2)
        with raises(alcoll.Error, "not part of the job"):
            alcoll.regroup()

    def main(rank):
        lose(rank, [0])
        alcoll.regroup()
        child = multiprocessing.get_context("fork").Process(target=forked, args=[rank - 1])
        child.start()
        child.join()
        assert child.exitcode == 0
        code = "import alcoll; print(alcoll.rank(), alcoll.size(), alcoll.local_rank())"
        said = subprocess.check_output([sys.executable, "-c", code], text=True)
        assert said.split() == [str(rank - 1), "2", str(rank - 1)]
        alcoll.barrier()
        if rank == 1:
            # The other rank finds its old world at the address.
            blocked(2)
            time.sleep(0.2)
        alcoll.shutdown()
        entering(rank)
        alcoll.init()
        check_members(rank, [1, 2])
        lose(rank, [1])
        assert alcoll.regroup().lost == [0]

    ranks.run(3, main, statuses=killed(0, 1))


def test_ctrl_c_ends_the_wait_and_the_others_go_on(ranks):
    def main(rank):
        lose(rank, [3])
        if rank == 0:
            entering(0)
            with raises(KeyboardInterrupt):
                alcoll.regroup()
            post("interrupted")
            with raises(alcoll.RegroupError, "left the job"):
                alcoll.regroup()
            return wait_for("regrouped")
        if rank == 1:
            os.kill(blocked(0), 2)
            wait_for("interrupted")
        assert alcoll.regroup().lost == [0, 3]
        post(f"checked-{rank}")
        check_members(rank, [1, 2])
        if rank == 1:
            post("regrouped")

    ranks.run(4, main, statuses=killed(3))


def test_after_ctrl_c_in_the_new_worlds_start_a_rank_stays_out(ranks):
    def interrupt():
        raise KeyboardInterrupt

    def main(rank):
        alcoll.barrier()
        if rank == 0:
            alcoll._native.before_eager(interrupt)
            with raises(KeyboardInterrupt):
                alcoll.regroup()
            with raises(alcoll.RegroupError, "left the job"):
                alcoll.regroup()
            os._exit(0)
        assert alcoll.regroup().lost == []
        assert alcoll.regroup().lost == [0]
        check_members(rank, [1, 2])

    ranks.run(3, main)


def test_a_leader_that_is_short_of_descriptors_raises_its_limit(ranks):
    def main(rank):
        alcoll.regroup()
        lose(rank, [3])
        if rank == 0:
            with spare_descriptors(0):
                time.sleep(0.5)
                assert alcoll.regroup().lost == [3]
        else:
            time.sleep(0.1)
            assert alcoll.regroup().lost == [3]
        check_members(rank, [0, 1, 2])

    ranks.run(4, main, statuses=killed(3))


def test_regroups_use_nothing_up(ranks):
    def main(rank):
        def regroup(times):
            for _ in range(times):
                assert alcoll.regroup().lost == []
                check_world()
                # The next regroup must not cut that call short on another rank.
                post(f"{rank}-{alcoll._native.epoch()}")
                wait_for(*(f"{each}-{alcoll._native.epoch()}" for each in range(3)))

        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * 4096

        regroup(10)
        time.sleep(0.2)
        before, memory = usage(), resident()
        regroup(60)
        until(lambda: all(now <= then for now, then in zip(usage(), before, strict=True)))
        assert resident() - memory < 2 << 20
        post(f"measured-{rank}")
        wait_for("measured-0", "measured-1", "measured-2")

    ranks.run(3, main)


def test_a_job_with_no_failure_has_no_thread_for_this(ranks):
    def main(rank):
        alcoll.barrier()
        time.sleep(0.2 * rank)
        alcoll.world().split(rank).barrier()
        assert "alcoll-regroup" not in thread_names()
        post(f"checked-{rank}")
        wait_for("checked-0", "checked-1")
        alcoll.regroup()
        assert "alcoll-regroup" in thread_names()
        alcoll.shutdown()
        until(lambda: "alcoll-regroup" not in thread_names())

    ranks.run(2, main)


@pytest.mark.shm_only
def test_a_world_of_one_and_a_bad_timeout(ranks):
    def main(rank):
        with raises(ValueError, "positive"):
            alcoll.regroup(timeout=0)
        assert alcoll.regroup().lost == []
        check_members(0, [0])

    ranks.run(1, main)
