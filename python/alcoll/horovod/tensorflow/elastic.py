"""`hvd.elastic` for TensorFlow."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from alcoll import _native
from alcoll.elastic._snapshot import Snapshot
from alcoll.horovod import _backup
from alcoll.horovod.common.basics import rank
from alcoll.horovod.common.elastic import ObjectState, State, collectively, run
from alcoll.horovod.tensorflow.functions import broadcast_object

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowKerasState(ObjectState):
    """Keeps a Keras model, an optimizer and each keyword argument as attributes.

    The optimizer is the model's own by default. `backend` has no effect: Keras has no session.
    """

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        if not getattr(model, "built", True):
            raise ValueError("Model must be built first. Call it once, or call model.build(shape).")
        self.model, self.backend = model, backend
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        self._weights = _backup.Backup(Snapshot(self._things()))
        super().__init__(broadcast_object, rank, **kwargs)

    def _things(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer}

    def save(self) -> None:
        self._weights.save(Snapshot(self._things()))
        super().save()

    def restore(self) -> None:
        self._assign(self._weights.restore())
        super().restore()

    def sync(self) -> None:
        with collectively():
            _backup.sync(self._things())
        super().sync()


class TensorFlowState(ObjectState):
    """Keeps the values of variables, and each keyword argument as an attribute.

    In a graph, the defaults are its global variables and the default session.
    """

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        self.variables = list(variables or tf.compat.v1.global_variables())
        self.session = session or tf.compat.v1.get_default_session()
        if self.session is None and not tf.executing_eagerly():
            raise ValueError("in a graph, TensorFlowState needs a session. Pass session=.")
        self._values = self._read()
        super().__init__(broadcast_object, rank, **kwargs)

    def _read(self) -> list[Any]:
        if self.session is None:
            return [tf.identity(variable) for variable in self.variables]
        # A result may share the variable's memory.
        return [value.copy() for value in self.session.run(self.variables)]

    def _write(self, values: list[Any]) -> None:
        pairs = list(zip(self.variables, values, strict=True))
        if self.session is None:
            for variable, value in pairs:
                variable.assign(value)
            return
        # Feeding the initializers adds nothing to the graph, which may be finalized. Variables
        # that share their initial tensor need a run each.
        while pairs:
            feeds: dict[Any, Any] = {}
            initializers, later = [], []
            for variable, value in pairs:
                if (source := variable.initializer.inputs[1]) in feeds:
                    later.append((variable, value))
                else:
                    feeds[source] = value
                    initializers.append(variable.initializer)
            self.session.run(initializers, feeds)
            pairs = later

    def save(self) -> None:
        self._values = self._read()
        super().save()

    def restore(self) -> None:
        self._write(self._values)
        super().restore()

    def sync(self) -> None:
        with collectively():
            values = _native.broadcast_object(None if rank() else self._read(), 0)
        self._write(values)
        super().sync()
