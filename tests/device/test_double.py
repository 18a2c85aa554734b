"""The double must catch each misuse and be as awkward as NCCL, or the other tests prove nothing."""

import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from doubles.cuda import array, calls, control
from doubles.cuda.rank import STUCK_SECONDS, Rank, connected
from faults.job import KILLED
from harness.checks import equal, same
from launch.steps import post, wait_for

pytestmark = pytest.mark.slow

PRELUDE = """
import ctypes, threading
from doubles.cuda.calls import *
from doubles.cuda.control import *
a, b = Stream(), Stream()
x, y = allocate(a), allocate(a)
a.synchronize()
"""

MISUSES = {
    "copy(a, pinned(), ctypes.addressof(ctypes.create_string_buffer(64)))": "pageable memory",
    "copy(a, x, pinned(), kind=2)": "of kind 1 is called kind 2",
    "copy(a, x, y, 65)": "out of bounds",
    "copy(a, x + 1, x, 8)": "overlap",
    "free(a, x); copy(a, y, x)": "after its free",
    "with a.held(): free(a, x); free(a, x)": "freed twice",
    "with a.held(): copy(b, x, allocate(a))": "without waiting for its allocation",
    "with a.held(): copy(a, x, y); copy(b, pinned(), x)": "race",
    "with a.held(), b.held(): copy(a, y, x); free(b, x)": "free",
    "set_device(1); copy(a, x, y)": "while 1 is current",
    "set_device(1); copy(Stream(), x, y)": "has no end there",
    "record(Stream(1))": "recorded on another device",
    "driver.cuCtxPopCurrent_v2(None); driver.cuCtxPopCurrent_v2(None)": "never pushed",
    "driver.cuStreamWriteValue32_v2(a, c_void_p(x), 1, 0)": "pinned memory",
    "with a.capture(): pinned()": "cudaHostAlloc would invalidate",
    "with a.capture(): order(b, a)": "from outside its capture",
    "with a.capture(): order(a, b); copy(b, x, y)": "never joined",
    "with a.capture(): free(a, x)": "no graph allocated",
    "with Stream(blocking=True).capture(): copy(None, x, y)": "legacy stream is used",
    "allreduce(join(), a, x, y)": "before the last call was seen to end",
    "c = settle(join()); allreduce(c, a, x, y); allreduce(c, a, x, y)": "seen to end",
    "c = join(); nccl.ncclCommAbort(c); state(c)": "aborted or destroyed",
    "c = settle(join()); nccl.ncclGroupStart(); allreduce(c, a, x, y)\n"
    "t = threading.Thread(target=state, args=[c]); t.start(); t.join()": "another thread",
    "allreduce(init_all(2)[0], a, x, y)": "several ranks without a group",
    "allreduce(settle(join()), a, x, x + 4, 8)": "overlap and are not in place",
    "allreduce(settle(join()), a, x, pinned())": "not on device 0",
    "allreduce(settle(join()), a, x + 1, y, 8)": "misaligned",
    "allreduce(settle(join()), a, x, y, dtype='int16')": "type 12 is unknown",
    "allreduce(settle(join()), Stream(1), x, y)": "another device's stream",
    "allreduce(settle(join()), Stream(ptr=2), x, y)": "per-thread stream",
    "c = settle(join()); nccl.ncclGroupStart(); allreduce(c, a, x, y); allreduce(c, a, y, y)\n"
    "nccl.ncclGroupEnd()": "share memory that one writes",
    "send(settle(join()), a, x, 0)": "to oneself",
    "allreduce(join_blocking(), a, x, y, op=c_int(6))": "no such operator",
    "nccl.ncclRedOpDestroy(0, join_blocking())": "no such operator",
    "c = join_blocking(); nccl.ncclGroupStart(); allreduce(c, a, x, y)\n"
    "t = threading.Thread(target=nccl.ncclCommAbort, args=[c]); t.start(); t.join()": "another",
}


def run(jobs, code, flags=("-S",)):
    program = f"{PRELUDE}{code}\na.synchronize(); b.synchronize()"
    return jobs.finish(jobs.popen([sys.executable, *flags, "-c", program], text=True))


def check_caught(done, words):
    assert done.returncode == -signal.SIGABRT, done.stderr
    assert done.stderr.startswith("CUDA double: ") and words.lower() in done.stderr.lower()


