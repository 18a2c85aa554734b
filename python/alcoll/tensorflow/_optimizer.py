"""Makes a Keras 3 optimizer combine its gradients across ranks.

The optimizer keeps its class, its state and its config, so a saved model knows nothing of alcoll.
"""

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

import alcoll
from alcoll._adapters.protocol import is_keras_variable
from alcoll.tensorflow._internals import out_of_date
from alcoll.tensorflow._reducer import Allreducer, Average, Compression, Reducer
from alcoll.tensorflow._replicas import Replicas
from alcoll.tensorflow._stale import disable_updates

_Optimizer = TypeVar("_Optimizer")

_UNREDUCED = "the ranks' gradients would not be combined"


def DistributedOptimizer(
    optimizer: _Optimizer,
    name: str | None = None,
    *,
    compression: Compression = Compression.none,
    sparse_as_dense: bool = False,
    op: str = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    comm: alcoll.Communicator | None = None,
) -> _Optimizer:
    """Changes `optimizer` so that it applies the mean of all ranks' gradients, and returns it.

    With `backward_passes_per_step`, it updates once in that many steps, by the sum of their
    gradients or, with `average_aggregated_gradients`, by their mean.
    """
    reducer = Allreducer(compression, sparse_as_dense, op, comm)
    distribute(optimizer, name, reducer, backward_passes_per_step, average_aggregated_gradients)
    return optimizer


def distribute(
    optimizer: Any, name: str | None, reducer: Reducer, passes: int, averages: bool
) -> None:
    import keras

    from alcoll.tensorflow import _fitting

    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(
            f"expected a Keras 3 optimizer, not {type(optimizer).__name__}. "
            "With any other, use DistributedGradientTape."
        )
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            f"Keras runs on {keras.backend.backend()}, and this needs KERAS_BACKEND=tensorflow"
        )
    inner = _fitting.innermost(optimizer)
    if hasattr(inner, "_alcoll"):
        raise ValueError("this optimizer is distributed already. Call DistributedOptimizer once.")
    if not all(hasattr(inner, each) for each in ("_clip_gradients", "_trainable_variables")):
        raise out_of_date("Keras", _UNREDUCED)
    _prove_loss_scaling(keras)
    _accumulate(inner, passes)
    if inner.built:
        disable_updates(inner)
    hooks = _Hooks(inner, reducer, 1 if averages else passes)
    # Past Keras's tracking of attributes.
    vars(inner).update(_alcoll=hooks, apply=hooks.apply, _clip_gradients=hooks.clip)
    _fitting.install()
    if name is not None:
        optimizer.name = name


def slots_of(optimizer: Any, is_chosen: Callable[[Any], bool]) -> list[Any]:
    """The optimizer's state for some of its weights. Keras keeps it in lists beside them."""
    weights = optimizer._trainable_variables
    places = [at for at, weight in enumerate(weights) if is_chosen(weight)]
    lists = [
        value
        for name, value in vars(optimizer).items()
        if isinstance(value, list | tuple)
        and len(value) == len(weights)
        and name not in ("_variables", "_trainable_variables")
    ]
    return [each[at] for each in lists for at in places]


def _accumulate(optimizer: Any, passes: int) -> None:
    if not isinstance(passes, int) or passes < 1:
        raise ValueError(f"backward_passes_per_step must be an integer from 1 on, not {passes!r}")
    if passes == 1 or optimizer.gradient_accumulation_steps == passes:
        return
    if optimizer.built or optimizer.gradient_accumulation_steps:
        raise ValueError(
            "backward_passes_per_step needs an optimizer that is not built yet and has no other "
            "gradient_accumulation_steps"
        )
    optimizer.gradient_accumulation_steps = passes


