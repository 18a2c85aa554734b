"""Training that outlives its ranks. Kill some while it runs:

alcoll run -n 4 --min-ranks 2 --max-restarts 10 python examples/elastic_torch.py
"""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

import alcoll
import alcoll.torch

BATCH, EPOCHS, HELD_OUT = 128, 25, 300


@alcoll.elastic.run
def train(state: alcoll.elastic.State, data: TensorDataset) -> None:
    """Is called again, with the last commit's state, whenever the ranks change."""
    model, optimizer, sampler = state.model, state.optimizer, state.sampler
    if alcoll.rank() == 0:
        print(f"{alcoll.size()} ranks start in epoch {sampler.epoch}", flush=True)
    loader = DataLoader(data, batch_sampler=sampler, collate_fn=sampler.collate)
    for epoch in range(sampler.epoch, EPOCHS):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            # With a sum over samples and ranks, the number of ranks does not change the result.
            loss = torch.nn.functional.cross_entropy(model(images), labels, reduction="sum")
            optimizer.zero_grad()
            torch.autograd.backward(loss / BATCH)
            optimizer.step()
            state.commit()


def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    torch.manual_seed(0)
    test, rest = torch.randperm(len(labels)).tensor_split([HELD_OUT])
    data = TensorDataset(images[rest], labels[rest])

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = alcoll.torch.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), op="sum"
    )
    sampler = alcoll.elastic.Sampler(data, global_batch_size=BATCH)
    train(alcoll.elastic.State(model=model, optimizer=optimizer, sampler=sampler), data)

    if alcoll.rank() == 0:
        accuracy = (model(images[test]).argmax(dim=1) == labels[test]).float().mean()
        print(f"accuracy {accuracy:.3f} on {HELD_OUT} held-out digits")


if __name__ == "__main__":
    main()
