"""`horovod.torch`, `join` and `SyncBatchNorm` on a GPU."""

import time

from gpu.marks import on_gpus
from gpu.producers import torch
from harness import Framework, equal
from training.torch.common import close, noise
from training.torch.test_uneven import check_batch_norm, train_unevenly

hvd = Framework("horovod.torch")


@on_gpus("torch")
def test_named_calls_follow_their_streams(comm, gpu):
    hvd.init()
    rank, side = comm.rank(), torch.cuda.Stream()
    # At once, and after the thread has had time to take them.
    for pause in (0, 1.2):
        handles = {}
        for number in range(4)[:: 1 if rank else -1]:
            with torch.cuda.stream(side if number % 2 else torch.cuda.current_stream()):
                x = torch.zeros(3, device="cuda")
                gpu.stall(0.02)
                x += number + rank
                start = hvd.allreduce_async if number < 2 else hvd.allreduce_async_
                handles[number] = start(x, name=f"n{number}")
        del x
        time.sleep(pause)
        for number in range(4):
            equal(hvd.synchronize(handles[number]).tolist(), [number + 0.5] * 3, number)
    x = torch.zeros(2, device="cuda")
    gpu.stall(0.05)
    handle = hvd.allgather_async(x + rank)
    while not hvd.poll(handle):
        pass
    equal(hvd.synchronize(handle).tolist(), [0, 0, 1, 1], "after poll")


@on_gpus("torch")
def test_blocking_calls_and_a_joined_rank(comm, gpu):
    hvd.init()
    rank = comm.rank()
    x = torch.full((2,), rank + 1.0, device="cuda")
    equal(hvd.allreduce(x, postscale_factor=2).tolist(), [3, 3], "allreduce")
    rows, splits = hvd.alltoall(x, [0, 2])
    equal((rows.tolist(), splits.tolist()), ([1, 1, 2, 2] * rank, [2 * rank] * 2), "alltoall")
    # Ranks of one host are averaged.
    y = noise(5, seed=rank).cuda()
    close(hvd.allreduce(y, op=hvd.Adasum), hvd.allreduce(y), "Adasum")
    if rank:
        equal(hvd.allreduce(x).tolist(), [1, 1], "with a joined rank")
    equal(hvd.join(torch.cuda.current_device()), 1, "the last rank")


@on_gpus("torch")
def test_uneven_training_and_batch_norm(comm, gpu):
    hvd.init()

    def wrap(optimizer, net):
        return hvd.DistributedOptimizer(optimizer, net.named_parameters())

    train_unevenly(comm, wrap, hvd.join, [(1, 3), (2, 1)], "cuda")
    check_batch_norm(comm, hvd.SyncBatchNorm, [1, 3], (2, 2), {}, "cuda")
