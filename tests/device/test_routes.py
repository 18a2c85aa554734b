"""Which backend device tensors get, and what is special to each."""

import itertools
import os

import numpy as np
import pytest
from device.rig import ROUTES, check_sum, holds, ones, started, unproxied
from doubles.cuda import array, build, control
from doubles.cuda.producer import Producer
from faults.rank import until
from harness.cases import ALGORITHMS, COLLECTIVES, REDUCTIONS, Case
from harness.checks import equal, raises, same
from harness.data import sample
from harness.marks import on_ranks
from harness.proxy import Proxy
from harness.reference import result

import alcoll

pytestmark = pytest.mark.slow

MIB = 1 << 20


def use_world_and_parts(device):
    """Gives the number of NCCL communicators that this took."""
    check_sum(alcoll.world(), device)
    for _ in range(2):
        with alcoll.world().dup() as other:
            check_sum(other, device)
    return control.nccl_calls("ncclCommInit")


def said_once(outputs, *fragments):
    [line] = "".join(outputs).splitlines()
    return all(fragment in line for fragment in fragments)


def test_ranks_with_their_own_gpus_get_nccl_in_silence(ranks):
    def main(rank):
        same(alcoll.allreduce(1), 2, "a host call")
        equal(control.devices_with_context(), [], "devices that a host call touched")
        # As under CUDA_VISIBLE_DEVICES, each rank calls its GPU device 0.
        equal(use_world_and_parts(0), 3, "NCCL communicators")
        equal(control.nccl_calls("ncclAllReduce"), 3, "calls of NCCL")
        alcoll.shutdown()
        until(lambda: control.nccl.double_nccl_live() == 0)
        equal(control.nccl_calls("ncclCommAbort"), 0, "aborts")

    job = ranks.job(2, main)
    for rank in range(2):
        job.start(rank, DOUBLE_FIRST_BUS=str(1 + rank))
    assert job.finish() == ["", ""]


