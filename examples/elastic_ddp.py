"""DistributedDataParallel that resumes after a lost rank. Kill some while it runs:

alcoll run -n 4 --min-ranks 2 python examples/elastic_ddp.py
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import alcoll

BATCH, EPOCHS, HELD_OUT = 32, 25, 300


@alcoll.elastic.run
def train(state: alcoll.elastic.State, data: TensorDataset) -> None:
    # A group, and DDP's wrapper with it, belongs to one world. The State holds the plain model.
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("alcoll")
    model, optimizer, sampler = DistributedDataParallel(state.model), state.optimizer, state.sampler
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks start in epoch {sampler.epoch}", flush=True)

    loader = DataLoader(data, batch_size=BATCH, sampler=sampler)
    for epoch in range(sampler.epoch, EPOCHS):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            torch.autograd.backward(torch.nn.functional.cross_entropy(model(images), labels))
            optimizer.step()
            state.commit()


def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    torch.manual_seed(0)
    test, rest = torch.randperm(len(labels)).tensor_split([HELD_OUT])
    data = TensorDataset(images[rest], labels[rest])

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    sampler = alcoll.elastic.Sampler(data)
    train(alcoll.elastic.State(model=model, optimizer=optimizer, sampler=sampler), data)

    if alcoll.rank() == 0:
        accuracy = (model(images[test]).argmax(dim=1) == labels[test]).float().mean()
        print(f"accuracy {accuracy:.3f} on {HELD_OUT} held-out digits")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
