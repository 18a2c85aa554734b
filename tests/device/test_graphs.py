"""Calls in a CUDA graph."""

import contextlib

import numpy as np
from device.rig import check_sum, holds, ones, unproxied
from doubles.cuda import control
from harness import COLLECTIVES, EXCHANGES, Case, on_ranks, raises

import alcoll


def check_replays(proxy, names):
    comm, wrap = unproxied(proxy)
    cases = [
        Case(name, dtype, mode=mode)
        for name in names
        for dtype, mode in [("int32", "blocking"), ("int16", "blocking"), ("bfloat16", "async")]
    ]
    with control.Stream(proxy.producer.device) as stream:
        inputs = [wrap(np.zeros(case.shape[::-1], case.dtype)).T for case in cases]
        inputs[::2] = [wrap(np.zeros(case.shape, case.dtype)) for case in cases[::2]]
        with stream.capture() as graph:
            results = [case.call(comm, x) for case, x in zip(cases, inputs, strict=True)]
        with contextlib.ExitStack() as stack, control.on_device(stream.device):
            stack.callback(graph.destroy)
            for seed in range(3):
                for case, x in zip(cases, inputs, strict=True):
                    x.set(case.but(seed=seed).input(comm))
                graph.replay()
                for case, result in zip(cases, results, strict=True):
                    case.but(seed=seed).verify(comm, None if result is None else result.get())
                check_sum(comm, stream.device)


@on_ranks(1, 2, 3, backends=["nccl"])
def test_a_graph_replays_its_calls_on_new_values(proxy):
    check_replays(proxy, [name for name in COLLECTIVES if name not in EXCHANGES])


@on_ranks(1, 3, backends=["nccl"])
def test_a_graph_replays_exchanges(proxy):
    check_replays(proxy, EXCHANGES)


@on_ranks(2, backends=["nccl"])
def test_a_capture_runs_nothing_and_survives_calls_in_flight(proxy):
    comm, _ = unproxied(proxy)
    x, y = ones(proxy.producer.device), ones(proxy.producer.device)
    control.current_stream(x.device).synchronize()
    stream = control.Stream(x.device)
    # Its clean-up falls into the capture, where most CUDA calls are forbidden on any thread.
    handle = comm.allreduce_(y, async_op=True)
    with stream.capture() as graph:
        comm.allreduce_(x)
        comm.barrier()
    holds(handle.wait(), 2, "the call in flight")
    holds(x, 1, "after the capture")
    graph.destroy()


@on_ranks(2, backends=["nccl"])
def test_the_first_call_cannot_be_captured(proxy):
    world, _ = unproxied(proxy)
    x = ones(proxy.producer.device)
    with world.dup() as comm:
        with (
            control.Stream(x.device).capture() as graph,
            raises((alcoll.BackendError, ValueError), "a first call", "captur"),
        ):
            comm.allreduce_(x)
        graph.destroy()
        check_sum(comm, x.device)


@on_ranks(2, backends=["host-transfer"])
def test_host_transfer_refuses_a_capture(proxy):
    comm, _ = unproxied(proxy)
    x = ones(proxy.producer.device)
    with (
        control.Stream(x.device).capture() as graph,
        raises((alcoll.BackendError, ValueError), "a capture", "captur", "host-transfer"),
    ):
        comm.allreduce_(x)
    graph.destroy()
    check_sum(comm, x.device)


@on_ranks(3, backends=["nccl"])
def test_a_graph_replays_a_ring_of_async_messages(proxy):
    world, _ = unproxied(proxy)
    rank, device = world.rank(), proxy.producer.device
    with world.dup() as comm, control.Stream(device) as stream, control.on_device(device):
        x, out = ones(device, 1 << 20), ones(device, 1 << 20)
        calls = [(comm.send, x, (rank + 1) % 3), (comm.recv, out, (rank - 1) % 3)]

        def ring(order):
            for handle in [call(*rest, async_op=True) for call, *rest in calls[::order]]:
                handle.wait()

        ring(1)
        stream.synchronize()
        for order in (1, -1):
            with stream.capture() as graph:
                ring(order)
            x.set(order * rank)
            graph.replay()
            holds(out, order * ((rank - 1) % 3), f"{order=}")
            graph.destroy()
