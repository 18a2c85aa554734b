"""Ctrl-C and other signals that reach a rank while it is blocked."""

import contextlib
import os
import signal
import sys
import threading

import numpy as np
import pytest
from faults import calls
from faults.job import slow
from faults.rank import (
    blocked,
    check_world,
    entering,
    joined,
    loses,
    mark,
    raises,
    since,
    stop,
)
from launch.steps import post, wait_for

import alcoll

pytestmark = pytest.mark.timeout(60)


def interrupt(pid, event="fault"):
    mark(event)
    os.kill(pid, signal.SIGINT)


def expect_interrupt(name, call, *arguments, event="fault"):
    with raises(KeyboardInterrupt):
        entering(name)
        call(*arguments)
    delay = since(event)
    assert delay < 0.2, f"{name} took {delay:.2f} s"


@pytest.mark.parametrize("size", ["small", *slow("large")])
def test_ctrl_c_ends_a_blocking_call_of_any_kind(ranks, size):
    def main(rank):
        x = np.ones(calls.SIZES[size], np.float32)
        large = bytearray(16 << 20)
        waits = calls.CALLS | {
            "recv": lambda comm, x: comm.recv(x, 1),
            "send": lambda comm, x: comm.send(large, 1),
            "sendrecv": lambda comm, x: comm.sendrecv(x, 1, x, 1),
        }
        del waits["async"]
        for name, call in waits.items():
            with alcoll.world().dup() as comm:
                if rank == 0:
                    expect_interrupt(name, call, comm, x, event=name)
                    with raises(alcoll.Error, "failed earlier"):
                        comm.barrier()
                    post(f"{name}-over")
                else:
                    interrupt(blocked(name), event=name)
                    wait_for(f"{name}-over")

    ranks.run(2, main)


def test_peers_of_an_interrupted_rank_raise_and_all_can_start_afresh(ranks):
    def main(rank):
        alcoll.barrier()
        if rank == 0:
            expect_interrupt(0, alcoll.allreduce, 1.0)
            assert alcoll.rank() == 0
        elif rank == 1:
            with loses(0, "interrupted"):
                entering(1)
                alcoll.allreduce(1.0)
            post("seen")
        else:
            blocked(1)
            interrupt(blocked(0))
            wait_for("seen")
            with loses(0, "interrupted", event=None):
                alcoll.allreduce(1.0)
        alcoll.shutdown()
        check_world()

    ranks.run(3, main)


@pytest.mark.shm_only("only there does a rank read another's memory")
def test_nothing_is_received_from_the_memory_of_an_interrupted_send(ranks):
    def main(rank):
        x = np.full(8 << 20, 1 - rank, np.uint8)
        alcoll.barrier()
        if rank == 0:
            expect_interrupt(0, alcoll.send, x, 1)
            x[:] = 2
            post("changed")
            wait_for("seen")
        else:
            interrupt(blocked(0))
            wait_for("changed")
            with loses(0, "interrupted", event=None):
                alcoll.recv(x, 0)
            assert x.max() < 2
            post("seen")

    ranks.run(2, main)


def test_ctrl_c_at_start_up(ranks):
    def main(rank):
        if rank == 0:
            expect_interrupt(0, alcoll.init)
        elif rank == 1:
            with loses(0, "interrupted"):
                entering(1)
                alcoll.init()
        else:
            joined(1)
            interrupt(joined(0))
        post(f"over{rank}")
        wait_for("over0", "over1")
        check_world()

    ranks.run(3, main)


def test_ctrl_c_is_not_lost_while_a_rank_tidies_up(ranks):
    def interrupt_tidying():
        """Leaving the job unsets a variable: Python code, where a handler may run."""
        unsetenv = os.unsetenv

        def once(name):
            os.unsetenv = unsetenv
            signal.raise_signal(signal.SIGINT)

        os.unsetenv = once

    def main(rank):
        if rank == 0:
            interrupt_tidying()
            with raises(KeyboardInterrupt):
                alcoll.init(timeout=0.1)
            post("gave up")
        wait_for("gave up")
        alcoll.init(timeout=30)
        check_world()
        interrupt_tidying()
        with raises(KeyboardInterrupt):
            alcoll.shutdown()

    ranks.run(2, main)


def test_after_ctrl_c_in_wait_the_call_goes_on(ranks):
    def main(rank):
        alcoll.barrier()
        if rank == 1:
            interrupt(blocked(0))
            wait_for("interrupted")
        handle = alcoll.allreduce(rank + 1, async_op=True)
        if rank == 0:
            expect_interrupt(0, handle.wait)
            post("interrupted")
        assert handle.wait() == 3
        check_world()

    ranks.run(2, main)


