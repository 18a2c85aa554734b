"""Each framework's tensors on a GPU."""

import itertools
import time

import numpy as np
from gpu.marks import on_gpus, real_only
from gpu.producers import cupy, jax, tf, torch
from harness import COLLECTIVES, DTYPES, MODES, Case, equal, frameworks, raises, same

import alcoll


def check_every_call(comm, gpu, dtypes):
    """The conformance tests cross calls with dtypes. This takes each through the framework."""
    names = [name for name in COLLECTIVES if gpu.mutable or not name.endswith("_")]
    cases = [Case(name, shape=shape) for name in names for shape in [(0,), (11, 3), (300_001,)]]
    cases += [Case(name, dtype) for name in ("allreduce", "allgather") for dtype in dtypes]
    cases += [Case("allreduce", shape=()), Case("allgather", rows=[0, 5])]
    for case, mode in zip(cases, itertools.cycle(MODES)):
        frameworks.check(comm, gpu, case.but(mode=mode))
    frameworks.check_results_are_independent(comm, gpu)


@on_gpus("torch")
def test_torch(comm, gpu):
    check_every_call(comm, gpu, DTYPES)


@on_gpus("torch")
def test_torch_views_and_autograd(comm, gpu):
    values = (np.arange(1, 25) * (1 + 2j)).astype(np.complex64).reshape(4, 6)
    x = gpu.wrap(values)
    same(gpu.unwrap(comm.allreduce(x.conj())), 2 * values.conj(), "conjugated")
    negated = comm.allreduce(x.conj().imag[1:])
    same(gpu.unwrap(negated), -2 * values.imag[1:], "negated")
    same(gpu.unwrap(comm.allreduce(x.T).contiguous()), 2 * values.T, "transposed")
    leaf = gpu.wrap(np.ones(3, np.float32)).requires_grad_()
    saved = leaf.exp()
    comm.allreduce_(saved.detach())
    with raises(RuntimeError, "backward after a write", "modified by an inplace operation"):
        saved.sum().backward()


@on_gpus("torch")
def test_torch_calls_from_a_backward_hook(comm, gpu):
    with gpu.new_stream():
        weights = gpu.wrap(np.ones(1000, np.float32)).requires_grad_()
        weights.register_hook(lambda gradient: comm.allreduce(gradient, "avg"))
        (weights * (comm.rank() + 1)).sum().backward()
        same(gpu.unwrap(weights.grad), np.full(1000, 1.5, np.float32), "the gradient")


@on_gpus("torch")
def test_pinned_memory_is_the_hosts(comm, gpu):
    x = torch.ones(4).pin_memory()
    equal(comm.allreduce_(x).tolist(), [2] * 4, "pinned")
    with raises((ValueError, TypeError, alcoll.BackendError), "host and device in one call"):
        comm.allreduce([x, gpu.full(4, 1)])


@on_gpus("cupy")
def test_cupy(comm, gpu):
    check_every_call(comm, gpu, [dtype for dtype in DTYPES if dtype != "bfloat16"])
    values = np.arange(24.0).reshape(4, 6)
    x = gpu.wrap(values)
    same(gpu.unwrap(comm.allreduce(x[::-1, 1::2])), 2 * values[::-1, 1::2], "a reversed view")
    with cupy.cuda.Stream.ptds:
        same(gpu.unwrap(comm.allreduce(x + 1)), 2 * values + 2, "the per-thread stream")


@on_gpus("jax")
def test_jax(comm, gpu):
    check_every_call(comm, gpu, ["bool", "int8", "bfloat16", "complex64"])
    jax.config.update("jax_enable_x64", True)
    frameworks.check(comm, gpu, Case("allreduce", "float64"))
    jax.config.update("jax_enable_x64", False)


@on_gpus("jax")
def test_jax_orders_its_work_with_ours_and_may_donate(comm, gpu):
    @jax.jit
    def slow(x):
        return jax.lax.fori_loop(0, 2000, lambda _, x: jax.numpy.roll(x, 1) + 1, x)

    double = jax.jit(lambda x: 2 * x, donate_argnums=0)
    for delay in (0, 0.3):
        comm.barrier()
        time.sleep(delay * comm.rank())
        x = slow(gpu.wrap(np.zeros(1 << 22, np.int32)))
        result = comm.allreduce(x)
        for tensor, value in [(double(x), 4000), (double(result), 8000)]:
            same(gpu.unwrap(tensor), np.full(1 << 22, value, np.int32), f"{delay} s late")


@on_gpus("tensorflow")
def test_tensorflow(comm, gpu):
    check_every_call(comm, gpu, DTYPES)
    with tf.device(gpu.place):
        variable = tf.Variable([1.0, 2.0])
    snapshot = tf.convert_to_tensor(variable)
    comm.allreduce_(variable)
    equal((variable.numpy().tolist(), snapshot.numpy().tolist()), ([2, 4], [1, 2]), "a variable")


# The double would need 16 GiB of the host's memory.
@real_only
@on_gpus("torch")
def test_more_than_2_to_the_31_elements(comm, gpu):
    x = torch.full((2**31 + 5,), comm.rank() + 1, dtype=torch.uint8, device=gpu.device)
    x[-1] = 10
    comm.allreduce_(x)
    equal([int(each) for each in (x[:-1].min(), x[:-1].max(), x[-1])], [3, 3, 20], "the sum")
    del x
    torch.cuda.empty_cache()