@pytest.mark.parametrize("code", MISUSES)
def test_a_misuse_is_caught(jobs, code):
    check_caught(run(jobs, code), MISUSES[code])


KERNEL_MISUSES = {
    "s.fold(x, y, 32, 9, 2, 'float32', 'sum')": "out of bounds",
    "s.fold(x + 1, y, 32, 4, 2, 'float32', 'sum')": "misaligned",
    "s.fold(x, np.ones(9).ctypes.data, 32, 4, 2, 'float32', 'sum')": "pageable memory",
    "s.free(x); s.scale(x, y, 4, 1, 1, 'float32', 'float32')": "after its free",
    "PluginStream(s.plugin, 1).rearrange(x, y, 4, [(2, 8)])": "another device's memory",
    "with a.held(): copy(a, x, y); s.rearrange(x, s.allocate(8), 4, [(2, 8)])": "race",
}


@pytest.mark.parametrize("code", KERNEL_MISUSES)
def test_a_kernels_misuse_is_caught(jobs, code):
    setup = """
import numpy as np, time
from harness.plugin_stream import PluginStream, installed_plugin
s = PluginStream(installed_plugin("cuda"))
"""
    check_caught(run(jobs, f"{setup}{code}\ntime.sleep(10)", flags=[]), KERNEL_MISUSES[code])


def test_the_host_cannot_touch_device_memory(jobs):
    assert run(jobs, "ctypes.string_at(x, 1)").returncode == -signal.SIGSEGV


def test_streams_run_late_and_in_order(ranks):
    def main(rank):
        a, b, blocking = control.Stream(), control.Stream(), control.Stream(blocking=True)
        legacy, x, host = control.current_stream(), calls.allocate(a), calls.pinned()
        ctypes.memset(host, 0, 64)
        with a.held():
            calls.order(a, b)
            calls.copy(b, host, x)
            time.sleep(0.01)
            equal(ctypes.string_at(host, 1), b"\0", "behind a held stream")
            legacy.synchronize()
        b.synchronize()
        equal(ctypes.string_at(host, 1), b"\xcd", "fresh memory")
        with legacy.held():
            calls.copy(blocking, x, host)
            time.sleep(0.01)
            assert not blocking.is_idle()
        blocking.synchronize()

        ones = array.asarray(np.ones(3))
        legacy.synchronize()
        with a.capture() as graph:
            calls.order(a, b)
            with b:
                copied = ones.copy()
            calls.order(b, a)
        for value in (2.0, 3.0):
            ones.set(value)
            graph.replay()
            same(copied.get(), np.full(3, value), "a replay")

        address = array.empty(5).ptr
        equal(array.empty(5).ptr, address, "a block that was cached")

    ranks.run(1, main)


def meet(rank, size, join=calls.join):
    if rank == 0:
        post("token", bytes(calls.unique_id()).hex())
    wait_for("token")
    token = calls.UniqueId.from_buffer_copy(bytes.fromhex(Path("token").read_text()))
    return join(size, rank, token)


