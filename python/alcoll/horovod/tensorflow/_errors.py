"""alcoll's errors as the `tf.errors` that Horovod's ops raise."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_library

from alcoll import _native
from alcoll._threads import as_kernel
from alcoll.horovod import _job

_Result = TypeVar("_Result")

FAILURES = (_native.Error, ValueError, TypeError)


def translated(error: Exception) -> Any:
    """Its text starts with alcoll's name for it, by which alcoll.elastic knows a lost rank."""
    if isinstance(error, _native.Error):
        is_mismatch = isinstance(error, _native.MismatchError | _native.DeadlockError)
        kind = tf.errors.FailedPreconditionError if is_mismatch else tf.errors.UnknownError
        return kind(None, None, f"alcoll.{type(error).__name__}: {error}")
    if str(error) == _job.NOT_INITIALIZED:
        return tf.errors.FailedPreconditionError(None, None, str(error))
    return tf.errors.InvalidArgumentError(None, None, str(error))


def now(function: Callable[..., _Result], *arguments: Any) -> _Result:
    try:
        return function(*arguments)
    except FAILURES as error:
        raise translated(error) from error


def in_graph(
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[Any],
    dtypes: Sequence[Any],
    token: Any = None,
) -> list[Any]:
    """Nodes that run `function` on arrays. Gives its results and then a token.

    The `token` of a tf.function orders the nodes and keeps them. Without one they are stateful.
    """
    _native.tensorflow_register()

    work = function if token is None else functools.partial(as_kernel, function)

    def run(token: Any, *arrays: Any) -> list[Any]:
        try:
            status, results = b"", work(*arrays)
        except FAILURES as error:
            failure = translated(error)
            status = bytes([failure.error_code]) + failure.message.encode(errors="replace")
            results = [0] * len(dtypes)
        pairs = zip(results, dtypes, strict=True)
        outputs = [np.asarray(result, dtype.as_numpy_dtype) for result, dtype in pairs]
        return [np.frombuffer(status, np.uint8), *outputs, token]

    with tf.device("CPU:0"):
        status, *outputs = tf.numpy_function(
            run,
            [tf.zeros((), tf.int64) if token is None else token, *inputs],
            [tf.uint8, *dtypes, tf.int64],
            stateful=token is None,
        )
        outputs = op_def_library.apply_op("AlcollCheck", status=status, tensors=outputs)
    outputs[-1].set_shape(())
    return list(outputs)
