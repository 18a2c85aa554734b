"""Non-blocking calls."""

import contextlib
import itertools
import time
import weakref

import numpy as np
from harness import (
    COLLECTIVES,
    GROUPS,
    Case,
    equal,
    host_only,
    on_ranks,
    raises,
    runs_ahead_of_peers,
    same,
)

import alcoll

PATIENCE = 60


@contextlib.contextmanager
def ahead_of_the_others(comm):
    """Rank 1 enters the block only once rank 0 has left it."""
    if comm.rank() == 1:
        comm.recv(bytearray(), 0, tag=77)
    yield
    if comm.rank() == 0:
        comm.send(bytearray(), 1, tag=77)


def poll(condition, case):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"{case}: never happened"
        time.sleep(0.001)


@on_ranks(bulk=True)
def test_many_calls_in_flight_are_waited_for_in_any_order(comm):
    cases = [Case(name, shape=shape) for name in COLLECTIVES for shape in [(3,), (70_001,)]]
    started = [(case, case.start(comm, case.input(comm))) for case in cases]
    Case("allreduce").check(comm)
    for case, handle in started[:: -1 if comm.rank() % 2 else 1]:
        case.verify(comm, handle.wait())


@on_ranks(2)
def test_wait_gives_the_same_result_each_time(comm):
    for case in map(Case, COLLECTIVES):
        handle = case.start(comm, case.input(comm))
        assert isinstance(handle, alcoll.Handle), f"{case}: gave {handle!r}"
        result = handle.wait()
        assert handle.done() and handle.wait(0) is result, f"{case}: a second wait differs"
        case.verify(comm, result)


@runs_ahead_of_peers
@on_ranks(2)
def test_a_call_outlives_a_wait_that_timed_out(comm):
    for case in map(Case, ["allreduce", "allreduce_", "allgather", "gather", "alltoall"]):
        with ahead_of_the_others(comm):
            handle = case.start(comm, case.input(comm))
            for timeout in [] if comm.rank() else [0, 0.01]:
                with raises(alcoll.CollectiveTimeout, f"{case}, {timeout=}"):
                    handle.wait(timeout=timeout)
                assert not handle.done(), f"{case}: done before rank 1 had called"
        case.verify(comm, handle.wait(PATIENCE))


@host_only("the host cannot watch device memory")
@on_ranks(*GROUPS, bulk=True)
def test_work_advances_while_python_makes_no_call(comm):
    x = np.ones(1_000_000, np.float32)
    handle = comm.allreduce_(x, async_op=True)
    poll(lambda: (x == comm.size()).all(), "the sum")
    poll(handle.done, "done")
    assert handle.wait() is x, "did not return x"


@runs_ahead_of_peers
@on_ranks(2)
def test_errors_come_at_each_wait(comm):
    handle = comm.allreduce(np.ones(2 + comm.rank()), async_op=True)
    later = comm.allreduce(1, async_op=True)
    same(later.wait(), 2, "the call behind a mismatch")
    assert handle.done(), "a failed call is not done"
    for attempt in range(2):
        with raises(alcoll.MismatchError, f"wait {attempt}", "float64[2]", "float64[3]"):
            handle.wait()


@on_ranks(2)
def test_a_bad_timeout_is_refused(comm):
    handle = comm.allreduce(1, async_op=True)
    for timeout, error in [(-1, ValueError), (float("nan"), ValueError), ("1", TypeError)]:
        with raises(error, f"{timeout=}"):
            handle.wait(timeout)
    same(handle.wait(float("inf")), 2, "afterwards")


@host_only("it watches a NumPy array; tests/device watches the allocator")
@on_ranks(2, bulk=True)
def test_a_dropped_handle_keeps_its_tensors_until_the_call_ends(comm):
    for name in ("allreduce_", "broadcast", "allgather"):
        case = Case(name, shape=(300_001,))
        with ahead_of_the_others(comm):
            if comm.rank() == 0:
                x = case.input(comm)
                alive = weakref.ref(x)
                case.start(comm, x)
                del x
                assert alive() is not None, f"{case}: x was freed with the call in flight"
            else:
                case.check(comm)
        comm.barrier()
        comm.barrier()
        if comm.rank() == 0:
            equal(alive() is None, True, f"{case}: x was released")


@runs_ahead_of_peers
@on_ranks(2)
def test_calls_on_one_tensor_run_in_order(comm):
    for count, step in itertools.product([3, 100_000], [1, 2]):
        x = np.ones(count)[::step]
        with ahead_of_the_others(comm):
            handles = [comm.allreduce_(x, async_op=True) for _ in range(5)]
        for handle in handles:
            handle.wait()
        same(x, np.full(len(x), 32.0), f"{count} elements, step {step}")
