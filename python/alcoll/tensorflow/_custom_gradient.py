"""`tf.custom_gradient`, made right for forward accumulators in a graph."""

import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

Backward = Callable[..., list[Any]]

_eager = threading.local()


def apply(forward: Callable[..., tuple[list[Any], Backward]], *inputs: Any) -> list[Any]:
    if tf.executing_eagerly():
        return list(tf.custom_gradient(forward)(*inputs))
    # TensorFlow records first the identity that it adds, and an accumulator keeps only that record.
    captured = [tf.identity(each) for each in inputs]
    rules = []

    def remembering(*arguments: Any) -> tuple[list[Any], Backward]:
        outputs, backward = forward(*arguments)
        rules.append(backward)
        return outputs, backward

    with record.stop_recording():
        outputs = list(tf.custom_gradient(remembering)(*captured))
    record.record_operation("alcoll", outputs, captured, rules[0])
    return outputs


def current_holder() -> Any:
    """What keeps the state of the graph that is being traced, or of this thread's eager calls."""
    return _eager if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def apply_in_order(forward: Callable[..., tuple[list[Any], Backward]], *inputs: Any) -> list[Any]:
    """A scalar links each of these to the one before. It has no gradient, but makes TensorFlow
    derive them in reverse order, however much the ranks' other operations differ.
    """
    holder = current_holder()

    def linked(_link: Any, *arguments: Any) -> tuple[list[Any], Backward]:
        outputs, backward = forward(*arguments)
        return [tf.zeros(()), *outputs], lambda _link, *given: [None, *backward(*given)]

    link = holder._alcoll_link if hasattr(holder, "_alcoll_link") else tf.zeros(())
    holder._alcoll_link, *outputs = apply(linked, link, *inputs)
    return outputs


def dense(gradient: Any, output: Any) -> Any:
    """An output that this rank did not use still takes part, since others may have."""
    gradient = tf.zeros_like(output) if gradient is None else tf.convert_to_tensor(gradient)
    gradient.set_shape(output.shape)
    return gradient
