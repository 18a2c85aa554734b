"""Combines a step's gradients as Horovod's tape and optimizers do."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from alcoll._native import is_newcomer
from alcoll.horovod import _job
from alcoll.horovod.common.basics import Average, op_name
from alcoll.horovod.common.process_sets import ProcessSet, global_process_set
from alcoll.horovod.tensorflow import _drift, _places, _routes, _sessions
from alcoll.horovod.tensorflow._exchange import Exchange
from alcoll.horovod.tensorflow._reductions import Reduction, on
from alcoll.horovod.tensorflow.util import VariableSet, unwrapped
from alcoll.tensorflow._peers import Peers
from alcoll.tensorflow._reducer import Reducer


class SetPeers(Peers):
    """The ranks of a process set. Their calls are allreduces, for which a joined rank stands in."""

    # Elastic programs fit for one step, to make the variables that their State then broadcasts.
    steps_apart = 2

    def __init__(self, process_set: ProcessSet = global_process_set) -> None:
        super().__init__()
        self.process_set = process_set

    @property
    def key(self) -> Hashable:
        return "process set", self.process_set.process_set_id

    def size(self) -> int:
        """A rank outside the set trains alone, and so does a newcomer until it is admitted."""
        job = _job.current()
        ranks = job.ranks_of(self.process_set.process_set_id)
        return len(ranks) if not is_newcomer() and job.rank() in ranks else 1

    def reduce(self, x: dict[str, Any], op: str) -> dict[str, Any]:
        if not x or self.size() == 1:
            return x
        labels = sorted(x)
        exchange = Exchange(
            "allreduce", self.process_set.process_set_id, op=op, note=", ".join(labels)
        )
        with on("CPU" if isinstance(x[labels[0]], np.ndarray) else None):
            inputs = [tf.convert_to_tensor(x[label]) for label in labels]
        return dict(zip(labels, _routes.run(exchange, inputs), strict=True))


class SetReducer(Reducer):
    def __init__(
        self,
        *,
        compression: Any,
        sparse_as_dense: bool,
        op: int,
        predivide: float,
        process_set: ProcessSet,
        scales_local: bool,
        devices: tuple[str, str],
    ) -> None:
        if predivide != 1 and op != Average:
            raise ValueError("gradient_predivide_factor not supported with op != Average")
        super().__init__(SetPeers(process_set))
        self.local = VariableSet()
        # Whether the program gives it gradients, which a tape may then have reduced.
        self.may_follow_tape = False
        self._process_set, self._op, self._compression = process_set, op_name(op), compression
        self._sparse_as_dense, self._scales_local = sparse_as_dense, scales_local
        self._predivide, self._devices = predivide, devices

    def is_local(self, source: Any) -> bool:
        return source in self.local

    def combine(self, gradients: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
        results, set_id = list(gradients), self._process_set.process_set_id
        present = [at for at, each in enumerate(results) if each is not None]
        # Horovod's optimizers reduce only what they derive, and so not what its tape has reduced.
        if all(getattr(results[at], "_alcoll_combined", None) == self.peers.key for at in present):
            # The tape's are used up, so the next may be a rank's own.
            for at in present:
                vars(unwrapped(sources[at])).pop("_alcoll_taped", None)
            return results
        if self.may_follow_tape:
            self._refuse_second_reduction([sources[at] for at in present])
        shared = [at for at in present if not self.is_local(sources[at])]
        if self._sparse_as_dense:
            for at in shared:
                results[at] = tf.convert_to_tensor(results[at])
        if shared and self._has_others():
            # Ranks that lack different gradients must get a mismatch.
            missing = [at for at, each in enumerate(results) if each is None]
            note = f"gradients but for {missing}" if missing else "gradients"
            weights = [sources[at] for at in shared if isinstance(sources[at], tf.Variable)]
            # Adasum's optimizer lets the ranks' weights part.
            is_checked = _sessions.is_building() and self._op != "adasum"
            with tf.control_dependencies(_drift.check(set_id, weights) if is_checked else []):
                reduced = self._reduce([results[at] for at in shared], note)
            for at, result in zip(shared, reduced, strict=True):
                results[at] = result
        for at in sorted({*present} - {*shared}) if self._scales_local else ():
            results[at] = _divided(results[at], _places.size(set_id))
        return results

    def mark(self, gradients: Sequence[Any], sources: Sequence[Any]) -> None:
        """Has an optimizer take them as they are, and be wary of others for those variables."""
        for gradient in gradients:
            if gradient is not None:
                gradient._alcoll_combined = self.peers.key
        for source in map(unwrapped, sources):
            if isinstance(source, tf.Variable):
                source._alcoll_taped = self.peers.key

    def _refuse_second_reduction(self, sources: Sequence[Any]) -> None:
        """A mean of means is that mean, but a sum or a division would be made twice."""
        for source in sources if self.peers.size() > 1 else ():
            would_change = self._scales_local if self.is_local(source) else self._op == "sum"
            if would_change and getattr(unwrapped(source), "_alcoll_taped", None) == self.peers.key:
                raise ValueError(
                    f"a DistributedGradientTape reduces the gradients of {source.name}, and this "
                    "DistributedOptimizer would sum or scale them a second time, since they were "
                    "changed or accumulated in between. Wrap only one of the two."
                )

    def _has_others(self) -> bool:
        if _sessions.is_building():
            # The graph stays while ranks come and go.
            return self._process_set.process_set_id == 0 or bool(self._process_set.included())
        return self.peers.size() > 1

    def _reduce(self, gradients: list[Any], note: str) -> list[Any]:
        name = "DistributedGradients" if _sessions.is_building() else None
        exchange = Exchange(
            "allreduce", self._process_set.process_set_id, name, self._op, note=note
        )
        # Slices are gathered, and have no sum that could overflow.
        has_slices = any(isinstance(each, tf.IndexedSlices) for each in gradients)
        factor = 1.0 if has_slices else self._predivide
        return Reduction(exchange, self._compression, 1 / factor, factor, *self._devices).of(
            gradients
        )


def _divided(gradient: Any, size: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = _divided(gradient.values, size)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return gradient / tf.cast(size, gradient.dtype)


def check_groups(groups: Any, num_groups: int = 0) -> None:
    """They have no further effect, since all gradients go in one call."""
    if num_groups:
        message = "Parameter `num_groups` has been replaced by `groups`."
        warnings.warn(message, DeprecationWarning, stacklevel=3)
        groups = num_groups if groups is None else groups
    if not (groups is None or isinstance(groups, list) or groups > 0):
        raise ValueError(f"groups must be a positive integer or lists of variables, not {groups!r}")


def weights_of(local_layers: Any) -> list[Any]:
    """The trainable ones of a layer, of several or of None."""
    import keras

    layers = [local_layers] if isinstance(local_layers, keras.Layer) else list(local_layers or ())
    if not all(isinstance(layer, keras.Layer) for layer in layers):
        raise ValueError("All local layers must be of tf.keras.layers.Layer type.")
    return [weight for layer in layers for weight in layer.trainable_weights]
