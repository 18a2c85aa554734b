"""More than 2^31 elements, in bounded memory. The two ranks take up to 9 GB together."""

import contextlib
import os
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
from harness import equal, exhaustive, host_only, on_ranks

pytestmark = [
    pytest.mark.slow,
    exhaustive,
    host_only("these measure the host memory that a call takes"),
]

COUNT = 2**31 + 4099
MIB = 1 << 20
# A prime, so that misplaced data shows.
PERIOD = 32749
BLOCK = 16 * PERIOD


def pattern(seed):
    """Not `harness.sample`, whose import of ml_dtypes each of these many jobs would pay for."""
    random = np.random.default_rng(zlib.crc32(repr(seed).encode()))
    return np.frombuffer(random.bytes(PERIOD), np.int8)


def blocks(x, period, start):
    """Parts of `x`, each with its part of the endless repeat of `period` from `start` on."""
    values = np.resize(np.roll(period, -start), BLOCK)
    for at in range(0, len(x), BLOCK):
        yield at, x[at : at + BLOCK], values[: len(x) - at]


def filled(period, count=COUNT):
    x = np.empty(count, np.int8)
    for _, part, values in blocks(x, period, 0):
        part[...] = values
    return x


def verify(x, period, case, count=COUNT, start=0):
    equal((x.dtype, x.shape), (np.int8, (count,)), case)
    for at, part, values in blocks(x, period, start):
        assert np.array_equal(part, values), f"{case}: wrong in the block at {at}"


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def shared_bytes():
    spans = re.findall(r"^(\w+)-(\w+) .*memfd:alcoll", Path("/proc/self/maps").read_text(), re.M)
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


@contextlib.contextmanager
def bounded(comm, case, result=0):
    """The block may take memory for its result, but none for a copy."""
    # This resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    yield
    extra = resident("VmHWM") - before - result
    assert extra < 128 * MIB, f"{case}: took {extra // MIB} MiB more than its result"
    shared = shared_bytes()
    equal(
        shared > 0, os.environ["ALCOLL_BACKEND"] not in ("mpi", "tcp"), f"{case}: has shared memory"
    )
    assert shared <= 8 * MIB * comm.size(), f"{case}: {shared} bytes of shared memory"


def huge(**options):
    return on_ranks(2, scope="function", **options)


@huge()
def test_allreduce(comm):
    x, total = filled(pattern(comm.rank())), pattern(0) + pattern(1)
    with bounded(comm, "allreduce", COUNT):
        result = comm.allreduce(x, "max")
    verify(result, np.maximum(pattern(0), pattern(1)), "allreduce")
    del result
    with bounded(comm, "allreduce_"):
        comm.allreduce_(x)
    verify(x, total, "allreduce_")
    with bounded(comm, "ring"):
        comm.allreduce_(x, algorithm="ring", async_op=True).wait()
    verify(x, total + total, "ring")


@huge()
def test_reduce_and_reduce_scatter(comm):
    rank = comm.rank()
    x, total = filled(pattern(rank)), pattern(0) + pattern(1)
    with bounded(comm, "reduce", COUNT * rank):
        result = comm.reduce(x, root=1)
    if rank == 1:
        verify(result, total, "reduce")
    del result
    with bounded(comm, "reduce_scatter", COUNT // 2):
        result = comm.reduce_scatter(x)
    verify(result, total, "reduce_scatter", COUNT // 2 + 1 - rank, rank * (COUNT // 2 + 1))


@huge(bulk=True)
def test_broadcast(comm):
    x = np.empty(COUNT, np.int8)
    for root, algorithm in enumerate(["auto", "scatter_allgather"]):
        for _, part, values in blocks(x, pattern((algorithm, comm.rank())), 0):
            part[...] = values
        with bounded(comm, algorithm):
            comm.broadcast_(x, root, algorithm=algorithm)
        verify(x, pattern((algorithm, root)), algorithm)


@huge(bulk=True)
def test_allgather_and_gather(comm):
    rank = comm.rank()
    x = filled(pattern(rank), 5 if rank else COUNT)
    with bounded(comm, "allgather", COUNT):
        result = comm.allgather(x)
    verify(result[:COUNT], pattern(0), "allgather")
    verify(result[COUNT:], pattern(1), "the end of allgather", 5)
    result.fill(0)
    with bounded(comm, "gather"):
        comm.gather(x, root=1, out=result)
    if rank == 1:
        verify(result[:COUNT], pattern(0), "gather")
        verify(result[COUNT:], pattern(1), "the end of gather", 5)


@huge(bulk=True)
def test_scatter(comm):
    x = None if comm.rank() else filled(pattern(0), 2 * COUNT)
    with bounded(comm, "scatter", COUNT):
        result = comm.scatter(x)
    verify(result, pattern(0), "scatter", start=comm.rank() * COUNT)


@huge(bulk=True)
def test_alltoall(comm):
    rank = comm.rank()
    x = filled(pattern(rank), COUNT + 5)
    with bounded(comm, "alltoall", COUNT):
        result = comm.alltoall(x, [COUNT, 5] if rank else [5, COUNT])
    if rank == 0:
        verify(result[:5], pattern(0), "from itself", 5)
        verify(result[5:], pattern(1), "from rank 1")
    else:
        verify(result[:COUNT], pattern(0), "from rank 0", start=5)
        verify(result[COUNT:], pattern(1), "from itself", 5, COUNT)


@huge()
def test_send_and_recv(comm):
    x = filled(pattern(comm.rank()))
    with bounded(comm, "send and recv"):
        (comm.recv if comm.rank() else comm.send)(x, 1 - comm.rank())
    verify(x, pattern(0), "send and recv")
