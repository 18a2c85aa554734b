"""The optimizers of `horovod.torch`, against one process."""

import warnings

from harness import Framework, equal, raises
from harness.frameworks import torch
from training.torch.common import close, error_on, identical, model, needs_torch, on_three_ranks
from training.torch.test_horovod_calls import adasum, start
from training.torch.test_uneven import EPOCHS, check_batch_norm, train_unevenly

import alcoll

pytestmark = needs_torch
hvd = Framework("horovod.torch")


def sgd(net):
    return torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def take_step(optimizer, net, ranks, step):
    optimizer.zero_grad()
    error_on(net, ranks, step).backward()
    optimizer.step()


@on_three_ranks
def test_the_usual_script(comm):
    rank = start()
    net, alone = model(rank), model(0)
    for each in (net, alone):
        each.unused = torch.nn.Parameter(torch.ones(2))
    ours, theirs = sgd(net), sgd(alone)
    ours = hvd.DistributedOptimizer(ours, net.named_parameters(), backward_passes_per_step=2)
    hvd.broadcast_parameters(net.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(ours, root_rank=0)
    # Lightning tells by this whether an optimizer is wrapped.
    assert "horovod" in str(type(ours)), type(ours)
    for step in range(3):
        for optimizer, each, ranks in [(ours, net, [rank]), (theirs, alone, range(3))]:
            optimizer.zero_grad()
            for part in range(2):
                error_on(each, ranks, 2 * step + part).backward()
        alone.unused.grad = torch.zeros(2)
        ours.synchronize()
        for each in (net, alone):
            torch.nn.utils.clip_grad_norm_(each.parameters(), 0.5)
        with ours.skip_synchronize():
            ours.step()
        theirs.step()
    close(net.state_dict(), alone.state_dict(), "the weights", 1e-7)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours.synchronize(), ours.step()
    assert "skip_synchronize" in str(caught[0].message), caught


@on_three_ranks
def test_replicas_that_start_apart(comm):
    rank = start()
    net = model(rank)
    optimizer = hvd.DistributedOptimizer(sgd(net))
    take_step(optimizer, net, [rank], 0)
    with raises(hvd.HorovodInternalError, "the second step", "would train different models"):
        take_step(optimizer, net, [rank], 1)
    hvd.broadcast_parameters(net.state_dict(), 1), hvd.broadcast_optimizer_state(optimizer, 1)
    take_step(optimizer, net, [rank], 1)
    identical(alcoll.world(), net.parameters(), "after a broadcast")


@on_three_ranks
def test_a_failure_in_the_backward_pass_is_horovods_error(comm):
    rank = start()
    net = torch.nn.Linear(2, 1 + rank)
    optimizer = hvd.DistributedOptimizer(sgd(net))
    with raises(hvd.HorovodInternalError, "other shapes", "ranks disagree"):
        net(torch.ones(2)).sum().backward()
    del optimizer


@on_three_ranks
def test_uneven_inputs_and_batch_norm(comm):
    start()

    def wrap(optimizer, net):
        return hvd.DistributedOptimizer(optimizer, net.named_parameters())

    train_unevenly(alcoll.world(), wrap, hvd.join, EPOCHS)
    check_batch_norm(alcoll.world(), hvd.SyncBatchNorm, [1, 0, 4], (2, 3), {})


@on_three_ranks
def test_a_process_set(comm):
    pair = hvd.ProcessSet([0, 2])
    rank = start(process_sets=[pair])
    net, alone = model(0), model(0)
    ours, theirs = hvd.DistributedOptimizer(sgd(net), process_set=pair), sgd(alone)
    for step in range(3):
        take_step(ours, net, [rank], step)
        take_step(theirs, alone, pair.ranks if pair.included() else [rank], step)
    close(net.state_dict(), alone.state_dict(), "the weights")


@on_three_ranks
def test_adasum_combines_the_ranks_steps(comm):
    ranks = [2] if alcoll.rank() == 2 else [0, 1]
    start(comm=ranks)
    net, copies = model(0), [model(0) for _ in ranks]
    ours = hvd.DistributedOptimizer(sgd(net), net.named_parameters(), op=hvd.Adasum)
    theirs = [sgd(each) for each in copies]
    for step in range(3):
        before = [each.detach().clone() for each in net.parameters()]
        take_step(ours, net, [alcoll.rank()], step)
        for rank, optimizer, each in zip(ranks, theirs, copies, strict=True):
            take_step(optimizer, each, [rank], step)
        with torch.no_grad():
            for old, *moved in zip(before, *(each.parameters() for each in copies), strict=True):
                new = old + adasum([each - old for each in moved])
                for each in moved:
                    each.copy_(new)
        close(net.state_dict(), copies[0].state_dict(), f"step {step}")
    if len(ranks) == 2:
        net[0].bias.data += hvd.rank()
        with raises(hvd.HorovodInternalError, "replicas apart", "would train different models"):
            take_step(ours, net, [0], 0)


@on_three_ranks
def test_sparse_adam_gets_sparse_gradients(comm):
    rank = start()
    table = torch.nn.Embedding.from_pretrained(torch.zeros(4, 1), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters(), lr=1)
    optimizer = hvd.DistributedOptimizer(optimizer, sparse_as_dense=True, op=hvd.Sum)
    table(torch.tensor([rank])).sum().backward()
    optimizer.step()
    close(table.weight.flatten().tolist(), [-1.0, -1.0, -1.0, 0.0], "the rows", 1e-5)
    equal((optimizer.op, optimizer.sparse_as_dense), (hvd.Sum, True), "the attributes")


@on_three_ranks
def test_an_optimizer_outlives_a_shutdown_and_keeps_its_groups(comm):
    rank = start()
    net, alone = model(0), model(0)
    ours, theirs = hvd.DistributedOptimizer(sgd(net)), sgd(alone)
    groups, first, state = ours.param_groups, ours.param_groups[0], ours.state
    for step in range(3):
        hvd.broadcast_optimizer_state(ours, 1)
        first["lr"] = theirs.param_groups[0]["lr"] = 0.1 / (step + 1)
        take_step(ours, net, [rank], step), take_step(theirs, alone, range(3), step)
        start()
    assert ours.param_groups is groups and ours.state is state, "what a wrapper shares"
    close(net.state_dict(), alone.state_dict(), "the weights")


@on_three_ranks
def test_bad_arguments(comm):
    start()
    net = model(0)
    weight = net[0].weight
    for options in [
        {"named_parameters": [("w", weight)]},
        {"named_parameters": [("w", each) for each in net.parameters()]},
        {"backward_passes_per_step": 0},
        {"op": hvd.Sum, "gradient_predivide_factor": 2},
        {"op": hvd.Product},
        {"groups": -1},
        {"groups": [[weight], [weight]]},
    ]:
        with raises(ValueError, list(options)):
            hvd.DistributedOptimizer(sgd(net), **options)
    optimizer = hvd.DistributedOptimizer(sgd(net), groups=[[weight]], gradient_predivide_factor=2)
    optimizer.backward_passes_per_step += 1
    equal(optimizer.backward_passes_per_step, 2, "the passes")


@on_three_ranks
def test_a_compiled_function_makes_its_calls(comm):
    rank = start()

    @torch.compile(backend="eager")
    def function(x):
        return hvd.allreduce(x.sin() * 0 + x, name="compiled") + hvd.allgather(x).sum()

    for _ in range(2):
        equal(function(torch.tensor([float(rank)])).item(), 4, "the result")
