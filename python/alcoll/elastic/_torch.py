"""How torch's tensors, modules and optimizers are saved. Nothing here imports torch."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, Self

from alcoll import _native
from alcoll._adapters.protocol import is_a
from alcoll.elastic._nodes import Buffered, Node, Parts, Pickled, Stateful, Unfit


def kind_of(x: Any) -> type[Node] | None:
    torch = sys.modules["torch"]
    if isinstance(x, torch.Tensor):
        is_subclass = type(x) not in (torch.Tensor, torch.nn.Parameter)
        if is_subclass and type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise Unfit(
                f"a {type(x).__name__} has no plain memory. All ranks must hold the same state, "
                "so a sharded model cannot be elastic"
            )
        if x.is_meta or (is_subclass and torch.nn.parameter.is_lazy(x)):
            raise Unfit("it has no values yet. Initialise the model first")
        is_plain = x.layout == torch.strided and not (x.is_quantized or x.is_nested)
        return Tensor if is_plain else Pickled
    if isinstance(x, torch.nn.Module):
        return Module
    if isinstance(x, torch.optim.Optimizer):
        return Optimizer
    return GradScaler if is_a(x, "torch", "GradScaler") else None


class Tensor(Buffered):
    """Its copy stays on its device, and travels apart from the snapshot's pickle."""

    def save(self, x: Any) -> Parts:
        self.shape, self.dtype, self.device = x.shape, x.dtype, x.device
        self.layout = (self.shape, x.stride(), self.dtype, self.device)
        self._is_parameter = issubclass(type(x), sys.modules["torch"].nn.Parameter)
        self._requires_grad = x.requires_grad and x.is_leaf
        # A computed tensor would keep its whole graph alive.
        return super().save(x if x.is_leaf else x.detach())

    def allocate(self) -> Any:
        torch = sys.modules["torch"]
        with torch.inference_mode(False):
            return torch.empty_like(self.origin.detach())

    @classmethod
    def fill(cls, nodes: Sequence[Self]) -> None:
        with sys.modules["torch"].no_grad():
            for node in nodes:
                node.buffer.copy_(node.origin)

    def __getstate__(self) -> Parts:
        return super().__getstate__() | {"buffer": None, "_strides": self.buffer.stride()}

    def make_room(self, devices: Iterable[Any]) -> None:
        """On a receiver, which has another number for its device than the sender."""
        import torch

        ours = [self.origin.device] if self.origin is not None else []
        fitting = (each for each in [*ours, *devices] if each.type == self.device.type)
        strides = vars(self).pop("_strides")
        self.buffer = torch.empty_strided(
            self.shape, strides, dtype=self.dtype, device=next(fitting, self.device.type)
        )
        self.device = self.buffer.device
        self.layout = (self.shape, strides, self.dtype, self.device)

    def restore(self, parts: Parts) -> Any:
        torch, x = sys.modules["torch"], self.origin
        if x is not None and self._can_overwrite(x):
            x.detach().copy_(self.buffer)
            x.grad = None
        elif self._is_parameter:
            x = torch.nn.Parameter(self.buffer.clone(), self._requires_grad)
        else:
            x = self.buffer.clone().requires_grad_(self._requires_grad)
        self.origin = x
        return x

    def _can_overwrite(self, x: Any) -> bool:
        if (x.shape, x.dtype) != (self.shape, self.dtype) or not x.is_leaf or x.is_inference():
            return False
        return all(stride or n < 2 for n, stride in zip(x.shape, x.stride(), strict=True))


def broadcast(nodes: Sequence[Tensor], root: int) -> None:
    """One call for each kind of device."""
    for kind in sorted({node.device.type for node in nodes}):
        _native.broadcast_([node.buffer for node in nodes if node.device.type == kind], root)


def is_busy(devices: Iterable[Any]) -> bool:
    """Whether any has work left on its current stream. This never blocks."""
    return any(
        not sys.modules["torch"].get_device_module(device).current_stream(device).query()
        for device in devices
        if device.type in ("cuda", "xpu")
    )


class Module(Stateful):
    def save(self, x: Any) -> Parts:
        # A loss during validation must not leave the model in eval mode.
        self._modes = [module.training for module in x.modules()]
        self._learns = [parameter.requires_grad for parameter in x.parameters()]
        return super().save(x)

    def restore(self, parts: Parts) -> Any:
        x = super().restore(parts)
        for module, mode in zip(x.modules(), self._modes, strict=False):
            module.training = mode
        for parameter, learns in zip(x.parameters(), self._learns, strict=False):
            parameter.requires_grad_(learns).grad = None
        return x


class Optimizer(Stateful):
    def save(self, x: Any) -> Parts:
        self._groups = len(x.param_groups)
        return super().save(x)

    def restore(self, parts: Parts) -> Any:
        self.origin.zero_grad()
        del self.origin.param_groups[self._groups :]
        return super().restore(parts)


class GradScaler(Stateful):
    def restore(self, parts: Parts) -> Any:
        # It remembers whether the interrupted step's gradients were unscaled.
        getattr(self.origin, "_per_optimizer_states", {}).clear()
        return super().restore(parts)
