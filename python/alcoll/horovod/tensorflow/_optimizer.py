"""`DistributedOptimizer`, for the optimizers of Keras and of `tf.compat.v1`."""

import functools
from typing import Any

import tensorflow as tf

from alcoll.horovod.common.basics import Adasum, Average, Sum
from alcoll.horovod.common.process_sets import ProcessSet, global_process_set
from alcoll.horovod.tensorflow import _sessions, _v1
from alcoll.horovod.tensorflow._reducer import SetReducer, check_groups
from alcoll.horovod.tensorflow.compression import Compression
from alcoll.horovod.tensorflow.util import entry
from alcoll.tensorflow._optimizer import distribute

# Keras saves the number of passes, but only an optimizer's name can say that they are Horovod's,
# and whether they are averaged. Saved models hold these words.
_SUFFIXES = {False: "_summing_passes", True: "_averaging_passes"}


@entry
def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """An optimizer that applies the mean of the ranks' gradients, or their reduction by `op`.

    With `backward_passes_per_step`, it updates once in that many steps, by the sum of their
    gradients or, with `average_aggregated_gradients`, by their mean.
    """
    check_groups(groups, num_groups)
    if op == Adasum and average_aggregated_gradients:
        raise ValueError("Adasum does not support average_aggregated_gradients == True")
    reducer = SetReducer(
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=op,
        predivide=gradient_predivide_factor,
        process_set=process_set,
        scales_local=scale_local_gradients,
        devices=(device_dense, device_sparse),
    )
    passes, averages = backward_passes_per_step, average_aggregated_gradients
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        if op not in (Average, Sum):
            raise ValueError("a Keras optimizer takes only the ops Average and Sum")
        return _of_keras(optimizer, name, reducer, passes, averages)
    if op != Adasum:
        return _v1.GradientOptimizer(
            optimizer, name, use_locking, reducer, passes, averages=averages
        )
    if process_set.process_set_id != 0:
        raise NotImplementedError("Adasum takes only the global process set")
    return _v1.AdasumOptimizer(optimizer, name, use_locking, reducer, passes)


def _of_keras(
    optimizer: Any, name: str | None, reducer: SetReducer, passes: int, averages: bool
) -> Any:
    import keras

    from alcoll.tensorflow._fitting import innermost

    if _sessions.is_building():
        raise ValueError(
            "Keras 3 does not train in TensorFlow 1's sessions. Use an optimizer of "
            "tf.compat.v1.train, or leave eager execution on."
        )
    if isinstance(optimizer, keras.optimizers.Optimizer):
        inner = innermost(optimizer)
        lacks_sums = inner.built and passes not in (1, inner.gradient_accumulation_steps)
        had_passes = saved_passes(optimizer)[0]
        if hasattr(inner, "_alcoll") or lacks_sums or had_passes not in (1, passes):
            # Horovod always starts from the config. This one cannot be changed in place.
            optimizer = type(optimizer).from_config(optimizer.get_config())
            if had_passes > 1:
                innermost(optimizer).gradient_accumulation_steps = None
    reducer.may_follow_tape = True
    distribute(optimizer, name, reducer, passes, averages)
    inner = innermost(optimizer)
    plain = inner.name.removesuffix(_SUFFIXES[False]).removesuffix(_SUFFIXES[True])
    inner.name = plain + (_SUFFIXES[bool(averages)] if passes > 1 else "")
    vars(optimizer)["register_local_var"] = reducer.local.add
    if passes > 1:
        _count_passes(keras.optimizers.Optimizer)
        vars(inner)["_alcoll_counts_passes"] = True
    return optimizer


def saved_passes(optimizer: Any) -> tuple[int, bool]:
    """The `backward_passes_per_step` and `average_aggregated_gradients` that it was saved with."""
    from alcoll.tensorflow._fitting import innermost

    inner = innermost(optimizer)
    for averages, suffix in _SUFFIXES.items():
        if inner.name.endswith(suffix):
            return inner.gradient_accumulation_steps or 1, averages
    return 1, False


@functools.cache
def _count_passes(base: Any) -> None:
    """Horovod's `iterations`, which Adam reads, counts passes. Keras's counts updates."""
    original = getattr(base, "iterations", None)
    if isinstance(original, property):

        def iterations(self: Any) -> Any:
            is_ours = "_alcoll_counts_passes" in vars(self)
            return self._iterations if is_ours else original.__get__(self)

        base.iterations = property(iterations)
