"""Work that can never finish ends in an error or ends the process. Nothing reads its result."""

import os
import re
import signal
import time

import pytest
from faults.job import KILLED
from gpu.marks import NCCL, ROUTES, job_environment, with_torch
from gpu.rank import check, join
from harness import raises

import alcoll

# Each of these tests imports torch anew, so on the double it takes one route.
BACKENDS = list(dict.fromkeys(ROUTES + with_torch(*NCCL)))

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("backend", BACKENDS)]

LIMIT = 60


def test_a_killed_rank(ranks, backend):
    def main(rank):
        gpu = join(backend)
        x = gpu.full(1 << 20, 1)
        gpu.stall(20 * (rank == 2))
        alcoll.allreduce_(x)
        alcoll.barrier()
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 1:
            print("read", gpu.unwrap(gpu.copy(x))[0], flush=True)
        with raises(alcoll.PeerError, "the survivor", "rank 2"):
            alcoll.barrier()
        assert not gpu.is_idle(), "the stream has gone on without the result"
        alcoll.shutdown()
        assert gpu.unwrap(gpu.full(1, 5)).tolist() == [5], "the device is unusable"

    outputs = ranks.run(
        3, main, job_environment(backend), statuses={1: 1, 2: KILLED}, timeout=LIMIT
    )
    assert "alcoll ends this process" in outputs[1], outputs[1]
    assert not re.search("^read ", outputs[1], re.MULTILINE), outputs[1]


def test_a_mismatch_and_then_a_timeout(ranks, backend):
    def main(rank):
        gpu = join(backend)
        x = gpu.full(1000 * (rank + 1), 1)
        with raises(alcoll.MismatchError, "other sizes", "int32[1000]", "int32[2000]"):
            alcoll.allreduce_(x)
        assert set(gpu.unwrap(x).tolist()) == {1}, "the tensor has changed"
        check(gpu)
        alcoll.shutdown()

        # The limit must allow for NCCL's start.
        alcoll.init(timeout=patience)
        check(gpu)
        if rank == 0:
            with raises(alcoll.CollectiveTimeout, "a peer that never calls"):
                alcoll.allreduce_(gpu.full(1000, 1))
            open("timed out", "w").close()
        while not os.path.exists("timed out"):
            time.sleep(0.01)

    patience = 8 if backend.startswith("gpu") else 2
    ranks.run(2, main, job_environment(backend), timeout=LIMIT)
