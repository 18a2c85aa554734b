"""Collectives in TensorFlow 1's graphs, which pair by the names of their ops.

A session runs independent ops in any order, on a few threads. If those all waited for other ranks,
the ops that the other ranks wait for might never start. So an op only submits its request, and a
loop then polls it. Each turn of the loop first takes a lock: that is one of the few ops for which
TensorFlow gives its thread back, and the loops that wait for it take turns.
"""

import contextlib
import itertools
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from alcoll import _native, _regroup
from alcoll.horovod import _job
from alcoll.horovod._negotiator import Negotiator
from alcoll.horovod._requests import Request
from alcoll.horovod.tensorflow import _errors
from alcoll.horovod.tensorflow._exchange import Exchange

_POLL_SECONDS = 0.001

# Requests that have been submitted and not yet collected, by the number that their graph holds.
_running: dict[int, tuple[Negotiator, Request]] = {}
_numbers = itertools.count()
# A run that fails leaves its other requests behind.
_regroup.after_each(_running.clear)


def is_building() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


def add(exchange: Exchange, inputs: Sequence[Any]) -> list[Any]:
    kind = "Horovod" + exchange.kind.replace("_", "").capitalize()
    name = exchange.name or f"{kind}_{re.sub(r'[^a-zA-Z0-9_]', '_', inputs[0].name)}"
    with tf.compat.v1.name_scope(re.sub(r"[^\w./-]", "_", name, flags=re.ASCII)) as scope:
        path = scope.rstrip("/")
        named = exchange._replace(name=path.rpartition("/")[2] if exchange.ignores_scope else path)
        number, _ = _errors.in_graph(lambda *xs: [_submit(named, xs)], inputs, [tf.int64])
        number.set_shape(())
        with tf.device("CPU:0"):
            # For a gradient, the loop would keep each turn's tensors, and with them the lock.
            _, number = tf.compat.v1.while_loop(
                lambda is_done, _: ~is_done,
                _take_turn,
                (False, number),
                parallel_iterations=1,
                back_prop=False,
            )
        return _errors.in_graph(_collect, [number], exchange.dtypes(inputs))[:-1]


def _take_turn(was_done: Any, number: Any) -> tuple[Any, Any]:
    # The loop may start before `number` is there, which may need other loops to have the lock.
    with tf.control_dependencies([was_done, number]):
        lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name="alcoll_polling"))
    with tf.control_dependencies([lock]):
        is_done = tf.numpy_function(_poll, [number], tf.bool)
        is_done.set_shape(())
    with tf.control_dependencies([is_done]):
        unlock = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
    with tf.control_dependencies([unlock]):
        return tf.identity(is_done), tf.identity(number)


def _submit(exchange: Exchange, arrays: Sequence[Any]) -> int:
    member = _job.member(exchange.set_id)
    request, number = exchange.request(member, arrays), next(_numbers)
    member.negotiator.submit(request)
    _running[number] = member.negotiator, request
    return number


def _poll(number: Any) -> bool:
    if int(number) not in _running:
        return True
    negotiator, request = _running[int(number)]
    if not request.is_done:
        is_awaited = any(other.is_done for _, other in list(_running.values()))
        # `_collect` raises the error.
        with contextlib.suppress(*_errors.FAILURES):
            negotiator.wait(request, 0 if is_awaited else _POLL_SECONDS)
    return request.is_done


def _collect(number: Any) -> list[Any]:
    if int(number) not in _running:
        raise _native.PeerError("the ranks have regrouped since this call began")
    negotiator, request = _running.pop(int(number))
    return negotiator.wait(request) or []
