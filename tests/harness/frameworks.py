"""Moves values between NumPy and each framework, and checks what they all have in common."""

import itertools

import numpy as np

from harness.cases import COLLECTIVES, MODES, Case
from harness.checks import raises, same
from harness.data import DTYPES
from harness.marks import Framework

torch, tf, jax = Framework("torch"), Framework("tensorflow"), Framework("jax")


class NumPy:
    mutable = True

    def wrap(self, values):
        return values.copy()

    def unwrap(self, tensor):
        assert type(tensor) is np.ndarray, f"got {type(tensor)}"
        return tensor


class Torch:
    mutable = True

    def wrap(self, values):
        if values.dtype.name == "bfloat16":
            return torch.from_numpy(values.view(np.int16).copy()).view(torch.bfloat16)
        return torch.from_numpy(values.copy())

    def unwrap(self, tensor):
        assert type(tensor) is torch.Tensor, f"got {type(tensor)}"
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view("bfloat16")
        return tensor.numpy(force=True)


class TensorFlow:
    mutable = False

    def wrap(self, values):
        return tf.constant(values.copy())

    def unwrap(self, tensor):
        assert isinstance(tensor, tf.Tensor), f"got {type(tensor)}"
        # A kernel aborts the process on a buffer that is not aligned as TensorFlow's own are.
        return np.asarray(tf.stack([tensor, tensor])[0].numpy())


class Jax:
    mutable = False

    def wrap(self, values):
        return jax.numpy.array(values)

    def unwrap(self, tensor):
        assert isinstance(tensor, jax.Array), f"got {type(tensor)}"
        return np.asarray(tensor)


def check(comm, framework, case, x=None):
    """Like `Case.check`, on the framework's tensors."""
    x = framework.wrap(case.input(comm)) if x is None else x
    result = case.call(comm, x)
    case.verify(comm, None if result is None else framework.unwrap(result))
    if case.in_place:
        assert result is x, f"{case}: did not return x"
    else:
        same(framework.unwrap(x), case.original(comm.rank()), f"{case}: input")


def check_collectives(comm, framework, dtypes=DTYPES):
    names = [name for name in COLLECTIVES if framework.mutable or not name.endswith("_")]
    for turn, (name, dtype) in enumerate(itertools.product(names, dtypes)):
        check(comm, framework, Case(name, dtype, root=turn % comm.size(), mode=MODES[turn % 4]))
    # Small and large results are allocated in different ways.
    for name, shape in itertools.product(names, [(0,), (3, 0), (1,), (2, 3, 4), (700_001,)]):
        check(comm, framework, Case(name, shape=shape))
    for name, dtype in itertools.product(["allreduce", "broadcast", "allgather"], dtypes):
        check(comm, framework, Case(name, dtype, ()))
    check(comm, framework, Case("allgather", rows=[5 * rank for rank in range(comm.size())]))


def check_scatter_without_x(comm, framework, dtypes=DTYPES):
    cases = [Case("scatter", dtype) for dtype in dtypes]
    for case in cases + [Case("scatter", shape=shape) for shape in [(0, 2), (1,), (700_001,)]]:
        x = None if comm.rank() else framework.wrap(case.input(comm))
        case.verify(comm, framework.unwrap(comm.scatter(x)))


def check_results_are_independent(comm, framework):
    """Each result must own its memory, whatever is called or freed later."""
    cases = [
        Case(name, shape=shape, seed=seed)
        for name in ("allreduce", "broadcast", "allgather", "scatter")
        for shape in [(4,), (100_000,)]
        for seed in range(3)
    ]
    results = [case.call(comm, framework.wrap(case.input(comm))) for case in cases]
    for case, result in zip(cases, results, strict=True):
        case.verify(comm, framework.unwrap(result))


def check_immutable(comm, framework):
    x = framework.wrap(np.ones(3, np.float32))
    with raises((TypeError, ValueError), "allreduce_"):
        comm.allreduce_(x)
    with raises((TypeError, ValueError), "broadcast_"):
        comm.broadcast_([x])
    with raises((TypeError, ValueError), "out"):
        comm.allreduce(x, out=x)
    comm.send(framework.wrap(np.zeros(3, np.float32)), comm.rank())
    with raises((TypeError, ValueError), "recv"):
        comm.recv(x, comm.rank())
    same(framework.unwrap(x), np.ones(3, np.float32), "the tensor")
    check(comm, framework, Case("allreduce"))
