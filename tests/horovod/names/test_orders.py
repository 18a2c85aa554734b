"""Named calls pair in any order and from any thread. NumPy stands for the frameworks."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from harness import equal, on_ranks, raises, same

import alcoll
from alcoll import _native
from alcoll.horovod import _job
from alcoll.horovod._negotiator import Negotiator
from alcoll.horovod._requests import NUMPY, NumPy, Request
from alcoll.horovod.common import basics

on_backends = on_ranks(3, backends=["shm", "tcp", "openmpi"], scope="module")


def negotiator():
    basics.init()
    return _job.member(0).negotiator


def case(number, rank, size, name):
    """A request whose kind and values follow from its number, and its result."""
    xs = [np.arange(number % 5 + size, dtype=np.int64) * number + each for each in range(size)]
    x, root = xs[rank].copy(), number % size
    kind, options, expected = [
        ("allreduce", {"op": "sum"}, sum(xs)),
        ("allreduce", {"op": "sum", "in_place": True}, sum(xs)),
        ("allreduce", {"op": "max", "in_place": rank == 0}, xs[-1]),
        ("broadcast", {"root": root}, xs[root]),
        ("allgather", {}, np.concatenate(xs)),
        ("reduce_scatter", {"op": "sum"}, np.array_split(sum(xs), size)[rank]),
    ][number % 6]
    return Request(kind, [x], NUMPY, name, **options), expected


def start(names, request):
    names.submit(request)
    return request


def ones(name, length=1, dtype=float, op="sum"):
    return Request("allreduce", [np.ones(length, dtype)], NUMPY, name, op=op)


@on_backends
def test_random_orders(comm):
    """Unnamed calls keep their order among themselves, and waits come in any."""
    names, rank = negotiator(), comm.rank()
    for seed in range(30):
        ours = random.Random(f"{seed} {rank}")
        count = random.Random(seed).randrange(1, 40)
        unnamed, order = iter(range(0, count, 4)), ours.sample(range(count), count)
        started = []
        for number in order:
            number, name = (number, f"n{number}") if number % 4 else (next(unnamed), None)
            request, expected = case(number, rank, comm.size(), name)
            started.append((start(names, request), expected))
            if ours.random() < 0.05:
                time.sleep(0.002)
        for request, expected in ours.sample(started, count):
            same(names.wait(request)[0], expected, f"seed {seed}, {request.name}")


@on_backends
def test_blocking_calls_from_several_threads(comm):
    names, rank = negotiator(), comm.rank()

    def work(thread):
        for number in range(thread, 120, 4):
            request, expected = case(number, rank, comm.size(), f"thread {thread}")
            same(names.call(request)[0], expected, number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, random.Random(rank).sample(range(4), 4)))


@on_backends
def test_a_call_goes_on_while_its_rank_waits_elsewhere(comm):
    names = negotiator()
    request = start(names, ones("background"))
    if comm.rank() == 0:
        names.wait(request)
    comm.barrier()
    same(names.wait(request)[0], np.full(1, 3.0), "the sum")


@on_backends
def test_one_order_takes_one_call_each_and_a_burst_is_fused(comm):
    names = negotiator()

    def calls_of(action):
        comm.barrier()
        before = _native.next_call(names._comm)
        action()
        return _native.next_call(names._comm) - before

    def burst(order):
        # Holding the turn keeps the thread from starting on a part.
        with names._turn:
            requests = [start(names, ones(f"n{number}")) for number in order]
        for request in requests:
            names.wait(request)

    def in_turn():
        for number in range(10):
            names.call(ones(f"n{number}" if number % 2 else None))

    equal(calls_of(in_turn), 10, "blocking calls")
    equal(calls_of(lambda: burst(random.Random(comm.rank()).sample(range(100), 100))), 1, "a burst")
    equal(calls_of(lambda: burst(range(9000))), 2, "more than a call takes")
    with raises(alcoll.MismatchError, "other lengths"):
        names.call(ones("bad", comm.rank()))
    equal(calls_of(in_turn), 10, "blocking calls after a negotiation")


@on_backends
def test_a_bad_call_fails_alone(comm):
    names = negotiator()
    with names._turn:
        requests = [
            start(names, ones("good", op="max")),
            start(names, ones("other lengths", comm.rank(), op="max")),
            start(names, ones("no such op", dtype=complex, op="max")),
            start(names, ones(None, op="max")),
        ]
    with raises(alcoll.MismatchError, "lengths", "'other lengths'", "rank 2: allreduce(float64[2]"):
        names.wait(requests[1])
    with raises((TypeError, ValueError), "the op", "complex"):
        names.wait(requests[2])
    same([names.wait(requests[0]), names.wait(requests[3])], [[np.ones(1)]] * 2, "the others")


class OnDevice(NumPy):
    """Notes the thread that launches each request."""

    def note_stream(self, request):
        request.stream = "its stream"

    def launch(self, requests, call):
        call()
        for request in requests:
            request.launcher = threading.current_thread()


@on_ranks(3, backends=["shm"], scope="module")
def test_only_the_program_launches_on_a_shared_device(comm):
    names = Negotiator(comm.dup(), range(3), [0] * 3, lambda: True)
    comm.barrier()
    pair = [Request("allreduce", [np.ones(1)], OnDevice(), op=op) for op in ("sum", "max")]
    for request in pair:
        names.submit(request)
    for request in pair:
        time.sleep(0.02)
        names.wait(request)
        equal(request.launcher, threading.current_thread(), request.op)
    names.close(alcoll.Error("the test is over"))


@on_ranks(3, backends=["shm"], scope="module")
def test_ranks_that_wait_for_different_names_raise_and_go_on(comm):
    names = negotiator()
    name = "mine" if comm.rank() == 1 else "ours"
    with raises(
        alcoll.DeadlockError, "names", "ranks 0, 2: allreduce 'ours'", "1: allreduce 'mine'"
    ):
        names.call(ones(name))
    same(names.call(ones("ours"))[0], np.full(1, 3.0), "the next call")


@on_ranks(3, backends=["shm"], scope="module")
def test_a_thread_that_may_yet_submit_is_no_deadlock(comm):
    names, rank = negotiator(), comm.rank()
    late = threading.Timer(3.5, lambda: names.call(ones("a")))
    if rank == 0:
        late.start()
        same(names.call(ones("b"))[0], np.full(1, 3.0), "b")
        late.join()
    else:
        same([names.call(ones(name))[0] for name in "ab"], [np.full(1, 3.0)] * 2, "a and b")
