"""One collective call, described so that every rank can make it and check it."""

import os
from dataclasses import dataclass, replace

import numpy as np

from harness import reference
from harness.checks import same
from harness.data import shared_sample

REDUCTIONS = ["allreduce", "allreduce_", "reduce", "reduce_scatter"]
EXCHANGES = ["allgather", "gather", "scatter", "alltoall"]
MOVEMENTS = ["broadcast", "broadcast_", *EXCHANGES]
COLLECTIVES = REDUCTIONS + MOVEMENTS
ROOTED = ["reduce", "broadcast", "broadcast_", "gather", "scatter"]

ALGORITHMS = {
    "allreduce": ["auto", "recursive_doubling", "ring", "bidirectional_ring", "rabenseifner", "rank_order"],
    "broadcast": ["auto", "binomial_tree", "scatter_allgather"],
}

MODES = ["blocking", "async", "even ranks async", "odd ranks async"]


def invoke(comm, mode, name, *arguments, **keywords):
    """Makes a call in one of the `MODES`, and gives its result."""
    if mode in ("async", MODES[2 + comm.rank() % 2]):
        return getattr(comm, name)(*arguments, async_op=True, **keywords).wait()
    return getattr(comm, name)(*arguments, **keywords)


@dataclass(frozen=True)
class Case:
    """Fields that the collective does not take are ignored. Each case has data of its own."""

    name: str
    dtype: object = "float32"
    shape: tuple = (11, 3)
    op: str = "sum"
    root: int = 0
    algorithm: str | None = None
    mode: str = "blocking"
    # The length of axis 0 on each rank, where it differs.
    rows: list | None = None
    # A list for each rank.
    splits: list | None = None
    seed: object = 0

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def in_place(self):
        return self.name.endswith("_")

    @property
    def _any_order(self):
        # Only shm's own algorithms promise rank order, and alcoll's kernels where NCCL or oneCCL
        # leaves the arithmetic to them.
        backend = os.environ.get("ALCOLL_BACKEND")
        is_native = self.op in ("sum", "prod") and np.dtype(self.dtype).itemsize > 2
        if (backend in ("nccl", "oneccl") and is_native) or "HARNESS_LAYOUT" in os.environ:
            return True
        return self.algorithm not in (None, "auto") or backend == "mpi"

    def original(self, rank):
        """A rank's input, read-only."""
        rows = [sum(self.splits[rank])] if self.splits else self.rows and [self.rows[rank]]
        shape = (*rows, *self.shape[1:]) if rows else self.shape
        seed = (self.name, shape, self.op, self.root, self.algorithm, self.mode, self.seed, rank)
        return shared_sample(self.dtype, shape, seed, exact=self._any_order)

    def input(self, comm):
        return self.original(comm.rank()).copy()

    def expected(self, comm):
        inputs = [self.original(rank) for rank in range(comm.size())]
        return reference.result(self.name, inputs, comm.rank(), self.op, self.root, self.splits)

    def options(self, comm):
        options = {"op": self.op} if self.name in REDUCTIONS else {}
        if self.name in ROOTED:
            options["root"] = self.root
        if self.algorithm:
            options["algorithm"] = self.algorithm
        if self.splits:
            options["splits"] = self.splits[comm.rank()]
        return options

    def call(self, comm, x, **extra):
        """The result of the call on `x`, which stands in for this rank's input."""
        try:
            return invoke(comm, self.mode, self.name, x, **self.options(comm) | extra)
        except Exception as error:
            error.add_note(f"in {self}")
            raise

    def start(self, comm, x, **extra):
        return getattr(comm, self.name)(x, async_op=True, **self.options(comm) | extra)

    def verify(self, comm, result, note=""):
        expected = self.expected(comm)
        is_complex_product = self.op == "prod" and np.dtype(self.dtype).kind == "c"
        if self._any_order and is_complex_product and result is not None:
            # Exact products still differ by order in the sign of a zero, which this drops.
            result, expected = np.asarray(result + 0), np.asarray(expected + 0)
        same(result, expected, f"{self} {note}")

    def check(self, comm, x=None, note=""):
        """Makes the call, and checks its result and what became of the input."""
        x = self.input(comm) if x is None else x
        result = self.call(comm, x)
        self.verify(comm, result, note)
        if self.in_place:
            assert result is x, f"{self} {note}: did not return x"
        else:
            same(x, self.original(comm.rank()), f"{self} {note}: input")
            shared = result is not None and np.may_share_memory(result, x)
            assert not shared, f"{self} {note}: the result is no new tensor"