class _Hooks:
    """Stands in for two methods of one optimizer."""

    def __init__(self, optimizer: Any, reducer: Reducer, factor: int) -> None:
        self._optimizer, self._reducer, self._factor = optimizer, reducer, factor
        self._apply, self._clip = optimizer.apply, optimizer._clip_gradients
        # Set while a LossScaleOptimizer passes on gradients that it has combined.
        self._is_combined = False
        self._is_applying = False
        # How many calls of `apply` in a row have not reached `clip`.
        self._unclipped = 0
        # The variables whose gradients `clip` is to combine.
        self._waiting: list[Any] = []
        self.replicas, self.was_built = Replicas(reducer.peers), optimizer.built
        self.retraced: weakref.WeakSet[Any] = weakref.WeakSet()

    def _check_replicas(self, outermost: Any, variables: Sequence[Any]) -> None:
        import keras

        if not variables:
            return
        # Keras would do so next. A rank that has resumed has these variables already.
        if not outermost.built:
            with keras.name_scope(outermost.name, caller=outermost):
                outermost.build(variables)
            outermost.built = True
        optimizer = self._optimizer
        # Each rank accumulates its own gradients.
        own = optimizer._accumulated_gradients if optimizer.gradient_accumulation_steps else []
        skipped = set(map(id, [*own, *slots_of(optimizer, self._reducer.is_local)]))
        state = [each for each in outermost.variables if id(each) not in skipped]
        shared, local = self._reducer.divide(optimizer._trainable_variables)
        self.replicas.check(shared, state, local)

    def _update(self, grads: Sequence[Any], variables: Any, awaits_clip: bool) -> Any:
        self._is_applying = True
        self._unclipped += awaits_clip
        try:
            result = self._apply(grads, variables)
        except BaseException:
            self._unclipped = 0
            raise
        finally:
            self._is_applying = False
        # A graph holds the update whether or not this step makes it.
        steps = self._optimizer.gradient_accumulation_steps if tf.executing_eagerly() else 1
        if awaits_clip and self._unclipped >= steps:
            raise self._bypassed()
        return result

    def _bypassed(self) -> Exception:
        return alcoll.BackendError(
            f"{type(self._optimizer).__name__} went around alcoll's hooks in this release of "
            f"Keras, so {_UNREDUCED}. Use a plain optimizer with DistributedGradientTape."
        )

    def _agree(self, grads: Sequence[Any], variables: Any) -> tuple[list[Any], Any]:
        variables = self._optimizer._trainable_variables if variables is None else variables
        if len(grads) != len(variables):
            raise ValueError(f"got {len(grads)} gradients for {len(variables)} variables")
        return self._reducer.agree(grads, variables), variables

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
        if self._is_combined:
            return self._update(grads, trainable_variables, False)
        grads, variables = self._agree(grads, trainable_variables)
        self._check_replicas(self._optimizer, variables)
        # Accumulated gradients wait for `clip`, except those that never get there.
        waits = bool(self._optimizer.gradient_accumulation_steps)
        due = [
            None if waits and not _is_overwritten(variable) else grad
            for grad, variable in zip(grads, variables, strict=True)
        ]
        pairs = list(zip(grads, self._reducer.combine(due, variables), strict=True))
        self._waiting = [
            variable
            for (a, b), variable in zip(pairs, variables, strict=True)
            if a is not None and b is None
        ]
        grads = [a if b is None else b for a, b in pairs]
        return self._update(grads, trainable_variables, bool(self._waiting))

    def clip(self, grads: Sequence[Any]) -> Any:
        """Keras calls this once for each update, with the mean of the accumulated gradients."""
        if not self._is_applying:
            raise self._bypassed()
        self._unclipped = 0
        if self._optimizer.gradient_accumulation_steps and not self._is_combined:
            grads = self._reducer.combine(grads, self._waiting)
        if self._factor != 1:
            grads = [tf.math.scalar_mul(self._factor, grad) for grad in grads]
        return self._clip(grads)

    def apply_scaled(self, outer: Any, apply: Any, grads: Sequence[Any], variables: Any) -> Any:
        """Combines first, so that an overflow on one rank makes all of them skip the step."""
        variables = None if variables is None else list(variables)
        grads, weights = self._agree(grads, variables)
        self._check_replicas(outer, weights)
        grads = self._reducer.combine(grads, weights)
        self._is_combined = True
        try:
            return apply(outer, grads, variables)
        finally:
            self._is_combined = False


def _is_overwritten(variable: Any) -> bool:
    if is_keras_variable(variable):
        return bool(variable.overwrite_with_gradient)
    return getattr(variable, "overwrite_with_gradient", False)


@functools.cache
def _hook_loss_scaling(scaling: Any) -> None:
    """This changes the class, since `model.compile` makes an instance that we never see."""
    original = scaling.apply

    @functools.wraps(original)
    def apply(self: Any, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
        if hooks := getattr(self.inner_optimizer, "_alcoll", None):
            return hooks.apply_scaled(self, original, grads, trainable_variables)
        return original(self, grads, trainable_variables)

    scaling.apply = tf.autograph.experimental.do_not_convert(apply)


@functools.cache
def _prove_loss_scaling(keras: Any) -> None:
    """Without that hook, one rank could skip a step, and its next would pair with the others'."""
    _hook_loss_scaling(keras.optimizers.LossScaleOptimizer)
    reached: list[object] = []
    with tf.init_scope():
        inner = keras.optimizers.SGD(name="rehearsal")
        vars(inner)["_alcoll"] = types.SimpleNamespace(apply_scaled=lambda *_: reached.append(1))
        outer = keras.optimizers.LossScaleOptimizer(inner, name="rehearsal")
        outer.apply_gradients([(tf.zeros(()), keras.Variable(0.0, name="rehearsal"))])
    if not reached:
        raise out_of_date("Keras", "ranks could skip different steps under mixed precision")
