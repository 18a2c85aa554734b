"""Finds replicas that differ, in a session's graph.

It is the sampling of `alcoll.tensorflow._replicas`, with the state in Python: a variable would
need the program to initialize it, and would change its checkpoints.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from alcoll import _native, _regroup
from alcoll.horovod.tensorflow import _errors, _routes
from alcoll.horovod.tensorflow._exchange import Exchange
from alcoll.tensorflow import _replicas

_PROBLEM = (
    "the variables differ by rank, so each rank would train another model.\nRun "
    "broadcast_global_variables(0) after the initializer, after a restore and after join(), or "
    "pass BroadcastGlobalVariablesHook(0) to the session."
)


class _State:
    def __init__(self) -> None:
        self.steps = 0
        self.first: Any = None

    def step(self, samples: Any) -> list[bool]:
        """Whether to compare. Until an update, a broadcast may still come."""
        self.first = samples if self.steps == 0 else self.first
        self.steps += 1
        has_changed = not np.array_equal(samples, self.first)
        return [self.steps > 1 and bool(_replicas.is_sampled(self.steps)), has_changed]


_states: "weakref.WeakSet[_State]" = weakref.WeakSet()


def reopen_all() -> None:
    for state in list(_states):
        state.steps = 0


_regroup.after_each(reopen_all)


def check(set_id: int | None, weights: Sequence[Any]) -> list[Any]:
    """The ops that the exchange of the weights' gradients is to wait for."""
    if not (weights := [each for each in weights if each.dtype.is_floating]):
        return []
    _states.add(state := _State())
    ours = tf.stop_gradient(_replicas.samples_of(weights))
    is_due, has_changed, _ = _errors.in_graph(state.step, [ours], [tf.bool, tf.bool])

    def verify(is_wrong: Any) -> list[Any]:
        if is_wrong:
            raise _native.MismatchError(_PROBLEM)
        return []

    def compare() -> Any:
        inputs = [tf.stack([ours, -ours]), tf.cast(tf.reshape(has_changed, ()), tf.float32)]
        found, changed = _routes.run(Exchange("allreduce", set_id, "Replicas", "max"), inputs)
        return _errors.in_graph(
            verify, [_replicas.have_drifted(found, weights) & (changed > 0)], []
        )[0]

    passed = tf.cond(tf.reshape(is_due, ()), compare, lambda: tf.zeros((), tf.int64))
    # Grappler keeps an assertion, and with it all that leads there.
    return [tf.raw_ops.Assert(condition=tf.equal(passed, 0), data=[passed])]
