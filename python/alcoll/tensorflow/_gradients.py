"""The collectives' gradients, for tapes and graphs alike."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from alcoll import _native
from alcoll.tensorflow import _count, _custom_gradient, _no_gradient, _order
from alcoll.tensorflow._call import Call
from alcoll.tensorflow._failure import fail_if
from alcoll.tensorflow._shapes import rows_of, share
from alcoll.tensorflow._watching import has_gradient, read

Tensors = list[Any]


def differentiably(call: Call, x: Any) -> Any:
    leaves = [read(leaf) for leaf in _native.flatten(x)[0]]
    # All ranks must choose alike, so what a tape watches plays no part.
    chosen = [at for at, leaf in enumerate(leaves) if has_gradient(leaf)]
    if not chosen:
        return _native.unflatten(x, call.run(x, leaves))
    results: Tensors = []
    if not tf.executing_eagerly():
        _order.admit(call.comm)
    forward_graph, mark = _no_gradient.current_graph(), _count.read(call.comm)
    problem = (
        f'alcoll.{call.name} has a gradient for the ops "sum" and "avg", not for "{call.op}". '
        "Pass its input through tf.stop_gradient, or use allgather and reduce its result."
    )

    def forward(*inputs: Any) -> tuple[Tensors, Callable[..., Tensors]]:
        # The nodes that make up the call have no gradients of their own.
        for at, tensor in zip(chosen, inputs, strict=True):
            leaves[at] = tensor if forward_graph is None else tf.stop_gradient(tensor)
        results.extend(call.run(x, leaves))
        outputs = [results[at] for at in chosen]

        def backward(*given: Any) -> Tensors:
            gradients = [_custom_gradient.dense(*pair) for pair in zip(given, outputs, strict=True)]
            if call.op not in ("sum", "avg"):
                return _no_gradient.refuse(problem, list(inputs), gradients, forward_graph)
            if call.comm.size() > 1:
                _check_pairing(call, list(inputs), mark)
            found = _RULES[call.name](call, list(inputs), gradients)
            for gradient, tensor in zip(found, inputs, strict=True):
                gradient.set_shape(tensor.shape)
            return found

        return outputs, backward

    outputs = _custom_gradient.apply_in_order(forward, *(leaves[at] for at in chosen))
    for at, output in zip(chosen, outputs, strict=True):
        results[at] = output
    return _native.unflatten(x, results)


def _check_pairing(call: Call, inputs: Tensors, mark: Any) -> None:
    """Two calls of one shape have backward calls that match, so ranks compare where they are.

    That is how many calls ago the forward one was made. Their totals may differ, since a plain
    eager call is not counted and the same call in a graph is.
    """
    age = _count.read(call.comm) - mark
    x = {"backward pass": tf.stack([age, -age])}
    (bounds,) = Call(call.comm, "allreduce", {"op": "max"}).plainly(x).values()
    more = ", ..." if len(inputs) > 1 else ""
    shape = inputs[0].shape.as_list() if inputs[0].shape.rank is not None else "[?]"
    error = _native.MismatchError(
        "ranks disagree on the call that their backward pass has reached. On this rank it is an "
        f"earlier {call.name}({inputs[0].dtype.name}{shape}{more}).\n"
        "The loss must depend on the same calls on all ranks; multiply a result that one does not "
        "need by 0. Where the calls are in nested functions or branches, the ranks must also "
        "trace the same operations between them."
    )
    fail_if(tf.not_equal(bounds[0], -bounds[1]), error)


def _make(call: Call, name: str, x: Any, rows: Tensors | None = None, **options: Any) -> Any:
    return differentiably(Call(call.comm, name, options, rows), x)


def _allreduce(call: Call, inputs: Tensors, gradients: Tensors) -> Tensors:
    return list(differentiably(call, gradients))


def _broadcast(call: Call, inputs: Tensors, gradients: Tensors) -> Tensors:
    totals = _make(call, "allreduce", gradients)
    is_root = call.options.get("root", 0) == call.comm.rank()
    # Unlike zeros_like, this stays on the tape, so that all ranks make a second derivative's calls.
    return [tf.where(is_root, total, tf.zeros((), total.dtype)) for total in totals]


def _allgather(call: Call, inputs: Tensors, gradients: Tensors) -> Tensors:
    rows = [rows_of(x) for x in inputs]
    counts = _make(call, "allgather", tf.stack([rows]))
    return own_rows(inputs, _make(call, "allreduce", gradients), counts[: call.comm.rank()])


def own_rows(inputs: Tensors, totals: Tensors, before: Any) -> Tensors:
    """This rank's part of gathered tensors. `before` has a row of lengths for each lower rank."""
    rows, starts = [rows_of(x) for x in inputs], tf.reduce_sum(before, 0)

    def own(at: int, total: Any) -> Any:
        lengths = tf.concat([[rows[at]], tf.shape(total)[1:]], 0)
        start = tf.concat([[starts[at]], tf.zeros_like(lengths[1:])], 0)
        return tf.reshape(tf.slice(total, start, lengths), tf.shape(inputs[at]))

    return [own(*pair) for pair in enumerate(totals)]


def _reduce_scatter(call: Call, inputs: Tensors, gradients: Tensors) -> Tensors:
    joined = _make(call, "allgather", gradients, [rows_of(x) for x in inputs])
    is_mean = call.op == "avg"
    return [each / call.comm.size() if is_mean else each for each in joined]


def _alltoall(call: Call, inputs: Tensors, gradients: Tensors) -> Tensors:
    size, splits = call.comm.size(), call.options.get("splits")
    if splits is not None:
        received = _make(call, "alltoall", tf.cast(splits, tf.int32))
        rows = [rows_of(x) for x in inputs] if call.rows else None
        return list(_make(call, "alltoall", gradients, rows, splits=received))
    # Each tensor was dealt out by its own length, and a call has only one list of splits.
    sent = tf.stack([share(rows_of(x), size, tf.range(size)) for x in inputs], 1)
    received = _make(call, "alltoall", sent)
    return [
        _make(call, "alltoall", gradient, [rows_of(x)], splits=received[:, at])
        for at, (x, gradient) in enumerate(zip(inputs, gradients, strict=True))
    ]


_RULES = {
    "allreduce": _allreduce,
    "broadcast": _broadcast,
    "allgather": _allgather,
    "reduce_scatter": _reduce_scatter,
    "alltoall": _alltoall,
}
