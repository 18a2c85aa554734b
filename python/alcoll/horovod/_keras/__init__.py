"""What `horovod.keras` and `horovod.tensorflow.keras` share. With Keras 3 they are one library."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from alcoll.horovod.common.basics import Average
from alcoll.horovod.common.process_sets import ProcessSet, global_process_set
from alcoll.horovod.tensorflow import _optimizer, functions, mpi_ops
from alcoll.horovod.tensorflow._optimizer import saved_passes
from alcoll.horovod.tensorflow._reducer import weights_of
from alcoll.horovod.tensorflow.compression import Compression

__all__ = [
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "load_model",
    "reducescatter",
]


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """That of `horovod.tensorflow`, with its arguments in another order."""
    how = device_dense, device_sparse, compression, sparse_as_dense, backward_passes_per_step, op
    # Horovod's Keras optimizers ignore the factor for a sum.
    factor = gradient_predivide_factor if op == Average else 1.0
    rest = average_aggregated_gradients, num_groups, groups, process_set, scale_local_gradients
    return _optimizer.DistributedOptimizer(optimizer, name, False, *how, factor, *rest)


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """`DistributedOptimizer`, which leaves the weights of `local_layers` to each rank."""
    weights = weights_of(local_layers)
    how = device_dense, device_sparse, compression, sparse_as_dense, gradient_predivide_factor, op
    optimizer = DistributedOptimizer(
        optimizer,
        name,
        *how,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    for weight in weights:
        optimizer.register_local_var(weight)
    return optimizer


def _value(result: Any) -> Any:
    """Where Horovod runs a session's op, in Keras's own session. Keras 3 has none."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        return result
    if (session := tf.compat.v1.get_default_session()) is not None:
        return session.run(result)
    with tf.compat.v1.Session() as session:
        return session.run(result)


def broadcast_global_variables(root_rank: int) -> Any:
    """Broadcasts the global variables of a TensorFlow 1 graph, in the default session."""
    return _value(functions.broadcast_global_variables(root_rank))


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = Compression.none,
) -> Any:
    """The ranks' mean, or their reduction by `op`, of anything that converts to a tensor."""
    how = compression, op, prescale_factor, postscale_factor, name
    return _value(mpi_ops.allreduce(value, average, "", "", *how))


def allgather(value: Any, name: str | None = None) -> Any:
    """Every rank's rows, in rank order."""
    return _value(mpi_ops.allgather(value, name))


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """The root's value."""
    return _value(mpi_ops.broadcast(value, root_rank, name))


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """This rank's rows of the ranks' mean or sum."""
    return _value(mpi_ops.reducescatter(value, op=op, name=name))


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Loads a model, and distributes its optimizer with the state that it was saved with.

    It makes no collective call, so one rank alone may load.
    """
    if legacy_opts:
        raise ValueError("Keras 3 has no legacy optimizers. Leave out legacy_opts.")
    objects = {each.__name__: each for each in custom_optimizers or ()} | (custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=objects)
    if getattr(model, "optimizer", None) is not None:
        passes, averages = saved_passes(model.optimizer)
        DistributedOptimizer(
            model.optimizer,
            compression=compression,
            backward_passes_per_step=passes,
            average_aggregated_gradients=averages,
        )
    return model
