"""DistributedOptimizer, against one process on the joined batch."""

import copy
import gc
import importlib
import pickle
import warnings

from harness import Framework, equal, raises
from harness.frameworks import torch
from training.c10d.ranks import torch_release
from training.torch.common import (
    SIZE,
    close,
    error_on,
    identical,
    model,
    needs_torch,
    noise,
    on_three_ranks,
)

pytestmark = needs_torch
hvd = Framework("alcoll.torch")


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def plain_step(net, optimizer, loss, step):
    optimizer.zero_grad()
    loss(step).backward()
    optimizer.step()


def compare(comm, train=plain_step, make=sgd, build=model, error=error_on, within=1e-10, **options):
    """Trains both ways. `loss(step)` is this rank's, or the mean of all ranks'."""
    net, alone = build(comm.rank()), build(0)
    hvd.broadcast_parameters(net.state_dict(), root_rank=0)
    options = {"bucket_bytes": 64} | options
    ours = hvd.DistributedOptimizer(make(net.parameters()), net.named_parameters(), **options)
    theirs, divisor = make(alone.parameters()), 1 if options.get("op") == "sum" else SIZE
    for step in range(5):
        train(net, ours, lambda step: error(net, [comm.rank()], step), step)
        joined = lambda step: sum(error(alone, [r], step) for r in range(SIZE)) / divisor  # noqa: E731
        train(alone, theirs, joined, step)
    identical(comm, net.parameters(), options)
    close(list(net.parameters()), list(alone.parameters()), options, within)
    return net, ours


@on_three_ranks
def test_ops_and_optimizers(comm):
    compare(comm)
    compare(comm, op=hvd.Sum, bucket_bytes=1 << 20)
    compare(comm, make=lambda ps: torch.optim.AdamW(ps, fused=True), gradient_predivide_factor=2)


@on_three_ranks
def test_compression(comm):
    exact, _ = compare(comm)
    for compression, within in [(hvd.Compression.fp16, 1e-3), (hvd.Compression.bf16, 1e-2)]:
        net, _ = compare(comm, compression=compression, within=within)
        assert not torch.equal(net[0].weight, exact[0].weight), "nothing was compressed"


@on_three_ranks
def test_accumulation(comm):
    def train(net, optimizer, loss, step):
        net.zero_grad(set_to_none=step % 2 == 0)
        # As at the end of an epoch, one step has fewer passes.
        for part in range(2 if step == 3 else 3):
            loss(3 * step + part).backward()
        optimizer.step()

    for passes, op in [(3, "avg"), (3, "sum"), (1, "avg"), (2, "avg")]:
        compare(comm, train, backward_passes_per_step=passes, op=op)
    with raises(RuntimeError, "too many passes", "backward_passes_per_step"):
        compare(comm, train, backward_passes_per_step=2, op="sum")


@on_three_ranks
def test_clipping(comm):
    def train(net, optimizer, loss, step):
        optimizer.zero_grad()
        loss(step).backward()
        horovods_way = step % 2 and hasattr(optimizer, "synchronize")
        if horovods_way:
            optimizer.synchronize()
        norm = torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        assert norm > 0.1, "nothing was clipped"
        with optimizer.skip_synchronize() if horovods_way else warnings.catch_warnings():
            optimizer.step()

    for op in ("avg", "sum"):
        compare(comm, train, op=op)


def heads(seed):
    return torch.nn.ModuleList(model(10 * seed + index) for index in range(4))


@on_three_ranks
def test_parameters_unused_on_some_or_all_ranks(comm):
    def error(net, ranks, step):
        (rank,) = ranks
        if (rank, step) == (1, 2):
            return torch.zeros((), requires_grad=True)
        # Head 2 is used now and then, and head 3 never: weight decay would show a zero gradient.
        used = [rank % 2] + [2] * (rank == 2 and step in (1, 4))
        return sum(error_on(net[index], ranks, step) for index in used)

    for op in ("avg", "sum"):
        net, _ = compare(comm, build=heads, error=error, op=op)
        assert net[3][0].weight.grad is None, "an unused parameter got a gradient"


