"""`join`, for ranks with different numbers of batches."""

from alcoll import _uneven
from alcoll._native import Communicator, world
from alcoll.torch._tensors import TorchTensors, current_device


def join(*, comm: Communicator | None = None) -> int:
    """Wait until all ranks have run out of batches, and return the one that was last. Collective.

    Meanwhile this rank adds zeros to each `DistributedOptimizer`'s gradients, and no samples to
    `SyncBatchNorm`. Afterwards all ranks have the parameters and the optimizers' state of one that
    took every step.
    """
    comm = comm or world()
    return _uneven.join(comm, TorchTensors(current_device()), is_whole=comm is world())
