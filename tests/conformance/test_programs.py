"""Random programs: the same calls on every rank, each with its own timing and ways of waiting."""

import contextlib
import random
import time

import numpy as np
import pytest
from harness import (
    ALGORITHMS,
    COLLECTIVES,
    DTYPES,
    OPS,
    Case,
    exhaustive,
    host_sweep,
    on_ranks,
    raises,
    same,
    sample,
)
from harness.layouts import LAYOUTS, Guarded

import alcoll


def length(choose):
    return int(2 ** choose.uniform(0, choose.choice([5, 12, 17]))) - 1


class Program:
    def __init__(self, world, seed, stack):
        self.seed, self.stack = seed, stack
        self.common = random.Random(seed)
        self.own = random.Random(f"{seed} on rank {world.rank()}")
        # Ranks agree on the places in this list, though not on the groups that they hold.
        self.comms = [world]
        self.pending = []

    def step(self, number):
        comm = self.common.choice(self.comms)
        actions = [self.collective, self.messages, self.barrier, self.mismatch, self.split]
        # On CUDA, even an async call raises a mismatch at once.
        mismatches = 0 if hasattr(comm, "producer") else 2
        [action] = self.common.choices(actions, [24, 6, 1, mismatches, 1])
        # Groups of different sizes draw different amounts, so each step has a stream of its own.
        label = f"seed {self.seed}, step {number}"
        if self.own.random() < 0.1:
            time.sleep(self.own.uniform(0, 0.003))
        action(comm, random.Random(label), label)
        while self.pending and self.own.random() < 0.25:
            self.finish_one()

    def finish_one(self):
        handle, verify = self.pending.pop(self.own.randrange(len(self.pending)))
        verify(handle.wait)

    def issue(self, call, verify):
        """`verify` gets a function that gives the call's result."""
        if self.own.random() < 0.5:
            verify(call)
        else:
            self.pending.append((call(async_op=True), verify))

    def collective(self, comm, choose, label):
        name, dtype, size = choose.choice(COLLECTIVES), choose.choice(DTYPES), comm.size()
        shape = (length(choose), *choose.choice([(), (), (1,), (2,)]))
        case = Case(
            name, dtype, shape, choose.choice(OPS[dtype]), choose.randrange(size), seed=label
        )
        if name.rstrip("_") in ALGORITHMS and choose.random() < 0.4:
            case = case.but(algorithm=choose.choice(ALGORITHMS[name.rstrip("_")]))
        if name in ("allgather", "gather", "alltoall") and choose.random() < 0.5:
            case = case.but(rows=[length(choose) for _ in range(size)])
        elif name == "alltoall":
            case = case.but(splits=[[length(choose) for _ in range(size)] for _ in range(size)])
        x = case.input(comm)
        if self.own.random() < 0.2:
            x = Guarded(self.own.choice(list(LAYOUTS)), x).view
        self.issue(
            lambda **mode: getattr(comm, name)(x, **case.options(comm), **mode),
            lambda result: case.verify(comm, result()),
        )

    def messages(self, comm, choose, label):
        rank, size = comm.rank(), comm.size()
        shape, tag, shift = (length(choose),), choose.randrange(3), choose.randrange(size)
        dst, src = (rank + shift) % size, (rank - shift) % size
        x, out = sample("int64", shape, label, rank), np.zeros(shape, np.int64)

        def verify(result):
            same(result(), sample("int64", shape, label, src), f"{label}: message")

        if self.own.random() < 0.5:
            self.issue(lambda **mode: comm.sendrecv(x, dst, out, src, tag, **mode), verify)
        else:
            self.issue(lambda **mode: comm.send(x, dst, tag, **mode), lambda result: result())
            self.issue(lambda **mode: comm.recv(out, src, tag, **mode), verify)

    def barrier(self, comm, choose, label):
        self.issue(comm.barrier, lambda result: same(result(), None, label))

    def mismatch(self, comm, choose, label):
        def verify(result):
            with raises(alcoll.MismatchError, label):
                result()

        odd = comm.rank() == choose.randrange(comm.size())
        x = np.ones(length(choose), np.int32 if odd else np.float32)
        call = getattr(comm, choose.choice(COLLECTIVES))
        if comm.size() > 1:
            self.issue(lambda **mode: call(x, **mode), verify)

    def split(self, comm, choose, label):
        groups = choose.choice([1, 2])
        part = comm.split(self.own.randrange(groups), self.own.randrange(3))
        self.comms.append(self.stack.enter_context(part))


def run_program(world, seed, steps):
    with contextlib.ExitStack() as stack:
        program = Program(world, seed, stack)
        for number in range(steps):
            program.step(number)
        while program.pending:
            program.finish_one()


@on_ranks(bulk=True)
def test_random_programs(comm):
    for seed in range(3):
        run_program(comm, 100 * comm.size() + seed, 120)


@pytest.mark.slow
@exhaustive
@host_sweep
@on_ranks(bulk=True)
def test_more_random_programs(comm):
    for seed in range(3, 13):
        run_program(comm, 100 * comm.size() + seed, 200)
