"""`horovod.keras`. Two of its signatures differ from those of `horovod.tensorflow.keras`."""

from typing import Any

from alcoll.horovod import _keras
from alcoll.horovod._keras import PartialDistributedOptimizer as PartialDistributedOptimizer
from alcoll.horovod._keras import allgather as allgather
from alcoll.horovod._keras import broadcast as broadcast
from alcoll.horovod._keras import broadcast_global_variables as broadcast_global_variables
from alcoll.horovod._keras import load_model as load_model
from alcoll.horovod._keras import reducescatter as reducescatter
from alcoll.horovod.common.basics import Average
from alcoll.horovod.keras import callbacks as callbacks
from alcoll.horovod.keras import elastic as elastic
from alcoll.horovod.tensorflow._basics import *  # noqa: F403
from alcoll.horovod.tensorflow.compression import Compression


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    num_groups: int = 0,
    groups: Any = None,
) -> Any:
    """An optimizer that applies the mean of the ranks' gradients, or their sum."""
    how = device_dense, device_sparse, compression, sparse_as_dense, gradient_predivide_factor, op
    return _keras.DistributedOptimizer(optimizer, name, *how, num_groups=num_groups, groups=groups)


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = True,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = Compression.none,
) -> Any:
    """The ranks' mean, or their sum. An `op` takes the place of the default of `average`."""
    given = None if average else average
    return _keras.allreduce(value, name, given, prescale_factor, postscale_factor, op, compression)
