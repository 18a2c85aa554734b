"""Work that can never finish must end in an error, free its stream and let the process exit."""

import os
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
        alcoll.barrier()
        if rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        started = time.monotonic()
        with raises(alcoll.PeerError, "the survivor", "rank 1"):
            alcoll.allreduce_(x)
            # Only the watchdog can end this wait.
            gpu.synchronize()
            alcoll.barrier()
        assert time.monotonic() - started < 15, "the stream was freed late"
        assert gpu.unwrap(gpu.full(1, 5)).tolist() == [5], "the device is unusable"

    ranks.run(2, main, job_environment(backend), statuses={1: KILLED}, timeout=LIMIT)


def test_a_mismatch_and_then_a_timeout(ranks, backend):
    def main(rank):
        gpu = join(backend)
        with raises(alcoll.MismatchError, "other sizes", "int32[1000]", "int32[2000]"):
            alcoll.allreduce_(gpu.full(1000 * (rank + 1), 1))
            gpu.synchronize()
            alcoll.barrier()
        alcoll.shutdown()

        # The limit must allow for NCCL's start.
        alcoll.init(timeout=patience)
        check(gpu)
        if rank == 0:
            with raises(alcoll.CollectiveTimeout, "a peer that never calls"):
                alcoll.allreduce_(gpu.full(1000, 1))
                gpu.synchronize()
                alcoll.barrier()
            open("timed out", "w").close()
        while not os.path.exists("timed out"):
            time.sleep(0.01)

    patience = 8 if backend.startswith("gpu") else 2
    ranks.run(2, main, job_environment(backend), timeout=LIMIT)
