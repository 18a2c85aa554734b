"""Counts a communicator's calls in graphs and under tapes, so that a backward pass can say
which of them it has reached.
"""

from typing import Any

import tensorflow as tf

from alcoll import _native
from alcoll.tensorflow import _order

_variables: dict[str, Any] = {}


def advance(comm: _native.Communicator) -> None:
    # Only differences matter, so eager calls need no count before the first `read`.
    if not tf.executing_eagerly() or (_variables and _key(comm) in _variables):
        tf.raw_ops.AssignAddVariableOp(resource=_handle(comm), value=tf.constant(1, tf.int64))


def read(comm: _native.Communicator) -> Any:
    return tf.raw_ops.ReadVariableOp(resource=_handle(comm), dtype=tf.int64)


def _key(comm: _native.Communicator) -> str:
    """The name, by which a graph finds a communicator. Each world uses the same ones again."""
    return _native.describe(comm, "barrier", "").rpartition(" ")[2]


def _handle(comm: _native.Communicator) -> Any:
    if (key := _key(comm)) not in _variables:
        _variables[key] = _order.ordered_variable("alcoll_count")
    return _variables[key].handle
