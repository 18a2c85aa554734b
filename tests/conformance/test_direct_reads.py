"""`shm` when one rank loses the right to read its peers' memory in the middle of a job."""

import numpy as np
import pytest
from harness import MOVEMENTS, Case, same, sample, with_pool
from harness.seccomp import deny_direct_reads


def lose_direct_reads(comm):
    # Each communicator finds out for itself, so each call gets to be the first that fails.
    cases = [
        Case(name, shape=(700_001,), root=0 if name != "gather" else 1, mode=mode)
        for name in MOVEMENTS
        for mode in ("blocking", "async")
    ]
    others = [comm.dup() for _ in cases]
    cases[-1].check(comm)
    if comm.rank() == 1:
        deny_direct_reads()
    for other, case in zip(others, cases, strict=True):
        with other:
            case.check(other)
            case.but(seed=1).check(other)
    with comm.dup() as later:
        cases[0].check(later)
    # The world has not found out, so each message is offered for reading.
    before, after = (comm.rank() - 1) % 3, (comm.rank() + 1) % 3
    for turn in range(2):
        x = sample("uint8", (9_000_001,), turn, comm.rank())
        out = comm.sendrecv(x, after, np.zeros_like(x), before)
        same(out, sample("uint8", x.shape, turn, before), "a message")


@with_pool(3, scope="function", backends=["shm"])
def test_a_job_carries_on_when_direct_reads_stop(pool):
    assert pool.has_logged("direct reads are")
    if not pool.has_logged("direct reads are allowed", timeout=0):
        pytest.skip("this system denies direct reads from the start")
    pool.run(lose_direct_reads)
