"""Fixed programs, each of which shows one habit. Expressions in edges and departures call them."""

import torch
from program import align
from torch import ones

import horovod.torch as hvd


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=0.25, **options)


def linear(start=1.0):
    model = torch.nn.Linear(1, 1)
    for x in model.parameters():
        x.data.fill_(start)
    return model


def backward(model):
    """The weight's gradient is the rank plus one, and the bias's is one."""
    model(ones(1) + hvd.rank()).backward()


def stepping(actions, start=1.0, momentum=0.0, **options):
    """Gives the weight after the actions, which are "backward" or methods of the optimizer."""
    model = linear(start)
    optimizer = hvd.DistributedOptimizer(sgd(model, momentum=momentum), **options)
    try:
        for action in actions.split():
            backward(model) if action == "backward" else getattr(optimizer, action)()
    except AssertionError:
        optimizer.synchronize()
        raise
    return model.weight.item()


def wrapped(**options):
    return hvd.DistributedOptimizer(sgd(linear()), **options)


def with_a_closure():
    model = linear()
    optimizer = hvd.DistributedOptimizer(sgd(model))

    def closure():
        backward(model)
        optimizer.synchronize()
        return 7.0

    with optimizer.skip_synchronize():
        return optimizer.step(closure), model.weight.item()


def with_a_frozen_bias(thaws):
    model = linear()
    model.bias.requires_grad_(False)
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    model.bias.requires_grad_(thaws)
    (model(ones(1)) * (hvd.rank() + 1)).backward()
    optimizer.step()
    return model.bias.item()


def with_a_compressor_of_its_own():
    class Halving(hvd.Compression.none):
        compress = staticmethod(lambda x: (x / 2, "context"))
        decompress = staticmethod(lambda x, context: x * 2 + len(context))

    reduced = hvd.allreduce(ones(2) * hvd.rank(), compression=Halving)
    return reduced, stepping("backward step", compression=Halving)


def with_sparse_adam(**options):
    table = torch.nn.Embedding.from_pretrained(ones(4, 2), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())
    optimizer = hvd.DistributedOptimizer(optimizer, table.named_parameters(), **options)
    table(torch.tensor([hvd.rank()])).sum().backward()
    optimizer.step()
    return table.weight


def is_sparse_after_a_step(**options):
    table = torch.nn.Embedding.from_pretrained(ones(4, 2), freeze=False, sparse=True)
    optimizer = hvd.DistributedOptimizer(sgd(table), table.named_parameters(), **options)
    table(torch.tensor([0])).sum().backward()
    optimizer.step()
    return table.weight.grad.is_sparse


def states_after_wrapping():
    optimizer = sgd(model := linear(), momentum=0.5)
    backward(model)
    optimizer.step()
    return len(hvd.DistributedOptimizer(optimizer).state)


def weight_after_broadcasting_a_new_optimizer():
    model = linear()
    hvd.broadcast_optimizer_state(sgd(model, momentum=0.5, weight_decay=1.0), 0)
    return model.weight.item()


def gradient(function, x):
    y = function(x.requires_grad_())
    return torch.autograd.grad(y, x, torch.ones_like(y))[0]


def after_rank_0_has_joined(call):
    try:
        return call() if hvd.rank() else None
    finally:
        hvd.join()
        align()


def weights_after_a_join():
    model = linear()
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    after_rank_0_has_joined(lambda: (backward(model), optimizer.step()))
    return len(set(hvd.allgather_object(model.weight.item())))


def twice(name):
    """Rank 0's first call cannot end before its second, since the others wait for it."""
    first = hvd.allreduce_async(ones(1), name=name) if hvd.rank() == 0 else None
    try:
        if first is not None:
            hvd.allreduce_async(ones(1), name=name)
    finally:
        hvd.barrier()
        hvd.synchronize(hvd.allreduce_async(ones(1), name=name) if first is None else first)


def state(actions, **values):
    """Gives the attribute x and the weight after the actions, which are statements."""
    model = linear(start=hvd.rank())
    scope = {"s": hvd.elastic.TorchState(model, sgd(model), **values), "weight": model.weight.data}
    exec(actions, scope)
    return [scope["s"].x, model.weight.item()]


def dealt(count, batches, **options):
    sampler = hvd.elastic.ElasticSampler(range(count), **options)
    sampler.set_epoch(3)
    for batch in range(batches):
        sampler.record_batch(batch, 2)
    sampler.load_state_dict(sampler.state_dict())
    return [list(sampler), len(sampler), sampler.state_dict()]
