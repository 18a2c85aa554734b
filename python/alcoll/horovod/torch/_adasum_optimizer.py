"""Adasum's way of training: each rank takes its own step, and the steps are combined."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from alcoll._native import MismatchError
from alcoll.horovod.common.process_sets import global_process_set
from alcoll.horovod.torch import _calls
from alcoll.horovod.torch._calls import Reduction, entry
from alcoll.torch import _buckets

# Adasum takes four times this in float64.
_BUCKET_BYTES = 32 << 20
# Ranks on different hardware may round differently.
_TOLERANCE = 1e-4


class AdasumSteps(Optimizer):
    """Goes in front of an optimizer's own class."""

    _alcoll_names: dict[int, str]
    _alcoll_compression: Any
    _alcoll_has_stepped = False

    def synchronize(self) -> None:
        """Gradients stay each rank's own."""

    def skip_synchronize(self) -> NoReturn:
        raise AssertionError("with Adasum the ranks meet in step(), so there is nothing to skip")

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = passes


def combining(local_step: Callable[..., Any]) -> Callable[..., Any]:
    @entry
    @functools.wraps(local_step)
    def step(self: AdasumSteps, *arguments: Any, **keywords: Any) -> Any:
        every = (each for group in self.param_groups for each in group["params"])
        trained = [each for each in every if each.requires_grad]
        trained.sort(key=lambda each: self._alcoll_names.get(id(each), ""))
        starts = [each.detach().clone() for each in trained]
        # Some programs broadcast only after the first step.
        if self._alcoll_has_stepped and starts:
            _compare(starts)
        self._alcoll_has_stepped = True
        loss = local_step(self, *arguments, **keywords)
        with torch.no_grad():
            for bucket in _buckets.plan(enumerate(trained), _BUCKET_BYTES):
                _combine([(trained[n], starts[n]) for n in bucket], self._alcoll_compression)
        return loss

    return step


def _combine(pairs: list[tuple[Tensor, Tensor]], compression: Any) -> None:
    sent = [compression.compress(parameter - start) for parameter, start in pairs]
    changes = _reduce([x for x, _ in sent], "adasum")
    for (parameter, start), change, (_, context) in zip(pairs, changes, sent, strict=True):
        parameter.copy_(start + compression.decompress(change, context))


def _compare(weights: list[Tensor]) -> None:
    """Combined steps keep a difference between the ranks' weights for ever."""
    device = weights[0].device
    sums = torch.stack([x.sum(dtype=torch.float32).to(device) for x in weights])
    norms = torch.stack([x.float().norm().to(device) for x in weights])
    most, negated, scale = _reduce([sums, -sums, norms], "max")
    if (most + negated > _TOLERANCE * scale).any():
        raise MismatchError(
            "the ranks would train different models, since their parameters differ. Call "
            "broadcast_parameters(model.state_dict(), root_rank) before the first step, and after "
            "join(). No parameter was changed."
        )


def _reduce(tensors: list[Tensor], op: str) -> list[Tensor]:
    call = _calls.reduction("allreduce", tensors, "optimizer", Reduction(op), global_process_set)
    return call.run()
