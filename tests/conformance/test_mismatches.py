"""Ranks that disagree, or whose arguments are invalid."""

import itertools

import numpy as np
from harness import (
    ALGORITHMS,
    COLLECTIVES,
    EXCHANGES,
    GROUPS,
    MODES,
    OPS,
    REDUCTIONS,
    ROOTED,
    Case,
    invoke,
    on_ranks,
    raises,
    same,
)
from harness.proxy import Proxy

import alcoll

SMALL, LARGE = (4, 2), (150_000, 2)


def differences(case):
    """Another rank's call, with what the message must show of each side."""
    rows = case.shape[0]
    yield case.but(dtype="int32"), "float32[", "int32["
    yield case.but(dtype="float16"), "float32[", "float16["
    yield case.but(shape=(rows, 3)), f"[{rows}, 2]", f"[{rows}, 3]"
    yield case.but(shape=(2, rows)), f"[{rows}, 2]", f"[2, {rows}]"
    yield case.but(shape=(rows, 2, 1)), f"[{rows}, 2]", f"[{rows}, 2, 1]"
    if case.name not in EXCHANGES:
        for other in (0, rows + 1, SMALL[0] + LARGE[0] - rows):
            yield case.but(shape=(other, 2)), f"[{rows}, 2]", f"[{other}, 2]"
    if case.name in REDUCTIONS:
        yield case.but(op="avg"), "op=sum", "op=avg"
    if case.name in ROOTED:
        yield case.but(root=1), "root=0", "root=1"
    for algorithm in ALGORITHMS.get(case.name.rstrip("_"), [])[1:3]:
        yield case.but(algorithm=algorithm), "float32[", f"algorithm={algorithm}"


def check_mismatch(comm, odd_rank, usual, odd, *fragments):
    case = odd if comm.rank() == odd_rank else usual
    x, label = case.input(comm), f"{usual} against {odd} on rank {odd_rank}"
    with raises(
        alcoll.MismatchError, label, f"rank {odd_rank}: {odd.name.rstrip('_')}(", *fragments
    ):
        case.call(comm, x)
    same(x, case.original(comm.rank()), f"{label}: input")
    same(comm.allreduce(1), comm.size(), f"the call after {label}")


