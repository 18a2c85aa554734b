"""The optimizers and the hook of `tf.compat.v1`."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from alcoll.horovod.tensorflow import _sessions
from alcoll.horovod.tensorflow._reducer import SetReducer
from alcoll.horovod.tensorflow._reductions import on
from alcoll.horovod.tensorflow.functions import broadcast_global_variables
from alcoll.horovod.tensorflow.util import entry
from alcoll.tensorflow import _replicas

v1 = tf.compat.v1


class BroadcastGlobalVariablesHook(v1.train.SessionRunHook):  # type: ignore[misc,name-defined]
    """Gives every rank the root's global variables, once a session has been made or restored."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        self.root_rank, self.device = root_rank, device
        self.bcast_op: Any = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not v1.get_default_graph():
            with on(self.device):
                self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)


class _Wrapper(v1.train.Optimizer):  # type: ignore[misc,name-defined]
    def __init__(
        self, optimizer: Any, name: str | None, use_locking: bool, reducer: SetReducer, passes: int
    ) -> None:
        if not isinstance(passes, int) or passes < 1:
            raise ValueError(f"backward_passes_per_step must be at least 1, not {passes!r}")
        if passes > 1 and not _sessions.is_building():
            raise ValueError(
                "an optimizer of tf.compat.v1 takes backward_passes_per_step only in a session's "
                "graph. Use one of Keras."
            )
        super().__init__(use_locking, name or f"Distributed{type(optimizer).__name__}")
        self._optimizer, self._reducer, self._passes = optimizer, reducer, passes

    def register_local_var(self, var: Any) -> None:
        """Leaves it out of the exchange."""
        self._reducer.local.add(var)

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        return list(self._optimizer.compute_gradients(*args, **kwargs))

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()

    def _zeros(self, shape: Any, dtype: Any, name: str, collection: str) -> Any:
        with tf.init_scope():
            return v1.Variable(
                tf.zeros(shape, dtype),
                trainable=False,
                collections=[collection],
                name=f"{self.get_name()}/{name}",
                use_resource=True,
            )


class GradientOptimizer(_Wrapper):
    """Reduces in `compute_gradients`, so that a program can clip the mean."""

    def __init__(self, *arguments: Any, averages: bool) -> None:
        super().__init__(*arguments)
        self._averages = averages
        # The passes since the last update.
        self._count: Any = None

    @entry
    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        pairs = super().compute_gradients(*args, **kwargs)
        gradients, weights = [each for each, _ in pairs], [each for _, each in pairs]
        if self._passes > 1:
            return list(zip(self._accumulate(gradients, weights), weights, strict=True))
        if not _sessions.is_building():
            shared, local = self._reducer.divide(weights)
            _replicas.of_tape(self._reducer.peers, weights).check(shared, local=local)
        gradients = self._reducer.combine(self._reducer.agree(gradients, weights), weights)
        return list(zip(gradients, weights, strict=True))

    def _accumulate(self, gradients: Sequence[Any], weights: Sequence[Any]) -> list[Any]:
        """Each rank's sums are its own, so they are in no checkpoint and no broadcast."""
        if self._count is not None:
            raise ValueError(
                "with backward_passes_per_step, an optimizer computes gradients once, since it "
                "counts the runs of that op. Wrap another optimizer for each loss."
            )
        local = v1.GraphKeys.LOCAL_VARIABLES
        pairs = [pair for pair in zip(gradients, weights, strict=True) if pair[0] is not None]
        sums = [
            self._zeros(weight.shape, weight.dtype.base_dtype, "sum", local) for _, weight in pairs
        ]
        self._count = self._zeros((), tf.int32, "passes", local)
        totals = [
            tf.identity(total.assign_add(tf.convert_to_tensor(gradient)))
            for total, (gradient, _) in zip(sums, pairs, strict=True)
        ]
        with tf.control_dependencies(totals):
            count = tf.identity(self._count.assign((self._count + 1) % self._passes))

        def reduce() -> list[Any]:
            reduced = self._reducer.combine(totals, [weight for _, weight in pairs])
            with tf.control_dependencies([each.assign(tf.zeros_like(each)) for each in sums]):
                return [each / (self._passes if self._averages else 1) for each in reduced]

        results = iter(v1.cond(tf.equal(count, 0), reduce, lambda: totals, strict=True))
        return [None if each is None else next(results) for each in gradients]

    @entry
    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        if self._count is None:
            return self._optimizer.apply_gradients(pairs, global_step, name)

        def update() -> Any:
            return tf.group(self._optimizer.apply_gradients(pairs, global_step, name))

        def skip() -> Any:
            return tf.no_op() if global_step is None else tf.group(v1.assign_add(global_step, 1))

        with tf.control_dependencies([gradient for gradient, _ in pairs if gradient is not None]):
            return tf.group(tf.cond(tf.equal(self._count.read_value(), 0), update, skip))


class AdasumOptimizer(_Wrapper):
    """Each rank updates by its own gradients, and the ranks then combine the changes."""

    @entry
    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = [pair for pair in grads_and_vars if pair[0] is not None]
        weights = [weight for _, weight in pairs if not self._reducer.is_local(weight)]
        is_due, kept = None, []
        if self._passes == 1:
            # A sum is a copy, which the update leaves alone.
            starts = [
                weight.read_value() + tf.zeros((), weight.dtype.base_dtype) for weight in weights
            ]
        else:
            where = v1.GraphKeys.GLOBAL_VARIABLES
            counter = self._zeros((), tf.int32, "passes", where)
            count = tf.identity(counter.assign((counter + 1) % self._passes))
            kept = [
                self._zeros(each.shape, each.dtype.base_dtype, "start", where) for each in weights
            ]
            starts = [
                tf.identity(start.assign(tf.where(tf.equal(count, 1), weight, start)))
                for start, weight in zip(kept, weights, strict=True)
            ]
            is_due = tf.equal(count, 0)
        with tf.control_dependencies(starts):
            update = self._optimizer.apply_gradients(pairs, global_step, name)

        def combine() -> Any:
            changes = [x.read_value() - start for x, start in zip(weights, starts, strict=True)]
            triples = zip(weights, starts, self._reducer.combine(changes, weights), strict=True)
            return tf.group([weight.assign(start + change) for weight, start, change in triples])

        with tf.control_dependencies([] if update is None else [update]):
            return combine() if is_due is None else tf.group(tf.cond(is_due, combine, tf.no_op))
