"""Collectives of objects, and of a model's and an optimizer's state."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from alcoll._native import is_newcomer
from alcoll.horovod import _job, _objects
from alcoll.horovod.common.process_sets import ProcessSet, global_process_set
from alcoll.horovod.torch import _calls
from alcoll.horovod.torch._calls import entry
from alcoll.torch import _broadcast

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
]


@entry
def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int) -> None:
    """Overwrite a state dict, or named or plain parameters, with the root's."""
    named = _broadcast.by_name(params)
    # A newcomer gets them from its State, once it is admitted.
    if is_newcomer():
        return
    for group in _broadcast.by_device(named):
        names = sorted(group, key=str)
        tensors, digest = [group[name] for name in names], zlib.crc32(repr(names).encode())
        note = f"for broadcast_parameters, whose names have the checksum {digest:x}"
        _calls.broadcast(tensors, root_rank, None, global_process_set, True, note).run()


@entry
def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Give `optimizer` the root's state and options. `model` is not needed."""
    if not is_newcomer():
        member = _calls.member_of(global_process_set)
        root = _calls.root_in(member, root_rank)
        _broadcast.broadcast_optimizer_state(optimizer, root, comm=member.comm)


@entry
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The root's object, through cloudpickle."""
    member = _job.member(process_set.process_set_id)
    return _objects.broadcast(member, obj, _calls.root_in(member, root_rank), name)


@entry
def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Every rank's object, through cloudpickle."""
    return _objects.allgather(_calls.member_of(global_process_set), obj, name)
