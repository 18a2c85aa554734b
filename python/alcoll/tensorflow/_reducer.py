"""Combines a step's gradients across ranks, for the tape and the optimizer."""

import abc
import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import alcoll
from alcoll.tensorflow._peers import Peers

Average, Sum = "avg", "sum"

_MISSING, _SLICES, _DENSE = range(3)


class Compression(enum.Enum):
    """The dtype in which float32 and float64 gradients travel."""

    none = None
    fp16 = "float16"
    bf16 = "bfloat16"


class Reducer(abc.ABC):
    def __init__(self, peers: Peers) -> None:
        self.peers = peers

    @abc.abstractmethod
    def combine(self, gradients: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
        """The ranks' joint gradient for each source. None stays None."""

    def is_local(self, source: Any) -> bool:
        """Whether each rank has its own, whose gradient is not exchanged."""
        return False

    def divide(self, weights: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Those that the ranks share, and the local ones."""
        local = [each for each in weights if self.is_local(each)]
        return [each for each in weights if not self.is_local(each)], local

    def agree(self, gradients: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
        """Gives each gradient the same form on all ranks: None, slices or dense.

        Ranks need not trace at the same time, so a graph cannot ask. There `combine` compares.
        """
        if not tf.executing_eagerly() or not gradients:
            return list(gradients)
        agreed = list(gradients)
        shared = [at for at, source in enumerate(sources) if not self.is_local(source)]
        ours = np.array([_form(gradients[at]) for at in shared], np.int32)
        forms = np.asarray(self.peers.maximum("kinds of gradients", ours))
        for at, form in zip(shared, forms, strict=True):
            agreed[at] = _in_form(gradients[at], sources[at], form)
        return agreed


class Allreducer(Reducer):
    def __init__(
        self,
        compression: Compression,
        sparse_as_dense: bool,
        op: str,
        comm: alcoll.Communicator | None,
    ) -> None:
        if not isinstance(compression, Compression):
            raise TypeError(
                "compression must be Compression.none, Compression.fp16 or Compression.bf16, "
                f"not {compression!r}"
            )
        if op not in (Average, Sum):
            raise ValueError(f'op must be "avg" or "sum", not {op!r}')
        super().__init__(Peers(comm))
        self.compression, self.sparse_as_dense, self.op = compression, sparse_as_dense, op

    def combine(self, gradients: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
        # Keyed by position, so that ranks which lack different gradients get a mismatch.
        present = {at: self._pack(each) for at, each in enumerate(gradients) if each is not None}
        totals = self.peers.comm.allreduce(present, op=self.op) if present else {}
        return [
            None if each is None else tf.cast(totals[at], each.dtype)
            for at, each in enumerate(gradients)
        ]

    def _pack(self, gradient: Any) -> Any:
        if self.sparse_as_dense or not isinstance(gradient, tf.IndexedSlices):
            gradient = tf.convert_to_tensor(gradient)
        if self.compression.value and gradient.dtype in (tf.float32, tf.float64):
            return tf.cast(gradient, self.compression.value)
        return gradient


def _form(gradient: Any) -> int:
    if gradient is None:
        return _MISSING
    return _SLICES if isinstance(gradient, tf.IndexedSlices) else _DENSE


def _in_form(gradient: Any, source: Any, form: int) -> Any:
    if _form(gradient) == form:
        return gradient
    if gradient is not None:
        return tf.convert_to_tensor(gradient)
    if form == _DENSE:
        return tf.zeros(source.shape, source.dtype)
    values = tf.zeros([0, *source.shape[1:]], source.dtype)
    return tf.IndexedSlices(values, tf.zeros([0], tf.int32), tf.constant(list(source.shape)))
