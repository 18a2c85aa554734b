"""On a GPU it is autograd's thread that waits for the gradients, and the main thread for that."""

import importlib

import pytest
from faults.deadlocks import deadlocks
from gpu.marks import NCCL, job_environment, with_torch
from gpu.rank import join

import alcoll

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("backend", with_torch(*NCCL))
def test_one_batch_more(ranks, backend):
    def main(rank):
        join(backend)
        torch, hvd = map(importlib.import_module, ["torch", "alcoll.torch"])
        weight = torch.nn.Parameter(torch.zeros(4, device="cuda"))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight]))
        with deadlocks("rank 0: allreduce(float64[]", "step 1"):
            for _ in range(1 + rank):
                optimizer.zero_grad()
                weight.sum().backward()
                optimizer.step()
            alcoll.allreduce(1.0)
        alcoll.shutdown()

    ranks.run(2, main, job_environment(backend), timeout=90)
