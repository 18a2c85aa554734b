"""How Keras's and TensorFlow's objects are saved. Nothing here imports either.

Keras makes variables at first use. So a receiver may lack some that were saved, and builds them;
and a rank may have some that are newer than the commit, and gives them initial values again.
"""

import sys
from collections.abc import Iterator
from typing import Any

from alcoll._adapters.protocol import is_a, is_keras_variable
from alcoll.elastic._nodes import Constant, Node, Parts, Unfit


def kind_of(x: Any) -> type[Node] | None:
    if is_keras_variable(x):
        return KerasVariable
    if is_a(x, "keras", "Layer"):
        return Layer
    if is_a(x, "keras", "Optimizer"):
        return Optimizer
    if is_a(x, "tensorflow", "Variable"):
        return Variable
    if is_a(x, "tensorflow", "Tensor"):
        if not hasattr(x, "numpy"):
            raise Unfit("it belongs to a graph. Set the State's attributes outside tf.function")
        return Constant
    return Module if is_a(x, "tensorflow", "Module") or is_a(x, "keras", "Metric") else None


class Variable(Node):
    """TensorFlow's, which copies its memory at the next write."""

    def save(self, x: Any) -> Parts:
        self._value, self._is_trainable = x.read_value(), x.trainable
        return super().save(x)

    def adopt(self, x: Any) -> None:
        if x.dtype == self._value.dtype and x.shape.is_compatible_with(self._value.shape):
            self.origin = x

    def restore(self, parts: Parts) -> Any:
        if self.origin is None:
            self.origin = sys.modules["tensorflow"].Variable(self._value, self._is_trainable)
        else:
            self.origin.assign(self._value)
        return self.origin


class KerasVariable(Node):
    def save(self, x: Any) -> Parts:
        self._layout, self._is_trainable = (tuple(x.shape), x.dtype), x.trainable
        return super().save(x)

    def parts(self, x: Any) -> Parts:
        return {"value": x.value}

    def adopt(self, x: Any) -> None:
        if (tuple(x.shape), x.dtype) == self._layout:
            self.origin = x

    def restore(self, parts: Parts) -> Any:
        if self.origin is None:
            shape, dtype = self._layout
            self.origin = sys.modules["keras"].Variable(
                "zeros", shape, dtype, trainable=self._is_trainable
            )
        if parts["value"] is not self.origin.value:
            self.origin.assign(parts["value"])
        return self.origin


class Module(Node):
    """A `tf.Module` or another owner of variables. Their keys in its parts are tuples."""

    is_fixed = True

    def variables(self, x: Any) -> Parts:
        return {(number,): each for number, each in enumerate(x.variables)}

    def parts(self, x: Any) -> Parts:
        return self.variables(x)

    def renewed(self, x: Any) -> Any:
        """A copy of `x` with initial values."""
        raise NotImplementedError("only Keras can make them anew")

    def restore(self, parts: Parts) -> Any:
        x = self.origin
        ours = self.variables(x)
        if any(ours.get(key) is not part for key, part in parts.items() if type(key) is tuple):
            raise Unfit(
                f"this {type(x).__name__} lacks some of the saved variables, or they differ in "
                "shape or dtype. Make and build it alike on all ranks"
            )
        if newer := ours.keys() - parts.keys():
            try:
                initial = self.variables(self.renewed(x))
                for key in newer:
                    ours[key].assign(initial[key])
            except Exception as error:
                raise Unfit(
                    f"this {type(x).__name__} has made variables since the commit, whose initial "
                    f"values are gone ({error!r}). Build it before the first commit"
                ) from error
        return x


def _weights(layer: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """By their places, which stay the same as other layers are built. Seeds are left out."""
    for number, weight in enumerate([*layer._trainable_variables, *layer._non_trainable_variables]):
        yield (*path, number), weight
    # Building a Sequential puts one in front.
    first = sys.modules["keras"].layers.InputLayer
    inner = (each for each in layer._layers if not isinstance(each, first))
    for number, each in enumerate(inner):
        yield from _weights(each, (*path, number))


class Layer(Module):
    """With the optimizers that it was compiled with."""

    def save(self, x: Any) -> Parts:
        self._build = x.get_build_config()
        return super().save(x)

    def variables(self, x: Any) -> Parts:
        return dict(_weights(x))

    def parts(self, x: Any) -> Parts:
        optimizers = {name: it for name, it in vars(x).items() if is_a(it, "keras", "Optimizer")}
        return self.variables(x) | optimizers

    def adopt(self, x: Any) -> None:
        if self._build and self.children.keys() - self.parts(x).keys():
            x.build_from_config(self._build)
        super().adopt(x)

    def renewed(self, x: Any) -> Any:
        copy = type(x).from_config(x.get_config())
        if len(copy.weights) < len(x.weights):
            copy.build_from_config(x.get_build_config())
        return copy


class Optimizer(Module):
    adopts_last = True

    def save(self, x: Any) -> Parts:
        self._is_built = x.built
        return super().save(x)

    def variables(self, x: Any) -> Parts:
        inner = set(map(id, x.inner_optimizer.variables)) if _is_scaled(x) else ()
        own = (each for each in x.variables if id(each) not in inner)
        return {(number,): each for number, each in enumerate(own)}

    def parts(self, x: Any) -> Parts:
        others = {"inner_optimizer": x.inner_optimizer} if _is_scaled(x) else {}
        return self.variables(x) | others | {"weights": _trained(x)}

    def adopt(self, x: Any) -> None:
        if self._is_built and not x.built:
            weights = [node.origin for node in self.children["weights"].children.values()]
            if any(weight is None for weight in weights):
                raise Unfit("it is not built, and its model is not in the State. Add the model")
            _build(x, weights)
        super().adopt(x)

    def renewed(self, x: Any) -> Any:
        copy = type(x).from_config(x.get_config())
        _build(copy, _trained(x))
        return copy


def _is_scaled(optimizer: Any) -> bool:
    return isinstance(optimizer, sys.modules["keras"].optimizers.LossScaleOptimizer)


def _trained(optimizer: Any) -> list[Any]:
    """In early Keras 3, only the inner optimizer knows."""
    inner = optimizer.inner_optimizer if _is_scaled(optimizer) else optimizer
    return list(inner._trainable_variables)


def _build(optimizer: Any, weights: Any) -> None:
    with sys.modules["keras"].name_scope(optimizer.name, caller=optimizer):
        optimizer.build(weights)
    optimizer.built = True
