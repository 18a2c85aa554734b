"""pytorch-lightning 1.9's strategy "horovod"."""

import pytorch_lightning as pl
import regression
import torch
from torch.utils.data import DataLoader, DistributedSampler

import horovod.torch as hvd


class Model(pl.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.network = regression.network(seed)

    def training_step(self, batch, _):
        return regression.loss(self.network, batch)

    def validation_step(self, batch, _):
        self.log("loss", regression.loss(self.network, batch), sync_dist=True)
        self.log("rank", float(self.global_rank), sync_dist=True)

    def configure_optimizers(self):
        optimizer = regression.sgd(self, lr=0.02)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=100)]


def trainer(epochs, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(strategy="horovod", max_epochs=epochs, **quiet, **options)


def check(model, epochs, accumulated=1):
    # The strategy multiplies the rate by the number of ranks.
    alone = regression.trained_alone(4 * hvd.size(), epochs, 0.02 * hvd.size(), accumulated)
    torch.testing.assert_close(regression.weights(model), regression.weights(alone))
    return alone


def main():
    hvd.init()
    rank, size, data = hvd.rank(), hvd.size(), regression.dataset()
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, size, rank, shuffle=False))

    model, saver = Model(seed=rank), pl.callbacks.ModelCheckpoint("saved", monitor="loss")
    first = trainer(2, callbacks=[saver])
    first.fit(model, loader, loader)
    assert (first.global_rank, first.world_size) == (rank, size)
    alone = check(model, epochs=2)
    first.save_checkpoint("last.ckpt")
    hvd.barrier()

    # Lightning deals these by itself.
    [metrics] = first.validate(model, DataLoader(data, 4), verbose=False)
    # Its sync_dist acts only if torch.distributed is running, with Horovod itself too.
    assert metrics["rank"] == rank
    average = first.strategy.reduce(torch.tensor(metrics["loss"]))
    torch.testing.assert_close(average, regression.loss(alone, data[:]).detach())
    assert first.strategy.reduce(torch.tensor(1), reduce_op="sum") == size
    assert first.strategy.all_gather(torch.tensor(rank)).tolist() == list(range(size))
    assert len(set(hvd.allgather_object(saver.best_model_path))) == 1
    best = Model.load_from_checkpoint(saver.best_model_path)
    check(best, epochs=int(saver.best_model_path.split("epoch=")[1][0]) + 1)

    resumed = Model(seed=rank + 7)
    trainer(3, enable_checkpointing=False).fit(resumed, loader, loader, ckpt_path="last.ckpt")
    check(resumed, epochs=3)

    accumulating = Model(seed=rank)
    trainer(2, enable_checkpointing=False, accumulate_grad_batches=2).fit(accumulating, loader)
    # The strategy steps after every batch even so, with Horovod itself too.
    check(accumulating, epochs=2, accumulated=2)
    torch.save(regression.weights(resumed), f"weights{rank}")


if __name__ == "__main__":
    main()
