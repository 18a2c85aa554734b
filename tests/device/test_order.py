"""A call is ordered on its stream as a kernel is, and keeps its tensors until it has run.

A held stream runs nothing, so a call that waited for one would never return. The double aborts a
rank whose streams race.
"""

import contextlib
import itertools
import threading
import time

import numpy as np
from device.rig import ROUTES, check_sum, holds, ones, stream_of, unproxied
from doubles.cuda import array, control
from faults.rank import until
from harness import COLLECTIVES, EXCHANGES, Case, equal, on_ranks, raises, same

import alcoll

SHAPES = [(11, 3), (100_003,)]


def on_routes(*sizes):
    return on_ranks(*sizes, backends=ROUTES)


def values_of(tensor):
    return None if tensor is None else tensor.get()


def consumed(tensor):
    return None if tensor is None else tensor.copy()


@on_routes(1, 2, 3)
def test_a_call_follows_its_producer_and_precedes_its_consumer(proxy):
    comm, wrap = unproxied(proxy)
    # NCCL sums the first itself. The second takes our kernels and their scratch memory.
    for name, dtype, shape, mode in itertools.product(
        COLLECTIVES, ["int32", "int16"], SHAPES, ["blocking", "async"]
    ):
        case = Case(name, dtype, shape, root=comm.size() - 1, mode=mode)
        x = wrap(np.zeros(shape, dtype))
        with stream_of(x).held():
            result = consumed(case.call(comm, x.set(case.input(comm))))
            x.set(0)
        case.verify(comm, values_of(result))


@on_ranks(2, backends=["nccl"])
def test_the_host_does_not_wait_for_a_peers_device(proxy):
    comm, wrap = unproxied(proxy)
    cases = [Case(name, shape=SHAPES[1]) for name in COLLECTIVES if name not in EXCHANGES]
    inputs = [wrap(case.input(comm)) for case in cases]
    with stream_of(inputs[0]).held() if comm.rank() else contextlib.nullcontext():
        results = [case.call(comm, x) for case, x in zip(cases, inputs, strict=True)]
        if comm.rank() == 0:
            assert not stream_of(results[0]).is_idle(), "the work ended before rank 1's had begun"
            comm.send(np.zeros(0), 1)
        else:
            comm.recv(np.zeros(0), 0)
    for case, result in zip(cases, results, strict=True):
        case.verify(comm, values_of(result))


@on_routes(2)
def test_async_calls_are_on_their_streams_when_they_return(proxy):
    world, wrap = unproxied(proxy)
    x = wrap(np.ones(SHAPES[1]))
    # A first call has the most to wait for.
    with world.dup() as comm:
        time.sleep(0.05 * comm.rank())
        for _ in range(5):
            comm.allreduce_(x, async_op=True)
        with control.on_device(x.device):
            control.cudart.cudaDeviceSynchronize()
        holds(x, 32, "five sums in order")


# The double runs a device's collectives one at a time, so any other order would deadlock.
@on_ranks(3, backends=["nccl"])
def test_launches_keep_program_order_across_communicators(proxy):
    world, _ = unproxied(proxy)
    with world.dup() as first, world.dup() as second:
        handles = []
        for turn in range(60):
            comm, launches = [first, second, world][turn % 3], control.nccl_launches()
            handles.append(comm.allreduce_(ones(proxy.producer.device), async_op=True))
            equal(control.nccl_launches() - launches, 1, f"launches in turn {turn}")
        for handle in reversed(handles):
            holds(handle.wait(), 3, "a sum")


@on_routes(1, 2)
def test_an_async_call_leaves_the_stream_free_and_wait_orders_another(proxy):
    comm, wrap = unproxied(proxy)
    other = control.Stream(proxy.producer.device)
    for name in COLLECTIVES:
        case = Case(name)
        x = wrap(case.input(comm))
        with stream_of(x).held():
            handle = case.start(comm, x)
            with other:
                result = handle.wait()
                copied = consumed(result)
            assert not handle.done(), f"{case}: done before its input was"
        with other:
            case.verify(comm, values_of(copied))
        until(handle.done)
    x = ones(other.device)
    with stream_of(x).held() if comm.rank() else contextlib.nullcontext():
        handle = comm.allreduce(x, async_op=True)
        if comm.rank() == 1:
            comm.recv(np.zeros(0), 0)
        elif comm.size() > 1:
            stream_of(x).synchronize()
            comm.send(np.zeros(0), 1)
    holds(handle.wait(), comm.size(), "a call that did not hold up the stream")


@on_routes(1, 2)
def test_a_wait_with_a_timeout_waits_for_the_device(proxy):
    comm, _ = unproxied(proxy)
    x = ones(proxy.producer.device)
    with stream_of(x).held():
        handle = comm.allreduce_(x, async_op=True)
        with raises(alcoll.CollectiveTimeout, "a held stream"):
            handle.wait(timeout=0.02)
    assert handle.wait(timeout=60) is x and handle.done(), "not done after the wait"
    with control.Stream(x.device):
        holds(x, comm.size(), "on a stream that waited for nothing")


