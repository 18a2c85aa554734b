"""Makes an exchange in the way that suits where the program is: eager, traced or in a session.

In a tf.function calls run in the order traced. They go through the negotiator, as eager ones do,
unless XLA compiles the function or runs them on a GPU. Then they are alcoll's own custom calls.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops import control_flow_util

from alcoll import _native
from alcoll.horovod import _job
from alcoll.horovod.tensorflow import _errors, _sessions
from alcoll.horovod.tensorflow._exchange import Exchange, check_axes, uneven_rows
from alcoll.tensorflow import _graph
from alcoll.tensorflow._failure import fail_if
from alcoll.tensorflow._shapes import rows_of, with_rows


def run(exchange: Exchange, inputs: Sequence[Any], rows: Sequence[Any] | None = None) -> list[Any]:
    """The results, with no gradient. `rows` are theirs, where a backward pass knows them."""
    if tf.executing_eagerly():
        with record.stop_recording():
            results = _errors.now(exchange.call, *inputs)
        return list(map(tf.convert_to_tensor, results, exchange.dtypes(inputs)))
    inputs = [tf.stop_gradient(x) for x in inputs]
    if _sessions.is_building():
        results = _sessions.add(exchange, inputs)
    elif member := _member(exchange.set_id):
        results = _errors.now(_trace, exchange, member, inputs, rows)
    else:
        # It fails only if it runs, since it may be in a branch for the set's members.
        results = _errors.in_graph(exchange.call, inputs, exchange.dtypes(inputs))[:-1]
    keeps_rows = exchange.kind in ("allreduce", "broadcast")
    for x, result in zip(inputs[: 1 if exchange.has_splits else None], results, strict=False):
        result.set_shape(x.shape if keeps_rows else with_rows(x.shape, None))
    if exchange.has_splits and len(results) > 1:
        results[1].set_shape([None])
    return results


def is_compiled() -> bool:
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def _member(set_id: int | None) -> _job.Member | None:
    with tf.init_scope():
        try:
            return _job.member(set_id)
        except _errors.FAILURES as error:
            if isinstance(error, _native.Error) or is_compiled():
                raise _errors.translated(error) from error
            return None


def _trace(
    exchange: Exchange, member: _job.Member, inputs: list[Any], rows: Sequence[Any] | None
) -> list[Any]:
    """An alltoall gives the received splits only if it has splits that XLA cannot know."""
    comm, tensors, splits = member.comm, inputs, None
    if exchange.has_splits:
        tensors, splits = inputs[:1], inputs[1] if len(inputs) > 1 else None
    if exchange.kind not in ("allreduce", "broadcast"):
        check_axes(exchange.kind, [x.shape.rank for x in tensors])
    if exchange.has_splits and splits is None:
        _check_even(tensors[0], comm.size())
    options: dict[str, Any] = {"op": exchange.op} if exchange.op not in (None, "adasum") else {}
    if (root := exchange.root_in(member)) is not None:
        options["root"] = root
    # alcoll's check compares the keys.
    structure = _native.flatten({f"{exchange.name or ''} {exchange.note}": tensors})[1]
    traced_for, extras = (comm.rank(), comm.size()), []

    def call(*arrays: Any) -> list[Any]:
        current = _job.member(exchange.set_id).comm
        if (current.rank(), current.size()) != traced_for:
            raise ValueError("the graph was traced for another rank or size. Trace it again.")
        return exchange.call(*arrays)

    def route(token: Any) -> list[Any]:
        *results, token = _errors.in_graph(call, inputs, exchange.dtypes(inputs), token)
        if splits is not None and rows is None:
            extras.append(results[1])
        return [*results[: len(tensors)], token]

    node = _graph.Node(
        comm,
        exchange.kind,
        _native.describe(comm, exchange.kind, structure, **options),
        tensors,
        has_results=True,
        splits=splits,
        rows=rows,
        is_on_host=False,
        route=route,
        obstacle="Adasum is made of several calls" if exchange.op == "adasum" else None,
    )
    return [*_graph.add(node), *extras]


def _check_even(x: Any, size: int) -> None:
    """alcoll's own call would deal out uneven shares."""
    rows = rows_of(x)
    if not isinstance(rows, int):
        fail_if(tf.not_equal(rows % size, 0), uneven_rows(size))
    elif rows % size:
        raise uneven_rows(size)


def number(function: Callable[[], int], name: str | None, is_collective: bool = False) -> Any:
    """An int32 scalar, which a graph asks `function` for in each run."""
    if tf.executing_eagerly() or (is_compiled() and not is_collective):
        return tf.constant(_errors.now(function), tf.int32, name=name or "Const")
    results = []

    def route(token: Any) -> list[Any]:
        result, token = _errors.in_graph(lambda: [function()], [], [tf.int32], token)
        results.append(result)
        return [token]

    if is_collective and not _sessions.is_building() and (member := _member(0)):
        obstacle = "join() runs Python"
        _graph.add(
            _graph.Node(
                member.comm, "join", "", [], True, None, None, True, route=route, obstacle=obstacle
            )
        )
    else:
        route(None)
    results[0].set_shape(())
    return tf.identity(results[0], name=name)
