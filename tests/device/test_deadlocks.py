"""A call on a device is blocked for as long as its host phase is."""

import pytest
from device.rig import ROUTES, ones, started
from faults.deadlocks import deadlocks, finish_all

import alcoll

pytestmark = [pytest.mark.slow, pytest.mark.shm_only]


def opposite_orders(rank):
    comm = started(rank)
    other = comm.dup()
    with deadlocks("rank 0: allreduce", "rank 1: allreduce", "device=cuda"):
        (other if rank else comm).allreduce_(ones(rank))
    alcoll.shutdown()


def a_receive_against_a_collective(rank):
    comm, x = started(rank), ones(rank)
    comm.sendrecv(x, 1 - rank, ones(rank), 1 - rank)
    with deadlocks("rank 0: recv(", "rank 1: allreduce"):
        comm.allreduce_(x) if rank else comm.recv(x, 1)
    alcoll.shutdown()


def waits_on_receives(rank):
    comm = started(rank)
    handle = comm.recv(ones(rank), 1 - rank, async_op=True)
    with deadlocks("rank 0: recv(", "rank 1: recv("):
        handle.wait()
    alcoll.shutdown()


def test_on_each_route(ranks):
    cases = [opposite_orders, a_receive_against_a_collective, waits_on_receives]
    jobs = {
        (route, main.__name__): ranks.start(2, main, {"ALCOLL_BACKEND": route})
        for route in ROUTES
        for main in cases
    }
    finish_all(jobs)
