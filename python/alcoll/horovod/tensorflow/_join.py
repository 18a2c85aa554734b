"""Horovod's `join`, and what it does to the replicas that have missed updates."""

import warnings

import tensorflow as tf

from alcoll.horovod import _job, _objects
from alcoll.horovod.tensorflow import _drift, _routes
from alcoll.horovod.tensorflow._exchange import Exchange, Tensors
from alcoll.horovod.tensorflow._reducer import SetPeers
from alcoll.horovod.tensorflow.util import unwrapped
from alcoll.tensorflow import _replicas


def join(may_assign: bool) -> int:
    """A running graph may be reading the variables, so it cannot have them assigned."""
    tensors = Tensors()
    last = _job.join(tensors)
    # Programs also use it as a barrier, as after a restore on one rank. That changes nothing.
    cards = _objects.allgather(_job.member(0), (tensors.has_stood_in, may_assign), "join")
    if any(has_stood_in for has_stood_in, _ in cards) and all(may for _, may in cards):
        _catch_up(last)
    if tf.compat.v1.executing_eagerly_outside_functions():
        _replicas.reopen_all()
    _drift.reopen_all()
    return last


def _catch_up(root: int) -> None:
    member = _job.member(0)
    variables = list(map(unwrapped, _replicas.variables_of(SetPeers().key)))
    kinds = [(each.dtype.name, each.shape.as_list()) for each in variables]
    if any(theirs != kinds for theirs in _objects.allgather(member, kinds, "join")):
        warnings.warn(
            "after join(), the ranks that joined early have stale weights, since not all ranks "
            "have trained the same models. Call broadcast_variables with the rank that it gives.",
            stacklevel=2,
        )
    elif variables:
        values = _routes.run(
            Exchange("broadcast", 0, "join", root_rank=root),
            list(map(tf.convert_to_tensor, variables)),
        )
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
