"""What a call costs on NCCL: launches, threads, communicators, connections and memory."""

import itertools
import os

import ml_dtypes
import numpy as np
import pytest
from device.rig import check_sum, holds, ones, started, unproxied
from doubles.cuda import array, control
from harness import ALGORITHMS, REDUCTIONS, Case, equal, on_ranks, same, sample
from harness.reference import reduction

import alcoll

pytestmark = pytest.mark.slow


def counters():
    return np.array(
        [
            control.nccl_launches(),
            control.kernel_launches(),
            sum(control.allocations()),
            control.nccl_threads(),
            control.nccl_connections(),
        ]
    )


def check_one_collective(comm, device):
    size = comm.size()
    forms = ["allreduce_", "reduce_scatter"], ["float32", "bfloat16"], ["sum", "avg"]
    for name, dtype, op in itertools.product(*forms):
        x, before = ones(device, 3 * size, dtype), counters()
        holds(getattr(comm, name)(x, op), size if op == "sum" else 1, (name, dtype, op))
        # 1/size would be rounded in NCCL, unless it is a power of two.
        passes = op == "avg" and size.bit_count() > 1
        equal((counters() - before).tolist(), [1, passes, 0, 0, 0], (name, dtype, op))


@on_ranks(2, 3, backends=["nccl"])
def test_sum_and_avg_are_one_collective_without_scratch(proxy):
    check_one_collective(unproxied(proxy)[0], proxy.producer.device)


@on_ranks(2, backends=["nccl"])
def test_an_allgather_in_place_is_one_collective_without_scratch(proxy):
    comm, wrap = unproxied(proxy)
    rank = comm.rank()
    out = wrap(np.full(10, rank, np.float32))
    before = counters()
    comm.allgather(out[5 * rank : 5 * rank + 5], out=out)
    equal((counters() - before).tolist(), [1, 0, 0, 0, 0], "launches, kernels and allocations")
    equal(out.get().tolist(), [0] * 5 + [1] * 5, "the result")


def test_they_are_on_64_ranks_too(ranks):
    def main(_):
        # Forking spares 63 imports.
        rank = next((rank for rank in range(1, 64) if os.fork() == 0), 0)
        os.environ.update(RANK=str(rank), WORLD_SIZE="64")
        alcoll.init(timeout=60)
        check_one_collective(started(rank), rank)
        for dtype in ("bfloat16", "float32"):
            top = ml_dtypes.finfo(dtype).max
            holds(alcoll.allreduce(ones(rank, 2, dtype).set(top), "avg"), top, f"top of {dtype}")
        alcoll.shutdown()
        if rank == 0:
            equal({os.wait()[1] for _ in range(63)}, {0}, "the statuses")

    ranks.run(1, main, {"ALCOLL_BACKEND": "nccl", "DOUBLE_DEVICES": "64"}, timeout=120)


@on_ranks(3, backends=["nccl"], scope="function")
def test_no_reduction_connects_pairs_of_ranks(proxy):
    forms = [("float16", "avg"), ("int8", "avg"), ("int16", "bxor"), ("float32", "max")]
    for name, (dtype, op) in itertools.product(REDUCTIONS, forms):
        Case(name, dtype, op=op).check(proxy)
    equal((control.nccl_connections(), control.nccl_threads()), (0, 0), "connections and threads")


@on_ranks(3, backends=["nccl"])
def test_rank_order_gives_the_hosts_bits_on_nccl(proxy):
    comm, wrap = unproxied(proxy)
    assert "rank_order" in ALGORITHMS["allreduce"], "the conformance tests leave it out"
    for dtype, op in itertools.product(["bfloat16", "float16", "float32"], ["sum", "avg"]):
        inputs = [sample(dtype, (10_001,), rank) for rank in range(3)]
        launches, mine = control.nccl_launches(), inputs[comm.rank()]
        actual = comm.allreduce(wrap(mine), op, algorithm="rank_order").get()
        same(actual, comm.allreduce(mine, op), f"{op} of {dtype} beside the host's")
        if op == "sum":
            same(actual, reduction(inputs, op), f"{op} of {dtype}")
        equal(control.nccl_launches() - launches, 1, "launches")


@on_ranks(2, backends=["nccl"], scope="function")
def test_a_pair_has_one_communicator_until_both_send_first(proxy):
    comm, _ = unproxied(proxy)
    device, peer, before = proxy.producer.device, 1 - comm.rank(), control.nccl_communicators()
    out = array.empty(5, dtype="float32", device=device)
    for sender in (1, 0, 0, 1, 0):
        if sender == peer:
            holds(comm.recv(out.set(0), peer), 1, f"from rank {sender}")
        else:
            comm.send(ones(device), peer)
    holds(comm.sendrecv(ones(device), peer, out.set(0), peer), 1, "a swap")
    equal(control.nccl_communicators() - before, 1, "communicators")
    comm.send(ones(device), peer)
    holds(comm.recv(out.set(0), peer), 1, "after both have sent first")
    # A helper thread launches this rank's send, which is certain only once the peer has it.
    comm.barrier()
    equal(control.nccl_communicators() - before, 2, "communicators after that")
    check_sum(comm, device)
    equal(control.nccl_threads(), 0, "NCCL's threads")
