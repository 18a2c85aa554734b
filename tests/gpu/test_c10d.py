"""The torch.distributed backend on CUDA tensors."""

from gpu.groups import default_group
from gpu.marks import on_gpus
from harness import equal
from training.c10d.models import check_weights, ddp, dist, fsdp2, torch, train
from training.c10d.ranks import check, total, values


@on_gpus("torch")
def test_calls_follow_the_stream(comm, gpu):
    both = [values(rank, 4) for rank in range(2)]
    with default_group(comm) as rank, gpu.new_stream():
        for wait in (lambda work: work.wait(), lambda work: work.get_future().wait()):
            mine = both[rank].cuda()
            x, parts = torch.zeros_like(mine), [torch.zeros_like(mine) for _ in both]
            gpu.stall(0.05)
            wait(dist.all_gather(parts, x.add_(mine), async_op=True))
            wait(dist.all_reduce(x, async_op=True))
            check([x, *parts], [sum(both), *both], "after a late input")
        dist.reduce_scatter_tensor(x := torch.zeros(2, device="cuda"), mine)
        check(x, total(4, ranks=range(2)).chunk(2)[rank], "reduce_scatter")
        dist.all_to_all_single(x := torch.zeros_like(mine), mine)
        check(x, torch.cat([part.chunk(2)[rank] for part in both]), "all_to_all")
        batch = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, x, 1 - rank)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        check(x, both[1 - rank], "messages")
        dist.all_gather_object(got := [None, None], rank)
        equal(got, [0, 1], "objects")


@on_gpus("torch")
def test_ddp(comm, gpu):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    def uses_extra(rank):
        return rank == 1

    with default_group(comm) as rank:
        check_weights(train(ddp("cuda"), [rank]), "plain", 1e-5)
        weights = train(ddp("cuda", find_unused_parameters=True), [rank], uses_extra)
        check_weights(weights, "unused", 1e-5, uses_extra=uses_extra)
        (model := ddp("cuda")).register_comm_hook(None, fp16_compress_hook)
        check_weights(train(model, [rank]), "a hook", 1e-3)


@on_gpus("torch")
def test_fsdp2(comm, gpu):
    with default_group(comm) as rank:
        weights = [weight.full_tensor() for weight in train(fsdp2("cuda"), [rank])]
        check_weights(weights, "FSDP2", 1e-5)