@on_three_ranks
def test_reentrant_checkpoints_with_shared_weights(comm):
    checkpoint = importlib.import_module("torch.utils.checkpoint").checkpoint

    def error(net, ranks, step):
        def forward(x):
            x = net[0](x)
            for _ in range(2 + ranks[0]):
                x = checkpoint(net[2], x, use_reentrant=True).tanh()
            return checkpoint(net[4], x, use_reentrant=True)

        return error_on(forward, ranks, step)

    compare(comm, error=error, op="sum")


@on_three_ranks
def test_gradients_that_share_memory(comm):
    def build(seed):
        return torch.nn.ParameterList(noise(3, seed=seed + index) for index in range(3))

    def error(net, ranks, step):
        # Each sum hands one gradient, or a view of it, to both its sides.
        hidden = net[0].sin()[None] + net[1].unsqueeze(0) + net[2].unsqueeze(0)
        return (hidden * noise(1, 3, seed=step + 10 * ranks[0])).square().sum() / 20

    compare(comm, build=build, error=error, op="sum", bucket_bytes=1)


@on_three_ranks
def test_gradients_that_are_set_by_hand_and_overlap(comm):
    a, b, c, d = weights = [torch.nn.Parameter(torch.zeros(n)) for n in (4, 2, 2, 2)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1), op="sum", bucket_bytes=1)
    for step in (1, 2):
        loss = ((a + torch.cat([b, c])) * torch.ones(4)).sum() + d.sum()
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient
        optimizer.step()
        equal(torch.cat(weights).tolist(), [-SIZE * step] * 10, "the weights")


@on_three_ranks
def test_ordinary_gradients_are_not_copied(comm):
    net, addresses = model(0), []
    net[2].weight.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    optimizer = hvd.DistributedOptimizer(sgd(net.parameters()))
    for step in range(2):
        plain_step(net, optimizer, lambda step: error_on(net, [comm.rank()], step), step)
        is_copied = net[2].weight.grad.data_ptr() != addresses[-1]
        # Only CPU builds before 2.8 cannot tell whether a gradient's memory is shared.
        equal(is_copied, torch.version.cuda is None and torch_release() < (2, 8), "a copy")


@on_three_ranks
def test_buckets_leave_while_backward_runs(comm):
    net, events = model(0), []

    class Watching:
        compress = staticmethod(lambda x: (x, events.append(tuple(x.shape))))
        decompress = staticmethod(lambda x, _: x)

    optimizer = hvd.DistributedOptimizer(sgd(net.parameters()), None, Watching, bucket_bytes=1)
    for step in range(2):
        events.clear()
        hidden = net[0](noise(4, 3, seed=step))
        hidden.register_hook(lambda _: events.append("the first layer"))
        optimizer.zero_grad()
        net[1:](hidden).sum().backward()
        optimizer.step()
    equal(events.index("the first layer"), 4, events)


@on_three_ranks
def test_sparse_gradients(comm):
    def build(seed):
        torch.manual_seed(seed)
        return torch.nn.Embedding(9, 2, sparse=True).double()

    def error(net, ranks, step):
        if ranks == [step]:
            return torch.zeros((), requires_grad=True)
        return net(torch.tensor([step, step, *range(ranks[0])])).sin().sum()

    for op in ("avg", "sum"):
        net, _ = compare(comm, make=torch.optim.SparseAdam, build=build, error=error, op=op)
        assert net.weight.grad.is_sparse, "it became dense"
    plain = lambda parameters: torch.optim.SGD(parameters, lr=0.1)  # noqa: E731
    net, _ = compare(comm, make=plain, build=build, error=error, sparse_as_dense=True)
    assert not net.weight.grad.is_sparse, "it stayed sparse"