@on_routes(2, 3)
def test_calls_on_several_streams_do_not_race(proxy):
    comm, wrap = unproxied(proxy)
    device = proxy.producer.device
    streams = [control.Stream(device), control.Stream(device, ptr=2), control.Stream(device, ptr=1)]
    cases = [Case(name, "int16", SHAPES[1]) for name in COLLECTIVES]
    results = []
    streams[comm.rank()].sleep(0.05)
    for case, stream in zip(cases, itertools.cycle(streams)):
        with stream:
            results.append(case.call(comm, wrap(case.input(comm))))
    for case, result, stream in zip(cases, results, itertools.cycle(streams)):
        with stream:
            case.verify(comm, values_of(result))


@on_routes(1, 2)
def test_dropped_tensors_are_kept_from_the_allocator_until_the_work_ends(proxy):
    comm, wrap = unproxied(proxy)
    device = proxy.producer.device
    for name, waits in itertools.product(["allreduce", "allreduce_", "allgather"], [False, True]):
        case = Case(name, "int16", SHAPES[1])
        with control.current_stream(device).held():
            x = wrap(case.input(comm))
            address, handle = x.ptr, case.start(comm, x)
            del x
            if not waits:
                del handle
            assert array.is_held(address), f"{case}: x was let go with the call in flight"
            # This would take x's block, were that free.
            wrap(np.zeros(case.shape, case.dtype))
        if waits:
            case.verify(comm, handle.wait(60).get())
            del handle
        else:
            # As on the host, it is a later call that clears a dropped handle away.
            for _ in range(2):
                comm.allreduce(ones(device), async_op=True).wait(60)
        until(lambda: not array.is_held(address))  # noqa: B023


@on_routes(1, 2)
def test_a_tensor_is_let_go_once_its_stream_follows_the_call(proxy):
    comm, _ = unproxied(proxy)
    for name, is_async in itertools.product(["allreduce", "allgather"], [False, True]):
        x = ones(proxy.producer.device)
        with stream_of(x).held():
            address, result = x.ptr, getattr(comm, name)(x, async_op=is_async)
            del x
            equal(array.is_held(address), is_async, f"held before the wait, {name}")
            result = result.wait() if is_async else result
            assert not array.is_held(address), f"{name}, {is_async=}: x is still held"
            # This takes x's block.
            ones(result.device).set(-1)
        holds(result, comm.size() if name == "allreduce" else 1, name)


# The counts are the whole process's, and other tests' failed calls may keep their tensors for good.
@on_ranks(2, backends=ROUTES, scope="function")
def test_calls_leave_nothing_behind(proxy):
    comm, wrap = unproxied(proxy)
    driver, peer = control.driver, 1 - comm.rank()

    def work():
        for name, mode in itertools.product(COLLECTIVES, ["blocking", "async"]):
            case = Case(name, "int16", mode=mode)
            values_of(case.call(comm, wrap(case.input(comm).T.copy()).T))
        comm.sendrecv(wrap(np.ones(3)), peer, wrap(np.ones(3)), peer).get()
        comm.barrier()
        until(lambda: driver.producer_blocks_held() == driver.double_pool_bytes() == 0)
        return driver.double_stream_count(), driver.double_pinned_bytes()

    before, events = work(), control.cudart.double_event_count()
    for turn in range(5):
        equal(work(), before, f"streams and pinned bytes in turn {turn}")
    # The latest calls may still have theirs.
    until(lambda: control.cudart.double_event_count() <= events + 2)


@on_routes(1, 2)
def test_the_current_device_is_left_alone(proxy):
    comm, wrap = unproxied(proxy)
    device, elsewhere = proxy.producer.device, 11
    with control.on_device(elsewhere), comm.dup() as other:
        for name, mode in itertools.product(COLLECTIVES, ["blocking", "async"]):
            case = Case(name, "int16", mode=mode)
            case.verify(other, values_of(case.call(other, wrap(case.input(other)))))
            equal(control.current_device(), elsewhere, case)
            equal(control.driver.double_context_depth(), 1, f"{case}: contexts")
    depths = []

    def without_a_context():
        check_sum(comm, device)
        depths.append(control.driver.double_context_depth())

    thread = threading.Thread(target=without_a_context)
    thread.start()
    thread.join()
    equal(depths, [0], "the contexts of a new thread")
    # Each context costs hundreds of MiB on its GPU.
    equal(control.devices_with_context(), [device, elsewhere], "devices that were touched")


@on_routes(2, 3)
def test_host_and_device_calls_mix(proxy):
    comm, wrap = unproxied(proxy)
    cases = [Case(name, seed=seed) for name in COLLECTIVES for seed in range(2)]
    started = []
    for case in cases:
        x = case.input(comm)
        started.append(case.start(comm, wrap(x) if case.seed else x))
        same(comm.allreduce(1), comm.size(), f"a number after {case}")
    for case, handle in zip(cases, started, strict=True):
        case.verify(comm, values_of(handle.wait()) if case.seed else handle.wait())


@on_routes(2)
def test_tensors_in_several_places_are_refused(proxy):
    comm, _ = unproxied(proxy)
    x = ones(proxy.producer.device)
    calls = {
        "a host tensor in the list": lambda: comm.allreduce([x, np.ones(5)]),
        "out on the host": lambda: comm.allreduce(x, out=np.ones(5, np.float32)),
        "x on the host": lambda: comm.allreduce(np.ones(5, np.float32), out=x),
    }
    for label, call in calls.items():
        with raises((TypeError, ValueError), label, f"CUDA device {x.device}"):
            call()
        check_sum(comm, x.device)
