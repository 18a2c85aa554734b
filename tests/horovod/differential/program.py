"""What a program has on each rank. Like all that ranks import here, it also runs on Python 3.9."""

import random
import warnings

import torch

import horovod.torch as hvd


class Program:
    """Its data come from Python's generator, since the two sides have different torch releases."""

    def __init__(self, name, rank, size, sets):
        self.rank, self.size = rank, size
        self.sets = sets
        # All ranks must draw alike from the first.
        self.shared, self.own = random.Random(name), random.Random(f"{name} {self.rank}")
        self.outcomes = {}

    def tensor(self, shape, dtype=torch.float32, most=20):
        """Small enough that four can be added in any dtype, without overflow or rounding."""
        low = 0 if dtype == torch.uint8 else -most
        values = [self.own.randint(low, most) for _ in range(torch.Size(shape).numel())]
        x = torch.tensor(values).reshape(shape).to(dtype)
        return x / 4 if dtype.is_floating_point else x

    def record(self, label, call):
        """Keeps what `call` gives, or the type of its error."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                outcome = plain(call())
        except Exception as error:
            outcome = {"raises": type(error).__name__, "message": str(error)[:200]}
        assert label not in self.outcomes, label
        self.outcomes[label] = outcome


def align():
    """With no call in flight. Horovod names a call by its handle unless it has a name, and hangs
    once a process set has let the ranks' counts of handles drift apart."""
    if library := getattr(hvd.mpi_ops, "mpi_lib", None):
        library.horovod_torch_reset()


def plain(x):
    """As JSON, with the types."""
    if isinstance(x, torch.Tensor):
        values = x.detach().to_dense() if x.is_sparse else x.detach()
        return {
            "dtype": str(x.dtype).removeprefix("torch."),
            "shape": list(x.shape),
            "values": (torch.view_as_real(values) if x.is_complex() else values).flatten().tolist(),
            "sparse": x.is_sparse,
            "requires_grad": x.requires_grad,
        }
    if isinstance(x, dict):
        return {str(key): plain(value) for key, value in x.items()}
    if isinstance(x, (list, tuple)):
        items = [plain(each) for each in x]
        return items if isinstance(x, list) else {"tuple": items}
    return x if x is None or isinstance(x, (bool, int, float, str)) else repr(x)