def test_ctrl_c_is_seen_when_another_thread_gets_the_signal(ranks):
    def main(rank):
        alcoll.barrier()
        if rank == 1:
            wait_for("over")
            return

        def take_signal():
            blocked(0)
            mark("fault")
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)

        # Starting a thread sleeps, so it comes before this one says that it is entering.
        threading.Thread(target=take_signal).start()
        expect_interrupt(0, alcoll.barrier)
        post("over")

    ranks.run(2, main)


def test_a_handler_may_exit(ranks):
    def main(rank):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
        alcoll.barrier()
        if rank == 0:
            entering(0)
            alcoll.barrier()
        pid = blocked(0)
        mark("fault")
        os.kill(pid, signal.SIGTERM)
        with loses(0):
            alcoll.recv(bytearray(1), 0)

    ranks.run(2, main, statuses={0: 9})


def test_a_storm_of_handlers_that_return_disturbs_nothing(ranks):
    def main(rank):
        x = np.arange(300_000, dtype=np.float32) + rank
        handled = []
        signal.signal(signal.SIGALRM, lambda *_: handled.append(None))
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        stormy = [call(alcoll.world(), x) for call in calls.CALLS.values()]
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert handled
        for call, result in zip(calls.CALLS.values(), stormy, strict=True):
            assert np.array_equal(call(alcoll.world(), x), result)

    ranks.run(3, main)


@pytest.mark.parametrize("on", ["same", "other"])
def test_a_handler_may_make_a_call_on_any_communicator(ranks, on):
    def main(rank):
        comm = alcoll.world() if on == "same" else alcoll.world().dup()
        results = []

        def handler(*_):
            post("handling")
            results.append(comm.allreduce(10 + alcoll.rank()))

        if rank == 0:
            signal.signal(signal.SIGUSR1, handler)
            entering(0)
        else:
            os.kill(blocked(0), signal.SIGUSR1)
            wait_for("handling")
        assert alcoll.allreduce(rank + 1) == 3
        if rank == 1:
            results.append(comm.allreduce(11))
        assert results == [21]
        check_world()

    ranks.run(2, main)


def test_a_handler_may_shut_down(ranks):
    def main(rank):
        signal.signal(signal.SIGUSR1, lambda *_: alcoll.shutdown())
        alcoll.barrier()
        if rank == 0:
            with raises(alcoll.Error, "shutdown"):
                entering(0)
                alcoll.barrier()
        else:
            os.kill(blocked(0), signal.SIGUSR1)
            with loses(0, event=None):
                alcoll.recv(bytearray(1), 0)
            alcoll.shutdown()
        check_world()

    ranks.run(2, main)


def test_a_handler_that_calls_alcoll_does_not_deadlock_start_up(ranks):
    def main(rank):
        def handler(*_):
            post("handling")
            with contextlib.suppress(alcoll.Error):
                assert alcoll.rank() == 0

        if rank == 0:
            signal.signal(signal.SIGUSR1, handler)
            entering(0)
        else:
            os.kill(blocked(0), signal.SIGUSR1)
            wait_for("handling")
        check_world()

    ranks.run(2, main)


@pytest.mark.parametrize("name", ["broadcast_from_0", *slow("allgather", "allreduce", "alltoall")])
def test_what_an_interrupted_rank_writes_next_never_reaches_a_peer(ranks, name):
    """The reader is stopped in the call until the writer has left it and reused its tensor."""

    def main(rank):
        call, world = calls.CALLS[name], alcoll.world()
        x = np.ones(8 << 20, np.float32)
        alcoll.barrier()
        if rank == 1:
            entering(1)
            try:
                result = call(world, x)
            except alcoll.PeerError as error:
                assert "rank 0 was interrupted" in str(error)
            else:
                assert result.min() > 0
            post("over")
            return
        reader = blocked(1)
        stop(reader)
        threading.Thread(target=lambda: (blocked(0), interrupt(os.getpid()))).start()
        with raises(KeyboardInterrupt):
            entering(0)
            call(world, x)
        x[:] = -100
        os.kill(reader, signal.SIGCONT)
        wait_for("over")

    ranks.run(2, main)


@pytest.mark.parametrize("rounds", [8, *slow(60)])
def test_a_broadcast_whose_root_is_interrupted_at_any_moment_is_right_or_raises(ranks, rounds):
    def main(rank):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        x = np.empty(4 << 20, np.float32)
        for index in range(rounds):
            with alcoll.world().dup() as comm:
                x[:] = rank == 0
                if rank == 0:
                    with raises(KeyboardInterrupt):
                        signal.setitimer(signal.ITIMER_REAL, 0.001 + index * 0.0007)
                        while True:
                            comm.broadcast_(x)
                    x[::-1] = -1
                else:
                    with loses(0, event=None):
                        while True:
                            assert comm.broadcast_(x).min() == 1

    ranks.run(3, main, timeout=50)
