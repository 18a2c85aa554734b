"""Gives every rank the root's weights and optimizer state."""

import io
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from alcoll._native import Communicator, is_newcomer, world
from alcoll.torch import _notes


def by_device(tensors: dict[Any, Any]) -> list[dict[Any, Any]]:
    """A call takes one kind of device."""
    groups: dict[str, dict[Any, Any]] = {}
    for name, x in tensors.items():
        groups.setdefault(x.device.type if isinstance(x, Tensor) else "cpu", {})[name] = x
    return [groups[kind] for kind in sorted(groups)]


def _overwrite(comm: Communicator, tensors: dict[Any, Any], root: int) -> None:
    for group in by_device(tensors):
        with torch.no_grad():
            comm.broadcast_(group, root)


def broadcast_parameters(
    params: torch.nn.Module | Mapping[str, Any] | Iterable[Any],
    root_rank: int = 0,
    *,
    comm: Communicator | None = None,
) -> None:
    """Overwrite a module's state, a state dict, or named or plain parameters with the root's."""
    tensors = by_name(params)
    # A newcomer gets them from its State, once it is admitted.
    if comm or not is_newcomer():
        _overwrite(comm or world(), tensors, root_rank)


def by_name(params: torch.nn.Module | Mapping[str, Any] | Iterable[Any]) -> dict[Any, Any]:
    if isinstance(params, torch.nn.Module):
        params = params.state_dict()
    if isinstance(params, Tensor | str) or not isinstance(params, Iterable):
        raise ValueError(
            "params must be a module, a state dict, named_parameters() or parameters(), "
            f"not a {type(params).__name__}"
        )
    tensors: dict[Any, Any] = {}
    for index, item in enumerate(params.items() if isinstance(params, Mapping) else params):
        name, tensor = item if isinstance(item, tuple) else (index, item)
        if tensor is not None:
            # Two models' parameters may be chained.
            tensors[(name, index) if name in tensors else name] = tensor
    return tensors


class _Packer(pickle.Pickler):
    """Leaves the values of dense tensors out, so that they can travel where they lie."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, Tensor) or obj.layout != torch.strided:
            return None
        # Step counts stay on the host even beside a GPU, where only NCCL may join the hosts.
        if obj.is_cpu and obj.dim() == 0:
            return None
        self.tensors.append(obj)
        # Fused optimizers need their state laid out as the parameter is.
        strides = torch.empty_like(obj, device="meta").stride()
        return tuple(obj.shape), strides, obj.dtype, obj.device.type


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, device: torch.device) -> None:
        super().__init__(file)
        self.device = device
        self.tensors: list[Tensor] = []

    def persistent_load(self, pid: Any) -> Tensor:
        shape, strides, dtype, kind = pid
        device = self.device if kind == self.device.type else kind
        self.tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
        return self.tensors[-1]


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int = 0,
    model: torch.nn.Module | None = None,
    *,
    comm: Communicator | None = None,
) -> None:
    """Give `optimizer` the root's state and options. Only the root needs to have any state.

    `model` is Horovod's and is not needed.
    """
    if comm is None and is_newcomer():
        return
    comm = comm or world()
    device = _notes.device_among(p for group in optimizer.param_groups for p in group["params"])
    is_root, file = comm.rank() == root_rank, io.BytesIO()
    packer = _Packer(file)
    packer.dump(optimizer.state_dict() if is_root else None)

    def from_root(note: Tensor) -> Tensor:
        return _notes.exchange(lambda x: comm.broadcast(x, root_rank), note, device)

    length = int(from_root(torch.tensor(file.tell(), device="cpu")))
    data = bytearray(file.getvalue() if is_root else length)
    text = torch.frombuffer(data, dtype=torch.uint8)
    text.copy_(from_root(text))
    unpacker = _Unpacker(io.BytesIO(data), device)
    state = None if is_root else unpacker.load()
    tensors = packer.tensors if is_root else unpacker.tensors
    _overwrite(comm, dict(enumerate(tensors)), root_rank)
    if state is not None:
        _load_in_place(optimizer, state)


def _load_in_place(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    """Wrappers such as Lookahead share the groups and the state, which torch would replace."""
    groups, state = optimizer.param_groups, optimizer.state
    optimizer.load_state_dict(state_dict)
    pairs: list[tuple[Any, Any]] = [
        *zip(groups, optimizer.param_groups, strict=True),
        (state, optimizer.state),
    ]
    for old, new in pairs:
        if old is not new:
            old.clear()
            old.update(new)
    if optimizer.param_groups is not groups:
        optimizer.param_groups = groups
    if optimizer.state is not state:
        optimizer.state = state
