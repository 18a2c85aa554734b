"""Every collective with every op, dtype, root, algorithm and way of waiting."""

import itertools
import os
import time
from pathlib import Path

import numpy as np
from harness import (
    ALGORITHMS,
    COLLECTIVES,
    DTYPES,
    GROUPS,
    MODES,
    MOVEMENTS,
    OPS,
    REDUCTIONS,
    ROOTED,
    Case,
    equal,
    invoke,
    on_ranks,
    past_inline,
    same,
    with_pool,
)
from harness.backends import BACKENDS
from harness.marks import unstaged_sweep
from harness.reference import result

import alcoll


def identity(comm):
    job = alcoll.rank(), alcoll.size(), alcoll.local_rank(), alcoll.local_size()
    return job, (comm.rank(), comm.size()), comm.allgather_object(os.getpid()), os.getpid()


@with_pool()
def test_ranks_know_their_place(pool, request):
    hosts = BACKENDS[request.node.callspec.params["pool"][0]].layout or "0" * pool.size
    answers = pool.run(identity)
    pids = [answer[-1] for answer in answers]
    for rank, answer in enumerate(answers):
        local = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
        assert answer[:3] == ((rank, pool.size, *local), (rank, pool.size), pids)


@on_ranks()
def test_every_reduction(comm):
    turns = itertools.count()
    for name, dtype in itertools.product(REDUCTIONS, DTYPES):
        # One size that travels with the flag, and one that ranks reduce in slices.
        counts = [5, *(n // np.dtype(dtype).itemsize for n in (17_001, *past_inline(comm.size())))]
        for op, count in itertools.product(OPS[dtype], counts):
            turn, shape = next(turns), (count,)
            Case(name, dtype, shape, op, turn % comm.size(), mode=MODES[turn // 3 % 4]).check(comm)


@on_ranks()
def test_every_dtype_moves(comm):
    for name, dtype, mode in itertools.product(MOVEMENTS, DTYPES, MODES[:2]):
        Case(name, dtype, root=comm.size() - 1, mode=mode).check(comm)


@on_ranks(bulk=True)
def test_every_root_in_every_mode(comm):
    for name, mode, shape in itertools.product(COLLECTIVES, MODES, [(3,), (9001, 3)]):
        for root in range(comm.size() if name in ROOTED else 1):
            Case(name, shape=shape, root=root, mode=mode).check(comm)


@unstaged_sweep
@on_ranks()
def test_every_allreduce_algorithm(comm):
    forms = itertools.cycle(itertools.product(["allreduce", "allreduce_"], MODES))
    for algorithm, dtype in itertools.product(ALGORITHMS["allreduce"], DTYPES):
        for op in OPS[dtype]:
            name, mode = next(forms)
            Case(name, dtype, (67,), op, algorithm=algorithm, mode=mode).check(comm)


@on_ranks()
def test_every_broadcast_algorithm(comm):
    names, roots = ["broadcast", "broadcast_"], range(comm.size())
    for name, algorithm, root, mode in itertools.product(
        names, ALGORITHMS["broadcast"], roots, MODES
    ):
        Case(name, "int16", (67, 3), root=root, algorithm=algorithm, mode=mode).check(comm)


@on_ranks()
def test_shapes(comm):
    shapes = [(0,), (0, 4), (4, 0), (9, 0, 2), (1,), (1, 1, 1), (2, 3, 4, 5), (9, *[1] * 30, 2)]
    for name, shape in itertools.product(COLLECTIVES, shapes):
        Case(name, shape=shape, root=comm.size() // 2).check(comm)
    for name in COLLECTIVES:
        if name not in ("reduce_scatter", "scatter", "alltoall"):
            Case(name, shape=()).check(comm)


@on_ranks()
def test_module_functions_and_their_defaults(comm):
    inputs = [np.arange(8.0) * (rank + 1) for rank in range(comm.size())]
    for name, mode in itertools.product(COLLECTIVES, MODES[:2]):
        actual = invoke(alcoll, mode, name, inputs[comm.rank()].copy())
        same(actual, result(name, inputs, comm.rank()), f"{name}, {mode}")


@on_ranks(3)
def test_arguments_by_position_and_by_name(comm):
    inputs = [np.arange(6) * (rank + 1) for rank in range(3)]
    for name in COLLECTIVES:
        options = {"root": 2} if name in ROOTED else {}
        options |= {"op": "max"} if name in REDUCTIONS else {}
        expected = result(name, inputs, comm.rank(), **options)
        call, x = getattr(comm, name), inputs[comm.rank()]
        same(call(x.copy(), *options.values()), expected, f"{name} by position")
        same(call(x=x.copy(), **options), expected, f"{name} by name")
    same(comm.broadcast(inputs[comm.rank()], np.int64(1)), inputs[1], "a NumPy integer as root")


@on_ranks(*GROUPS)
def test_barrier_waits_for_the_last_rank(comm, tmp_path):
    for turn, mode in enumerate(MODES):
        mark = Path(tmp_path, str(turn))
        if comm.rank() == turn % comm.size():
            time.sleep(0.02)
            mark.touch()
        equal(invoke(comm, mode, "barrier"), None, mode)
        assert mark.exists(), f"{mode}: left the barrier before the last rank came"
