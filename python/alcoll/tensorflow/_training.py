"""What a custom training loop needs."""

import sys
from collections.abc import Iterable
from typing import Any, Self

import tensorflow as tf

import alcoll
from alcoll._native import is_newcomer
from alcoll.tensorflow import _replicas
from alcoll.tensorflow._reducer import Allreducer, Average, Compression, Reducer
from alcoll.tensorflow._watching import is_variable


class Tape:
    """Stands for a `tf.GradientTape`, and combines its gradients."""

    def __init__(self, gradtape: Any, reducer: Reducer) -> None:
        if not isinstance(gradtape, tf.GradientTape):
            raise TypeError(f"expected a tf.GradientTape, not {type(gradtape).__name__}")
        self._tape, self._reducer = gradtape, reducer

    def __enter__(self) -> Self:
        self._tape.__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        self._tape.__exit__(*details)

    def __getattr__(self, name: str) -> Any:
        if name == "_tape":
            raise AttributeError(name)
        return getattr(self._tape, name)

    def _combine(self, own: Any, sources: Any) -> Any:
        sources = tf.nest.flatten(sources)
        self._check_replicas(list(filter(is_variable, sources)))
        gradients = self._reducer.agree(tf.nest.flatten(own), sources)
        return tf.nest.pack_sequence_as(own, self._reducer.combine(gradients, sources))

    def _check_replicas(self, weights: list[Any]) -> None:
        if not weights:
            return
        if sys.modules.get("keras"):
            from alcoll.tensorflow import _fitting

            _fitting.install()
        shared, local = self._reducer.divide(weights)
        _replicas.of_tape(self._reducer.peers, weights).check(shared, local=local)


class DistributedGradientTape(Tape):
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
        super().__init__(gradtape, Allreducer(compression, sparse_as_dense, op, comm))

    # AutoGraph would rewrite this and all that it calls, which takes seconds and changes nothing.
    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = "none",
    ) -> Any:
        own = self._tape.gradient(target, sources, output_gradients, unconnected_gradients)
        return self._combine(own, sources)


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
