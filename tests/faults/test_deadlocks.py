"""Ranks that are blocked on each other raise `DeadlockError` in seconds, and no others do."""

import os
import threading

import pytest
from faults.deadlocks import DEADLOCKS, LATE, NO_DEADLOCKS, deadlocks, finish_all
from faults.rank import entering, gone, raises

import alcoll

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]


def test_deadlocks_are_named_and_nothing_else_is(ranks):
    cases = DEADLOCKS | NO_DEADLOCKS
    finish_all({main.__name__: ranks.start(size, main) for main, size in cases.items()})


@pytest.mark.shm_only
def test_no_collection_runs_while_the_threads_are_looked_at(ranks):
    """Python 3.11 would hang, freeing a thread-local while it lists the threads."""

    def main(rank):
        import gc
        import threading
        import time

        barrier, kept = alcoll.barrier, []
        barrier()
        if rank == 0:
            time.sleep(3)
        gc.collect()
        gc.disable()
        cycle = [threading.local()]
        cycle.append(cycle)
        del cycle
        # One rank or another is just so far from the next collection.
        while gc.get_count()[0] < gc.get_threshold()[0] - rank:
            kept.append([])
        gc.enable()
        barrier()

    ranks.run(5, main)


def test_at_the_end_of_the_program(ranks):
    def waits_at_exit(rank):
        alcoll.barrier()
        if rank == 0:
            alcoll.allreduce(1.0, async_op=True)
        else:
            with deadlocks("rank 0: allreduce(", "rank 1: recv("):
                alcoll.recv(bytearray(1), 0)

    def leaves_a_late_rank(rank):
        """The world has no part in the deadlock, but the ranks that leave it say why."""
        other = alcoll.world().dup()
        if rank < 2:
            entering(rank)
            other.recv(bytearray(1), 1 - rank)
        gone(0)
        gone(1)
        with deadlocks("ranks 0-1 wait"):
            alcoll.barrier()

    waiting, leaving = ranks.start(2, waits_at_exit), ranks.start(3, leaves_a_late_rank)
    assert "never waited for a call of allreduce that failed: deadlock" in waiting.finish({0: 1})[0]
    for output in leaving.finish({0: 1, 1: 1})[:2]:
        assert "alcoll.DeadlockError: deadlock: ranks 0-1 wait" in output


@pytest.mark.shm_only
def test_one_batch_more_with_torch(ranks):
    def main(rank):
        import io

        import torch
        import tqdm

        import alcoll.torch

        torch.set_num_threads(2)
        model = torch.nn.Linear(300, 300)
        alcoll.torch.broadcast_parameters(model.state_dict(), root_rank=0)
        optimizer = alcoll.torch.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1))
        data = torch.ones(3 + rank, 300)
        loader = torch.utils.data.DataLoader(data, num_workers=1, persistent_workers=True)
        with deadlocks("rank 0: allreduce(float32[], op=avg)", "step 3", "number of batches"):
            for batch in tqdm.tqdm(loader, file=io.StringIO()):
                optimizer.zero_grad()
                loss = model(batch).sum()
                loss.backward()
                optimizer.step()
            alcoll.allreduce(loss.detach(), op="avg")
        assert threading.active_count() == 3, "tqdm and the loader each have a thread"

    ranks.run(2, main, timeout=90)


@pytest.mark.shm_only
def test_groups_of_torch_distributed(ranks):
    def main(rank):
        import torch
        import torch.distributed as dist

        dist.init_process_group("alcoll", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        group, other, x = dist.new_group(), dist.new_group(), torch.ones(3)
        with deadlocks("rank 0: allreduce", "rank 1: broadcast"):
            if rank == 0:
                dist.all_reduce(x, group=group)
            else:
                dist.broadcast(x, 0, other, async_op=True).wait()
        with deadlocks("rank 0: making communicator", "rank 1: barrier()"):
            dist.barrier() if rank else dist.new_group()

    ranks.run(2, main, timeout=90)


@pytest.mark.shm_only
@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_a_call_in_a_graph(ranks, framework):
    def main(rank):
        other = alcoll.world().dup()
        if framework == "jax":
            import jax as module

            x, compiler, failure = module.numpy.ones((300, 300)), module.jit, Exception
        else:
            import tensorflow as module

            x, compiler, failure = module.ones((300, 300)), module.function, module.errors.OpError
        # With work beside the call, the framework uses threads of its own.
        step = compiler(lambda x: other.allreduce(x @ x) + x @ (x + 1))
        step(x)
        if rank == 0:
            with raises(failure, "alcoll.DeadlockError: deadlock", "rank 1: barrier()"):
                step(x)
        else:
            with deadlocks("rank 0: allreduce(float32[300, 300]"):
                alcoll.barrier()

    ranks.run(2, main, timeout=90)


@pytest.mark.shm_only
def test_a_call_in_a_graph_that_runs_ahead_is_no_deadlock(ranks):
    def main(rank):
        import tensorflow as tf
        from tensorflow.python.data.experimental.ops.testing import sleep

        other, x = alcoll.world().dup(), tf.ones(3)
        if rank == 0:
            # This sleeps on TensorFlow's threads, with no Python.
            late = tf.data.Dataset.from_tensors(x).apply(sleep(LATE * 10**6))
            step = tf.function(lambda: other.allreduce(late.get_single_element()))
            step.get_concrete_function()
            handle = alcoll.barrier(async_op=True)
            with tf.experimental.async_scope():
                step()
                handle.wait()
        else:
            other.allreduce(x)
            alcoll.barrier()

    ranks.run(2, main, timeout=90)
