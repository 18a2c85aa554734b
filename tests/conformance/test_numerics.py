"""The order, precision and range of reductions."""

import itertools
import math
import os
from fractions import Fraction

import ml_dtypes
import numpy as np
from harness import ALGORITHMS, GROUPS, equal, on_ranks, past_inline, same, sample, with_pool
from harness.cases import is_reduced_by_nccl
from harness.data import COMPLEXES, FLOATS, INTEGERS
from harness.reference import reduction

PORTABLE = tuple(ALGORITHMS["allreduce"][1:])


def is_left_to_nccl(x, op):
    return os.environ["ALCOLL_BACKEND"] == "nccl" and is_reduced_by_nccl(x.dtype.name, op)


def reductions(comm, x, op, by_default=True):
    """The whole result by each route that a reduction can take, with its name."""
    for algorithm in ALGORITHMS["allreduce"][not by_default :]:
        yield comm.allreduce(x, op, algorithm=algorithm), f"{x.dtype} {op} by {algorithm}"
    if not by_default:
        return
    yield comm.allgather(comm.reduce_scatter(x, op)), f"{x.dtype} {op} by reduce_scatter"
    # Large tensors are reduced in slices, by other code.
    yield comm.allreduce(np.resize(x, 17_000), op)[: len(x)], f"{x.dtype} {op} in a large tensor"
    for nbytes in past_inline(comm.size()):
        more = np.resize(x, max(len(x), nbytes // x.itemsize))
        yield comm.allreduce(more, op)[: len(x)], f"{x.dtype} {op} by the backend"
        parts = comm.allgather(comm.reduce_scatter(more, op))
        yield parts[: len(x)], f"{x.dtype} {op} by the backend's reduce_scatter"


# MPI has an order of its own.
@on_ranks(3, 4, 7, backends=["shm", "tcp"])
def test_floats_are_summed_in_rank_order(comm):
    for dtype, count in itertools.product(["float32", "float64"], [200, 300_001]):
        inputs = [sample(dtype, (count,), rank) for rank in range(comm.size())]
        expected = sum(inputs[1:], inputs[0])
        assert (expected != sum(inputs[::-1])).any(), "the inputs cannot tell orders apart"
        same(comm.allreduce(inputs[comm.rank()]), expected, f"{count} of {dtype}")


@on_ranks(3, 4, 7)
def test_16_bit_floats_accumulate_in_float32(comm):
    rank, size = comm.rank(), comm.size()
    for dtype, big in [("float16", 2048), ("bfloat16", 256)]:
        # In 16 bits, big + 1 is big. Each rank holds the big value in one column.
        x = np.where(np.arange(size) == rank, big, 1).astype(dtype)
        for actual, case in reductions(comm, x, "sum", not is_left_to_nccl(x, "sum")):
            same(actual, np.full(size, big + size - 1, np.float32).astype(dtype), case)
    x = np.array([[60_000, 60_000, -60_000, -60_000, 0, 0, 0][rank]], np.float16)
    for actual, case in reductions(comm, x, "sum", not is_left_to_nccl(x, "sum")):
        same(actual, np.array([60_000 * (size == 3)], np.float16), f"{case}, past the range")


@on_ranks(2)
def test_every_16_bit_value(comm):
    for dtype, op in itertools.product(FLOATS[:2], ["sum", "prod", "min"]):
        values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        inputs = [values, np.roll(values, 1027)]
        actual = comm.allreduce(inputs[comm.rank()], op).astype(np.float32)
        np.testing.assert_array_equal(
            actual, reduction(inputs, op).astype(np.float32), f"{dtype} {op}"
        )


@on_ranks()
def test_integer_avg_truncates_and_never_overflows(comm):
    for dtype in INTEGERS:
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        values = [low, low + 1, high - 1, high, 0, 1, -1 if low else 2]
        pairs = list(itertools.product(values, values))
        columns = [[first] + [rest] * (comm.size() - 1) for first, rest in pairs]
        expected = [math.trunc(Fraction(sum(column), comm.size())) for column in columns]
        x = np.array([column[comm.rank()] for column in columns], dtype)
        for actual, case in reductions(comm, x, "avg"):
            same(actual, np.array(expected, dtype), case)


@on_ranks(*GROUPS)
def test_float_avg_neither_overflows_nor_loses_small_values(comm):
    rank, size = comm.rank(), comm.size()
    for dtype in FLOATS + COMPLEXES:
        info = ml_dtypes.finfo(dtype)
        top, tiny = float(info.max), float(info.smallest_subnormal)
        columns = [[value] * size for value in (top, -top, tiny, float(info.smallest_normal))]
        columns += [[top] * (size - 1) + [-top], [math.inf] + [-top] * (size - 1)]
        means = [float(sum(map(Fraction, column)) / size) for column in columns[:-1]] + [math.inf]
        x = np.array([column[rank] for column in columns]).astype(dtype)
        for actual, case in reductions(comm, x, "avg"):
            actual = actual.real if dtype in COMPLEXES else actual
            tolerance = 2 * float(info.eps)
            # NCCL divides first, which rounds the smallest subnormal number to zero.
            is_nccls = is_left_to_nccl(x, "avg") and not case.endswith(PORTABLE)
            np.testing.assert_allclose(
                actual.astype(float), means, tolerance, tiny * is_nccls, err_msg=case
            )


@on_ranks(*GROUPS)
def test_integers_wrap(comm):
    for dtype, op in itertools.product(INTEGERS, ["sum", "prod"]):
        info = np.iinfo(dtype)
        value = int(info.max) - 2
        true = value * comm.size() if op == "sum" else value ** comm.size()
        wrapped = (true - info.min) % (1 << info.bits) + info.min
        actual = comm.allreduce(np.full(3, value, dtype), op)
        same(actual, np.full(3, wrapped, dtype), f"{dtype} {op}")


@on_ranks(*GROUPS)
def test_nan_from_any_rank_propagates(comm):
    for dtype, op in itertools.product(FLOATS, ["min", "max", "avg"]):
        owner = np.arange(131) % (comm.size() + 1)
        x = np.where(owner == comm.rank(), np.nan, 1.0).astype(dtype)
        expected = np.where(owner < comm.size(), np.nan, 1.0)
        for actual, case in reductions(comm, x, op):
            np.testing.assert_array_equal(actual.astype(float), expected, case)


@on_ranks(*GROUPS)
def test_signed_zeros_and_infinities(comm):
    for dtype, op in itertools.product(FLOATS, ["sum", "min", "max", "avg"]):
        x = np.array([-0.0, 0.0, np.inf, -np.inf], dtype)
        same(comm.allreduce(x, op), x, f"{dtype} {op}")


@on_ranks(2, 3)
def test_any_nonzero_byte_is_true(comm):
    x = np.array([1 << comm.rank(), 0, 2 * (comm.rank() == 0)], np.uint8).view(bool)
    expected = {"band": [1, 0, 0], "bor": [1, 0, 1], "bxor": [comm.size() % 2, 0, 1]}
    for op, values in expected.items():
        equal(comm.allreduce(x, op).tolist(), list(map(bool, values)), op)


def awkward_results(comm):
    """Reductions whose bits depend on the order of operands, not only on their grouping."""
    results = {}
    for algorithm, dtype, op in itertools.product(
        ALGORITHMS["allreduce"], ["bfloat16", "float32", "float64"], ["sum", "prod", "min", "avg"]
    ):
        counts = [n // np.dtype(dtype).itemsize for n in past_inline(comm.size())]
        for count in [301, *counts * (algorithm == "auto")]:
            x = sample(dtype, (count,), comm.rank())
            x[::3] = -0.0 if comm.rank() % 2 else 0.0
            x[::5] = np.nan
            x.view(f"u{x.itemsize}")[::5] += comm.rank()
            result = comm.allreduce(x, op, algorithm=algorithm)
            results[algorithm, dtype, op, count] = result.tobytes()
    return results


@with_pool(*GROUPS)
def test_results_are_bit_identical_across_ranks_and_runs(pool):
    first, *others = pool.run(awkward_results) + pool.run(awkward_results)
    assert [case for case in first if any(other[case] != first[case] for other in others)] == []
