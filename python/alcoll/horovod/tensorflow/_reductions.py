"""Reductions of lists of tensors, with compression, scale factors and `IndexedSlices`."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from alcoll.horovod import _job
from alcoll.horovod.tensorflow import _errors, _places
from alcoll.horovod.tensorflow._exchange import Exchange
from alcoll.horovod.tensorflow._gradients import differentiably
from alcoll.horovod.tensorflow.compression import Compression
from alcoll.tensorflow._watching import has_gradient


def on(device: Any) -> Any:
    return tf.device(device) if device else contextlib.nullcontext()


class Reduction(NamedTuple):
    exchange: Exchange
    compression: Any = Compression.none
    prescale: float = 1.0
    postscale: float = 1.0
    device_dense: str = ""
    device_sparse: str = ""

    def of(self, tensors: Sequence[Any]) -> list[Any]:
        results = list(tensors)
        sparse = [at for at, x in enumerate(results) if isinstance(x, tf.IndexedSlices)]
        dense = [at for at, x in enumerate(results) if not isinstance(x, tf.IndexedSlices)]
        for places, reduce in ((sparse, self.of_slices), (dense, self.of_dense)):
            reduced = reduce([results[at] for at in places]) if places else []
            for at, result in zip(places, reduced, strict=True):
                results[at] = result
        return results

    def of_dense(self, tensors: Sequence[Any]) -> list[Any]:
        exchange, postscale = self.exchange, self.postscale
        with on(self.device_dense):
            packed = [self.compression.compress(tf.convert_to_tensor(x)) for x in tensors]
            inputs = [x for x, _ in packed]
            dtypes = [x.dtype for x in inputs]
            _errors.now(_check, exchange, dtypes)
            divisor = None
            if (self.prescale, postscale) != (1, 1):
                factors = f"prescale_factor={self.prescale:g}, postscale_factor={postscale:g}"
                exchange = exchange._replace(note=f"{exchange.note} {factors}".strip())
                inputs = [_scaled(x, self.prescale, x.dtype) for x in inputs]
                if exchange.op == "avg" and not any(map(has_gradient, inputs)):
                    # A mean of integers is truncated once, at the end.
                    exchange, divisor = exchange._replace(op="sum"), _places.size(exchange.set_id)
                    inputs = [tf.cast(x, tf.int64) for x in inputs]
            results = differentiably(exchange, inputs)
            return [
                self.compression.decompress(_scaled(y, postscale, dtype, divisor), context)
                for y, dtype, (_, context) in zip(results, dtypes, packed, strict=True)
            ]

    def of_slices(self, slices: Sequence[Any]) -> list[Any]:
        """All ranks' slices side by side are their sum, since repeated indices add up."""
        exchange = self.exchange
        if exchange.op not in ("avg", "sum") or (self.prescale, self.postscale) != (1, 1):
            raise NotImplementedError(
                "IndexedSlices take only the ops Average and Sum, and no scale factors. Make them "
                "dense, with tf.convert_to_tensor or sparse_as_dense=True."
            )
        note = f"{exchange.note} slices, op={exchange.op}".strip()
        gather = exchange._replace(kind="allgather", op=None, note=note)
        with on(self.device_sparse):
            # On a GPU, int32 indices would lie in other memory than their values.
            parts = [y for x in slices for y in (x.values, tf.cast(x.indices, tf.int64))]
            parts = differentiably(gather, list(map(tf.convert_to_tensor, parts)))
            results = []
            for x, values, indices in zip(slices, parts[::2], parts[1::2], strict=True):
                if exchange.op == "avg":
                    values /= tf.cast(_places.size(exchange.set_id), values.dtype)
                indices = tf.cast(indices, x.indices.dtype)
                results.append(tf.IndexedSlices(values, indices, x.dense_shape))
        return results


def _check(exchange: Exchange, dtypes: Sequence[Any]) -> None:
    for dtype in dtypes:
        if not (dtype.is_floating or dtype.is_integer or dtype.is_complex):
            raise TypeError(f"a reduction takes numbers, not {dtype.name}. Cast the tensor.")
    if exchange.kind == "reduce_scatter" and exchange.op not in ("avg", "sum"):
        raise ValueError("reducescatter takes only the ops Average and Sum")
    if exchange.op != "adasum":
        return
    if not all(dtype.is_floating for dtype in dtypes):
        raise TypeError("Adasum takes only floating-point tensors")
    size = _job.current().size()
    if exchange.set_id != 0 or size & (size - 1):
        raise NotImplementedError("Adasum needs the global process set, with a power of 2 ranks")


def _scaled(x: Any, factor: float, dtype: Any, divisor: Any = None) -> Any:
    """Integers are truncated, and a 16-bit factor would lose too much."""
    if factor == 1 and divisor is None:
        return x
    if dtype.is_integer or dtype.size < 4:
        x = tf.cast(x, tf.float64 if dtype.is_integer else tf.float32)
    x *= factor
    return tf.cast(x if divisor is None else x / tf.cast(divisor, x.dtype), dtype)
