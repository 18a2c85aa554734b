"""Groups of gradients that travel in one call."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from alcoll._native import Communicator, Error, PeerError, is_newcomer, world
from alcoll._uneven import Joinable
from alcoll.torch._compression import Compressor
from alcoll.torch._tensors import TorchTensors


def plan(members: Iterable[tuple[int, Tensor]], capacity: int) -> list[list[int]]:
    """Divides numbered parameters into buckets of one kind of device each, keeping their order."""
    buckets: list[list[int]] = []
    filled, kind = capacity, ""
    for number, parameter in members:
        if filled >= capacity or parameter.device.type != kind:
            buckets.append([])
            filled, kind = 0, parameter.device.type
        buckets[-1].append(number)
        filled += parameter.numel() * parameter.element_size()
    return buckets


def _owners(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


# CPU-only builds of torch 2.6 and 2.7 cannot, so there every gradient counts as shared.
_COUNTS_OWNERS = hasattr(torch._C, "_storage_Use_Count")
_OWNERS_OF_NEW = _owners(torch.empty(1, device="cpu")) if _COUNTS_OWNERS else 0


def is_shared(gradient: Tensor) -> bool:
    """Whether an incoming gradient's memory has other users.

    Autograd may keep a view as `.grad` while the rest of the pass still reads its base, as with
    `h + p.unsqueeze(0)`. Reducing that in place would change other gradients.
    """
    if gradient.layout != torch.strided:
        return False
    if not _COUNTS_OWNERS:
        return True
    base = gradient._base
    if base is None:
        return _owners(gradient) > _OWNERS_OF_NEW
    # The view and `base` itself hold the base.
    return base._use_count() > 2 or _owners(gradient) > _OWNERS_OF_NEW + 1


def separate(parameters: Iterable[Tensor]) -> None:
    """Copies each `.grad` that overlaps itself or another, as those that are set by hand may."""
    pairs = [(p, p.grad) for p in parameters]
    dense = [(p, g) for p, g in pairs if g is not None and g.layout == torch.strided]
    end = 0
    for parameter, gradient in sorted(dense, key=lambda pair: pair[1].data_ptr()):
        start, strides = gradient.data_ptr(), gradient.stride()
        if start < end or 0 in strides:
            parameter.grad = gradient.clone()
        else:
            last = sum((n - 1) * step for n, step in zip(gradient.shape, strides, strict=True))
            end = start + (last + 1) * gradient.element_size()


class Streams:
    """Autograd makes each gradient on its forward pass's stream, and a call follows only one."""

    def __init__(self) -> None:
        self._seen: set[Any] = set()

    def note(self, parameter: Tensor) -> None:
        if parameter.is_cuda or parameter.is_xpu:
            self._seen.add(_current_stream(parameter.device))

    def join(self) -> None:
        """Puts the current stream after the gradients noted so far."""
        for stream in self._seen:
            if (current := _current_stream(stream.device)) != stream:
                current.wait_stream(stream)


def _current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


class ReduceConfig:
    """`parent` is None for the world of the day."""

    def __init__(self, parent: Communicator | None, op: str, compression: Compressor) -> None:
        self.parent, self.op, self.compression = parent, op, compression
        self.connection: Joinable | None = None
        # Names the optimizer to a rank that has joined.
        self.label: Callable[[], str] = str
        if parent is not None:
            self.connect(parent.dup())
        elif not is_newcomer():
            # The next call raises this too, and may be one under alcoll.elastic.run.
            with contextlib.suppress(PeerError):
                self.connect(world().dup())

    def connect(self, own: Communicator) -> Joinable:
        # Buckets leave at moments that differ by rank, so they cannot share an order with other
        # calls.
        self.connection = Joinable(own, TorchTensors())
        return self.connection

    @property
    def comm(self) -> Joinable:
        """Collective at its first use in a new world."""
        if self.connection is None and self.parent is not None:
            raise Error(
                "this DistributedOptimizer was given a communicator from before the last "
                "regroup. Leave comm= out for one that follows the world, or make a new "
                "optimizer with a new communicator."
            )
        return self.connection or self.connect(Joinable(world(), TorchTensors()).dup(self.label()))

    def disconnect(self) -> None:
        self.connection = None


class BucketCall:
    """Dense gradients, by their parameters' names, being reduced in place."""

    def __init__(self, config: ReduceConfig, label: str, gradients: dict[str, Tensor]) -> None:
        self.gradients = gradients
        self._compression = config.compression
        self._sent: dict[str, tuple[Tensor, Any]] = {
            name: config.compression.compress(gradient) for name, gradient in gradients.items()
        }
        # Ranks compare the keys, so a rank that is a step ahead gets an error.
        tensors = {label: {name: sent for name, (sent, _) in self._sent.items()}}
        self.handle = config.comm.start_allreduce_(tensors, config.op)
        self._versions = [gradient._version for gradient in gradients.values()]

    def finish(self) -> list[str]:
        """Gives the names of the gradients that something else has written to meanwhile."""
        pairs = zip(self.gradients.items(), self._versions, strict=True)
        # Views of one buffer share a version.
        changed = [name for (name, x), version in pairs if x._version != version and _is_whole(x)]
        self.handle.wait()
        for name, (sent, context) in self._sent.items():
            result = self._compression.decompress(sent, context)
            if result is not self.gradients[name]:
                self.gradients[name].copy_(result)
        return changed


def _is_whole(x: Tensor) -> bool:
    return x.untyped_storage().nbytes() == x.numel() * x.element_size()


def reduce_sparse(
    config: ReduceConfig, parameter: Tensor, gradient: Tensor | None, sparse_dims: int
) -> Tensor:
    """Joins every rank's entries. A rank without a gradient has none."""
    if gradient is None:
        indices = parameter.new_empty(0, sparse_dims, dtype=torch.int64)
        values = parameter.new_empty(0, *parameter.shape[sparse_dims:])
    else:
        gradient = gradient.coalesce()
        indices, values = gradient.indices().t(), gradient.values()
    values, context = config.compression.compress(values)
    indices, values = config.comm.allgather((indices, values))
    values = config.compression.decompress(values, context)
    if config.op == "avg":
        values = values / config.comm.size()
    return torch.sparse_coo_tensor(indices.t(), values, parameter.shape, check_invariants=False)
