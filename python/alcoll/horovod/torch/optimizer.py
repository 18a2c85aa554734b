"""`DistributedOptimizer`: alcoll's, with Horovod's arguments and habits."""

import contextlib
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from alcoll.horovod import _job
from alcoll.horovod.common import basics
from alcoll.horovod.common.basics import Average
from alcoll.horovod.common.process_sets import ProcessSet, global_process_set
from alcoll.horovod.torch import _calls
from alcoll.horovod.torch._adasum_optimizer import AdasumSteps, combining
from alcoll.horovod.torch._calls import entry
from alcoll.horovod.torch.compression import Compression
from alcoll.torch._optimizer import (
    Distributed,
    check_arguments,
    distribute,
    put_in_front,
    start_over,
)

_job.after_stop.append(start_over)


class _DistributedOptimizer(Distributed):
    # Some programs broadcast only after the first step, which makes the optimizer's state.
    _alcoll_grace = 1
    _alcoll_was_synchronized = False

    @property
    def backward_passes_per_step(self) -> int:
        return self._alcoll_reducer.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    def synchronize(self) -> None:
        super().synchronize()
        self._alcoll_was_synchronized = True

    def _restart(self) -> None:
        super()._restart()
        self._alcoll_was_synchronized = False


def _warn_of_second_reduction(optimizer: Any, *_arguments: object) -> None:
    was_synchronized, optimizer._alcoll_was_synchronized = optimizer._alcoll_was_synchronized, False
    if was_synchronized and not optimizer._alcoll_skips:
        warnings.warn(
            "optimizer.step() called without optimizer.skip_synchronize() after synchronize(). "
            "Horovod reduces the gradients twice then, and alcoll once.",
            stacklevel=5,
        )


class _Outsider(Optimizer):
    """For a rank that is not in the process set."""

    def synchronize(self) -> None:
        pass

    def skip_synchronize(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = passes


@entry
def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Optimizer:
    """Make `optimizer` use gradients that are reduced over the process set, and return it.

    `gradient_predivide_factor` and the groups have no effect: the average cannot overflow, and
    buckets follow the backward pass. On a rank outside the set, the gradients stay its own.
    """
    how, job = basics.op_name(op), _job.current()
    if gradient_predivide_factor != 1 and how != "avg":
        raise ValueError("gradient_predivide_factor needs op=hvd.Average")
    if how == "prod":
        raise ValueError("gradients cannot be reduced with op=hvd.Product. Use hvd.Average or Sum.")
    if num_groups != 0:
        message = "Parameter `num_groups` has been replaced by `groups`."
        warnings.warn(message, DeprecationWarning, stacklevel=3)
    _check_groups((num_groups or None) if groups is None else groups)
    arguments = optimizer, named_parameters, compression, backward_passes_per_step
    if how == "adasum" and job.size() > 1:
        result = _with_adasum(*arguments, process_set)
    elif job.rank() in job.ranks_of(process_set.process_set_id):
        how = "avg" if how == "adasum" else how
        result = _with_reducer(*arguments, process_set, how, sparse_as_dense)
    else:
        check_arguments(*arguments)
        result = put_in_front(_Outsider, optimizer)
        result.set_backward_passes_per_step(backward_passes_per_step)
    vars(result).update(
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        sparse_as_dense=sparse_as_dense,
        process_set=process_set,
    )
    return result


def _with_reducer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None,
    compression: Any,
    passes: int,
    process_set: ProcessSet,
    op: str,
    sparse_as_dense: bool,
) -> Optimizer:
    # Only the world's follows a regroup.
    is_world = process_set.process_set_id == 0 and not _job.current().subset
    comm = None if is_world else _calls.member_of(process_set).comm
    takes_dense = not isinstance(optimizer, torch.optim.SparseAdam)
    arguments = named_parameters, compression, passes, op, sparse_as_dense and takes_dense, comm
    result = distribute(_DistributedOptimizer, optimizer, *arguments)
    result._alcoll_reducer.errors = _job.internal_errors
    # Weight decay and momentum then move an unused parameter, as they do in Horovod.
    result._alcoll_reducer.fills_unused = takes_dense
    result.register_step_pre_hook(_warn_of_second_reduction)
    return result


def _with_adasum(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None,
    compression: Any,
    passes: int,
    process_set: ProcessSet,
) -> Optimizer:
    _calls.check_adasum(process_set, [])
    names, _ = check_arguments(optimizer, named_parameters, compression, passes)
    result = put_in_front(AdasumSteps, optimizer, combining)
    result._alcoll_names, result._alcoll_compression = names, compression
    result.set_backward_passes_per_step(passes)
    return result


def _check_groups(groups: object) -> None:
    if groups is None or (isinstance(groups, int) and groups > 0):
        return
    members = [x for group in groups for x in group] if isinstance(groups, list) else [None]
    if not all(isinstance(x, Tensor) for x in members) or len(set(members)) < len(members):
        raise ValueError(
            "groups must be a positive integer, or a list of lists of parameters in which each "
            "appears at most once"
        )
