"""Stock DDP and FSDP2."""

import pytest
from harness import Framework, equal, needs, raises
from training.c10d.models import check_weights, ddp, fsdp2, train
from training.c10d.ranks import SIZE, check, dist, in_group, torch, torch_release

pytestmark = needs("torch")
IS_OLD = not pytestmark.args[0] and torch_release() < (2, 7)
hooks = Framework("torch.distributed.algorithms.ddp_comm_hooks.default_hooks")
power = Framework("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook")


@in_group
def test_ddp(rank):
    for options in [{}, {"gradient_as_bucket_view": True}, {"static_graph": True}]:
        check_weights(train(ddp(**options), [rank]), options)
    model = ddp()
    check_weights(train(model, [rank], parts=2, pause=model.no_sync), "no_sync", parts=2)


@in_group
def test_ddp_with_unused_parameters(rank):
    for uses_extra in (lambda rank: rank == 1, lambda rank: False):
        weights = train(ddp(find_unused_parameters=True), [rank], uses_extra)
        check_weights(weights, "unused", uses_extra=uses_extra)


@in_group
def test_ddp_communication_hooks(rank):
    for hook, tolerance in [(hooks.allreduce_hook, 1e-6), (hooks.fp16_compress_hook, 1e-3)]:
        (model := ddp()).register_comm_hook(None, hook)
        check_weights(train(model, [rank]), hook.__name__, tolerance)
    # Its callbacks make further calls. Factors of full rank lose nothing.
    state = power.PowerSGDState(None, 7, start_powerSGD_iter=2, min_compression_rate=0)
    (model := ddp()).register_comm_hook(state, power.powerSGD_hook)
    check_weights(train(model, [rank]), "PowerSGD", 1e-2)


@in_group
def test_ddp_with_sparse_gradients(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(4, 1, sparse=True))
    (model(torch.tensor([rank, 3])).sum() * SIZE).backward()
    check(model.module.weight.grad.to_dense().flatten(), torch.tensor([1.0, 1, 1, 3]), "sparse")


@in_group
def test_ddp_with_uneven_inputs(rank):
    model = ddp()
    with model.join():
        for _ in range(1 + rank):
            model(torch.ones(1, 5)).sum().backward()
            with torch.no_grad():
                model.module.last.bias -= model.module.last.bias.grad
    dist.all_gather_object(biases := [None] * SIZE, model.module.last.bias.tolist())
    equal(biases, [biases[2]] * SIZE, "the last rank's weights")


@in_group
def test_a_mismatch_in_a_backward_pass(rank):
    group = dist.new_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
    loss = model(torch.ones(2)).sum()
    with raises(RuntimeError, "backward", "ranks disagree", "rank 2: barrier"):
        dist.barrier(group) if rank == 2 else loss.backward()


@pytest.mark.skipif(IS_OLD, reason="FSDP2 needs a later torch to run on the CPU")
@in_group
def test_fsdp2(rank):
    check_weights([weight.full_tensor() for weight in train(fsdp2(), [rank])], "FSDP2")
