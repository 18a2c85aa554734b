"""Trains a classifier of scikit-learn's digits: alcoll run -n 4 python examples/digits_torch.py"""

import torch
from sklearn.datasets import load_digits

import alcoll.torch

BATCH, STEPS, HELD_OUT = 32, 300, 300


def main() -> None:
    rank, size = alcoll.rank(), alcoll.size()
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    test, mine = order[:HELD_OUT], order[HELD_OUT:][rank::size]

    # Each rank draws its own batches, and its own initial weights until the broadcast.
    torch.manual_seed(rank)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    alcoll.torch.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = alcoll.torch.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), model.named_parameters()
    )

    for _ in range(STEPS):
        batch = mine[torch.randint(len(mine), (BATCH,))]
        loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        # Averages the gradients over the ranks as they appear.
        torch.autograd.backward(loss)
        optimizer.step()

    if rank == 0:
        accuracy = (model(images[test]).argmax(dim=1) == labels[test]).float().mean()
        print(f"accuracy {accuracy:.3f} on {HELD_OUT} held-out digits")


if __name__ == "__main__":
    main()
