"""Horovod's callbacks for `model.fit`."""

import math
import os
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from alcoll.horovod.common.basics import rank, size
from alcoll.horovod.tensorflow._reducer import SetPeers
from alcoll.horovod.tensorflow._reductions import on
from alcoll.horovod.tensorflow.functions import broadcast_variables
from alcoll.horovod.tensorflow.util import VariableSet
from alcoll.tensorflow import callbacks
from alcoll.tensorflow._fitting import innermost, optimizers
from alcoll.tensorflow._optimizer import slots_of
from alcoll.tensorflow._watching import is_variable

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BroadcastGlobalVariablesCallback(callbacks.BroadcastGlobalVariablesCallback):
    """Gives every rank the root's weights and optimizer state, before its first step."""

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__(root_rank)
        self._peers, self._local = SetPeers(), VariableSet()
        self.device, self.broadcast_done = device, False
        given = [] if local_variables is None else local_variables
        for variable in [given] if is_variable(given) else given:
            if not is_variable(variable):
                raise ValueError("All local variables must be of tf.Variable type.")
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Leaves it, and the optimizers' state for it, as each rank has them."""
        self._local.add(var)

    def _is_local(self, weight: Any) -> bool:
        return weight in self._local

    def _start(self) -> None:
        if not self.broadcast_done:
            super()._start()

    def _broadcast(self) -> None:
        variables = [weight for weight in self.model.weights if not self._is_local(weight)]
        for optimizer in optimizers(self.model):
            own = set(map(id, slots_of(innermost(optimizer), self._is_local)))
            variables += [each for each in optimizer.variables if id(each) not in own]
        with on(self.device):
            broadcast_variables(variables, self.root_rank)
        self.broadcast_done = True


class MetricAverageCallback(callbacks.MetricAverageCallback):
    """Replaces an epoch's metrics by their means over the ranks, for all other callbacks."""

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self._peers, self.device = SetPeers(), device


class LearningRateScheduleCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Sets the learning rate to `initial_lr * multiplier(epoch)` in a range of epochs.

    A number is the multiplier for each epoch since `start_epoch`. Without `staircase`, the rate
    changes at every step, and the epoch is a fraction.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        if initial_lr is None:
            raise ValueError("Parameter `initial_lr` is required")
        super().__init__()
        self.multiplier = (
            multiplier
            if callable(multiplier)
            else lambda epoch: multiplier ** (epoch - start_epoch)
        )
        self.initial_lr, self.start_epoch, self.end_epoch = initial_lr, start_epoch, end_epoch
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch, self.current_epoch = steps_per_epoch, 0
        self._scale = tf.function(_scale, autograph=False)

    @property
    def _optimizer(self) -> Any:
        return innermost(self.model.optimizer)

    @property
    def _rate(self) -> float:
        return float(tf.convert_to_tensor(self._optimizer.learning_rate))

    def on_train_begin(self, logs: Any = None) -> None:
        self.steps_per_epoch = self.steps_per_epoch or self.params.get("steps")
        if not (self.staircase or self.steps_per_epoch):
            raise ValueError(
                f"the length of the dataset is unknown. Pass steps_per_epoch to fit or to "
                f"{type(self).__name__}."
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        epoch: float = self.current_epoch
        is_over = self.end_epoch is not None and epoch >= self.end_epoch
        if epoch < self.start_epoch or is_over or (self.staircase and batch):
            return
        epoch += batch / (self.steps_per_epoch or 1)
        optimizer, old, new = self._optimizer, self._rate, self.initial_lr * self.multiplier(epoch)
        optimizer.learning_rate = new
        if self.momentum_correction and old and not math.isclose(new, old, rel_tol=1e-7):
            # Keras 3 traces the momentum as a constant. Scaling what it multiplies is the same.
            self._scale(_velocities(optimizer), tf.constant(float(new) / old, tf.float64))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate


def _velocities(optimizer: Any) -> list[Any]:
    """The sums of past updates that have the learning rates of their time in them."""
    has_them = isinstance(optimizer, keras.optimizers.SGD | keras.optimizers.RMSprop)
    if not (has_them and optimizer.momentum and optimizer.built):
        return []
    is_sgd = isinstance(optimizer, keras.optimizers.SGD)
    return [each.value for each in (optimizer.momentums if is_sgd else optimizer._momentums)]


def _scale(variables: list[Any], factor: Any) -> None:
    for variable in variables:
        variable.assign(variable * tf.cast(factor, variable.dtype))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate evenly from `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            # By the end of the step, so that the last one has the whole rate.
            progress = (epoch + 1 / (self.steps_per_epoch or 1)) / warmup_epochs
            return (1 + (size() - 1) * progress) / size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate:g}.")


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """Saves the best model so far to its `filepath`, which the program must set before `fit`."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        # Keras 3 wants a path at once.
        suffix = ".weights.h5" if save_weights_only else ".keras"
        super().__init__(suffix, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath = None

    def on_train_begin(self, logs: Any = None) -> None:
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint has no file. Set its `filepath` before fit.")
        self.filepath = os.fspath(self.filepath)
        super().on_train_begin(logs)
