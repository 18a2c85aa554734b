"""A different framework on each rank."""

import pytest
from harness import Case, frameworks, needs, on_ranks

pytestmark = [pytest.mark.slow, needs("torch", "tensorflow", "jax")]
on_four_ranks = on_ranks(4, scope="module", backends=["shm"])

FRAMEWORKS = [frameworks.Torch(), frameworks.TensorFlow(), frameworks.Jax(), frameworks.NumPy()]
NAMES = ["allreduce", "reduce", "reduce_scatter", "broadcast", "allgather", "scatter", "alltoall"]


@on_four_ranks
def test_each_rank_gets_its_own_kind_of_tensor(comm):
    forms = [("bool", (5,)), ("bfloat16", (9, 2)), ("complex64", (4,)), ("float32", (100_001,))]
    for name in NAMES:
        for root, (dtype, shape) in enumerate(forms):
            frameworks.check(comm, FRAMEWORKS[comm.rank()], Case(name, dtype, shape, root=root))


@on_four_ranks
def test_scatter_without_x_imports_the_roots_framework(comm):
    # Rank 3 has used nothing but NumPy so far.
    case = Case("scatter", "bfloat16")
    x = None if comm.rank() else FRAMEWORKS[0].wrap(case.input(comm))
    if comm.rank() in (1, 2):
        frameworks.check(comm, FRAMEWORKS[comm.rank()], case)
    else:
        case.verify(comm, FRAMEWORKS[0].unwrap(comm.scatter(x)))
