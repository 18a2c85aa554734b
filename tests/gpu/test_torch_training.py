"""torch's gradients, compiled graphs and DistributedOptimizer on a GPU."""

import importlib

from gpu.marks import on_gpus
from gpu.producers import torch
from training.torch.common import close, identical, loss_of, model, noise, reference


def check_gradients(comm, wrap):
    rank = comm.rank()
    for name, options, rows in [
        ("allreduce", {"op": "avg"}, (4, 4)),
        ("broadcast", {"root": 1}, (4, 4)),
        ("reduce_scatter", {}, (5, 5)),
        ("allgather", {}, (2, 2)),
        ("alltoall", {}, (3, 3)),
    ]:
        xs = [noise(count, 3, seed=index).requires_grad_() for index, count in enumerate(rows)]
        losses = [loss_of(y, index) for index, y in enumerate(reference(name, xs, **options))]
        expected = torch.autograd.grad(sum(losses), xs[rank])
        call = wrap(lambda x, name=name, options=options: getattr(comm, name)(x, **options))
        actual = torch.autograd.grad(loss_of(call(xs[rank].cuda()).cpu(), rank), xs[rank])
        close(actual, expected, name)


@on_gpus("torch")
def test_gradients_on_a_side_stream(comm, gpu):
    with gpu.new_stream():
        check_gradients(comm, lambda call: call)


@on_gpus("torch")
def test_compiled_calls(comm, gpu):
    check_gradients(comm, lambda call: torch.compile(call, fullgraph=True, backend="aot_eager"))


@on_gpus("torch")
def test_training_matches_one_process(comm, gpu):
    hvd, rank = importlib.import_module("alcoll.torch"), comm.rank()
    net, alone = model(rank).cuda(), model(0).cuda()
    ours, theirs = (torch.optim.Adam(each.parameters(), lr=0.01) for each in (net, alone))
    hvd.broadcast_parameters(net, comm=comm)
    hvd.DistributedOptimizer(ours, net.named_parameters(), comm=comm, bucket_bytes=64)
    for step in range(4):
        batches = [noise(4, 3, seed=10 * step + index).cuda() for index in range(2)]
        for each, optimizer, x in [(net, ours, batches[rank]), (alone, theirs, torch.cat(batches))]:
            optimizer.zero_grad()
            loss = each(x).square().mean()
            # The buckets must wait for gradients that the device has yet to compute.
            gpu.stall(0.05 * rank)
            loss.backward()
            optimizer.step()
        if step == 1:
            if rank:
                ours.state.clear()
            hvd.broadcast_optimizer_state(ours, comm=comm)
    identical(comm, net.parameters(), "the weights")
    close(list(net.parameters()), list(alone.parameters()), "the weights", 1e-8)


@on_gpus("torch")
def test_a_bucket_waits_for_gradients_on_every_stream(comm, gpu):
    hvd = importlib.import_module("alcoll.torch")
    plain, late = (torch.nn.Parameter(torch.zeros(4, device="cuda")) for _ in range(2))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([plain, late]), op="sum", comm=comm)
    side = torch.cuda.Stream()
    for step in (1, 2, 3):
        optimizer.zero_grad()
        # Backward reaches this last, so the bucket leaves from the default stream.
        loss = (plain * step).sum()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            hidden = late * step
            hidden.register_hook(lambda _: torch.cuda._sleep(100_000_000))
            other = hidden.sum()
        torch.cuda.current_stream().wait_stream(side)
        (loss + other).backward()
        close(late.grad.tolist(), [float(step * comm.size())] * 4, step)