def test_ranks_that_share_a_gpu_get_host_transfer(ranks):
    def main(rank):
        equal(use_world_and_parts(rank // 2), 0, "NCCL communicators")

    assert said_once(ranks.run(3, main), "host-transfer", "ranks 0-1 share a GPU")


def test_all_ranks_get_host_transfer_if_one_lacks_nccl(ranks):
    def main(rank):
        equal(use_world_and_parts(rank), 0, "NCCL communicators")

    job = ranks.job(2, main)
    job.start(0)
    job.start(1, **build.environment(nccl=False))
    assert said_once(job.finish(), "host-transfer", "rank 1", "nccl")


def test_host_transfer_by_choice_and_one_rank_are_silent(ranks):
    def main(rank):
        equal(use_world_and_parts(0), 0, "NCCL communicators")

    assert ranks.run(2, main, {"ALCOLL_BACKEND": "host-transfer"}) == ["", ""]
    assert ranks.run(1, main, build.environment(nccl=False)) == [""]


@pytest.mark.parametrize("obstacle", ["missing", "shared", "versions", "declined"])
def test_nccl_by_choice_fails_on_all_ranks_where_it_cannot_run(ranks, obstacle):
    env, fragments = {
        "missing": ({}, ["without the nccl plugin"]),
        "shared": ({"DOUBLE_FIRST_BUS": "0"}, ["Duplicate GPU"]),
        "versions": ({"DOUBLE_NCCL_VERSION": "22703"}, ["0: NCCL 2.28.9", "1: NCCL 2.27.3"]),
        "declined": ({"ALCOLL_BACKEND": "host-transfer"}, ["ALCOLL_BACKEND"]),
    }[obstacle]

    def main(rank):
        # A rank may hear of its peer's failure before it sees its own.
        with raises(alcoll.Error if obstacle == "shared" else alcoll.BackendError, obstacle):
            try:
                started(rank)
            except alcoll.Error as error:
                print(error)
                raise

    installation = build.environment(nccl=obstacle != "missing")
    job = ranks.job(2, main, {"ALCOLL_BACKEND": "nccl"} | installation)
    job.start(0)
    job.start(1, **env)
    output = "".join(job.finish())
    assert all(fragment in output for fragment in fragments), output


@pytest.mark.parametrize(
    "setting", ["DOUBLE_POOLS=0", "DOUBLE_NCCL_VERSION=22105", "ALCOLL_CHECK=off"]
)
def test_other_devices_libraries_and_settings(ranks, setting):
    def main(rank):
        comm = Proxy(alcoll.world(), Producer(rank))
        for name, mode in itertools.product(COLLECTIVES, ["blocking", "async"]):
            Case(name, "int16", mode=mode).check(comm)

    ranks.run(2, main, dict([setting.split("=")]))


def test_a_communicator_keeps_to_one_device(ranks):
    def main(rank):
        comm = started(rank)
        with raises(ValueError, "another device", f"CUDA device {rank}", f"CUDA device {rank + 2}"):
            comm.allreduce(ones(rank + 2))
        with raises(ValueError, "two devices", f"CUDA device {rank}", f"CUDA device {rank + 2}"):
            comm.allreduce([ones(rank), ones(rank + 2)])
        with comm.dup() as other:
            check_sum(other, rank + 2)
        check_sum(comm, rank)

    ranks.run(2, main)


def test_five_ranks_scale_where_nccl_would_underflow(ranks):
    def main(rank):
        comm = Proxy(alcoll.world(), Producer(rank))
        tiny = np.full(3, np.finfo("float16").smallest_subnormal)
        same(comm.allreduce(tiny, "avg"), tiny, "the smallest float16")
        for dtype in ("float16", "float32", "float64"):
            values = np.array([np.finfo(dtype).max, -np.finfo(dtype).max, 1, 0], dtype)
            mean = comm.allreduce(values, "avg")
            np.testing.assert_allclose(mean, values, 4 * float(np.finfo(dtype).eps), err_msg=dtype)
        equal(control.nccl_calls("ncclAllReduce"), 4, "reductions by NCCL")
        forms = [("bfloat16", "sum"), ("float16", "avg"), ("float32", "max"), ("int8", "avg")]
        for name, (dtype, op) in itertools.product(REDUCTIONS, forms):
            inputs = [sample(dtype, (1001,), each, exact=True) for each in range(5)]
            actual = Case(name, op=op, root=4).call(comm, inputs[rank].copy())
            same(actual, result(name, inputs, rank, op, 4), f"{name}, {op} of {dtype}")

    ranks.run(5, main, {"ALCOLL_BACKEND": "nccl"}, timeout=60)


@on_ranks(3, backends=ROUTES)
def test_an_algorithm_is_honoured(proxy):
    comm, wrap = unproxied(proxy)
    values = Case("allreduce", shape=(10_001,), op="max").input(comm)
    before, results = control.nccl_calls("ncclAllReduce"), set()
    for algorithm in ALGORITHMS["allreduce"][1:]:
        # Each adds in an order of its own, which shows in the last bits.
        expected = comm.allreduce(values, algorithm=algorithm)
        same(comm.allreduce(wrap(values), algorithm=algorithm).get(), expected, algorithm)
        results.add(expected.tobytes())
    assert len(results) > 2, "the inputs cannot tell the algorithms apart"
    equal(control.nccl_calls("ncclAllReduce"), before, "calls of NCCL")


@on_ranks(2, backends=["host-transfer"])
def test_pinned_memory_does_not_grow_with_tensors_or_calls(proxy):
    comm, _ = unproxied(proxy)
    device, peer = proxy.producer.device, 1 - comm.rank()
    comm.sendrecv(ones(device), peer, ones(device), peer).get()
    before = control.driver.double_pinned_bytes()
    # The large one goes round all the slots several times, and ends within one.
    for name in ("allreduce_", "alltoall"):
        Case(name, "int32", (10 * MIB + 3,), mode="async").check(proxy)
    x = ones(device, 3 * MIB)
    holds(comm.sendrecv(x, peer, array.empty(x.shape, dtype=x.dtype, device=device), peer), 1, x)
    handles = [comm.allreduce(ones(device, MIB // 16), async_op=True) for _ in range(100)]
    for handle in handles:
        holds(handle.wait(), 2, "one of many")
    equal(control.driver.double_pinned_bytes(), before, "pinned bytes")


@on_ranks(3, backends=["openmpi-transfer"])
def test_host_transfer_over_mpi(comm):
    for name, shape, mode in itertools.product(
        COLLECTIVES, [(0,), (11, 3), (300_001,)], ["blocking", "async"]
    ):
        Case(name, shape=shape, root=2, mode=mode).check(comm)
    Case("allreduce", "bfloat16", op="avg", algorithm="ring").check(comm)
    x, rank = np.full(300_001, comm.rank()), comm.rank()
    comm.sendrecv(x, (rank + 1) % 3, x, (rank - 1) % 3)
    same(x, np.full(300_001, (rank - 1) % 3), "sendrecv")
    equal((os.environ["ALCOLL_BACKEND"], control.nccl_calls("ncclCommInit")), ("mpi", 0), "route")
