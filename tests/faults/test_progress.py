"""The progress thread, and the tensors of calls whose handles were dropped."""

import ctypes
import gc
import os
import time
import weakref

import numpy as np
import pytest
from faults.rank import blocked, check_world, entering, raises, read, until
from launch.steps import post, state, wait_for

import alcoll

pytestmark = pytest.mark.timeout(60)


def progress_threads():
    threads = os.listdir("/proc/self/task")
    return [int(id) for id in threads if read(f"/proc/self/task/{id}/comm") == "alcoll-progress\n"]


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"], ids=["sleeps", "holds_the_gil"])
def test_a_large_call_advances_while_python(ranks, library):
    def main(rank):
        x = np.full(16 << 20, rank + 1, np.float32)
        libc = getattr(ctypes, library)(None)
        alcoll.barrier()
        if rank == 0:
            handle = alcoll.allreduce_(x, async_op=True)
            entering(0)
            # Opening a FIFO blocks until the peer, its call complete, opens the other end.
            assert libc.open(b"fifo", os.O_RDONLY) >= 0
            until(lambda: (x == 3).all())
            assert handle.wait() is x
        else:
            blocked(0)
            assert (alcoll.allreduce_(x) == 3).all()
            os.open("fifo", os.O_WRONLY)

    os.mkfifo("fifo")
    ranks.run(2, main)


def test_the_thread_runs_from_the_first_async_call_until_shutdown(ranks):
    def main(rank):
        alcoll.allreduce(bytearray(8 << 20))
        alcoll.world().dup().barrier()
        assert len(os.listdir("/proc/self/task")) == 1 + dialers
        for comm in (alcoll.world(), alcoll.world().dup()):
            if rank == 0:
                comm.barrier(async_op=True).wait()
            else:
                comm.barrier()
        until(lambda: len(progress_threads()) == (rank == 0))
        assert len(os.listdir("/proc/self/task")) == 2 - rank + dialers
        alcoll.shutdown()
        until(lambda: len(os.listdir("/proc/self/task")) == 1)

    dialers = int(ranks.backend == "tcp")
    ranks.run(2, main)


def test_an_idle_thread_never_runs(ranks):
    def main(rank):
        alcoll.allreduce(bytearray(1 << 20), async_op=True).wait()
        until(progress_threads)
        [thread] = progress_threads()

        def activity():
            status = read(f"/proc/self/task/{thread}/status").splitlines()
            return [line for line in status if "ctxt_switches" in line]

        def sleeps_through():
            before = activity()
            time.sleep(0.3)
            return state(thread) == "S" and activity() == before

        # The thread may still be on its way to sleep, but one that polls never passes.
        until(sleeps_through)

    ranks.run(2, main)


def test_waiting_for_a_late_rank_costs_little_cpu(ranks):
    def main(rank):
        alcoll.barrier()
        if rank == 1:
            blocked(0)
            time.sleep(0.5)
        start = time.process_time()
        entering(rank)
        alcoll.barrier()
        assert time.process_time() - start < 0.1

    ranks.run(2, main)


@pytest.mark.parametrize("each", [False, True], ids=["one_cpu", "a_cpu_for_each_rank"])
def test_the_thread_can_be_pinned(ranks, each):
    allowed = os.sched_getaffinity(0)
    cpus = [max(allowed), min(allowed)] if each else [max(allowed)]

    def main(rank):
        alcoll.barrier(async_op=True).wait()
        until(progress_threads)
        [thread] = progress_threads()
        line = f"Cpus_allowed_list:\t{cpus[rank % len(cpus)]}\n"
        until(lambda: line in read(f"/proc/self/task/{thread}/status"))
        assert os.sched_getaffinity(0) == allowed

    ranks.run(2, main, {"ALCOLL_PROGRESS_CPU": ",".join(map(str, cpus))})


def test_a_dropped_handle_keeps_its_tensors_until_the_call_has_ended(ranks):
    def main(rank):
        x, out = np.ones(4 << 20, np.float32), np.zeros(4 << 20, np.float32)
        alcoll.barrier()
        if rank == 1:
            wait_for("dropped")
            assert (alcoll.allreduce(x) == 2).all()
            check_world()
            check_world()
            return
        alcoll.allreduce(x, out=out, async_op=True)
        tensors = [weakref.ref(x), weakref.ref(out)]
        del x, out
        gc.collect()
        assert all(tensor() is not None for tensor in tensors)
        post("dropped")
        # The first call ends after the dropped one, so the second is the first to start after it.
        check_world()
        check_world()
        assert all(tensor() is None for tensor in tensors)

    assert ranks.run(2, main) == ["", ""]


def test_a_buffer_in_flight_cannot_be_resized(ranks):
    def main(rank):
        x = bytearray([1]) * 100
        alcoll.barrier()
        if rank == 1:
            wait_for("tried")
        handle = alcoll.allreduce_(x, async_op=True)
        if rank == 0:
            with raises(BufferError):
                x.clear()
            post("tried")
        assert set(handle.wait()) == {2}
        x.clear()

    ranks.run(2, main)
