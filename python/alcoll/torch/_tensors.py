"""Describes tensors for joined ranks, and makes the ones with which those stand in."""

import math

import torch
from torch import Tensor

from alcoll._uneven import Spec


class TorchTensors:
    """Stand-ins for a device's tensors go to `device`, or else to the current one."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device

    def describe(self, x: Tensor) -> Spec:
        return Spec(str(x.dtype).removeprefix("torch."), tuple(x.shape), x.device.type)

    def neutral(self, spec: Spec, op: str) -> Tensor:
        dtype = getattr(torch, spec.dtype)
        is_ours = self.device is not None and self.device.type == spec.device
        device = self.device if is_ours else torch.device(spec.device)
        return torch.full(spec.shape, _identity(op, dtype), dtype=dtype, device=device)


def _identity(op: str, dtype: torch.dtype) -> float:
    if op not in ("min", "max"):
        return int(op == "prod")
    if dtype.is_floating_point:
        return math.inf if op == "min" else -math.inf
    if dtype == torch.bool:
        return op == "min"
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min


def current_device() -> torch.device | None:
    """This thread's accelerator, if one is in use. Other threads do not inherit it."""
    for kind in ("cuda", "xpu"):
        module = getattr(torch, kind)
        if module.is_initialized():
            return torch.device(kind, module.current_device())
    return None
