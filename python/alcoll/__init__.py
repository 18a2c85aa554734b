"""Fast, checked collectives for PyTorch, TensorFlow, JAX and NumPy.

Start a script with `alcoll run -n 4 python train.py`, torchrun, mpirun or srun, and call
`alcoll.allreduce(t)` in it.
"""

# A `__getattr__` here would keep CPython from specialising `alcoll.allreduce` and the like, which
# costs a tenth of a small call. So `elastic` and `ray` import what they need at first use.
from alcoll import _exits, _regroup, _tracing
from alcoll import elastic as elastic
from alcoll import ray as ray
from alcoll._native import (
    BackendError,
    Change,
    CollectiveTimeout,
    Communicator,
    DeadlockError,
    DeviceGroup,
    DeviceInfo,
    Error,
    Handle,
    MismatchError,
    PeerError,
    RegroupError,
    __version__,
    allgather,
    allgather_object,
    allreduce,
    allreduce_,
    alltoall,
    barrier,
    broadcast,
    broadcast_,
    broadcast_object,
    devices,
    gather,
    init,
    local_rank,
    local_size,
    rank,
    recv,
    reduce,
    reduce_scatter,
    scatter,
    send,
    sendrecv,
    shutdown,
    size,
    world,
)
from alcoll._plan import build_info
from alcoll._regroup import regroup
from alcoll._spawn import spawn

__all__ = [
    "BackendError",
    "Change",
    "CollectiveTimeout",
    "Communicator",
    "DeadlockError",
    "DeviceGroup",
    "DeviceInfo",
    "Error",
    "Handle",
    "MismatchError",
    "PeerError",
    "RegroupError",
    "__version__",
    "allgather",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "build_info",
    "devices",
    "gather",
    "init",
    "local_rank",
    "local_size",
    "rank",
    "recv",
    "reduce",
    "reduce_scatter",
    "regroup",
    "scatter",
    "send",
    "sendrecv",
    "shutdown",
    "size",
    "spawn",
    "world",
]

_exits.watch()
_tracing.install()
_regroup.install()
