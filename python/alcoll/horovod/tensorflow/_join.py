"""Horovod's `join`, and what it does to the replicas that have missed updates."""

import tensorflow as tf

from alcoll.horovod import _job, _objects
from alcoll.horovod.tensorflow import _drift
from alcoll.horovod.tensorflow._exchange import TENSORS, Exchange
from alcoll.horovod.tensorflow.util import unwrapped
from alcoll.tensorflow import _replicas


def join(may_assign: bool) -> int:
    """A running graph may be reading the variables, so it cannot have them assigned."""
    last = _job.join(TENSORS)
    if may_assign:
        _catch_up(last)
    if tf.compat.v1.executing_eagerly_outside_functions():
        _replicas.reopen_all()
    _drift.reopen_all()
    return last


def _catch_up(root: int) -> None:
    """What this cannot mend, as on a rank that has built nothing, is left to their check."""
    member = _job.member(0)
    variables = list(map(unwrapped, _replicas.variables_of(("process set", 0))))
    kinds = [(each.dtype.name, each.shape.as_list()) for each in variables]
    cards = _objects.allgather(member, (member.negotiator.calls_stood_in, kinds), "join")
    if variables and any(calls for calls, _ in cards) and all(each == kinds for _, each in cards):
        exchange = Exchange("broadcast", 0, "join", root_rank=root)
        values = exchange.call(*(tf.stop_gradient(each) for each in variables))
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
