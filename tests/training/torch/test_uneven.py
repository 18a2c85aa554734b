"""`join` and `SyncBatchNorm`, against one process on the joined batch."""

import copy
import gc
import os
import pickle
import time
import weakref

from harness import Framework, equal, raises
from harness.frameworks import torch
from training.torch.common import (
    close,
    error_on,
    identical,
    model,
    needs_torch,
    noise,
    on_three_ranks,
)

import alcoll

pytestmark = needs_torch
parallel = Framework("alcoll.torch")


def adam(net):
    return torch.optim.Adam(net.parameters(), lr=0.01)


def train_unevenly(comm, wrap, join, epochs, device="cpu"):
    """Each epoch gives the ranks' numbers of batches. A joined rank adds zeros to the mean."""
    net, alone = model(0).to(device), model(0)
    ours, theirs = wrap(adam(net), net), adam(alone)
    for epoch, batches in enumerate(epochs):
        for step in range(max(batches)):
            active = [rank for rank, count in enumerate(batches) if step < count]
            theirs.zero_grad()
            (error_on(alone, active, step) * len(active) / comm.size()).backward()
            torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.1)
            theirs.step()
            if comm.rank() in active:
                ours.zero_grad()
                error_on(lambda x: net(x.to(device)).cpu(), [comm.rank()], step).backward()
                torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)
                ours.step()
        last = join()
        equal(batches[last], max(batches), f"the batches of the last rank in epoch {epoch}")
        close(list(net.cpu().parameters()), list(alone.parameters()), f"epoch {epoch}", 1e-8)
        identical(comm, net.to(device).parameters(), f"epoch {epoch}")


EPOCHS = [(0, 3, 2), (4, 1, 2), (2, 2, 2), (1, 1, 19)]


@on_three_ranks
def test_uneven_epochs_match_one_process(comm):
    for size in (64, 1 << 20):

        def wrap(optimizer, net, size=size):
            named = net.named_parameters()
            return parallel.DistributedOptimizer(optimizer, named, bucket_bytes=size)

        train_unevenly(comm, wrap, parallel.join, EPOCHS)


@on_three_ranks
def test_two_optimizers_sparse_gradients_and_a_closure(comm):
    def build():
        torch.manual_seed(0)
        table, net = torch.nn.Embedding(6, 3, sparse=True).double(), model(0)
        return table, net, torch.optim.SGD(table.parameters(), 0.5), adam(net)

    def train(parts, steps):
        table, net, sparse, dense = parts
        for step, ranks, share in steps:

            def closure(step=step, ranks=ranks, share=share):
                dense.zero_grad(), sparse.zero_grad()
                rows = torch.tensor([(rank + step) % 6 for rank in ranks])
                (loss := net(table(rows)).square().sum() * share).backward()
                return loss.item()

            dense.step(closure), sparse.step()
        return [*table.parameters(), *net.parameters()]

    ours, rank = build(), comm.rank()
    parallel.DistributedOptimizer(ours[2]), parallel.DistributedOptimizer(ours[3])
    actual = train(ours, [(step, [rank], 1) for step in range(rank + 1)])
    equal(parallel.join(), 2, "the last rank")
    close(actual, train(build(), [(n, range(n, 3), 1 / 3) for n in range(3)]), "the weights")


@on_three_ranks
def test_join_gives_the_latest_rank_and_ignores_dropped_optimizers(comm):
    optimizer = parallel.DistributedOptimizer(adam(model(0)))
    if comm.rank() == 0:
        del optimizer
        gc.collect()
    # This closes its communicator on rank 0 alone.
    parallel.DistributedOptimizer(adam(model(0)))
    for late in (1, 0):
        comm.barrier()
        time.sleep(0.5 * (comm.rank() == late))
        equal(parallel.join(), late, "the last rank")


@on_three_ranks
def test_an_optimizer_that_is_out_of_scope_at_the_join(comm):
    def train(net):
        optimizer = parallel.DistributedOptimizer(adam(net))
        for step in range(1 + comm.rank()):
            optimizer.zero_grad()
            error_on(net, [comm.rank()], step).backward()
            optimizer.step()
        return weakref.ref(optimizer)

    net = model(0)
    reference = train(net)
    gc.collect()
    equal(reference(), None, "the optimizer")
    equal(parallel.join(), 2, "the last rank")
    identical(comm, net.parameters(), "the weights")


@on_three_ranks
def test_a_rank_with_no_batch_after_a_regroup(comm):
    def wrap(optimizer, net):
        parallel.DistributedOptimizer(optimizer)
        alcoll.regroup()
        return optimizer

    class World:
        def __getattr__(self, name):
            return getattr(alcoll.world(), name)

    train_unevenly(World(), wrap, parallel.join, [(2, 0, 3), (1, 1, 1)])


@on_three_ranks
def test_a_joined_rank_waits_for_as_long_as_the_others_train(comm):
    net = model(0)
    optimizer = parallel.DistributedOptimizer(adam(net))
    alcoll.init(timeout=3)
    for step in range(8 * bool(comm.rank())):
        time.sleep(0.5)
        optimizer.zero_grad()
        error_on(net, [comm.rank()], step).backward()
        optimizer.step()
    assert parallel.join() != 0, "rank 0 joined first"
    alcoll.init(timeout=float(os.environ["ALCOLL_TIMEOUT"]))


