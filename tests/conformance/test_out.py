"""Results written to `out=`."""

import itertools

import numpy as np
from harness import (
    COLLECTIVES,
    EXCHANGES,
    MODES,
    Case,
    on_ranks,
    raises,
    same,
)
from harness.layouts import Guarded

import alcoll

ALLOCATING = [name for name in COLLECTIVES if not name.endswith("_")]
SHAPES = [(11, 3), (100_003, 3)]


def cases(comm):
    for turn, (shape, name) in enumerate(itertools.product(SHAPES, ALLOCATING)):
        yield Case(name, shape=shape, root=turn % comm.size(), mode=MODES[turn % 3])


@on_ranks(bulk=True)
def test_out_is_filled_and_returned(comm):
    for case in cases(comm):
        expected, x = case.expected(comm), case.input(comm)
        out = Guarded("contiguous", np.zeros_like(x[:2] if expected is None else expected))
        result = case.call(comm, x, out=out.view)
        case.verify(comm, result)
        if expected is None:
            assert not out.view.any(), f"{case}: wrote to out on a rank without a result"
        else:
            assert result is out.view, f"{case}: did not return out"
        out.check_guard(case)
        same(x, case.original(comm.rank()), f"{case}: input")


@on_ranks(3, bulk=True)
def test_only_some_ranks_give_out(comm):
    for case in cases(comm):
        expected = case.expected(comm)
        out = None if expected is None or comm.rank() == 1 else np.zeros_like(expected)
        case.verify(comm, case.call(comm, case.input(comm), out=out))


@on_ranks(1, 2, 3, bulk=True)
def test_out_may_overlap_x(comm):
    for case in cases(comm):
        values, expected = case.input(comm), case.expected(comm)
        shape = values.shape if expected is None else expected.shape
        # The last is the usual in-place allgather, whose x is this rank's rows of out.
        for x_at, out_at in [(0, 0), (1, 0), (0, 1), (0, 5), (comm.rank() * values.size, 0)]:
            memory = np.zeros(5 + comm.size() * values.size, values.dtype)
            x = memory[x_at:][: values.size].reshape(values.shape)
            x[...] = values
            out = memory[out_at:][: np.prod(shape)].reshape(shape)
            case.verify(comm, case.call(comm, x, out=out), f"x at {x_at}, out at {out_at}")


@on_ranks(2, 3, bulk=True)
def test_an_x_that_only_looks_like_its_ranks_part_of_out(comm):
    # Its place would be right if all ranks had as many rows as it has.
    rank, size = comm.rank(), comm.size()
    for unit, mode in itertools.product([1, 50_000], MODES[:3]):
        rows = [3 * unit, *[2 * unit] * (size - 1)]
        case = Case("allgather", shape=(0, 3), rows=rows, mode=mode)
        out = np.zeros_like(case.expected(comm))
        x = out[rank * rows[rank] :][: rows[rank]]
        x[...] = case.input(comm)
        case.verify(comm, case.call(comm, x, out=out))


@on_ranks(1, 2, 3, bulk=True)
def test_out_may_be_x_or_another_view_of_it(comm):
    views = {"x": lambda x: x, "x.T": np.transpose, "flip(x)": np.flip}
    for name, side, label in itertools.product(
        ["allreduce", "broadcast", "alltoall"], [6, 600], views
    ):
        case = Case(name, shape=(side, side), seed=label)
        x = case.input(comm)
        case.verify(comm, case.call(comm, x, out=views[label](x)), f"out={label}")


@on_ranks(1, 3)
def test_outs_may_be_each_others_inputs(comm):
    for name, shape in itertools.product(["allreduce", "broadcast"], SHAPES):
        pair = [Case(name, shape=shape, seed=seed) for seed in range(2)]
        a, b = (case.input(comm) for case in pair)
        pair[0].call(comm, [a, b], out=[b, a])
        same([b, a], [case.expected(comm) for case in pair], f"{name} of {shape}, swapped")


@on_ranks(3)
def test_scatter_into_out_without_x(comm):
    case = Case("scatter", root=1)
    out = np.zeros_like(case.expected(comm))
    result = case.call(comm, case.input(comm) if comm.rank() == 1 else None, out=out)
    assert result is out, "did not return out"
    case.verify(comm, out)


@on_ranks(1, 3)
def test_a_wrong_out_is_refused(comm):
    for name in ALLOCATING:
        case = Case(name)
        expected = case.expected(comm)
        good = np.zeros((1, 3), np.float32) if expected is None else np.zeros_like(expected)
        wrong = {
            "dtype": good.astype(np.int32),
            "columns": np.zeros((len(good), 4), np.float32),
            "flat": good.ravel(),
            "read-only": np.frombuffer(good.tobytes(), np.float32).reshape(good.shape),
            "nesting": [good, good.copy()],
            "text": "out",
        }
        if name not in EXCHANGES:
            wrong["rows"] = np.zeros((len(good) + 1, 3), np.float32)
        for label, out in wrong.items():
            error = alcoll.MismatchError if comm.rank() else (TypeError, ValueError)
            with raises(error, f"{name} with out of wrong {label}"):
                case.call(comm, case.input(comm), out=good if comm.rank() else out)
            assert not good.any(), f"{name} with out of wrong {label}: out was written"
        case.check(comm)


@on_ranks(1, 3, bulk=True)
def test_an_out_with_the_wrong_number_of_rows_fails_the_exchange(comm):
    for name, shape, excess in itertools.product(EXCHANGES, SHAPES, [-1, 1]):
        case = Case(name, shape=shape, root=comm.size() - 1)
        expected = case.expected(comm)
        rows = 0 if expected is None else len(expected) + excess * (comm.rank() == case.root)
        out = np.zeros((rows, 3), np.float32)
        with raises(alcoll.MismatchError, case, f"rank {case.root}", "rows"):
            case.call(comm, case.input(comm), out=out)
        assert not out.any(), f"{case}: out was written"
        case.check(comm)
