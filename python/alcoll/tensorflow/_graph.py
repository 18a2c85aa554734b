"""Adds a call to a graph, in a form that runs whether or not XLA compiles it later.

Our own op runs only on the CPU and outside XLA, and XLA's custom call needs a compilation for
each shape. A traced function can end up in either place, so the graph holds both, under a `Case`
on `DeviceIndex`. Grappler and XLA each turn that index into a constant and drop the other branch.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework import op_def_library
from tensorflow.python.ops import cond_v2, control_flow_util

from alcoll import _native
from alcoll.tensorflow import _count, _order, _xla
from alcoll.tensorflow._shapes import rows_of, share, with_rows

# Ranks may pass these different numbers of rows, which only our own op can find out.
_EXCHANGES = ("allgather", "alltoall")


class Node(NamedTuple):
    comm: _native.Communicator
    name: str
    descriptor: str
    tensors: list[Any]
    has_results: bool
    splits: Any
    # The results' rows, if known. With them, `splits` are even wherever XLA can make the call.
    rows: Sequence[Any] | None
    # Whether it has numbers or arrays, which an eager call on another rank holds on the host.
    is_on_host: bool
    # Stands in for our own op, from arrays to arrays, in a call that has Python's ints.
    python: Callable[..., list[Any]] | None = None
    # Whether those could overflow int64, which XLA has for them.
    may_wrap: bool = False
    # Adds other nodes in place of our own op: from the token, to the results and the token.
    route: Callable[[Any], list[Any]] | None = None
    # Why XLA cannot make the call, if the caller knows a reason.
    obstacle: str | None = None


def add(node: Node) -> list[Any]:
    _native.tensorflow_register()
    for tensor in node.tensors:
        if tensor.dtype.name not in _xla.TYPES:
            raise TypeError(
                f"a graph cannot pass TensorFlow's dtype {tensor.dtype.name} to a collective. "
                "Cast it, or use broadcast_object or allgather_object outside tf.function."
            )
    graph = tf.compat.v1.get_default_graph()
    obstacle = _obstacle(node)
    is_compiled = control_flow_util.GraphOrParentsInXlaContext(graph)
    if is_compiled and obstacle:
        raise _native.BackendError(f"XLA cannot compile this {node.name}: {obstacle}")
    _order.admit(node.comm)
    with tf.name_scope(f"alcoll_{node.name}"):
        _count.advance(node.comm)
        token = _order.take_token()
        if is_compiled:
            *results, token = _through_xla(node, token)
        elif obstacle:
            # XLA's refusal, if the graph is compiled after all, quotes only the node's name.
            *results, token = _through_op(node, token, "this_call_needs_jit_compile_False")
        else:
            *results, token = _through_either(node, token)
        _order.return_token(token)
    return results


def _obstacle(node: Node) -> str | None:
    remedy = "Pass jit_compile=False to tf.function or model.compile"
    if node.obstacle:
        return f"{node.obstacle}. {remedy}."
    if not _xla.is_available():
        return (
            f"TensorFlow {tf.__version__} offers no way into XLA. "
            f"{remedy}, or upgrade to TensorFlow 2.19 or later."
        )
    if node.splits is not None and node.rows is None:
        return f"with splits, the result's shape depends on other ranks. {remedy}."
    if any(tensor.shape.rank is None for tensor in node.tensors):
        return f"a tensor's number of axes is unknown. {remedy}, or use tf.ensure_shape."
    if node.may_wrap:
        return f"an int is so large that the result could overflow int64. {remedy}, or use floats."
    return None


def _through_op(node: Node, token: Any, name: str = "call") -> list[Any]:
    inputs = node.tensors if node.has_results else []
    splits = []
    if node.splits is not None:
        splits = [tf.convert_to_tensor(node.splits, dtype_hint=tf.int64)]
        if not splits[0].dtype.is_integer:
            raise TypeError(f"splits must be integers, not {splits[0].dtype.name}")
    operands, dtypes = [*node.tensors, token], [tensor.dtype for tensor in (*inputs, token)]
    # TensorFlow copies any device's tensors to the host and back.
    with tf.device("CPU:0"):
        if node.route:
            with tf.name_scope(name):
                outputs = node.route(token)
        elif node.python:
            outputs = tf.nest.flatten(
                tf.numpy_function(node.python, operands, dtypes, stateful=False, name=name)
            )
        else:
            outputs = op_def_library.apply_op(
                "AlcollCall",
                name=name,
                tensors=operands,
                splits=[tf.cast(each, tf.int64) for each in splits],
                call=node.descriptor,
                R=dtypes,
            )
    for at, x in enumerate(inputs):
        shape = x.shape
        if node.name in _EXCHANGES:
            shape = with_rows(shape, node.rows and node.rows[at])
        elif node.name == "reduce_scatter":
            shape = with_rows(shape, shape.rank and shape[0] and _rows_if_even(node, x))
        outputs[at].set_shape(shape)
    outputs[-1].set_shape(())
    return list(outputs)


def _rows_if_even(node: Node, x: Any) -> Any:
    """The result's rows if all ranks pass as many as this one, or None if its shape is x's."""
    size, rank = node.comm.size(), node.comm.rank()
    if node.name == "allgather":
        return size * rows_of(x)
    if node.name == "alltoall":
        return size * share(rows_of(x), size, rank)
    return share(rows_of(x), size, rank) if node.name == "reduce_scatter" else None


def _through_xla(node: Node, token: Any) -> list[Any]:
    rows = node.rows or [_rows_if_even(node, x) for x in node.tensors]
    outputs = _xla.custom_call(node.descriptor, node.tensors, rows, token)
    return outputs if node.has_results else outputs[-1:]


def _through_either(node: Node, token: Any) -> list[Any]:
    # An int32 tensor on a GPU may lie in host memory, so those count as host tensors everywhere.
    may_stay = node.name not in _EXCHANGES and all(x.dtype != tf.int32 for x in node.tensors)
    may_stay = may_stay and not node.is_on_host
    with contextlib.nullcontext() if may_stay and _has_cuda() else tf.device("CPU:0"):
        # 0 on the CPU, and 1 on any other device or in XLA.
        index = tf.raw_ops.DeviceIndex(device_names=["CPU"])
        routes = [functools.partial(route, node, token) for route in (_through_op, _through_xla)]
        outputs = cond_v2.indexed_case(index, routes, lower_using_switch_merge=False)
    return list(tf.nest.flatten(outputs))


def _has_cuda() -> bool:
    """A pluggable device may call itself GPU too, but then has no compute capability."""
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return tf.test.is_built_with_cuda() and any("compute_capability" in each for each in details)
