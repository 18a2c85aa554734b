"""Tensors on a real GPU are refused, and their memory is never taken for the host's."""

from pathlib import Path

import numpy as np
import pytest

import alcoll


def torch_tensor():
    torch = pytest.importorskip("torch")
    return torch.ones(4, device="cuda")


def cupy_array():
    return pytest.importorskip("cupy").ones(4)


def jax_array():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA support")
    return jax.numpy.ones(4)


@pytest.fixture(autouse=True)
def job():
    if not any(Path("/dev").glob("nvidia[0-9]*")):
        pytest.skip("no NVIDIA GPU")
    yield
    alcoll.shutdown()


@pytest.mark.parametrize("make", [torch_tensor, cupy_array, jax_array])
@pytest.mark.parametrize("call", [alcoll.allreduce, alcoll.allgather, alcoll.broadcast])
def test_a_gpu_tensor_is_refused(make, call):
    for x in (make(), [np.ones(2), make()]):
        with pytest.raises(alcoll.BackendError, match="Move it to the CPU"):
            call(x)
    assert alcoll.allreduce(2.5) == 2.5


def test_pinned_host_memory_works():
    x = torch_tensor().cpu().pin_memory()
    assert alcoll.allreduce_(x).tolist() == [1.0] * 4
