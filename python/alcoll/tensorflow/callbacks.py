"""Keras callbacks for `model.fit` on several ranks."""

import numbers
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import alcoll
from alcoll.tensorflow import _fitting
from alcoll.tensorflow._fitting import optimizers
from alcoll.tensorflow._peers import Peers
from alcoll.tensorflow._training import broadcast_variables

__all__ = ["BroadcastGlobalVariablesCallback", "MetricAverageCallback"]

_fitting.install()


class BroadcastGlobalVariablesCallback(_fitting.Callback):
    """Gives every rank the root's weights and optimizer state before the first step."""

    def __init__(self, root_rank: int = 0, *, comm: alcoll.Communicator | None = None) -> None:
        super().__init__(Peers(comm))
        self.root_rank, self._comm = root_rank, comm

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._start()

    def _start(self) -> None:
        model = self.model
        has_weights = all(layer.built for layer in model._flatten_layers())
        built = [has_weights, *(optimizer.built for optimizer in optimizers(model))]
        # A checkpoint fills such an optimizer's other variables once they are made.
        awaits_restore = any(not each.built and int(each.iterations) for each in optimizers(model))
        state = -1 if awaits_restore else sum(is_built << at for at, is_built in enumerate(built))
        most, least = np.asarray(self._peers.maximum("built", np.array([state, -state]))) * [1, -1]
        if has_weights and most == least >= 0:
            # Optimizers that are not built yet will start from the same state everywhere.
            self._broadcast()
            return
        step = model.train_function

        # Keras would make the missing variables within the first step, and use them at once.
        def first_step(iterator: Any) -> Any:
            model.train_function = step
            _build(model, iterator.element_spec)
            self._broadcast()
            return step(iterator)

        model.train_function = first_step

    def _broadcast(self) -> None:
        # Unlike `variables`, `weights` leaves each rank its own seeds for dropout.
        state = [each for optimizer in optimizers(self.model) for each in optimizer.variables]
        broadcast_variables([*self.model.weights, *state], self.root_rank, comm=self._comm)


def _build(model: Any, batch: Any) -> None:
    """Makes the variables that a step on such a batch would, but runs no step."""
    if not model.run_eagerly:
        tf.function(model.train_step, autograph=False).get_concrete_function(batch)
        return
    # Such a model may not be fit for tracing.
    if not all(layer.built for layer in model._flatten_layers()):
        x = keras.utils.unpack_x_y_sample_weight(batch)[0]
        model(tf.nest.map_structure(_zeros, x))
    if model.optimizer is not None and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)


def _zeros(spec: Any) -> Any:
    return tf.zeros([1 if length is None else length for length in spec.shape], spec.dtype)


class MetricAverageCallback(_fitting.Callback):
    """Replaces an epoch's metrics by their means over the ranks, for all other callbacks."""

    _allows_own_weights = True

    def __init__(self, *, comm: alcoll.Communicator | None = None) -> None:
        super().__init__(Peers(comm))

    def _before_epoch_end(self, logs: dict[str, Any] | None) -> None:
        # An earlier callback would otherwise set each rank's learning rate by its own loss.
        self._average(logs)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        # Earlier callbacks may have added metrics.
        self._average(logs)

    def _average(self, logs: dict[str, Any] | None) -> None:
        if logs is None:
            return
        metrics = {
            name: np.asarray(value, np.float64)
            for name, value in logs.items()
            if isinstance(value, numbers.Real | np.ndarray | tf.Tensor)
        }
        for name, mean in self._peers.reduce(metrics, "avg").items():
            logs[name] = np.asarray(mean) if np.ndim(mean) else float(mean)
