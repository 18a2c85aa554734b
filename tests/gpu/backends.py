"""The backends on real GPUs. run.py names this module in HARNESS_BACKENDS."""

from gpu import machine
from harness.backends import Backend

_ENV = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_DEBUG": "WARN",
    # A hang must not use up the time of the other tests.
    "ALCOLL_TIMEOUT": "40",
    # Several frameworks and ranks share the memory.
    "JAX_PLATFORMS": "",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}


def _producer():
    from gpu import producers

    producer = producers.for_rank("torch", machine.own_device())
    producer = producer or producers.for_rank("cupy", machine.own_device())
    if producer is None:
        raise ImportError("the GPU tests need torch with CUDA, or CuPy")
    return producer


BACKENDS = {
    f"gpu-{route}": Backend(
        _ENV | {"ALCOLL_BACKEND": route}, prepare=machine.let_nccl_share, producer=_producer, most=3
    )
    for route in ("nccl", "host-transfer")
}