@on_three_ranks
def test_another_call_while_a_rank_has_joined_is_a_mismatch(comm):
    if comm.rank():
        with raises(alcoll.MismatchError, "a plain call", "join(), which stands in only for"):
            comm.allreduce(torch.ones(1))
    assert parallel.join() != 0, "rank 0 joined first"


@on_three_ranks
def test_join_on_a_communicator_leaves_the_others_alone(comm):
    whole = parallel.DistributedOptimizer(adam(model(0)))
    if part := comm.split(0 if comm.rank() else None):

        def wrap(optimizer, net):
            return parallel.DistributedOptimizer(optimizer, comm=part)

        train_unevenly(part, wrap, lambda: parallel.join(comm=part), [(1, 3)])
    comm.barrier()
    del whole


def check_batch_norm(comm, kind, rows, shape, options, device="cpu", dtype=None, tolerance=1e-9):
    rank, dtype = comm.rank(), dtype or torch.float64
    ours = kind(3, **options).to(device, torch.promote_types(dtype, torch.float32))
    theirs = {0: torch.nn.BatchNorm1d, 2: torch.nn.BatchNorm2d}[len(shape)](3, **options).double()
    with torch.no_grad():
        for each in [*ours.parameters(), *theirs.parameters()]:
            each.copy_(noise(3, seed=5))
    for step in range(2):
        xs = [(noise(n, 3, *shape, seed=step + r) + 3 * r).to(dtype) for r, n in enumerate(rows)]
        whole = torch.cat(xs).double().requires_grad_()
        x, factors = xs[rank].to(device).requires_grad_(), noise(*whole.shape, seed=9).to(dtype)
        expected, actual = theirs(whole), ours(x)
        (expected * factors).sum().backward()
        (actual * factors.split(rows)[rank].to(device)).sum().backward()
        case = f"{rows} {shape} {options} {dtype}"
        equal((actual.dtype, x.grad.dtype), (dtype, dtype), case)
        close(actual.cpu().double(), expected.split(rows)[rank], case, tolerance)
        close(x.grad.cpu().double(), whole.grad.split(rows)[rank], case, tolerance)
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        close(comm.allreduce(mine.grad).cpu().double(), other.grad, case, tolerance)
    close(ours.double().cpu().state_dict(), theirs.state_dict(), case, tolerance)


@on_three_ranks
def test_batch_norm_is_that_of_the_joined_batch(comm):
    for rows, shape, options in [
        ([2, 2, 2], (), {}),
        ([1, 0, 4], (2, 3), {"momentum": None}),
        ([1, 1, 1], (), {"affine": False, "eps": 0.1}),
        ([3, 1, 2], (2, 2), {"track_running_stats": False}),
    ]:
        check_batch_norm(comm, parallel.SyncBatchNorm, rows, shape, options)
    for dtype, tolerance in [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)]:
        arguments = [3, 1, 2], (2, 2), {}, "cpu", dtype, tolerance
        check_batch_norm(comm, parallel.SyncBatchNorm, *arguments)


@on_three_ranks
def test_batch_norm_of_a_large_mean_and_in_eval_mode(comm):
    layer = parallel.SyncBatchNorm(1)
    x = torch.tensor([[10_000.0 + comm.rank()]])
    close(layer(x).item(), (comm.rank() - 1) * 1.5**0.5, "a large mean", 1e-2)
    # One rank alone, so a collective would never end.
    if comm.rank() == 0:
        expected = (x - layer.running_mean) / (layer.running_var + layer.eps).sqrt()
        close(layer.eval()(x), expected, "eval", 1e-5)
    with raises(ValueError, "other channels", "(N, 1, ...)"):
        layer.train()(torch.ones(2, 2))


@on_three_ranks
def test_batch_norm_while_a_rank_has_joined(comm):
    rank, layer, plain = comm.rank(), parallel.SyncBatchNorm(3).double(), torch.nn.BatchNorm1d(3)
    if rank:
        whole = noise(4, 3, seed=1).requires_grad_()
        x = whole.detach().chunk(2)[rank - 1].requires_grad_()
        layer(x).sin().sum().backward(), plain.double()(whole).sin().sum().backward()
        close(x.grad, whole.grad.chunk(2)[rank - 1], "the gradient")
    parallel.join()


@on_three_ranks
def test_copies_of_batch_norm(comm):
    x = torch.full((1, 1), float(comm.rank()))
    expected = parallel.SyncBatchNorm(1)(x)
    close(pickle.loads(pickle.dumps(parallel.SyncBatchNorm(1)))(x), expected, "a pickle")
    layer = parallel.SyncBatchNorm(1, comm=comm.dup())
    close(copy.deepcopy(layer)(x), expected, "a copy")
    with raises(RuntimeError, "a pickle with a communicator", "unpickled"):
        pickle.loads(pickle.dumps(layer))(x)
