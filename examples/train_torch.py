"""Data-parallel training of a torch model: alcoll run -n 4 python examples/train_torch.py"""

import torch

import alcoll

BATCH, STEPS = 64, 200


def main() -> None:
    rank, size = alcoll.rank(), alcoll.size()

    # Each rank draws its own batches, and its own initial weights until the broadcast.
    torch.manual_seed(rank)
    model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    parameters = list(model.parameters())
    alcoll.broadcast_(parameters, root=0)
    optimizer = torch.optim.SGD(parameters, lr=0.05, momentum=0.9)

    for step in range(STEPS + 1):
        inputs = torch.randn(BATCH, 2)
        targets = torch.sin(inputs[:, :1]) * torch.cos(inputs[:, 1:])
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        # One exchange averages all gradients in place.
        alcoll.allreduce_([parameter.grad for parameter in parameters], op="avg")
        optimizer.step()
        if step % 40 == 0:
            mean_loss = alcoll.allreduce(loss.item(), op="avg")
            if rank == 0:
                print(f"step {step:3}: loss {mean_loss:.4f}")

    weights = torch.nn.utils.parameters_to_vector(parameters)
    if not (alcoll.allgather(weights.unsqueeze(0)) == weights).all():
        raise SystemExit("the ranks' weights differ")
    if rank == 0:
        print(f"{len(weights)} weights, identical on {size} of {size} ranks")


if __name__ == "__main__":
    main()
