"""What happens around the callbacks of every `fit`, with or without alcoll's own.

It wraps public methods of `CallbackList`. Without them, replicas that start different and steps
that combine nothing are still found, a step or an epoch later.
"""

import functools
import math
import weakref
from typing import Any

import keras
import numpy as np

import alcoll
from alcoll.tensorflow import _replicas
from alcoll.tensorflow._checksum import checksum
from alcoll.tensorflow._peers import Peers

_REMEDY = (
    "A model that is loaded, or compiled again, has a plain optimizer: call "
    "DistributedOptimizer(model.optimizer) before fit."
)

# Each model that has been fitted with a distributed optimizer, and that optimizer's hooks.
_distributed: "weakref.WeakKeyDictionary[Any, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


def optimizers(model: Any) -> list[Any]:
    """A model with its own `train_step` may have several."""
    attributes = (value for _, value in sorted(vars(model).items()))
    return [value for value in attributes if isinstance(value, keras.optimizers.Optimizer)]


def innermost(optimizer: Any) -> Any:
    is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaled else optimizer


def _reduces_nothing(model: Any) -> bool:
    """Whether `fit` is about to run Keras's own step with one of Keras's own optimizers."""
    optimizer = innermost(getattr(model, "optimizer", None))
    return (
        getattr(model, "train_function", None) is not None
        and getattr(model.train_step, "__func__", None) is keras.Model.train_step
        and type(optimizer).__module__.startswith("keras.")
        and getattr(optimizer.apply, "__func__", None) is keras.optimizers.Optimizer.apply
        and bool(model.trainable_weights or not model.built)
    )


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """One that means the ranks train one model, and so checks that their steps are combined."""

    # Whether a model may combine the gradients of some weights, and keep others to each rank.
    _allows_own_weights = False

    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self._peers = peers
        self._is_settled, self._last = False, None

    def on_train_begin(self, logs: Any = None) -> None:
        self._is_settled, self._last = False, None
        if self._peers.size() > 1 and _reduces_nothing(self.model):
            raise alcoll.Error(
                f"fit has {type(self).__name__}, but the model's optimizer is not distributed, so "
                f"each rank would train its own model. {_REMEDY}"
            )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._check_weights()

    def _before_epoch_end(self, logs: Any) -> None:
        """Runs before any callback's `on_epoch_end`."""

    def _is_local(self, weight: Any) -> bool:
        """Whether the program has said that each rank has its own."""
        return False

    def _check_weights(self) -> None:
        """A custom step may combine gradients in any way, so only its outcome can tell."""
        if self._is_settled or self.model is None:
            return
        weights = self.model.trainable_weights
        in_use = [each for each in _replicas.of_model(weights) if each.is_in_use]
        checked = {id(weight) for each in in_use for weight in each.weights + each.local}
        weights = [each for each in weights if id(each) not in checked and not self._is_local(each)]
        if not weights or (checked and self._allows_own_weights):
            self._is_settled = True
            return
        current = checksum(weights)
        has_stepped = self._last is not None and bool(current != self._last)
        differ, has_stepped = _replicas.compare(self._peers, current, has_stepped)
        if differ:
            raise alcoll.MismatchError(
                f"fit has {type(self).__name__}, but the ranks' weights differ after a step, so "
                "each would train its own model.\nUse DistributedOptimizer or, in train_step, "
                f"DistributedGradientTape. {_REMEDY}"
            )
        self._is_settled, self._last = bool(has_stepped), current


def _fitted(callbacks: Any) -> Any:
    """The model, if `fit` drives the callbacks. A loop that does so may run them on one rank."""
    model, params = getattr(callbacks, "model", None), getattr(callbacks, "params", None) or {}
    is_fit = getattr(model, "train_function", None) is not None and "steps" in params
    return model if is_fit else None


def _begin(callbacks: Any) -> None:
    callbacks._alcoll_steps, callbacks._alcoll_is_new_epoch = 0, False
    if (model := _fitted(callbacks)) is None:
        return
    # Since the last fit, some ranks may have loaded other weights. Frozen ones may be another
    # model's, as under a probe that one rank fits.
    for replicas in _replicas.of_model(model.trainable_weights):
        replicas.reopen()
    hooks = getattr(innermost(model.optimizer), "_alcoll", None)
    if hooks is None:
        if model in _distributed and _reduces_nothing(model):
            raise alcoll.Error(
                "this model was fitted with a distributed optimizer and now has a plain one, so "
                f"each rank would train its own model. {_REMEDY} To go on alone, fit a copy."
            )
    elif hooks.replicas.peers.size() > 1:
        _distributed[model] = weakref.ref(hooks)


