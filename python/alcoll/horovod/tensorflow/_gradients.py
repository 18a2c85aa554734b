"""Exchanges with Horovod's gradients, which are those of the mean of the ranks' losses for
`allgather`, `broadcast` and `reducescatter`, and of their sum for the rest.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from alcoll.horovod.tensorflow import _places, _routes, _sessions
from alcoll.horovod.tensorflow._exchange import Exchange
from alcoll.tensorflow import _custom_gradient
from alcoll.tensorflow._gradients import own_rows
from alcoll.tensorflow._shapes import rows_of
from alcoll.tensorflow._watching import has_gradient, is_watched

Tensors = list[Any]


def differentiably(
    exchange: Exchange, inputs: Tensors, rows: Sequence[Any] | None = None
) -> Tensors:
    chosen = [at for at, x in enumerate(inputs) if has_gradient(x)]
    if not chosen or (tf.executing_eagerly() and not is_watched(inputs)):
        return _routes.run(exchange, inputs, rows)
    results: Tensors = []
    back = _backward_label(exchange)

    def forward(*watched: Any) -> tuple[Tensors, Callable[..., Tensors]]:
        operands = list(inputs)
        for at, x in zip(chosen, watched, strict=True):
            operands[at] = x
        results.extend(_routes.run(exchange, operands, rows))
        outputs = [results[at] for at in chosen]

        def backward(*given: Any) -> Tensors:
            gradients = [_custom_gradient.dense(*pair) for pair in zip(given, outputs, strict=True)]
            if exchange.has_splits:
                found = [_alltoall(back(), operands, results, gradients[0], rows is not None)]
            else:
                found = _RULES[exchange.kind](back(), list(watched), gradients)
            for gradient, x in zip(found, watched, strict=True):
                gradient.set_shape(x.shape)
            return found

        return outputs, backward

    # A session may fetch any part of its graph, so its calls must not depend on each other.
    apply = _custom_gradient.apply if _sessions.is_building() else _custom_gradient.apply_in_order
    for at, output in zip(chosen, apply(forward, *(inputs[at] for at in chosen)), strict=True):
        results[at] = output
    return results


def _backward_label(exchange: Exchange) -> Callable[[], Exchange]:
    """Keeps the backward calls of two exchanges of one shape from pairing with each other."""
    if exchange.name or _sessions.is_building():
        return lambda: exchange._replace(name=exchange.name and f"{exchange.name}.gradient")
    holder = _custom_gradient.current_holder()
    counts = holder._alcoll_unnamed = getattr(holder, "_alcoll_unnamed", None) or Counter()
    counts[exchange.set_id] += 1
    mark = counts[exchange.set_id]
    return lambda: exchange._replace(
        note=f"gradient of the call {counts[exchange.set_id] - mark} before the last"
    )


def _as(exchange: Exchange, kind: str, op: str | None = None) -> Exchange:
    return exchange._replace(kind=kind, op=op, root_rank=None)


def _allreduce(exchange: Exchange, inputs: Tensors, gradients: Tensors) -> Tensors:
    reduce = {"min": tf.reduce_min, "max": tf.reduce_max, "prod": tf.reduce_prod}.get(
        exchange.op or ""
    )
    if reduce is None:
        return differentiably(exchange, gradients)
    # Horovod reduces the gradients by the op itself, which gives no derivative.
    sums = differentiably(_as(exchange, "allreduce", "sum"), gradients)
    size, rank = _places.size(exchange.set_id), _places.rank(exchange.set_id)
    stacks = _routes.run(
        _as(exchange, "allgather"), [x[None] for x in inputs], [size] * len(inputs)
    )
    with tf.GradientTape() as tape:
        tape.watch(stacks)
        reduced = [reduce(stack, 0) for stack in stacks]
    return [each[rank] for each in tape.gradient(reduced, stacks, sums)]


def _broadcast(exchange: Exchange, inputs: Tensors, gradients: Tensors) -> Tensors:
    means = differentiably(_as(exchange, "allreduce", "avg"), gradients)
    is_root = tf.equal(_places.rank(0), exchange.root_rank)
    # The zeros depend on the mean, so that all ranks make a second derivative's calls.
    return [tf.where(is_root, mean, tf.zeros((), mean.dtype)) for mean in means]


def _allgather(exchange: Exchange, inputs: Tensors, gradients: Tensors) -> Tensors:
    (counts,) = _routes.run(exchange, [tf.stack([[rows_of(x) for x in inputs]])])
    means = differentiably(_as(exchange, "allreduce", "avg"), gradients)
    return own_rows(inputs, means, counts[: _places.rank(exchange.set_id)])


def _reduce_scatter(exchange: Exchange, inputs: Tensors, gradients: Tensors) -> Tensors:
    if exchange.op == "sum":
        size = _places.size(exchange.set_id)
        gradients = [each * tf.cast(size, each.dtype) for each in gradients]
    return differentiably(_as(exchange, "allgather"), gradients, [rows_of(x) for x in inputs])


def _alltoall(
    exchange: Exchange, inputs: Tensors, results: Tensors, gradient: Any, is_even: bool
) -> Any:
    x, rows = inputs[0], rows_of(inputs[0])
    if len(results) > 1:
        received = results[1]
    else:
        size = _places.size(exchange.set_id)
        sent = inputs[1] if len(inputs) > 1 else tf.fill([size], rows // size)
        received = _routes.run(exchange, [sent])[0]
    if is_even or len(inputs) == 1:
        return differentiably(exchange, [gradient, received], [rows])[0]
    returned = differentiably(exchange, [gradient, received])[0]
    # Rows past the splits were not sent.
    return tf.concat([returned, tf.zeros_like(x[tf.shape(returned)[0] :])], 0)


_RULES = {
    "allreduce": _allreduce,
    "broadcast": _broadcast,
    "allgather": _allgather,
    "reduce_scatter": _reduce_scatter,
}
