"""A small problem, and what one process makes of it."""

import torch
from torch.utils.data import TensorDataset


def dataset(count=48):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def sgd(model, lr):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)


def loss(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


def trained_alone(batch_size, epochs, lr, accumulated=1):
    model, data = network(0), dataset()
    optimizer = sgd(model, lr)
    for number, start in enumerate([*range(0, len(data), batch_size)] * epochs):
        if number % accumulated == 0:
            optimizer.zero_grad()
        (loss(model, data[start : start + batch_size]) / accumulated).backward()
        optimizer.step()
    return model


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()
