"""A rank is killed: each rank that needs it gets a `PeerError` that names it, within 1 s."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from faults import calls
from faults.job import KILLED, slow
from faults.rank import (
    blocked,
    entering,
    gone,
    joined,
    kill,
    loses,
    raises,
    side_by_side,
    stop,
    until,
)
from launch.steps import post, wait_for

import alcoll

pytestmark = pytest.mark.timeout(60)

COMMON = ["allreduce", "broadcast_from_1"]
OTHERS = [name for name in calls.TENSOR_CALLS if name not in COMMON]


@pytest.mark.parametrize("size", ["small", *slow("large")])
def test_before_a_call_of_any_kind(ranks, size):
    def main(rank):
        comms = {name: alcoll.world().dup() for name in calls.CALLS}
        x = np.ones(calls.SIZES[size], np.float32)
        if rank == 1:
            for name in comms:
                blocked(f"{name}-0")
                blocked(f"{name}-2")
            kill()

        def call(name):
            with loses(1, "died"):
                entering(f"{name}-{rank}")
                calls.CALLS[name](comms[name], x)

        side_by_side(call, comms)

    ranks.run(3, main, statuses={1: KILLED})


@pytest.mark.parametrize("size", calls.SIZES)
@pytest.mark.parametrize("name", [*COMMON, *slow(*OTHERS)])
def test_in_a_stream_of_calls_each_is_right_or_raises(ranks, name, size):
    def main(rank):
        call, world = calls.CALLS[name], alcoll.world()
        x = np.arange(calls.SIZES[size], dtype=np.float32) + rank
        expected = call(world, x)
        if rank == 1:
            # The kernel kills this rank wherever it is, which is nearly always in a call.
            post("fault", time.monotonic() + 0.03)
            signal.setitimer(signal.ITIMER_REAL, 0.03)
            while True:
                call(world, x)
        with loses(1, "died"):
            while True:
                assert np.array_equal(call(world, x), expected)

    ranks.run(3, main, statuses={1: -signal.SIGALRM})


@pytest.mark.parametrize("victim", [0, *slow(2)])
def test_when_part_of_a_large_result_is_written(ranks, victim):
    def main(rank):
        x = np.ones(16 << 20, np.float32)

        def watch():
            while (x[:: 1 << 18] == 1).all():
                pass
            kill()

        if rank == victim:
            threading.Thread(target=watch).start()
        with loses(victim):
            while True:
                alcoll.allreduce_(x)

    ranks.run(3, main, statuses={victim: KILLED})


def test_after_it_has_arrived_in_a_large_call(ranks):
    def main(rank):
        x = np.ones(calls.SIZES["large"], np.float32)
        alcoll.barrier()
        if rank == 1:
            entering(1)
        else:
            if rank == 0:
                kill(blocked(1))
            gone(1)
        with loses(1):
            alcoll.broadcast_(x, root=1)

    ranks.run(3, main, statuses={1: KILLED})


@pytest.mark.parametrize("victim", [0, 1])
def test_with_a_forked_child_alive(ranks, victim):
    def main(rank):
        alcoll.barrier()
        if rank == victim:
            if os.fork() == 0:
                until(lambda: os.path.exists("seen"))
                os._exit(0)
            blocked("survivor")
            kill()
        with loses(victim):
            entering("survivor")
            alcoll.allreduce(1.0)
        post("seen")

    ranks.run(2, main, statuses={victim: KILLED})
    ranks.jobs.until(lambda: not ranks.jobs.alive())


def test_with_calls_in_flight(ranks):
    def main(rank):
        alcoll.barrier()
        if rank == 1:
            wait_for("submitted")
            kill()
        handles = [alcoll.allreduce(1.0, async_op=True) for _ in range(3)]
        handles.append(alcoll.recv(bytearray(4), 1, async_op=True))
        post("submitted")
        with loses(1):
            until(lambda: all(handle.done() for handle in handles))
            handles[-1].wait()
        for handle in reversed(handles * 2):
            with loses(1, event=None):
                handle.wait()

    ranks.run(2, main, statuses={1: KILLED})


@pytest.mark.parametrize("call", ["recv", "send", "sendrecv"])
def test_messages_with_it_fail_and_those_among_the_others_go_on(ranks, call):
    def main(rank):
        alcoll.barrier()
        if rank == 1:
            blocked(0)
            blocked(2)
            kill()
        large = bytearray(16 << 20)
        arguments = (large, 1, large, 1) if call == "sendrecv" else (large, 1)
        with loses(1):
            entering(rank)
            getattr(alcoll, call)(*arguments)
        other = 2 - rank
        assert alcoll.sendrecv(bytes([rank]), other, bytearray(1), other) == bytes([other])

    ranks.run(3, main, statuses={1: KILLED})


def test_a_message_that_it_had_half_sent_is_not_delivered(ranks):
    def main(rank):
        large = bytearray(16 << 20)
        alcoll.barrier()
        if rank == 1:
            entering(1)
            alcoll.send(large, 0)
        kill(blocked(1))
        gone(1)
        with loses(1):
            alcoll.recv(large, 1)

    ranks.run(2, main, statuses={1: KILLED})


def test_only_its_own_communicators_fail(ranks):
    def main(rank):
        half = alcoll.world().split(rank // 2)
        if rank == 1:
            blocked(0)
            kill()
        if rank == 0:
            with loses(1):
                entering(0)
                half.allreduce(1.0)
            return
        gone(0)
        with raises(alcoll.PeerError, "rank 1 died"):
            alcoll.barrier()
        assert half.allreduce(rank) == 5

    ranks.run(4, main, statuses={1: KILLED})


def test_a_subgroup_names_it_by_its_number_in_the_job(ranks):
    def main(rank):
        pair = alcoll.world().split(0 if rank else None)
        if rank == 2:
            kill()
        if rank == 1:
            with raises(alcoll.PeerError, "rank 2"):
                pair.barrier()

    ranks.run(3, main, statuses={2: KILLED})


def test_later_calls_raise_at_once_and_the_rank_is_still_known(ranks):
    def main(rank):
        alcoll.barrier()
        if rank == 1:
            kill()
        with loses(1):
            alcoll.barrier()
        for call in calls.CALLS.values():
            with loses(1, "failed earlier", "alcoll.init()"):
                call(alcoll.world(), np.ones(6))
        assert (alcoll.rank(), alcoll.size()) == (0, 2)

    ranks.run(2, main, statuses={1: KILLED})


@pytest.mark.parametrize("victim", [0, 1], ids=["first_to_come", "second_to_come"])
def test_at_start_up(ranks, victim):
    def main(rank):
        if rank == 3:
            joined(2)
            kill(joined(victim))
            return
        if rank:
            joined(rank - 1)
        with loses(victim):
            entering(rank)
            alcoll.init()

    ranks.run(4, main, statuses={victim: KILLED})


@pytest.mark.parametrize("victim", [0, 2])
def test_between_the_two_stages_of_a_split(ranks, victim):
    """The victim has told its color, but never meets its new group."""

    def main(rank):
        alcoll.barrier()
        if rank == 1:
            pid = blocked(victim)
            stop(pid)
            post("stopped")
            threading.Thread(target=lambda: (blocked(1), blocked(2 - victim), kill(pid))).start()
        if rank != victim:
            wait_for("stopped")
        with loses(victim):
            entering(rank)
            alcoll.world().split(0)

    ranks.run(3, main, statuses={victim: KILLED})
