"""Data-parallel training in PyTorch, by an optimizer that reduces its gradients.

The collectives are alcoll's own, but for the default op: Horovod's differs, so here there is none.
"""

import _alcoll_torch
from alcoll._native import (
    allgather,
    allgather_object,
    alltoall,
    barrier,
    broadcast,
    broadcast_,
    broadcast_object,
    init,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)
from alcoll._native import allreduce_in_place_with_op as allreduce_
from alcoll._native import allreduce_with_op as allreduce
from alcoll._native import reduce_scatter_with_op as reduce_scatter
from alcoll.torch._batch_norm import SyncBatchNorm
from alcoll.torch._broadcast import broadcast_optimizer_state, broadcast_parameters
from alcoll.torch._compression import Compression
from alcoll.torch._join import join
from alcoll.torch._optimizer import DistributedOptimizer

__all__ = [
    "Average",
    "Compression",
    "DistributedOptimizer",
    "Sum",
    "SyncBatchNorm",
    "allgather",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "init",
    "join",
    "local_rank",
    "local_size",
    "rank",
    "reduce_scatter",
    "shutdown",
    "size",
]

Average = "avg"
Sum = "sum"

_alcoll_torch.register()
