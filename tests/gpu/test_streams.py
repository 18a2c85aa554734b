"""Calls are ordered like kernels, and their memory is safe from caching allocators.

Each race runs once without its delay, since a first launch or allocation may wait for the device.
"""

import itertools

import numpy as np
from gpu.marks import on_gpus
from harness import equal, invoke, raises, same

DELAY = 0.05
COUNTS = (64, 300_000)
JUNK = -7


def holds(gpu, x, value, case):
    same(gpu.unwrap(x), np.full(x.shape[0], value, np.int32), case)


def exchange(comm, gpu, mode, x):
    peer = 1 - comm.rank()
    return invoke(comm, mode, "sendrecv", x, peer, gpu.empty(x.shape[0]), peer)


# With what each gives on ranks 0 and 1, for inputs of 1 and 2. NCCL itself has no bxor.
CALLS = {
    "sum": (lambda comm, gpu, mode, x: invoke(comm, mode, "allreduce", x), (3, 3)),
    "bxor in place": (
        lambda comm, gpu, mode, x: invoke(comm, mode, "allreduce_", x, "bxor"),
        (3, 3),
    ),
    "broadcast": (lambda comm, gpu, mode, x: invoke(comm, mode, "broadcast", x, 1), (2, 2)),
    "scatter": (lambda comm, gpu, mode, x: invoke(comm, mode, "scatter", x, 1), (2, 2)),
    "sendrecv": (exchange, (2, 1)),
}


@on_gpus()
def test_a_call_comes_between_the_work_before_and_after_it(comm, gpu):
    rank = comm.rank()
    forms = itertools.product(CALLS, ["blocking", "async"])
    for turn, (name, mode) in enumerate(forms):
        call, results = CALLS[name]
        with gpu.new_stream():
            for delay in (0, DELAY):
                x = gpu.full(COUNTS[turn % 3 % 2], JUNK)
                gpu.synchronize()
                # Rank 1's input is late, and so is rank 0's result.
                gpu.stall(delay * rank)
                gpu.fill(x, rank + 1)
                result = call(comm, gpu, mode, x)
                seen = gpu.copy(result)
                gpu.fill(x, JUNK)
                gpu.fill(result, JUNK)
                holds(gpu, seen, results[rank], f"{name}, {mode}, {delay} s late")


@on_gpus()
def test_the_host_does_not_wait_for_the_device(comm, gpu):
    for delay in (0, 1):
        x = gpu.full(COUNTS[1], 1)
        comm.barrier()
        gpu.stall(delay)
        comm.allreduce_(x)
        handle = comm.allreduce(x, async_op=True)
        result = handle.wait()
        if delay:
            equal((gpu.is_idle(), handle.done()), (False, False), "idle and done during a stall")
        assert handle.wait(timeout=30) is result and handle.done(), "not done after a timed wait"
        holds(gpu, result, 4, f"{delay} s late")


@on_gpus()
def test_wait_orders_the_stream_that_is_current_then(comm, gpu):
    first, second = gpu.new_stream(), gpu.new_stream()
    for delay in (0, DELAY):
        with first:
            x = gpu.full(COUNTS[1], JUNK)
            gpu.stall(delay)
            gpu.fill(x, 1)
            handle = comm.allreduce_(x, async_op=True)
        with second:
            holds(gpu, gpu.copy(handle.wait()), 2, f"{delay} s late")


@on_gpus()
def test_an_async_call_leaves_the_current_stream_free(comm, gpu):
    with gpu.new_stream():
        for is_warm in (False, True):
            x, other = gpu.full(COUNTS[0], 1), gpu.full(COUNTS[0], 0)
            gpu.synchronize()
            gpu.stall(comm.rank() * is_warm)
            handle = comm.allreduce(x, async_op=True)
            if comm.rank() == 0 and is_warm:
                gpu.fill(other, 5)
                gpu.synchronize()
                assert not handle.done(), "the stream has waited for the peer's device"
            holds(gpu, handle.wait(), 2, "the result")


@on_gpus()
def test_calls_from_two_streams_do_not_mix(comm, gpu):
    streams = gpu.new_stream(), gpu.new_stream()
    for delay in (0, DELAY):
        results = []
        for turn in range(6):
            with streams[turn % 2]:
                # The ranks' streams get there in opposite orders.
                gpu.stall(delay * (turn == comm.rank()))
                results.append(comm.allreduce(gpu.full(COUNTS[1], turn), "bor"))
        for turn, result in enumerate(results):
            with streams[turn % 2]:
                holds(gpu, result, turn, f"call {turn}, {delay} s late")


@on_gpus()
def test_dropped_tensors_are_not_reused_before_the_call_ends(comm, gpu):
    for count, delay in itertools.product(COUNTS, (0, DELAY)):
        gpu.stall(delay * comm.rank())
        # The second call waits behind the first, so its input is read late too.
        comm.allreduce(gpu.full(count, 9), out=gpu.empty(count), async_op=True)
        handle = comm.allreduce(gpu.full(count, 1), async_op=True)
        successors = [gpu.full(count, JUNK) for _ in range(6)]
        holds(gpu, handle.wait(), 2, f"the result of {count}, {delay} s late")
        for x in successors:
            holds(gpu, x, JUNK, f"a later tensor of {count}, {delay} s late")


@on_gpus()
def test_host_and_device_calls_mix(comm, gpu):
    device = gpu.current_device()
    with comm.split(0, key=-comm.rank()) as mirrored:
        x = gpu.full(COUNTS[0], comm.rank() + 1)
        gpu.stall(DELAY)
        handle = comm.allreduce(x, async_op=True)
        equal(comm.allreduce(np.ones(2)).tolist(), [2, 2], "a host call meanwhile")
        holds(gpu, handle.wait(), 3, "the world")
        holds(gpu, mirrored.broadcast(x), 2, "a part")
    equal(gpu.current_device(), device, "the current device")


class OnlyDLPack:
    """Hides a tensor's framework, and with it its stream."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


@on_gpus()
def test_the_host_waits_for_a_producer_that_shows_no_stream(comm, gpu):
    with gpu.new_stream():
        for mode, delay in itertools.product(["blocking", "async"], (0, DELAY)):
            x = gpu.full(COUNTS[1], JUNK)
            gpu.stall(delay * comm.rank())
            gpu.fill(x, 1)
            invoke(comm, mode, "allreduce_", OnlyDLPack(x))
            holds(gpu, x, 2, f"{mode}, {delay} s late")
        with raises(TypeError, "a new result", "Pass out="):
            comm.allreduce(OnlyDLPack(x))
