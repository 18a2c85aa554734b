"""What the ranks of these tests share."""

import numpy as np
from doubles.cuda import array, control
from faults.rank import kill
from harness.checks import same
from launch.steps import post, wait_for

import alcoll

ROUTES = ["nccl", "host-transfer"]


def unproxied(proxy):
    """A pool's own communicator, after its first device call, and a maker of its tensors."""
    check_sum(proxy.inner, proxy.producer.device)
    return proxy.inner, proxy.producer.wrap


def stream_of(tensor):
    return control.current_stream(tensor.device)


def ones(device, count=5, dtype="float32"):
    return array.asarray(np.ones(count, dtype), device=device)


def holds(tensor, value, case):
    same(tensor.get(), np.full(tensor.shape, value, tensor.dtype), case)


def check_sum(comm, device):
    holds(comm.allreduce(ones(device)), comm.size(), "a sum of ones")


def started(rank):
    """The world, once it has chosen its route with this rank on the device of its own number."""
    control.set_device(rank)
    check_sum(alcoll.world(), rank)
    return alcoll.world()


def lose_with_call_queued(comm, x, victim):
    """Every rank launches a sum of `x`. The victim is killed before its device gets there."""
    if comm.rank() == victim:
        with stream_of(x).held():
            comm.allreduce_(x)
            wait_for(*(f"queued{rank}" for rank in range(comm.size()) if rank != victim))
            kill()
    comm.allreduce_(x)
    post(f"queued{comm.rank()}")