def test_nccl_has_its_quirks_and_hangs_until_it_is_aborted(ranks):
    def main(rank):
        control.set_device(rank)
        comm, stream = calls.settle(meet(rank, 3)), control.current_stream()

        def allreduce(values, dtype, op):
            x = array.asarray(values, dtype=dtype)
            status = calls.allreduce(comm, stream, x.ptr, x.ptr, x.size, x.dtype.name, op)
            equal(status, calls.IN_PROGRESS, "a non-blocking call")
            calls.settle(comm)
            return x

        for dtype, big in [(np.float16, 2048), (ml_dtypes.bfloat16, 256)]:
            equal(allreduce([[1, big, 1][rank]], dtype, "sum").get().tolist(), [big], dtype)
        equal(allreduce([[np.nan, 1, 2][rank]], "float32", "max").get().tolist(), [2], "NaN")
        equal(allreduce([200], "uint8", "avg").get().tolist(), [600 % 256 // 3], "avg")
        count = 300_001
        same(allreduce(range(count), "int32", "sum").get(), 3 * np.arange(count, dtype="i4"), count)

        x = allreduce([1] * (1 + rank % 2), "int32", "sum")
        time.sleep(0.05)
        assert not stream.is_idle() and calls.state(comm) == calls.SUCCESS
        post(f"stuck{rank}")
        wait_for("stuck0", "stuck1", "stuck2")
        control.nccl.double_nccl_fail()
        equal(calls.state(comm), calls.REMOTE_ERROR, "an asynchronous error")
        control.nccl.ncclCommAbort(comm)
        equal(set(x.get().tobytes()), {control.GARBAGE}, "after the abort")

    ranks.run(3, main)


def test_nccl_refuses_two_ranks_on_one_gpu(ranks):
    def main(rank):
        equal(calls.state(calls.settle(meet(rank, 2))), calls.INVALID_USAGE, "init")

    ranks.run(2, main)


def floats(count=4, value=1):
    return np.full(count, value, np.float32)


def started(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def is_blocked(thread):
    thread.join(STUCK_SECONDS)
    return thread.is_alive()


def test_a_mismatch_of_equal_bytes_completes_with_wrong_values(ranks):
    def main(rank):
        a, b = connected(2)
        # The larger takes several rounds.
        for count in (4, 200_000):
            others = {
                "dtype": lambda x: b.allreduce(x.astype(np.int32)),
                "count": lambda x: b.allreduce(np.ones(2 * x.size, np.float16)),
                "op": lambda x: b.allreduce(x, "max"),
                "kind": lambda x: b.reduce_scatter(x, x.size // 2),
            }
            for name, other in others.items():
                x, y = a.allreduce(floats(count)), other(floats(count))
                assert a.got_garbage(x) and b.got_garbage(y), (name, count)
        a.send(floats(), 1)
        same(b.read(b.receive(np.ones(8, np.float16), 0)), floats().view(np.float16), "a message")
        x, _ = a.allreduce(floats()), b.allreduce(floats())
        same(a.read(x), floats(value=2), "the next call")

    ranks.run(1, main)


def test_a_mismatch_of_unequal_bytes_hangs(ranks):
    def main(rank):
        a, b = connected(2)
        a.send(floats(4), 1), b.receive(floats(5), 0)
        assert a.is_stuck() and b.is_stuck()
        a, b = connected(2)
        a.allreduce(floats(4)), b.reduce_scatter(floats(8), 4)
        assert a.is_stuck() and b.is_stuck()

    ranks.run(1, main)


def test_an_abort_leaves_garbage_here_and_on_the_peers(ranks):
    def main(rank):
        a, b = connected(2)
        b.receive(floats(), 0)
        b.abort()
        a.send(floats(), 1)
        assert not a.is_stuck(), "a send to a receive that was aborted"

        a, b, late = connected(3)
        running, queued = a.allreduce(floats()), a.allreduce(floats())
        a.send(floats(), 1)
        a.ready()
        behind = a.tensor(floats(value=7))
        theirs = [b.allreduce(floats()), b.allreduce(floats()), b.receive(floats(), 0)]
        assert a.is_stuck() and b.is_stuck()
        a.abort()
        with a.stream:
            equal(set(running.get().tobytes() + queued.get().tobytes()), {control.GARBAGE}, "own")
            same(behind.get(), floats(value=7), "the work behind")
        assert all(map(b.got_garbage, theirs))
        assert late.got_garbage(late.allreduce(floats()))
        b.allreduce(floats())
        assert b.is_stuck(), "a call that the aborted rank never made"

    ranks.run(1, main)


def test_an_abort_with_nothing_unfinished_leaves_the_peers_stuck(ranks):
    def main(rank):
        a, b, c = connected(3)
        b.receive(floats(), 0), c.allreduce(floats())
        a.abort()
        assert b.is_stuck() and c.is_stuck()

    ranks.run(1, main)


def test_a_death_leaves_the_peers_stuck(ranks):
    def main(rank):
        control.set_device(rank)
        own = Rank(meet(rank, 2), rank)
        own.read(own.allreduce(floats()))
        if rank:
            wait_for("launched")
            os.kill(os.getpid(), signal.SIGKILL)
        own.allreduce(floats())
        post("launched")
        wait_for("dead")
        assert own.is_stuck()

    job = ranks.start(2, main)
    ranks.jobs.until(lambda: job.processes[1].poll() is not None)
    post("dead")
    job.finish({1: KILLED})


def test_a_graph_keeps_its_communicator_and_replays_garbage_after_an_abort(ranks):
    def main(rank):
        a, b = connected(2)
        with a.stream.capture() as graph:
            x = a.allreduce(floats())
            a.ready()
        aborting = started(a.abort)
        while not control.nccl_calls("ncclCommAbort"):
            time.sleep(0.001)
        for _ in range(2):
            y = b.allreduce(floats())
            assert b.is_stuck()
            with a.stream:
                graph.replay()
                equal(set(x.get().tobytes()), {control.GARBAGE}, "a replay")
            assert b.got_garbage(y)
        assert is_blocked(aborting)
        graph.destroy()
        aborting.join()

    ranks.run(1, main)


def test_an_abort_waits_for_an_operation_behind_a_wait_for_a_word(ranks):
    def main(rank):
        a, b = connected(2)
        word = ctypes.c_uint32.from_address(calls.pinned())
        word.value = 0
        a.stream.call(control.driver.cuStreamWaitValue32_v2, ctypes.byref(word), 1, 0)
        a.allreduce(floats())
        y = b.allreduce(floats())
        aborting = started(a.abort)
        assert is_blocked(aborting) and b.is_stuck()
        word.value = 1
        aborting.join()
        assert b.got_garbage(y)

    ranks.run(1, main)


@pytest.mark.parametrize("way", ["calls", "a group", "a graph"])
def test_collectives_in_different_orders_deadlock_across_communicators(ranks, way):
    def main(rank):
        (a0, a1), (b0, b1) = connected(2), connected(2)

        def launch(*order):
            if way == "a group":
                tensors = [each.tensor(floats()) for each in order]
                with calls.group():
                    for each, x in zip(order, tensors, strict=True):
                        calls.allreduce(each.comm, each.stream, x.ptr, x.ptr, x.size)
            for each in order:
                if way == "calls":
                    each.allreduce(floats())
                elif way == "a graph":
                    with control.on_device(each.device), each.stream:
                        with each.stream.capture() as graph:
                            each.allreduce(floats())
                            each.ready()
                        graph.replay()
                each.ready()

        launch(a0, b0), launch(a1, b1)
        for each in (a0, a1, b0, b1):
            each.stream.synchronize()
        launch(a0, b0), launch(b1, a1)
        assert all(each.is_stuck() for each in (a0, a1, b0, b1))

    ranks.run(1, main)


@pytest.mark.parametrize("queues", [1, 8])
def test_messages_keep_order_across_communicators_only_with_one_queue(ranks, queues):
    def main(rank):
        (a0, a1), (b0, b1) = connected(2), connected(2)
        a0.send(floats(), 1), a0.ready()
        b0.send(floats(), 1), b1.receive(floats(), 0)
        b0.ready()
        if queues == 1:
            assert b1.is_stuck()
            return
        b1.ready(), b1.stream.synchronize()
        other = Rank(a0.comm, 0)
        with calls.group():
            calls.send(a0.comm, other.stream, other.tensor(floats(16)).ptr, 0)
            calls.receive(a0.comm, other.stream, other.tensor(floats(16)).ptr, 0)
        assert other.is_stuck(), "behind a message of its own communicator"
        a1.receive(floats(), 0), a1.ready()
        other.stream.synchronize()

    ranks.run(1, main, {"CUDA_DEVICE_MAX_CONNECTIONS": str(queues)})


def test_a_blocking_communicator_waits_for_its_peer_and_may_be_watched(ranks):
    def main(rank):
        token, comms = calls.unique_id(), {}

        def join(rank):
            control.set_device(rank)
            comms[rank] = calls.join_blocking(2, rank, token)

        joining = started(join, 0)
        assert is_blocked(joining)
        join(1), joining.join()
        a, b = Rank(comms[0], 0), Rank(comms[1], 1)
        pairs = [
            (lambda: a.allreduce(floats()), lambda: b.allreduce(floats())),
            (lambda: a.send(floats(), 1), lambda: b.receive(floats(), 0)),
            (lambda: a.receive(floats(), 1), lambda: b.send(floats(), 0)),
        ]
        for first, second in pairs:
            calling = started(first)
            assert is_blocked(calling)
            equal(calls.state(a.comm), calls.SUCCESS, "from another thread")
            second(), calling.join()
            # Now that they are connected, neither waits.
            first(), second()
        equal(control.nccl_threads(), 0, "threads")

    ranks.run(1, main)


def test_communicators_and_connections_cost_device_memory(ranks):
    def main(rank):
        whole, each, link = calls.free_bytes(), control.COMMUNICATOR_BYTES, control.CONNECTION_BYTES
        a, b = (Rank(comm, device) for device, comm in enumerate(calls.join_all(2)))
        equal((whole - calls.free_bytes(), control.device_bytes()), (each, 2 * each), "at first")
        a.allreduce(floats()), b.allreduce(floats())
        for _ in range(2):
            a.send(floats(), 1), b.receive(floats(), 0)
        a.receive(floats(), 1), b.send(floats(), 0)
        a.ready(), b.ready()
        tensors = sum(x.nbytes for x in a.kept)
        equal(whole - calls.free_bytes(), each + 2 * link + tensors, "connected")
        equal((control.nccl_communicators(), control.nccl_connections()), (2, 4), "live")
        control.nccl.ncclCommDestroy(a.comm), b.abort()
        equal((control.nccl_communicators(), control.nccl_connections()), (0, 0), "ended")
        equal(control.device_bytes(), 2 * tensors, "ended")
        equal(control.peak_device_bytes(reset=True), 2 * (each + 2 * link + tensors), "the peak")
        equal(control.peak_device_bytes(), 2 * tensors, "after a reset")

    ranks.run(1, main)


def test_the_counters(ranks):
    def main(rank):
        from harness.plugin_stream import PluginStream, installed_plugin

        def counts():
            return control.nccl_groups(), control.nccl_launches(), control.nccl_threads()

        stream, one, two = control.Stream(), calls.settle(calls.join()), calls.settle(calls.join())
        x, y, z = (calls.allocate(stream) for _ in range(3))
        control.made(control.cudart.cudaMalloc, ctypes.c_size_t(8))
        equal(control.allocations(), (1, 3), "allocations")
        equal(counts(), (0, 0, 2), "after two inits")
        calls.allreduce(one, stream, x, x), calls.settle(one)
        equal(counts(), (1, 1, 3), "after a lone call")
        with calls.group(), calls.group():
            for comm, buffer in [(one, x), (two, y), (one, z)]:
                calls.allreduce(comm, stream, buffer, buffer)
        calls.settle(one), calls.settle(two)
        with calls.group():
            pass
        equal(counts(), (2, 3, 4), "after a group, and an empty one")
        equal((control.nccl_calls("ncclAllReduce"), control.kernel_launches()), (4, 0), "calls")
        calls.free(stream, z), stream.synchronize()
        equal(control.device_bytes() - 2 * control.COMMUNICATOR_BYTES, 2 * 64 + 8, "in use")
        PluginStream(installed_plugin("cuda")).scale(x, y, 4, 1, 1, "float32", "float32")
        equal(control.kernel_launches(), 1, "kernels")

    ranks.run(1, main)


def test_an_average_and_a_premultiplied_sum_round_as_in_nccl(ranks):
    def main(rank):
        world = connected(3)

        def allreduce(values, ops):
            results = [each.allreduce(values, op) for each, op in zip(world, ops, strict=True)]
            return world[0].read(results[0])

        for dtype in (np.float16, ml_dtypes.bfloat16, np.float32):
            values = np.array([*range(1, 100), ml_dtypes.finfo(dtype).max * 0.75], dtype)
            third = values * dtype(1 / 3)
            assert (third + third + third != values).any()
            same(allreduce(values, ["avg"] * 3), third + third + third, dtype)

            ops = [calls.premultiplied_sum(each.ready(), dtype(0.3)) for each in world]
            term = values * dtype(0.3)
            same(allreduce(values, ops), term + term + term, dtype)
        equal(allreduce(np.int32([2**30]), ["avg"] * 3).tolist(), [-(2**30 // 3)], "integers")

        with world[0].stream.held():
            for each in world:
                op = calls.premultiplied_sum(each.ready(), np.float32(1 + each.device))
                x = each.allreduce(floats(), op)
                control.nccl.ncclRedOpDestroy(op, each.comm)
        same(each.read(x), floats(value=1 + 2 + 3), "each rank's own scalar, destroyed early")

    ranks.run(1, main)


def test_64_ranks(ranks):
    def main(rank):
        world = connected(64)
        for count in (1, 1500):
            values = np.arange(64 * count, dtype=np.int32)
            parts = [each.reduce_scatter(values + each.device, count) for each in world]
            got = np.concatenate([each.read(x) for each, x in zip(world, parts, strict=True)])
            same(got, 64 * values + sum(range(64)), count)
        world[63].send(values, 62)
        same(world[62].read(world[62].receive(values, 63)), values, "a message")

    ranks.run(1, main, {"DOUBLE_DEVICES": "64"})
