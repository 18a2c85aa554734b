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


def test_an_error_that_the_program_has_not_seen_does_not_count_as_raised(ranks):
    def main(rank):
        comm, x = started(rank), ones(rank)
        with stream_of(x).held():
            handles = [comm.allreduce_(x, async_op=True)]
            if rank == 1:
                wait_for("queued")
                kill()
        handles.append(comm.allreduce(1, async_op=True))
        post("queued")
        until(handles[1].done)
        handles.clear()
        control.cudart.cudaDeviceSynchronize()
        checkpoint(x)

    output = ranks.run(2, main, statuses={0: 1, 1: KILLED})[0]
    assert not os.path.exists("checkpoint") and ENDED in output, output


def test_done_and_shutdown_raise_what_the_program_has_not_seen(ranks):
    def main(rank):
        comm, x = started(rank), ones(rank)
        with stream_of(x).held():
            handle = comm.allreduce_(x, async_op=True)
            handle.wait()
            if rank == 2:
                wait_for("queued0", "queued1")
                kill()
        post(f"queued{rank}")
        with raises(alcoll.PeerError, "rank 2"):
            until(handle.done) if rank else alcoll.shutdown()
        time.sleep(0.1)
        assert not stream_of(x).is_idle(), "the stream has gone on without the result"
        alcoll.shutdown()
        stream_of(x).synchronize()

    ranks.run(3, main, statuses={2: KILLED})


def test_a_rank_that_waits_inside_nccl_for_a_connection_is_ended(ranks):
    def main(rank):
        comm = started(rank)
        # Rank 1 fails between the comparison and its launch.
        x = ones(rank, 10)[:: 1 + rank][:5]
        control.mutate("no memory" if rank else "")
        with raises((MemoryError, alcoll.BackendError), "memory"):
            comm.alltoall(x, [2, 3])
        wait_for("over")

    job = ranks.start(2, main)
    ranks.jobs.until(lambda: job.processes[0].poll() is not None)
    post("over")
    output = job.finish({0: 1})[0]
    assert ENDED in output and "memory" in output, output


def test_an_idle_rank_lets_its_peer_free_a_failed_receive(ranks):
    def main(rank):
        world, x = started(rank), ones(rank)
        comm = world.dup()
        holds(comm.recv(x, 0), 1, "a message") if rank else comm.send(x, 1)
        stream_of(x).synchronize()
        world.barrier()
        if rank == 1:
            handle = comm.recv(x, 0, async_op=True)
            post("posted")
            with raises(alcoll.Error):
                handle.wait(60)
            control.cudart.cudaDeviceSynchronize()
        else:
            wait_for("posted")
            # Long enough for the watchdog to find nothing to do.
            time.sleep(0.2)
            alcoll._native.Groups.abort(comm)
        world.barrier()

    ranks.run(2, main)