def _has_plain_step(model: Any) -> bool:
    """True once for a model whose step may be from before its optimizer was distributed."""
    hooks = getattr(innermost(getattr(model, "optimizer", None)), "_alcoll", None)
    if hooks is None or not hooks.was_built or model in hooks.retraced:
        return False
    hooks.retraced.add(model)
    return True


def _after_step(callbacks: Any) -> None:
    steps = callbacks._alcoll_steps = getattr(callbacks, "_alcoll_steps", 0) + 1
    if (model := _fitted(callbacks)) is not None:
        # A model's weights take long to list.
        for replicas in _replicas.of_model(model.weights) if steps <= 2 else ():
            if steps == replicas.peers.steps_apart:
                replicas.insist()
        hooks = getattr(innermost(getattr(model, "optimizer", None)), "_alcoll", None)
        if hooks is not None and steps == hooks.replicas.peers.steps_apart:
            _check_frozen_layers(model, hooks.replicas, _ours(callbacks))
        if steps > 1 and getattr(callbacks, "_alcoll_is_new_epoch", False):
            callbacks._alcoll_is_new_epoch = False
            _check_learning_rates(model)
    # The first steps may change no weight, as with accumulation.
    if steps.bit_count() == 1:
        for callback in _ours(callbacks):
            callback._check_weights()


def _check_frozen_layers(model: Any, replicas: _replicas.Replicas, ours: list[Callback]) -> None:
    """No optimizer sees these, as when only the root has loaded a pretrained part."""
    if set(map(id, model.trainable_weights)) - set(map(id, replicas.weights)):
        return
    layers = list(model._flatten_layers())
    # Each rank gathers its own statistics, which may have been frozen since.
    norms = [each for each in layers if isinstance(each, keras.layers.BatchNormalization)]
    own = {id(weight) for layer in norms for weight in layer.weights}
    frozen = {id(weight) for layer in layers if not layer.trainable for weight in layer.weights}
    frozen -= own
    weights = [weight for weight in model.weights if id(weight) in frozen]
    weights = [weight for weight in weights if not any(each._is_local(weight) for each in ours)]
    if _replicas.compare(replicas.peers, checksum(weights), False)[0]:
        raise alcoll.MismatchError(_replicas.PROBLEM)


def _check_learning_rates(model: Any) -> None:
    """Callbacks change them between epochs, long after the replicas were compared."""
    for optimizer in map(innermost, optimizers(model)):
        if not hasattr(optimizer, "_alcoll") or not hasattr(optimizer, "learning_rate"):
            continue
        rate = float(keras.ops.convert_to_numpy(optimizer.learning_rate))
        peers = optimizer._alcoll.replicas.peers
        rates = np.asarray(peers.maximum("learning rate", np.array([rate, -rate]))) * [1, -1]
        # Devices may round a schedule differently.
        if not math.isclose(min(rates), max(rates), rel_tol=1e-4):
            raise alcoll.MismatchError(
                f"the ranks' learning rates differ, from {min(rates):g} to {max(rates):g}, so each "
                "would train its own model.\nGive all ranks the callbacks that change it, and add "
                "callbacks.MetricAverageCallback() for those that read metrics."
            )


def _ours(callbacks: Any) -> list[Callback]:
    return [each for each in callbacks.callbacks if isinstance(each, Callback)]


@functools.cache
def install() -> None:
    """A callback of ours with `on_train_batch_end` would make Keras wait for every step's logs."""
    if keras.backend.backend() != "tensorflow":
        return
    every = keras.callbacks.CallbackList
    begin, end_step, end_epoch = every.on_train_begin, every.on_train_batch_end, every.on_epoch_end

    @functools.wraps(begin)
    def on_train_begin(self: Any, *others: Any, **options: Any) -> None:
        _begin(self)
        begin(self, *others, **options)

    @functools.wraps(end_step)
    def on_train_batch_end(self: Any, *others: Any, **options: Any) -> None:
        # A callback may broadcast here.
        end_step(self, *others, **options)
        _after_step(self)

    @functools.wraps(end_epoch)
    def on_epoch_end(self: Any, epoch: int, logs: Any = None) -> None:
        for callback in _ours(self):
            callback._before_epoch_end(logs)
        end_epoch(self, epoch, logs)
        self._alcoll_is_new_epoch = True

    make = keras.Model.make_train_function

    @functools.wraps(make)
    def make_train_function(self: Any, force: bool = False) -> Any:
        return make(self, force=_has_plain_step(self) or force)

    keras.Model.make_train_function = make_train_function
    every.on_train_begin, every.on_train_batch_end = on_train_begin, on_train_batch_end
    every.on_epoch_end = on_epoch_end
