"""For a rank that a test starts itself."""

from gpu import producers
from harness.backends import BACKENDS

import alcoll


def join(backend, **options):
    """Joins the job and gives a producer. A first device call has been made."""
    entry = BACKENDS[backend]
    entry.prepare()
    gpu = entry.producer()
    if not hasattr(gpu, "full"):
        gpu = producers.make("double", gpu.device)
    alcoll.init(**options)
    check(gpu)
    return gpu


def check(gpu):
    total = gpu.unwrap(alcoll.allreduce(gpu.full(3, 1))).tolist()
    assert total == [alcoll.size()] * 3, total
