"""What a custom training loop needs."""

import sys
from collections.abc import Iterable
from typing import Any, Self

import tensorflow as tf

import alcoll
from alcoll._native import is_newcomer
from alcoll.tensorflow import _replicas
from alcoll.tensorflow._reducer import Average, Compression, Reducer
from alcoll.tensorflow._watching import is_variable


class DistributedGradientTape:
    """Wraps a `tf.GradientTape`, so that `gradient` gives the mean of all ranks' gradients."""

    def __init__(
        self,
        gradtape: Any,
        *,
        compression: Compression = Compression.none,
        sparse_as_dense: bool = False,
        op: str = Average,
        comm: alcoll.Communicator | None = None,
    ) -> None:
        if not isinstance(gradtape, tf.GradientTape):
            raise TypeError(f"expected a tf.GradientTape, not {type(gradtape).__name__}")
        self._tape = gradtape
        self._reducer = Reducer(compression, sparse_as_dense, op, comm)

    def __enter__(self) -> Self:
        self._tape.__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        self._tape.__exit__(*details)

    def __getattr__(self, name: str) -> Any:
        if name == "_tape":
            raise AttributeError(name)
        return getattr(self._tape, name)

    # AutoGraph would rewrite this and all that it calls, which takes seconds and changes nothing.
    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = "none",
    ) -> Any:
        local = self._tape.gradient(target, sources, output_gradients, unconnected_gradients)
        sources = tf.nest.flatten(sources)
        if weights := list(filter(is_variable, sources)):
            if sys.modules.get("keras"):
                from alcoll.tensorflow import _fitting

                _fitting.install()
            _replicas.of_tape(self._reducer.comm, weights).check(weights)
        gradients = self._reducer.agree(tf.nest.flatten(local), sources)
        return tf.nest.pack_sequence_as(local, self._reducer.combine(gradients))


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def broadcast_variables(
    variables: Iterable[Any], root_rank: int = 0, *, comm: alcoll.Communicator | None = None
) -> None:
    """Assigns the root's values to every rank's variables, in one call."""
    # A newcomer gets them from its State, once it is admitted.
    if (variables := list(variables)) and (comm or not is_newcomer()):
        (comm or alcoll.world()).broadcast_(variables, root_rank)


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def barrier(*, comm: alcoll.Communicator | None = None) -> None:
    """Waits until all ranks have called this."""
    (comm or alcoll.world()).barrier()
