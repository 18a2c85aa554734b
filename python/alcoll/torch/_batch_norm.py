"""Batch normalization by the statistics of all ranks' samples."""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from alcoll._native import Communicator, world
from alcoll._uneven import Joinable
from alcoll.torch._tensors import TorchTensors


class SyncBatchNorm(_BatchNorm):
    """`BatchNorm1d`, `2d` or `3d` of the ranks' joined batch, on any device.

    While it uses a batch's statistics, its forward and backward passes are collective. Batches
    may differ in size, and may be empty.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        comm: Communicator | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self._group = _Group(comm)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"SyncBatchNorm expected a batch of shape (N, {self.num_features}, ...), "
                f"and got {tuple(input.shape)}"
            )

    def _calls(self) -> Joinable:
        return Joinable(self._group.communicator(), TorchTensors())

    def forward(self, input: Tensor) -> Tensor:
        if self.training or self.running_mean is None:
            result: Tensor = self._synchronized(input)
            return result
        return super().forward(input)

    # Unlike torch.compiler.disable, this imports the compiler only when it is called.
    @_disable_dynamo
    def _synchronized(self, x: Tensor) -> Tensor:
        calls = self._calls()
        if calls.size() == 1:
            return super().forward(x)
        self._check_input_dim(x)
        with torch.no_grad():
            count, mean, variance = _statistics(calls, x)
            if self.training and self.track_running_stats:
                self._track(count, mean, variance)
        arguments = (x, self.weight, self.bias, count, mean, variance, self.eps, calls)
        result: Tensor = _Normalize.apply(*arguments)
        return result

    def _track(self, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        batches, means, variances = self.num_batches_tracked, self.running_mean, self.running_var
        if batches is None or means is None or variances is None:
            return
        batches += 1
        share = 1 / batches if self.momentum is None else self.momentum
        # Fewer than two values have no variance. To raise, the host would wait for the device.
        share = share * (count > 1).to(mean.dtype)
        means += share * (mean - means)
        variances += share * (variance * count / (count - 1).clamp(min=1) - variances)


class _Group:
    """A communicator that copies of a model share, and that its pickles leave behind."""

    def __init__(self, comm: Communicator | None, is_lost: bool = False) -> None:
        self._comm, self._is_lost = comm, is_lost

    def __deepcopy__(self, _memo: object) -> "_Group":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Group, (None, self._is_lost or self._comm is not None)

    def communicator(self) -> Communicator:
        if self._is_lost:
            raise RuntimeError(
                "this SyncBatchNorm was unpickled, and its communicator could not be. Make the "
                "model again with comm=, and load this one's state_dict() into it."
            )
        return self._comm or world()


def _statistics(calls: Joinable, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The number of values in a channel, their mean and their biased variance."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    ours = wide.new_zeros(3, x.shape[1])
    if x.numel():
        variance, mean = torch.var_mean(wide, _all_but_channels(x), correction=0)
        ours = torch.stack([torch.full_like(mean, x.numel() // x.shape[1]), mean, variance])
    label = "statistics of SyncBatchNorm"
    counts, means, variances = calls.allgather({label: ours[None]})[label].unbind(1)
    count = counts.sum(0)
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    # Sums of squares would cancel where the mean is large.
    return count, mean, (shares * (variances + (means - mean).square())).sum(0)


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        count: Tensor,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        calls: Joinable,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, count, mean, (variance + eps).rsqrt())
        ctx.calls = calls
        weight, bias = (None if each is None else each.to(mean.dtype) for each in (weight, bias))
        return functional.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, count, mean, inverse_deviation = ctx.saved_tensors
        axes, by_channel = _all_but_channels(x), (-1, *[1] * (x.dim() - 2))
        normal = (x - mean.view(by_channel)).mul_(inverse_deviation.view(by_channel))
        # These are the gradients of the bias and the weight, which an optimizer reduces.
        sums = torch.stack([incoming.sum(axes, dtype=mean.dtype), (incoming * normal).sum(axes)])
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        gradient = None
        if needs_x:
            label = "gradients of SyncBatchNorm"
            offset, slope = ctx.calls.allreduce({label: sums}, "sum")[label] / count.clamp(min=1)
            scale = inverse_deviation if weight is None else inverse_deviation * weight
            gradient = normal.mul_(-slope.view(by_channel)).add_(incoming)
            gradient = gradient.sub_(offset.view(by_channel)).mul_(scale.view(by_channel))
        own = (sums[1] if needs_weight else None, sums[0] if needs_bias else None)
        return (gradient, *own, None, None, None, None, None)
