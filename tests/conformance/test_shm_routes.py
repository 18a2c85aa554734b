"""`shm` has several ways for each call, and ranks choose among them by their pace and by timing.

Whichever they take must fit together.
"""

import itertools
import time

import numpy as np
import pytest
from harness import (
    COLLECTIVES,
    EXCHANGES,
    MODES,
    MOVEMENTS,
    Case,
    equal,
    on_ranks,
    raises,
    same,
    sample,
)

import alcoll

BOTH_FITS = ["shm", "shm-roomy"]

# A communicator tries each route four times in its first calls of a kind and size.
ALL_ROUTES = 13


def out_for(comm, case):
    expected = case.expected(comm)
    return None if expected is None else np.zeros_like(expected)


def in_step(comm, cases, gives_out, late=None):
    """Makes the calls with nothing in between, so that ranks keep pace, and then checks them."""
    calls = []
    for case in cases:
        options = case.options(comm)
        if gives_out and not case.in_place:
            options["out"] = out_for(comm, case)
        calls.append((getattr(comm, case.name), case.input(comm), options))
    results = []
    for call, x, options in calls:
        if comm.rank() == late:
            time.sleep(0.001)
        results.append(call(x, **options))
    for case, result in zip(cases, results, strict=True):
        case.verify(comm, result, f"{gives_out=}, {late=}")


def small_cases(comm, name):
    rows = [1, 2, 3, 5, 9, 64, 1000] if comm.size() < 8 else [1, 9]
    shapes = [(count * comm.size(), 1 + count % 2) for count in rows]
    return [Case(name, shape=shape, root=at % comm.size()) for at, shape in enumerate(shapes)]


@on_ranks(2, 3, backends=BOTH_FITS)
def test_small_calls_in_step_and_with_a_late_rank(comm):
    outs = [True, False, comm.rank() == 1]
    for name, gives_out, late in itertools.product(COLLECTIVES, outs, [None, 0, 1]):
        in_step(comm, small_cases(comm, name) * (1 if late is not None else 4), gives_out, late)


@on_ranks(2, 3, backends=BOTH_FITS)
def test_ranks_in_step_whose_sizes_differ(comm):
    size = comm.size()
    for name, gives_out in itertools.product(["allgather", "gather", "alltoall"], [True, False]):
        # The last is one rank's small call beside another's large one.
        others = [2 * size, 4 * size, 0, size + 1, 90_000]
        rows = [[2 * size] * (size - 1) + [last] for last in others] * 3
        cases = [Case(name, rows=each, root=at % size) for at, each in enumerate(rows)]
        in_step(comm, cases, gives_out)


@on_ranks(2, 3, backends=BOTH_FITS)
def test_every_rank_sees_a_mismatch_between_calls_in_step(comm):
    size, is_odd = comm.size(), comm.rank() == 1
    for name in EXCHANGES:
        case = Case(name, shape=(2 * size, 3), root=1)
        x, good = case.input(comm), out_for(comm, case)
        wrongs = {"dtype": (x.view(np.int32), None), "columns": (x.reshape(-1, 2), None)}
        wrongs["rows"] = x, np.zeros((size * size + 50, 3), np.float32)
        for (label, wrong), _ in itertools.product(wrongs.items(), range(5)):
            given, out = wrong if is_odd else (x, good)
            comm.barrier()
            with raises(alcoll.MismatchError, f"{name} with other {label}"):
                case.call(comm, given, out=out)
            assert out is None or not out.any(), f"{name} with other {label}: out was written"
        case.check(comm)


@on_ranks(2, 3, backends=BOTH_FITS)
def test_a_small_call_does_not_overtake_one_in_flight(comm):
    large, small = Case("allreduce", shape=(300_000,)), Case("allgather")
    x, peer = small.input(comm), (comm.rank() + 1) % comm.size()
    handle = large.start(comm, large.input(comm))
    small.check(comm, x)
    large.verify(comm, handle.wait())
    source = (comm.rank() - 1) % comm.size()
    first = comm.recv(np.zeros(1), source, async_op=True)
    comm.barrier()
    for value in (1.0, 2.0):
        comm.send(np.full(1, value), peer)
    equal((comm.recv(np.zeros(1), source)[0], first.wait()[0]), (2, 1), "the receives")


def take_every_route(comm):
    size = comm.size()
    uneven = [70_001 * size, 3, 200_000][:size]
    cases = [Case(name, "uint8", (size * 150_001,), root=size - 1) for name in MOVEMENTS]
    cases += [Case(name, "uint8", (0, 3), rows=uneven) for name in ("allgather", "alltoall")]
    for case in cases:
        with comm.dup() as fresh:
            for turn in range(ALL_ROUTES):
                case.but(seed=turn % 3, mode=MODES[turn % 3]).check(fresh)
    # Long pieces can be read directly, and short ones cannot. The lowest sender has either kind.
    for reader in range(2):
        length = 9000 if comm.rank() == reader else 900
        pieces = [sample("uint8", (length,), at, comm.rank()) for at in range(100)]
        with comm.dup() as fresh:
            results = [fresh.allgather(pieces) for _ in range(ALL_ROUTES)]
        lengths = [9000 if rank == reader else 900 for rank in range(size)]
        expected = [
            np.concatenate([sample("uint8", (lengths[rank],), at, rank) for rank in range(size)])
            for at in range(100)
        ]
        for turn, result in enumerate(results):
            same(result, expected, f"call {turn} with long pieces on rank {reader}")


@on_ranks(2, 3, backends=["shm-roomy"])
def test_every_route_for_large_data(comm):
    take_every_route(comm)


@on_ranks(2, backends=["shm-roomy-denied"])
def test_every_route_that_is_left_without_direct_reads(comm):
    take_every_route(comm)


@on_ranks(2, backends=BOTH_FITS)
def test_a_long_message_that_its_receiver_would_rather_have_staged(comm):
    for turn in range(2):
        x = sample("uint8", (17 << 20,), turn)
        if comm.rank() == 0:
            comm.send(x, 1)
        else:
            same(comm.recv(np.zeros_like(x), 0), x, f"message {turn}")


def resident_peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


@on_ranks(2, backends=["shm"], scope="function")
def test_an_allgather_in_place_does_not_copy_its_input(comm):
    share = 48 << 20
    out = np.full(2 * share, comm.rank() + 1, np.uint8)
    before = resident_peak()
    comm.allgather(out[comm.rank() * share :][:share], out=out)
    assert resident_peak() - before < share // 4, f"took {resident_peak() - before} bytes"
    equal([(half.min(), half.max()) for half in out.reshape(2, -1)], [(1, 1), (2, 2)], "result")


@pytest.mark.slow
@on_ranks(17, backends=["shm-roomy"])
def test_ranks_that_meet_in_a_tree(comm):
    for name in COLLECTIVES:
        in_step(comm, small_cases(comm, name), gives_out=comm.rank() % 2)
    for turn in range(ALL_ROUTES):
        Case("broadcast", "uint8", (200_001,), root=16, seed=turn % 2).check(comm)
    Case("allreduce_", shape=(20_001,)).check(comm)
    for odd in (0, 16):
        with raises(alcoll.MismatchError, "a rank that differs", f"rank {odd}:"):
            comm.allreduce(np.ones(1 + (comm.rank() == odd)))
        with raises(TypeError if comm.rank() == odd else alcoll.MismatchError, "a refusal"):
            comm.broadcast("text" if comm.rank() == odd else np.ones(1))
    comm.barrier()