@on_ranks(*GROUPS, bulk=True)
def test_each_difference_in_each_call(comm):
    turns = itertools.count()
    for name, shape in itertools.product(COLLECTIVES, [SMALL, LARGE]):
        for odd, *fragments in differences(usual := Case(name, shape=shape)):
            turn = next(turns)
            pair = (case.but(mode=MODES[turn // 7 % 4]) for case in (usual, odd))
            check_mismatch(comm, turn % comm.size(), *pair, *fragments)
        usual.check(comm)


@on_ranks(2, 3, bulk=True)
def test_different_collectives(comm):
    for shape, (usual, odd) in itertools.product(
        [SMALL, LARGE], itertools.permutations(COLLECTIVES, 2)
    ):
        if usual.rstrip("_") != odd.rstrip("_"):
            cases = Case(usual, shape=shape), Case(odd, shape=shape)
            check_mismatch(comm, 1, *cases, f": {usual.rstrip('_')}(")


@on_ranks(2, 3)
def test_calls_without_tensors(comm):
    calls = {
        "barrier": [],
        "dup": [],
        "split": [0],
        "broadcast_object": [1],
        "allgather_object": [1],
        "allgather": [b"abc"],
        "scatter": [None if comm.rank() else np.ones(3)],
    }
    for pair in itertools.permutations(calls, 2):
        name = pair[comm.rank() == 1]
        with raises(alcoll.MismatchError, pair, *(f": {each}(" for each in pair)):
            getattr(comm, name)(*calls[name])
    with raises(alcoll.MismatchError, "objects' roots", "root=0", "root=1"):
        comm.broadcast_object(1, root=comm.rank() % 2)
    Case("allreduce").check(comm)


@on_ranks(2)
def test_forms_of_one_call_match(comm):
    for name in ("allreduce", "broadcast"):
        case = Case(name)
        x = case.input(comm)
        call = getattr(comm, name + "_" * comm.rank())
        case.verify(comm, call(x, algorithm="auto") if comm.rank() else call(x))


@on_ranks(2)
def test_different_nestings(comm):
    a, b = np.ones(2), np.ones(3)
    many = [a] * 500
    pairs = [
        ([a, b], [b, a], "[float64[2], float64[3]]", "[float64[3], float64[2]]"),
        ([a], [a, a], "[float64[2]]", "[float64[2], float64[2]]"),
        ([a], a, "([float64[2]]", "(float64[2]"),
        ([[a], a], [a, [a]], "[[float64[2]], ", ", [float64[2]]]"),
        ({"bias": a}, {"gain": a}, "bias", "gain"),
        ({1: a}, {"1": a}, "{1:", "{'1':"),
        ([*many, a, *many], [*many, b, *many], "float64[3]"),
    ]
    for first, second, *fragments in pairs:
        with raises(alcoll.MismatchError, fragments, *fragments):
            comm.allreduce_(second if comm.rank() else first)
    for name in COLLECTIVES:
        with raises(alcoll.MismatchError, f"keys in {name}", "bias", "gain"):
            getattr(comm, name)({"gain" if comm.rank() else "bias": a})
    same([a, b], [np.ones(2), np.ones(3)], "inputs")


@on_ranks(7)
def test_the_message_groups_the_ranks(comm):
    dtype = {3: "float16", 6: "int8"}.get(comm.rank(), "float32")
    rest = "op=sum, device=" if isinstance(comm, Proxy) else "op=sum)"
    lines = [
        'of communicator "world"',
        f"ranks 0-2, 4-5: allreduce(float32[1024], {rest}",
        f"rank 3: allreduce(float16[1024], {rest}",
        f"rank 6: allreduce(int8[1024], {rest}",
        "No data was changed.",
    ]
    with raises(alcoll.MismatchError, "three sides", *lines):
        comm.allreduce(np.zeros(1024, dtype))


def invalid_arguments(name, size):
    """Changes to a valid call, with the error and a word that every rank's message must have."""
    yield {"x": "text"}, TypeError, "str"
    yield {"asinc_op": True}, TypeError, "asinc_op"
    if name in REDUCTIONS:
        yield {"op": "mean"}, ValueError, "mean"
        yield {"op": 3}, TypeError, "op"
        yield {"op": "bxor"}, TypeError, "bxor"
    else:
        yield {"op": "sum"}, TypeError, "op"
    if name in ROOTED:
        yield {"root": size}, ValueError, f"0 to {size - 1}"
        yield {"root": -1}, ValueError, "-1"
        yield {"root": 2**70}, ValueError, "root"
        yield {"root": 0.0}, TypeError, "root"
    if name.rstrip("_") in ALGORITHMS:
        other = "ring" if "broadcast" in name else "binomial_tree"
        yield {"algorithm": other}, ValueError, other
    if name.endswith("_"):
        yield {"out": np.zeros(SMALL, np.float32)}, TypeError, "out"
    if name in ("reduce_scatter", "scatter", "alltoall"):
        yield {"x": np.array(1, np.float32)}, ValueError, "axis 0"
    if name == "alltoall":
        yield {"splits": [4] + [0] * size}, ValueError, "splits"
        yield {"splits": [5] + [0] * (size - 1)}, ValueError, "splits"
        yield {"splits": [-1] + [5] * (size - 1)}, ValueError, "splits"
        yield {"splits": 4}, TypeError, "splits"


@on_ranks()
def test_invalid_arguments_on_one_rank(comm):
    turns = itertools.count()
    for name in COLLECTIVES:
        case = Case(name, shape=SMALL)
        for changes, error, word in invalid_arguments(name, comm.size()):
            turn, x = next(turns), case.input(comm)
            culprit, label = turn % comm.size(), f"{name} with {changes}"
            if comm.rank() == culprit:
                # No wait: it must raise at the call.
                with raises(error, label, word):
                    getattr(comm, name)(**{"x": x, "async_op": turn % 3 == 0} | changes)
            else:
                with raises(alcoll.MismatchError, label, f"rank {culprit}:", word):
                    invoke(comm, MODES[turn % 4], name, x)
            same(x, case.original(comm.rank()), f"{label}: input")
            case.check(comm)


@on_ranks(3)
def test_calls_that_python_itself_would_refuse_take_their_turn(comm):
    x = np.ones(3)
    calls = {
        "no x": lambda on: on.allreduce(),
        "too many arguments": lambda on: on.allreduce(x, "sum", None, None, None, None),
        "op twice": lambda on: on.allreduce(x, "sum", op="sum"),
        "a misspelt keyword": lambda on: on.allreduce(x, opp="sum"),
        "barrier with an argument": lambda on: on.barrier(tag=1),
        "no object": lambda on: on.allgather_object(),
        "scatter without x on the root": lambda on: on.scatter(root=1),
        "a color of text": lambda on: comm.split("red"),
    }
    for (label, call), on in itertools.product(calls.items(), [comm, alcoll]):
        if comm.rank() == 1:
            with raises((TypeError, ValueError), label):
                call(on)
        else:
            with raises(alcoll.MismatchError, label, "rank 1:"):
                comm.allreduce(x)
        same(comm.allreduce(x), 3 * x, f"the call after {label}")


@on_ranks(2)
def test_a_rank_may_be_refused_many_times_before_its_peer_arrives(comm):
    if comm.rank() == 1:
        comm.recv(bytearray(), 0)
    for turn in range(50):
        with raises(alcoll.MismatchError if comm.rank() else ValueError, turn, f"op{turn}"):
            comm.allreduce(1, "sum" if comm.rank() else f"op{turn}")
    if comm.rank() == 0:
        comm.send(bytearray(), 1)
    Case("allreduce").check(comm)


@on_ranks(1, 2)
def test_ops_that_a_dtype_lacks(comm):
    for name, dtype, op in itertools.product(REDUCTIONS, OPS, OPS["int8"]):
        if op not in OPS[dtype]:
            with raises(TypeError, f"{name} {op} of {dtype}", op, dtype):
                getattr(comm, name)(np.zeros(2, dtype), op=op)
    Case("allreduce").check(comm)
