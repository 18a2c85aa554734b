"""Horovod's collectives for torch, with its signatures.

Each `grouped_` form takes a list, and makes one call. Each `_async` form gives a handle for `poll`
and `synchronize`. A last underscore means in place. Only the plain forms have gradients.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from alcoll.horovod import _job
from alcoll.horovod._requests import Request
from alcoll.horovod.common.basics import (
    Adasum,
    Average,
    Max,
    Min,
    Product,
    Sum,
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    init,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    op_name,
    rank,
    rocm_built,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)
from alcoll.horovod.common.exceptions import HorovodInternalError
from alcoll.horovod.common.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from alcoll.horovod.torch import _calls, _gradients
from alcoll.horovod.torch._calls import Call, Reduction, entry
from alcoll.horovod.torch._framework import TORCH, Torch
from alcoll.horovod.torch.compression import Compression, NoneCompressor
from alcoll.torch._tensors import current_device

__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "poll",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "sparse_allreduce_async",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]

_numbers = itertools.count(1)
# Each call with what shapes its results.
_handles: dict[int, tuple[Call, Callable[[list[Any]], Any]]] = {}


def _only(results: list[Any]) -> Any:
    return results[0]


def _start(call: Call, shape: Callable[[list[Any]], Any]) -> int:
    call.start()
    handle = next(_numbers)
    _handles[handle] = call, shape
    return handle


def _compressed(
    compression: Any, tensors: Sequence[Tensor], call: Callable[[list[Tensor]], list[Tensor]]
) -> list[Tensor]:
    pairs = [compression.compress(x) for x in tensors]
    results = call([x for x, _ in pairs])
    return [compression.decompress(y, ctx) for y, (_, ctx) in zip(results, pairs, strict=True)]


@entry
def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """The reduction of all ranks' tensors, by default their mean."""
    named_op = op_name(op, average)
    if compression is NoneCompressor and prescale_factor == 1 == postscale_factor:
        result = _calls.plain_allreduce(tensor, name, named_op, process_set, False)
        if result is not None:
            return result
    how = Reduction(named_op, prescale_factor, postscale_factor)
    return _compressed(
        compression, [tensor], lambda xs: _gradients.allreduce(xs, name, how, process_set)
    )[0]


@entry
def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    named_op, is_plain = op_name(op, average), prescale_factor == 1 == postscale_factor
    if not is_plain or _calls.plain_allreduce(tensor, name, named_op, process_set, True) is None:
        how = Reduction(named_op, prescale_factor, postscale_factor)
        _calls.reduction("allreduce", [tensor], name, how, process_set, in_place=True).run()
    return tensor


@entry
def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    how = Reduction(op_name(op, average), prescale_factor, postscale_factor)
    return _start(_calls.reduction("allreduce", [tensor], name, how, process_set), _only)


@entry
def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    how = Reduction(op_name(op, average), prescale_factor, postscale_factor)
    return _start(
        _calls.reduction("allreduce", [tensor], name, how, process_set, in_place=True), _only
    )


@entry
def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    how = Reduction(op_name(op, average), prescale_factor, postscale_factor)
    return _compressed(
        compression, tensors, lambda xs: _gradients.allreduce(xs, name, how, process_set)
    )


@entry
def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[Tensor, ...]:
    how = Reduction(op_name(op, average), prescale_factor, postscale_factor)
    return tuple(
        _calls.reduction("allreduce", tensors, name, how, process_set, in_place=True).run()
    )


@entry
def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    how = Reduction(op_name(op, average), prescale_factor, postscale_factor)
    return _start(_calls.reduction("allreduce", tensors, name, how, process_set), tuple)


@entry
def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    how = Reduction(op_name(op, average), prescale_factor, postscale_factor)
    return _start(
        _calls.reduction("allreduce", tensors, name, how, process_set, in_place=True), tuple
    )


@entry
def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Gives a function that waits, and returns a sparse tensor with all ranks' entries."""
    how = op_name(op)
    if how not in ("avg", "sum"):
        raise ValueError("sparse_allreduce_async takes only op=hvd.Average and hvd.Sum")
    call = _calls.allgather([tensor._indices().t(), tensor._values()], name, process_set)
    call.start()

    @entry
    def wait() -> Tensor:
        indices, values = call.wait()
        values = values / (process_set.size() or 1) if how == "avg" else values
        return torch.sparse_coo_tensor(indices.t(), values, tensor.shape, check_invariants=False)

    return wait


@entry
def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """All ranks' rows, in rank order. Their numbers may differ."""
    return _gradients.allgather([tensor], name, process_set)[0]


@entry
def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _start(_calls.allgather([tensor], name, process_set), _only)


@entry
def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    return tuple(_gradients.allgather(tensors, name, process_set))


@entry
def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _start(_calls.allgather(tensors, name, process_set), tuple)


@entry
def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """The root's tensor. `root_rank` is a global rank, in any process set."""
    return _gradients.broadcast(tensor, root_rank, name, process_set)


@entry
def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    _calls.broadcast([tensor], root_rank, name, process_set, in_place=True).run()
    return tensor


@entry
def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    return _start(_calls.broadcast([tensor], root_rank, name, process_set), _only)


@entry
def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    return _start(_calls.broadcast([tensor], root_rank, name, process_set, in_place=True), _only)


@entry
def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """The rows that each rank sends here. With `splits`, also how many came from each."""
    rows, received = _gradients.alltoall(tensor, splits, name, process_set)
    return rows if splits is None else (rows, received)


@entry
def alltoall_async(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Its result always has the received splits."""
    return _start(_calls.alltoall(tensor, splits, name, process_set), tuple)


@entry
def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """This rank's rows of the reduction. The lowest ranks get those that are left over."""
    how = Reduction(op_name(op), prescale_factor, postscale_factor)
    return _compressed(
        compression, [tensor], lambda xs: _gradients.reduce_scatter(xs, name, how, process_set)
    )[0]


@entry
def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    how = Reduction(op_name(op), prescale_factor, postscale_factor)
    return _start(_calls.reduction("reduce_scatter", [tensor], name, how, process_set), _only)


@entry
def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    how = Reduction(op_name(op), prescale_factor, postscale_factor)
    return _compressed(
        compression, tensors, lambda xs: _gradients.reduce_scatter(xs, name, how, process_set)
    )


@entry
def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    how = Reduction(op_name(op), prescale_factor, postscale_factor)
    return _start(_calls.reduction("reduce_scatter", tensors, name, how, process_set), tuple)


@entry
def poll(handle: int) -> bool:
    """Whether `synchronize` would return or raise at once."""
    if handle not in _handles:
        raise ValueError(f"Handle {handle} was not created, or has been synchronized already.")
    return _handles[handle][0].poll()


@entry
def synchronize(handle: int) -> Any:
    """Wait for a call, and return its result. A handle that has been used gives None."""
    if handle not in _handles:
        return None
    call, shape = _handles.pop(handle)
    return shape(call.wait())


@entry
def barrier(process_set: ProcessSet = global_process_set) -> None:
    Call(_calls.member_of(process_set), Request("barrier", [], TORCH, "barrier")).run()


@entry
def join(device: int = -1) -> int:
    """Wait until all ranks have run out of data, and return the one that was last.

    Meanwhile this rank adds zeros to the others' allreduces. Those of a device's tensors go to
    `device`, or else to the current one.
    """
    _calls.member_of(global_process_set)
    place = current_device()
    return _job.join(
        Torch(place if device < 0 else torch.device(place.type if place else "cuda", device))
    )
