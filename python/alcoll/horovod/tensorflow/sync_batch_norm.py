"""Batch normalization over all ranks' batches."""

from typing import Any

import keras
import tensorflow as tf

from alcoll.horovod.common.basics import Sum
from alcoll.horovod.tensorflow._reducer import SetPeers
from alcoll.horovod.tensorflow.mpi_ops import allreduce
from alcoll.horovod.tensorflow.util import entry
from alcoll.tensorflow._internals import out_of_date


@keras.saving.register_keras_serializable("Horovod")
class SyncBatchNormalization(keras.layers.BatchNormalization):  # type: ignore[misc]
    """While training, takes the mean and variance of all ranks' samples together."""

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused is None or fused:
            raise ValueError("SyncBatchNormalization does not support fused=True.")
        if not hasattr(keras.layers.BatchNormalization, "_moments"):
            raise out_of_date("Keras", "each rank would normalize by its own batch")
        super().__init__(**kwargs)

    @entry
    def _moments(self, inputs: Any, mask: Any) -> tuple[Any, Any]:
        mean, variance = super()._moments(inputs, mask)
        if SetPeers().size() == 1:
            return mean, variance
        if mask is None:
            count = tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), self._reduction_axes))
        else:
            count = tf.math.count_nonzero(mask)
        # In float32, a mean of squares would lose a variance that is small beside the mean.
        first, second, count = (tf.cast(x, tf.float64) for x in (mean, variance, count))
        moments = tf.stack([tf.ones_like(first), first, second + tf.square(first)])
        # An empty batch has NaN for a mean.
        totals = allreduce(tf.math.multiply_no_nan(moments, count), op=Sum)
        first, second = tf.unstack(tf.math.divide_no_nan(totals[1:], totals[0]), 2)
        spread = tf.maximum(second - tf.square(first), 0)
        return tf.cast(first, mean.dtype), tf.cast(spread, variance.dtype)
