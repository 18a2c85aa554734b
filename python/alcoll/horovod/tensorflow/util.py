"""Helpers for TensorFlow's functions and variables."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import tensorflow as tf

from alcoll._adapters.protocol import is_keras_variable

_Function = TypeVar("_Function", bound=Callable[..., Any])


def entry(function: _Function) -> _Function:
    """AutoGraph would rewrite it and all that it calls, which takes seconds and changes nothing."""
    return cast(_Function, tf.autograph.experimental.do_not_convert(function))


def unwrapped(variable: Any) -> Any:
    """The `tf.Variable` in a Keras variable, whose `value` may be a cast of it."""
    return variable._value if is_keras_variable(variable) else variable


class VariableSet:
    """Takes a Keras variable and the `tf.Variable` in it for the same."""

    def __init__(self) -> None:
        self._members: dict[int, Any] = {}

    def add(self, variable: Any) -> None:
        self._members[id(unwrapped(variable))] = unwrapped(variable)

    def __contains__(self, variable: Any) -> bool:
        return bool(self._members) and id(unwrapped(variable)) in self._members
