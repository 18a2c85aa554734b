"""The collectives on tensors, and the ops that tell a graph its rank and size."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from alcoll.horovod import _job
from alcoll.horovod.common.basics import Average, local_rank, local_size, op_name, rank
from alcoll.horovod.common.process_sets import ProcessSet, global_process_set
from alcoll.horovod.tensorflow import _errors, _join, _routes, _sessions
from alcoll.horovod.tensorflow._basics import *  # noqa: F403
from alcoll.horovod.tensorflow._exchange import Exchange
from alcoll.horovod.tensorflow._gradients import differentiably
from alcoll.horovod.tensorflow._reductions import Reduction
from alcoll.horovod.tensorflow.compression import Compression
from alcoll.horovod.tensorflow.util import entry, unwrapped

__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "join",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]

HOROVOD_PROCESS_SET_ERROR_UNKNOWN_SET = -3


def _exchange(
    kind: str, process_set: ProcessSet, name: str | None, ignores_scope: bool = False, **fields: Any
) -> Exchange:
    set_id = process_set.process_set_id
    return Exchange(kind, set_id, name or None, ignores_scope=ignores_scope, **fields)


@entry
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """The ranks' mean, or their reduction by `op`, of a tensor, a variable or `IndexedSlices`."""
    exchange = _exchange("allreduce", process_set, name, ignore_name_scope, op=op_name(op, average))
    how = compression, prescale_factor, postscale_factor, device_dense, device_sparse
    return Reduction(exchange, *how).of([tensor])[0]


@entry
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """`allreduce` of each tensor, in one call."""
    exchange = _exchange("allreduce", process_set, name, ignore_name_scope, op=op_name(op, average))
    how = compression, prescale_factor, postscale_factor, device_dense, device_sparse
    return Reduction(exchange, *how).of(tensors)


@entry
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """This rank's rows of the ranks' mean or sum. The lowest ranks get those that are left over."""
    exchange = _exchange("reduce_scatter", process_set, name, ignore_name_scope, op=op_name(op))
    how = compression, prescale_factor, postscale_factor, device_dense
    return Reduction(exchange, *how).of_dense([tensor])[0]


@entry
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    """`reducescatter` of each tensor, in one call."""
    exchange = _exchange("reduce_scatter", process_set, None, op=op_name(op))
    how = compression, prescale_factor, postscale_factor, device_dense
    return Reduction(exchange, *how).of_dense(tensors) if len(tensors) else []


@entry
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Every rank's rows, in rank order. Their number may differ."""
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


@entry
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """`allgather` of each tensor, in one call."""
    inputs = list(map(tf.convert_to_tensor, tensors))
    if any(x.shape.rank == 0 for x in inputs):
        problem = "allgather needs tensors with at least one axis. Reshape a scalar to [1]."
        if tf.executing_eagerly():
            raise tf.errors.FailedPreconditionError(None, None, problem)
        raise ValueError(problem)
    exchange = _exchange("allgather", process_set, name, ignore_name_scope)
    return differentiably(exchange, inputs) if inputs else []


@entry
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The tensor of `root_rank`, which is a global rank even in a process set."""
    exchange = _exchange("broadcast", process_set, name, ignore_name_scope, root_rank=root_rank)
    return differentiably(exchange, [tf.convert_to_tensor(tensor)])[0]


@entry
def broadcast_(
    variables: Sequence[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Assigns the root's values to the variables, in one call, and gives their new values."""
    targets = list(map(unwrapped, variables))
    for target in targets:
        if not isinstance(target, tf.Variable):
            raise TypeError(f"expected variables, not a {type(target).__name__}")
    if not targets:
        return []
    # The names of a session's variables, unlike those of their reads, are alike on all ranks.
    name = name or (f"HorovodBroadcast_{targets[0].name}" if _sessions.is_building() else None)
    exchange = _exchange("broadcast", process_set, name, root_rank=root_rank)
    values = _routes.run(exchange, list(map(tf.convert_to_tensor, targets)))
    return [
        tf.convert_to_tensor(target.assign(value))
        for target, value in zip(targets, values, strict=True)
    ]


@entry
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The rows that the ranks send here and, if `splits` are given, how many came from each.

    Without `splits`, the rows must divide evenly among the ranks.
    """
    inputs = [tf.convert_to_tensor(tensor)]
    if splits is not None:
        inputs.append(tf.convert_to_tensor(splits, dtype_hint=tf.int32))
        if not inputs[1].dtype.is_integer or inputs[1].shape.rank not in (1, None):
            raise _errors.translated(ValueError("splits must be a list of integers"))
    results = differentiably(_exchange("alltoall", process_set, name, ignore_name_scope), inputs)
    return results[0] if splits is None else (results[0], results[1])


@entry
def join() -> Any:
    """Stands in for the other ranks' allreduces until all have called this. Gives the last one."""
    is_eager = tf.executing_eagerly()
    return _routes.number(lambda: _join.join(is_eager), None, is_collective=True)


@entry
def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """The process set's size when the graph runs."""
    return _routes.number(lambda: len(_job.current().ranks_of(process_set_id)), name)


@entry
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """1 if this rank is in the set when the graph runs, 0 if not, and -3 for an unknown set."""

    def find() -> int:
        job = _job.current()
        if process_set_id and process_set_id not in job.sets:
            return HOROVOD_PROCESS_SET_ERROR_UNKNOWN_SET
        return int(job.rank() in job.ranks_of(process_set_id))

    return _routes.number(find, name)


@entry
def local_size_op(name: str | None = None) -> Any:
    """`local_size()` when the graph runs."""
    return _routes.number(local_size, name)


@entry
def rank_op(name: str | None = None) -> Any:
    """`rank()` when the graph runs."""
    return _routes.number(rank, name)


@entry
def local_rank_op(name: str | None = None) -> Any:
    """`local_rank()` when the graph runs."""
    return _routes.number(local_rank, name)