@on_three_ranks
def test_all_ranks_skip_a_step_that_overflows_on_one(comm):
    # With 2, backward() leaves the gradients local, and the scaler is the first to look.
    for passes, unscales, fused in [(1, False, False), (2, True, False), (2, False, True)]:
        net, alone = model(0).float(), model(0).float()
        ours, theirs = (torch.optim.SGD(n.parameters(), lr=0.1, fused=fused) for n in (net, alone))
        hvd.DistributedOptimizer(ours, backward_passes_per_step=passes)
        scaler = torch.GradScaler("cpu", init_scale=64)
        for step in range(3):
            ours.zero_grad()
            loss = error_on(lambda x, net=net: net(x.float()), [comm.rank()], step)
            scaler.scale(loss * (torch.inf if step == comm.rank() == 1 else 1)).backward()
            if unscales:
                scaler.unscale_(ours)
            scaler.step(ours)
            scaler.update()
            if step != 1:
                joined = lambda step, n=alone: error_on(lambda x: n(x.float()), range(SIZE), step)  # noqa: E731
                plain_step(alone, theirs, joined, step)
        equal(scaler.get_scale(), 32, "the scale")
        identical(comm, net.parameters(), passes)
        close(list(net.parameters()), list(alone.parameters()), passes, 1e-6)


@on_three_ranks
def test_schedulers_made_before_or_after(comm):
    for before in (True, False):
        schedulers = {}

        def schedule(optimizer, schedulers=schedulers):
            if optimizer not in schedulers:
                schedulers[optimizer] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return schedulers[optimizer]

        def train(net, optimizer, loss, step, schedule=schedule):
            scheduler = schedule(optimizer)
            optimizer.load_state_dict(optimizer.state_dict())
            plain_step(net, optimizer, loss, step)
            scheduler.step()

        make = (lambda ps, schedule=schedule: schedule(sgd(ps)).optimizer) if before else sgd
        with warnings.catch_warnings(action="error"):
            _, optimizer = compare(comm, train, make, backward_passes_per_step=2)
        equal(optimizer.param_groups[0]["lr"], 0.1 / 32, "the learning rate")


@on_three_ranks
def test_a_line_search(comm):
    def train(net, optimizer, loss, step):
        def closure():
            net.zero_grad()
            value = loss(step)
            value.backward()
            return value

        optimizer.step(closure) if step % 2 else optimizer.step(closure=closure)

    def make(parameters):
        return torch.optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe")

    compare(comm, train, make, within=1e-8)


@on_three_ranks
def test_a_closure_that_computes_no_gradient(comm):
    def train(net, optimizer, loss, step):
        optimizer.zero_grad()
        value = loss(step)
        value.backward()
        optimizer.step(lambda: value)

    compare(comm, train, op="sum")


@on_three_ranks
def test_parameters_that_join_thaw_and_freeze(comm):
    def train(net, optimizer, loss, step):
        if step == 1:
            optimizer.add_param_group({"params": net[4].parameters(), "lr": 0.05})
        net[0].requires_grad_(step in (2, 3))
        net.zero_grad()
        loss(step).backward()
        optimizer.step()

    def build(seed):
        net = model(seed)
        net[0].requires_grad_(False)
        return net

    compare(comm, train, lambda parameters: sgd(list(parameters)[:4]), build)


@on_three_ranks
def test_a_pass_that_raises_is_forgotten(comm):
    def train(net, optimizer, loss, step):
        if step == 2:
            hook = net[0].weight.register_hook(lambda _: 1 / 0)
            with raises(ZeroDivisionError, "the hook"):
                loss(9).backward()
            hook.remove()
        net.zero_grad()
        loss(step).backward()
        optimizer.step()

    compare(comm, train)


@on_three_ranks
def test_copies_are_plain_and_a_dropped_optimizer_is_gone(comm):
    net, optimizer = compare(comm)
    assert isinstance(optimizer, torch.optim.SGD), type(optimizer)
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        equal(type(twin), torch.optim.SGD, "the copy's class")
        close(twin.state_dict(), optimizer.state_dict(), "the copy's state")
    gc.disable()
    try:
        del optimizer
        if comm.rank() == 0:
            error_on(net, [0], 0).backward()
        comm.barrier()
    finally:
        gc.enable()


@on_three_ranks
def test_a_newer_optimizer_takes_over(comm):
    net, older = compare(comm)
    newer = hvd.DistributedOptimizer(sgd(net.parameters()), op="sum")
    newer.zero_grad()
    net[4].bias.sum().backward()
    equal(net[4].bias.grad.tolist(), [SIZE] * 2, "the gradient")
    with raises(RuntimeError, "the older", "twice"):
        older.step()
