"""The blocking collectives as autograd sees them, with Horovod's gradients.

Each function takes and gives lists, and goes around autograd where no input needs a gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from alcoll.horovod.common import basics
from alcoll.horovod.common.process_sets import ProcessSet
from alcoll.horovod.torch import _calls
from alcoll.horovod.torch._calls import Call, Reduction

_MEAN = Reduction("avg")
_NONLINEAR: dict[str, Callable[[Tensor, int], Tensor]] = {
    "min": torch.amin,
    "max": torch.amax,
    "prod": torch.prod,
}

# From the outputs' gradients to the inputs'.
Backward = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, backward: Backward, *_inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.rule = _calls.entry(backward)
        return tuple(call.run())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.rule(gradients)


def _is_watched(tensors: Sequence[Tensor]) -> bool:
    for x in tensors:
        if x.requires_grad:
            return torch.is_grad_enabled()
    return False


def _record(call: Call, tensors: Sequence[Tensor], backward: Backward) -> list[Tensor]:
    return list(_Collective.apply(call, backward, *tensors))


def _back(name: str | None) -> str | None:
    """Or the gradients of two calls could pair wrongly."""
    return name and f"{name}.gradient"


def allreduce(
    tensors: Sequence[Tensor], name: str | None, how: Reduction, process_set: ProcessSet
) -> list[Tensor]:
    call = _calls.reduction("allreduce", tensors, name, how, process_set)
    if not _is_watched(tensors):
        return call.run()
    if how.op in _NONLINEAR:
        return _nonlinear(call, tensors, _back(name), how, process_set)
    return _record(call, tensors, lambda each: allreduce(each, _back(name), how, process_set))


def _nonlinear(
    call: Call, tensors: Sequence[Tensor], name: str | None, how: Reduction, process_set: ProcessSet
) -> list[Tensor]:
    """The gradient of the sum of all ranks' losses, as for `Sum`.

    Horovod reduces the gradients with the op itself, which is the derivative of nothing.
    """
    inputs = [x.detach().clone() for x in tensors]

    def backward(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        sums = allreduce(gradients, name, Reduction("sum"), process_set)
        stacks = _calls.allgather([x[None] for x in inputs], name, process_set).run()
        reduce = _NONLINEAR[how.op]

        def ours(stack: Tensor, gradient: Tensor) -> Tensor:
            if not stack.is_floating_point() and not stack.is_complex():
                return gradient
            with torch.enable_grad():
                result = reduce(stack.requires_grad_() * how.prescale, 0) * how.postscale
            return torch.autograd.grad(result, stack, gradient)[0][process_set.rank()]

        return list(map(ours, stacks, sums))

    return _record(call, tensors, backward)


def reduce_scatter(
    tensors: Sequence[Tensor], name: str | None, how: Reduction, process_set: ProcessSet
) -> list[Tensor]:
    call = _calls.reduction("reduce_scatter", tensors, name, how, process_set)
    if not _is_watched(tensors):
        return call.run()
    # The inverse of `allgather`'s, which averages.
    factor = how.prescale * how.postscale * ((process_set.size() or 1) if how.op == "sum" else 1)

    def backward(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        scaled = [each * factor if each.is_floating_point() else each for each in gradients]
        return allgather(scaled, _back(name), process_set)

    return _record(call, tensors, backward)


def allgather(tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet) -> list[Tensor]:
    call = _calls.allgather(tensors, name, process_set)
    if not _is_watched(tensors):
        return call.run()
    rows = [x.shape[0] for x in tensors]

    def backward(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        counts = allgather([torch.tensor([rows], device="cpu")], _back(name), process_set)[0]
        starts = counts[: process_set.rank()].sum(0).tolist()
        means = allreduce(gradients, _back(name), _MEAN, process_set)
        return [x.narrow(0, *span) for x, *span in zip(means, starts, rows, strict=True)]

    return _record(call, tensors, backward)


def broadcast(tensor: Tensor, root_rank: int, name: str | None, process_set: ProcessSet) -> Tensor:
    call = _calls.broadcast([tensor], root_rank, name, process_set)
    if not _is_watched([tensor]):
        return call.run()[0]  # type: ignore[no-any-return]

    def backward(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        (mean,) = allreduce(gradients, _back(name), _MEAN, process_set)
        # The zeros depend on the mean, so that a second derivative is collective too.
        return [mean.where(torch.tensor(basics.rank() == root_rank, device=mean.device), 0)]

    return _record(call, [tensor], backward)[0]


def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None,
    name: str | None,
    process_set: ProcessSet,
) -> list[Tensor]:
    call = _calls.alltoall(tensor, splits, name, process_set)
    if not _is_watched([tensor]):
        return call.run()
    rows = tensor.shape[0]

    def backward(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        sent, _ = alltoall(gradients[0], received, _back(name), process_set)
        left = sent.new_zeros(rows - sent.shape[0], *sent.shape[1:])
        return [torch.cat([sent, left]) if left.shape[0] else sent]

    results = _record(call, [tensor], backward)
    received = results[1].tolist()
    return results
