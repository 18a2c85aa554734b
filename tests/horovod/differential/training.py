"""Random programs that train."""

import functools

import torch
from program import align

import horovod.torch as hvd

OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.05),
    "momentum": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    "Adam": functools.partial(torch.optim.Adam, lr=0.01, eps=1e-3),
    "RMSprop": functools.partial(torch.optim.RMSprop, lr=0.01, eps=1e-3),
}


class Model(torch.nn.Module):
    """Its weights differ between the ranks."""

    def __init__(self, p, is_sparse=False):
        super().__init__()
        self.table = torch.nn.Embedding(5, 3, sparse=is_sparse)
        self.first, self.optional, self.last = (torch.nn.Linear(3, 3) for _ in range(3))
        self.register_buffer("count", torch.tensor(p.rank))
        self.double()
        for x in self.parameters():
            x.data = p.tensor(x.shape, x.dtype) / 8

    def loss(self, p, is_whole=True):
        rows = torch.tensor([p.own.randrange(5) for _ in range(4)])
        x = self.first(self.table(rows) + p.tensor([4, 3], torch.float64)).tanh()
        return self.last(self.optional(x) if is_whole else x).square().mean()


def _draw_options(p, model):
    draw, parameters = p.shared, list(model.parameters())
    choices = {
        "named_parameters": [model.named_parameters()],
        "compression": [hvd.Compression.fp16],
        "backward_passes_per_step": [2, 3],
        "op": [hvd.Sum, hvd.Average],
        "gradient_predivide_factor": [2.0, 0.5],
        "groups": [1, 2, 3, [parameters[:2], parameters[3:6]]],
        "process_set": p.sets,
    }
    options = {key: draw.choice(values) for key, values in choices.items() if draw.random() < 0.3}
    if options.get("op") == hvd.Sum:
        options.pop("gradient_predivide_factor", None)
    # See departures.py.
    if "process_set" in options and 0 not in options["process_set"].ranks:
        options.pop("groups", None)
    return options


def _show(options):
    def show(value):
        return value if isinstance(value, (int, float)) else getattr(value, "ranks", "...")

    return ", ".join(f"{key}={show(value)}" for key, value in options.items())


def _train(p, model, optimizer, options, clips=False, skips=False):
    for _ in range(3):
        optimizer.zero_grad()
        is_whole = not skips or p.own.random() < 0.5
        for _ in range(options.get("backward_passes_per_step", 1)):
            model.loss(p, is_whole).backward()
        if clips:
            optimizer.synchronize()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with optimizer.skip_synchronize():
                optimizer.step()
        else:
            optimizer.step()
    outcome = {"weights": model.state_dict()}
    if options.get("op") != hvd.Adasum:
        gradients = [x.grad for x in model.parameters()]
        # See departures.py.
        is_dense = options.get("sparse_as_dense")
        outcome["gradients"] = [x.to_dense() for x in gradients] if is_dense else gradients
    return {"float16": outcome} if "compression" in options else outcome


def _record(p, kind, model, options, **habits):
    def run():
        hvd.broadcast_parameters(model.state_dict(), root_rank=root)
        optimizer = hvd.DistributedOptimizer(OPTIMIZERS[kind](model.parameters()), **options)
        return _train(p, model, optimizer, options, **habits)

    root = p.shared.randrange(p.size)
    p.record(f"{kind}({_show(options)}), {habits}", run)


def optimizers(p):
    model = Model(p)
    options = _draw_options(p, model)
    # With groups, Horovod hangs if only some ranks use a parameter.
    skips = "groups" not in options and p.shared.random() < 0.4
    kind = p.shared.choice(["SGD", "momentum"] if "compression" in options else list(OPTIMIZERS))
    _record(p, kind, model, options, clips=p.shared.random() < 0.3, skips=skips)


def sparse_gradients(p):
    options = {"sparse_as_dense": p.shared.random() < 0.5}
    options["op"] = p.shared.choice([hvd.Sum, hvd.Average])
    _record(p, "SGD", Model(p, is_sparse=True), options)


def adasum_optimizers(p):
    if p.size != 3:
        options = {"op": hvd.Adasum, "backward_passes_per_step": p.shared.randint(1, 2)}
        _record(p, p.shared.choice(list(OPTIMIZERS)), Model(p), options)


def broadcasts(p):
    model, root = Model(p), p.shared.randrange(p.size)
    kind = p.shared.choice(["momentum", "Adam", "RMSprop"])
    optimizer = OPTIMIZERS[kind](model.parameters(), lr=0.01 * (p.rank + 1))
    for _ in range(p.rank + 1):
        model.loss(p).backward()
        optimizer.step()
    forms = {
        "state_dict": model.state_dict(),
        "pairs": list(model.named_parameters()),
        "tensors": [x.data for x in model.parameters()],
    }
    form = p.shared.choice(list(forms))
    p.record(form, lambda: [hvd.broadcast_parameters(forms[form], root), model.state_dict()])

    def state():
        returned = hvd.broadcast_optimizer_state(optimizer, root)
        # Some steps are numbers in one release of torch, and tensors in the other.
        states = optimizer.state_dict()["state"].values()
        states = [{**each, "step": float(each.get("step", 0))} for each in states]
        return [returned, states, optimizer.param_groups[0]["lr"]]

    p.record(kind, state)


def uneven_inputs(p):
    model = Model(p)
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = OPTIMIZERS["momentum"](model.parameters())
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    steps = p.shared.sample(range(1, p.size + 1), p.size)

    def run():
        for _ in range(steps[p.rank]):
            optimizer.zero_grad()
            model.loss(p).backward()
            optimizer.step()
        last = hvd.join()
        align()
        hvd.broadcast_parameters(model.state_dict(), last)
        return [last, model.state_dict()]

    p.record(f"{steps} steps", run)


PROGRAMS = {
    **{optimizers: 12, sparse_gradients: 3, adasum_optimizers: 2},
    **{broadcasts: 3, uneven_inputs: 1},
}
