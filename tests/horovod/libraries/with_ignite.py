"""pytorch-ignite's backend "horovod": with_ignite.py plain | launched | spawned"""

import sys

import ignite.distributed as idist
import regression
import torch
from ignite.engine import create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Loss, MeanAbsoluteError


def collectives(rank, size):
    x = torch.tensor([rank + 1.0])
    results = {"SUM": 3, "AVERAGE": 1.5, "MIN": 1, "MAX": 2, "PRODUCT": 2}
    assert {op: idist.all_reduce(x.clone(), op).item() for op in results} == results
    assert idist.all_reduce(torch.eye(2)[rank], "ADASUM").tolist() == [1, 1]
    assert idist.all_reduce(rank + 1) == 3
    assert idist.all_gather(x).tolist() == [1, 2]
    assert idist.all_gather("ab" * rank) == ["", "ab"]
    assert idist.all_gather({"rank": rank}) == [{"rank": 0}, {"rank": 1}]
    assert idist.broadcast("text" if rank else None, src=1, safe_mode=True) == "text"
    group = idist.new_group([1])
    assert idist.all_gather(x.repeat(2), group=group).tolist() == [rank + 1] * 2
    assert idist.all_reduce(x.clone()).item() == 3
    idist.barrier()
    assert (idist.get_nproc_per_node(), idist.get_nnodes(), size) == (2, 1, 2)


def train(local_rank, backend):
    rank, size = idist.get_rank(), idist.get_world_size()
    assert (idist.backend(), local_rank) == (backend, rank)
    if backend:
        collectives(rank, size)
    data = regression.dataset()
    loader = idist.auto_dataloader(data, batch_size=8, shuffle=False)
    model = idist.auto_model(regression.network(seed=rank))
    optimizer = idist.auto_optim(regression.sgd(model, lr=0.05))
    loss = torch.nn.functional.mse_loss
    create_supervised_trainer(model, optimizer, loss).run(loader, max_epochs=3)
    alone = regression.trained_alone(8, 3, 0.05)
    torch.testing.assert_close(regression.weights(model), regression.weights(alone))
    evaluator = create_supervised_evaluator(model, {"mse": Loss(loss), "mae": MeanAbsoluteError()})
    metrics = evaluator.run(loader).metrics
    errors = (alone(data[:][0]) - data[:][1]).detach()
    expected = {"mse": errors.square().mean().item(), "mae": errors.abs().mean().item()}
    torch.testing.assert_close(metrics, expected, rtol=1e-5, atol=0)
    torch.save(regression.weights(model), f"weights{rank}")


def main(how):
    assert idist.has_hvd_support
    backend = None if how == "plain" else "horovod"
    options = {"nproc_per_node": 2} if how == "spawned" else {}
    with idist.Parallel(backend, **options) as parallel:
        parallel.run(train, backend)
    assert idist.backend() is None
    assert not sys.modules["horovod.torch"].is_initialized()


if __name__ == "__main__":
    main(sys.argv[1])
