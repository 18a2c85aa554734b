"""Collectives of objects, and of a model's variables."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from alcoll._native import is_newcomer
from alcoll.horovod import _job, _objects
from alcoll.horovod.common.process_sets import ProcessSet, global_process_set
from alcoll.horovod.tensorflow import _errors, _sessions
from alcoll.horovod.tensorflow._exchange import Exchange
from alcoll.horovod.tensorflow.mpi_ops import broadcast_
from alcoll.horovod.tensorflow.util import entry

__all__ = [
    "allgather_object",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
]


@entry
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Assigns the root's values, in one call. In a session's graph it gives the op that does so."""
    # Keras 3 lists these among a model's variables. Copies would give all ranks the same dropout.
    shared = [each for each in variables if getattr(each, "name", None) != "seed_generator_state"]
    # A newcomer gets them from its State, once it is admitted.
    is_skipped = is_newcomer() and not _sessions.is_building()
    values = [] if is_skipped else broadcast_(shared, root_rank, None, process_set)
    return tf.group(*values) if _sessions.is_building() else None


@entry
def broadcast_global_variables(root_rank: int) -> Any:
    """The op that broadcasts all global variables of a TensorFlow 1 graph."""
    if tf.executing_eagerly():
        raise RuntimeError(
            "hvd.broadcast_global_variables() does not support eager execution, which lists no "
            "variables. Pass the model's and the optimizer's to hvd.broadcast_variables()."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


def _at_once(call: Callable[[_job.Member], Any], process_set: ProcessSet) -> Any:
    with tf.init_scope():
        return _errors.now(lambda: call(_job.member(process_set.process_set_id)))


@entry
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The root's object, through cloudpickle. The call is made at once, and needs no session."""
    root_in = Exchange("broadcast", process_set.process_set_id, root_rank=root_rank).root_in
    return _at_once(
        lambda member: _objects.broadcast(member, obj, root_in(member) or 0, name), process_set
    )


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """A function that broadcasts its argument, and adds nothing to a graph."""
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


@entry
def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Every rank's object, through cloudpickle. The call is made at once, and needs no session."""
    return list(_at_once(lambda member: _objects.allgather(member, obj, name), process_set))
