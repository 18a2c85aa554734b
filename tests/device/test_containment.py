"""Nothing consumes the result of a call that has failed on the device."""

import atexit
import os
import time

import pytest
from device.rig import ROUTES, check_sum, holds, lose_with_call_queued, ones, started, stream_of
from doubles.cuda import control
from faults.job import KILLED
from faults.rank import kill, loses, raises, until
from launch.steps import post, wait_for

import alcoll

pytestmark = pytest.mark.slow
on_each_route = pytest.mark.parametrize("route", ROUTES)

ENDED = "alcoll ends this process"


def checkpoint(x):
    """As a training step would: more work on the device, and then a read."""
    post("checkpoint", x.copy().get())


@on_each_route
def test_a_program_that_makes_no_further_call_is_ended(ranks, route):
    def main(rank):
        comm, x = started(rank), ones(rank)
        lose_with_call_queued(comm, x, 1)
        checkpoint(x)

    outputs = ranks.run(3, main, {"ALCOLL_BACKEND": route}, statuses={0: 1, 1: KILLED, 2: 1})
    assert not os.path.exists("checkpoint")
    for output in outputs[::2]:
        assert ENDED in output and "rank 1" in output.splitlines()[0], output


def test_a_loop_of_replays_is_ended(ranks):
    def main(rank):
        comm, x = started(rank), ones(rank)
        with control.Stream() as stream:
            stream_of(x).synchronize()
            with stream.capture() as graph:
                comm.allreduce_(x)
            for step in range(1000):
                if rank == 1 and step == 3:
                    kill()
                x.set(1)
                graph.replay()
                holds(x, 2, f"step {step}")

    output = ranks.run(2, main, statuses={0: 1, 1: KILLED})[0]
    assert ENDED in output and "replay of a graph" in output and "step" not in output, output


def test_a_rank_that_recovers_feeds_no_garbage_to_one_that_has_not_noticed(ranks):
    def main(rank):
        comm, x = started(rank), ones(rank)
        lose_with_call_queued(comm, x, 2)
        if rank == 1:
            checkpoint(x)
        with raises(alcoll.PeerError, "rank 2"):
            comm.barrier()
        alcoll.shutdown()
        holds(ones(rank), 1, "the device afterwards")

    outputs = ranks.run(3, main, statuses={1: 1, 2: KILLED})
    assert not os.path.exists("checkpoint") and ENDED in outputs[1], outputs


def test_the_stream_stays_stuck_through_an_uncaught_error(ranks):
    def main(rank):
        comm, x = started(rank), ones(rank)
        atexit.register(lambda: post("idle", stream_of(x).is_idle()))
        lose_with_call_queued(comm, x, 1)
        try:
            comm.barrier()
        finally:
            time.sleep(0.2)

    output = ranks.run(2, main, statuses={0: 1, 1: KILLED})[0]
    assert "PeerError" in output and ENDED not in output, output
    with open("idle") as file:
        assert file.read() == "False"


def test_a_program_that_swallows_the_error_and_reads_is_ended(ranks):
    def main(rank):
        comm, x = started(rank), ones(rank)
        lose_with_call_queued(comm, x, 1)
        with loses(1):
            comm.barrier()
        checkpoint(x)

    output = ranks.run(2, main, statuses={0: 1, 1: KILLED}, timeout=60)[0]
    assert not os.path.exists("checkpoint") and "alcoll.shutdown()" in output, output


@on_each_route
def test_a_failed_call_that_no_stream_waits_for_leaves_the_device_free(ranks, route):
    def main(rank):
        world, x = started(rank), ones(rank)
        with world.dup() as comm:
            check_sum(comm, rank)
            with stream_of(x).held():
                handle = comm.allreduce_(x, async_op=True)
                if rank == 1:
                    wait_for("queued")
                    kill()
            post("queued")
            with loses(1):
                handle.wait(60)
            with raises(alcoll.PeerError, "rank 1"):
                handle.wait()
        until(lambda: control.nccl_calls("ncclCommAbort") >= (route == "nccl"))
        control.cudart.cudaDeviceSynchronize()

    assert ranks.run(2, main, {"ALCOLL_BACKEND": route}, statuses={1: KILLED})[0] == ""
